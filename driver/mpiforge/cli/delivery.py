"""The commands that take packages elsewhere: publish, bundle and export."""

import shlex
from pathlib import Path

import click

from mpiforge.channel import instructions
from mpiforge.channel.records import LEVELS
from mpiforge.cli import display, options
from mpiforge.config import Config
from mpiforge.export import bundle as bundling
from mpiforge.export import dockerfile as dockerfiles
from mpiforge.export import wheel as wheels
from mpiforge.export import workflow as workflows
from mpiforge.machine.selection import select_target
from mpiforge.publishing import publish as publishing
from mpiforge.remote.address import parse_address, parse_users_address
from mpiforge.settings import Settings


@click.command()
@click.argument("destination", metavar="DEST", envvar="MPIFORGE_DESTINATION")
@options.option(
    "--min-level",
    type=options.choice(LEVELS[1:]),
    default="emulated",
    show_default=True,
    help="Refuse packages that were checked less.",
)
@options.option("--url", metavar="ADDRESS", help="Where users reach the channel, if not at DEST.")
@options.option("--public", is_flag=True, help="Accept a service that makes each package public.")
@options.option("--dry-run", is_flag=True, help="Show what would be sent.")
def publish(
    settings: Settings,
    config: Config,
    destination: str,
    min_level: str,
    url: str | None,
    public: bool,
    dry_run: bool,
) -> None:
    """Send what DEST lacks of the channel, or of the targets named.

    DEST is a folder, s3://BUCKET/PATH, or SERVICE://HOST/CHANNEL, where SERVICE is artifactory,
    quetz, prefix or anaconda. For Anaconda's own hosting, it is anaconda://OWNER.
    """
    address = parse_address(destination)
    outcome = publishing.publish(
        settings,
        config,
        address,
        min_level=min_level,
        dry_run=dry_run,
        url=parse_users_address(url) if url else None,
        may_be_public=public,
    )
    display.result(outcome.to_json())
    sent = [name for name, is_sent in outcome.sent.items() if is_sent]
    if dry_run:
        for name in sent:
            display.say(f"would upload {name}")
    verb = "Would send" if dry_run else "Sent"
    display.say(f"{verb} {len(sent)} of {len(outcome.sent)} files to {address}.")
    for each in () if dry_run else outcome.targets:
        display.say(f"\n{each.target} is published ({each.level}). Install it with:")
        display.say("\n  ".join([f"  {each.conda}\nor, in a pixi workspace:", *each.pixi]))
    if outcome.targets and not dry_run:
        display.say(f"\n{instructions.CHANNEL_ORDER}")
    if address.scheme == "s3" and not (dry_run or url):
        display.say("\nBoth take the AWS credentials and AWS_ENDPOINT_URL. conda needs boto3.")


@click.command()
@click.argument("archive", metavar="FILE", type=options.UserPath(dir_okay=False))
@click.option("--with", "extra", multiple=True, metavar="SPEC", help="Add a package; repeatable.")
def bundle(settings: Settings, config: Config, archive: Path, extra: tuple[str, ...]) -> None:
    """Pack a target's packages and all that they need into a tar archive."""
    made = bundling.bundle(settings, config, archive, extra)
    display.result({"path": str(made.path), "target": made.target, "packages": made.packages})
    unpack, with_conda, *without_conda = made.commands
    size = f"{len(made.packages)} packages, {archive.stat().st_size / 1e6:,.0f} MB"
    display.say(f"\n{archive} holds {made.target} ({size}). Install it with:")
    display.say(f"  {unpack}\n  {with_conda}")
    for command in without_conda:
        display.say(f"or, without conda:\n  {command}")


@click.group(cls=options.Commands)
def export() -> None:
    """Make a wheel, a Dockerfile or a CI workflow."""


@export.command()
@options.option("--python", metavar="PATH", required=True, help="The interpreter that has PyTorch.")
@options.output_option("The folder to write to; ./dist by default.", "dist", file_okay=False)
def wheel(settings: Settings, config: Config, python: str, output: Path) -> None:
    """Build and test one wheel, with MPI inside, for a PyTorch that is installed already."""
    made = wheels.wheel(settings, config, python, output)
    display.result(made.to_json())
    # Its version is PyTorch's, so pip would keep an earlier export.
    pip = ["-m", "pip", "install", "--force-reinstall", "--no-deps"]
    install = [str(made.interpreter.path), *pip, str(made.path.absolute())]
    display.say(f"\nThe wheel for PyTorch {made.interpreter.torch} is tested. Install it with:")
    display.say(f"  {shlex.join(install)}")


@export.command()
@options.option("--base", metavar="IMAGE", help="Another base image, of Debian or Ubuntu.")
@options.file_option("under ./build/export")
def dockerfile(settings: Settings, config: Config, base: str | None, output: Path | None) -> None:
    """Write a Dockerfile that installs a target's bundle on the fitting base image."""
    target = select_target(settings, config)
    path = output or Path("build/export", target.id, "Dockerfile")
    text = dockerfiles.dockerfile(config, target, base)
    display.write(path, text)
    display.result({"path": str(path), "target": target.id, "text": text})
    if path != display.STDOUT:
        archive = path.with_name(f"{dockerfiles.BUNDLE}.tar")
        same = options.choosing_options(settings)
        pack = ["mpiforge", "bundle", "--target", target.id, *same, str(archive)]
        build = ["docker", "build", "--file", str(path), "--tag", f"mpiforge:{target.id}"]
        display.say("Once the target is built, make the image with:")
        display.say(f"  {shlex.join(pack)}\n  {shlex.join([*build, str(path.parent)])}")


@export.command()
@options.packages_argument
@options.file_option("under ./build/export")
def workflow(
    settings: Settings, config: Config, packages: tuple[str, ...], output: Path | None
) -> None:
    """Write a GitHub Actions workflow that builds and publishes the targets; by default, all."""
    made = workflows.workflow(settings, config, packages)
    runners = [{"labels": labels, "targets": ids} for labels, ids in made.runners.items()]
    path = output or Path("build/export/mpiforge.yml")
    display.write(path, made.text)
    display.result({"path": str(path), "runners": runners, "text": made.text})
    display.table([{"runner": labels, "targets": len(ids)} for labels, ids in made.runners.items()])
    display.say("Commit it under .github/workflows. It publishes once every runner has finished.")
