"""The commands that take packages elsewhere: publish, bundle and export."""

import shlex
from pathlib import Path

import click

from mpiforge import bundle as bundling
from mpiforge import files, instructions
from mpiforge import publish as publishing
from mpiforge.cli import display
from mpiforge.cli.options import (
    Commands,
    UserPath,
    choice,
    choosing_options,
    option,
    packages_argument,
    with_project,
)
from mpiforge.export import dockerfile as dockerfiles
from mpiforge.export import wheel as wheels
from mpiforge.export import workflow as workflows
from mpiforge.project import Project
from mpiforge.records import LEVELS
from mpiforge.stores.address import parse_address, parse_users_address

_STDOUT = Path("-")


@click.command()
@click.argument("destination", metavar="DEST", envvar="MPIFORGE_DESTINATION")
@option(
    "--min-level",
    type=choice(LEVELS[1:]),
    default="emulated",
    show_default=True,
    help="Refuse packages that were checked less.",
)
@option("--url", metavar="ADDRESS", help="Where users reach the channel, if not at DEST.")
@option("--public", is_flag=True, help="Accept a service that makes each package public.")
@option("--dry-run", is_flag=True, help="Show what would be sent.")
@with_project
def publish(
    project: Project,
    destination: str,
    min_level: str,
    url: str | None,
    public: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Send what DEST lacks of the channel, or of the targets named.

    DEST is a folder, s3://BUCKET/PATH, or SERVICE://HOST/CHANNEL, where SERVICE is artifactory,
    quetz, prefix or anaconda. For Anaconda's own hosting, it is anaconda://OWNER.
    """
    address = parse_address(destination)
    outcome = publishing.publish(
        project,
        address,
        min_level=min_level,
        dry_run=dry_run,
        url=parse_users_address(url) if url else None,
        may_be_public=public,
    )
    if as_json:
        display.as_json(outcome.to_json())
    sent = [name for name, is_sent in outcome.sent.items() if is_sent]
    if dry_run:
        for name in sent:
            display.say(f"would upload {name}")
    verb = "Would send" if dry_run else "Sent"
    display.say(f"{verb} {len(sent)} of {len(outcome.sent)} files to {address}.")
    for offer in () if dry_run else outcome.offers:
        display.say(f"\n{offer.target} is published ({offer.level}). Install it with:")
        display.say("\n  ".join([f"  {offer.conda}\nor, in a pixi workspace:", *offer.pixi]))
    if outcome.offers and not dry_run:
        display.say(f"\n{instructions.CHANNEL_ORDER}")
    if address.scheme == "s3" and not (dry_run or url):
        display.say("\nBoth take the AWS credentials and AWS_ENDPOINT_URL. conda needs boto3.")


@click.command()
@click.argument("archive", metavar="FILE", type=UserPath(dir_okay=False))
@click.option("--with", "extra", multiple=True, metavar="SPEC", help="Add a package; repeatable.")
@with_project
def bundle(project: Project, archive: Path, extra: tuple[str, ...], as_json: bool) -> None:
    """Pack a target's packages and all that they need into a tar archive."""
    made = bundling.bundle(project, archive, extra)
    if as_json:
        display.as_json({"path": str(made.path), "target": made.target, "packages": made.packages})
    unpack, with_conda, *without_conda = made.commands
    size = f"{len(made.packages)} packages, {archive.stat().st_size / 1e6:,.0f} MB"
    display.say(f"\n{archive} holds {made.target} ({size}). Install it with:")
    display.say(f"  {unpack}\n  {with_conda}")
    for command in without_conda:
        display.say(f"or, without conda:\n  {command}")


@click.group(cls=Commands)
def export() -> None:
    """Make a wheel, a Dockerfile or a CI workflow."""


@export.command()
@option("--python", metavar="PATH", required=True, help="The interpreter that has PyTorch.")
@click.option(
    "-o",
    "--output",
    type=UserPath(file_okay=False),
    default="dist",
    help="The folder to write to; ./dist by default.",
)
@with_project
def wheel(project: Project, python: str, output: Path, as_json: bool) -> None:
    """Build and test one wheel, with MPI inside, for a PyTorch that is installed already."""
    made = wheels.wheel(project, python, output)
    if as_json:
        display.as_json(made.to_json())
    # Its version is PyTorch's, so pip would keep an earlier export.
    pip = ["-m", "pip", "install", "--force-reinstall", "--no-deps"]
    install = [str(made.interpreter.path), *pip, str(made.path.absolute())]
    display.say(f"\nThe wheel for PyTorch {made.interpreter.torch} is tested. Install it with:")
    display.say(f"  {shlex.join(install)}")


_output = click.option(
    "-o",
    "--output",
    type=UserPath(dir_okay=False, allow_dash=True),
    help="The file to write, or - for stdout; under ./build/export by default.",
)


def _deliver(text: str, path: Path, facts: dict[str, object], *, as_json: bool) -> None:
    if path != _STDOUT:
        files.write_text(path, text)
        display.say(f"wrote {path}")
    elif not as_json:
        click.echo(text, nl=False)
    if as_json:
        display.as_json({"path": str(path), **facts, "text": text})


@export.command()
@option("--base", metavar="IMAGE", help="Another base image, of Debian or Ubuntu.")
@_output
@with_project
def dockerfile(project: Project, base: str | None, output: Path | None, as_json: bool) -> None:
    """Write a Dockerfile that installs a target's bundle on the fitting base image."""
    target = project.one_target()
    path = output or Path("build/export", target.id, "Dockerfile")
    text = dockerfiles.dockerfile(project, target, base)
    _deliver(text, path, {"target": target.id}, as_json=as_json)
    if path != _STDOUT:
        archive = path.with_name(f"{dockerfiles.BUNDLE}.tar")
        same = choosing_options(project.settings)
        pack = ["mpiforge", "bundle", "--target", target.id, *same, str(archive)]
        build = ["docker", "build", "--file", str(path), "--tag", f"mpiforge:{target.id}"]
        display.say("Once the target is built, make the image with:")
        display.say(f"  {shlex.join(pack)}\n  {shlex.join([*build, str(path.parent)])}")


@export.command()
@packages_argument
@_output
@with_project
def workflow(
    project: Project, packages: tuple[str, ...], output: Path | None, as_json: bool
) -> None:
    """Write a GitHub Actions workflow that builds and publishes the targets; by default, all."""
    made = workflows.workflow(project, packages)
    runners = [{"labels": labels, "targets": ids} for labels, ids in made.runners.items()]
    path = output or Path("build/export/mpiforge.yml")
    _deliver(made.text, path, {"runners": runners}, as_json=as_json)
    display.table([{"runner": labels, "targets": len(ids)} for labels, ids in made.runners.items()])
    display.say("Commit it under .github/workflows. It publishes once every runner has finished.")
