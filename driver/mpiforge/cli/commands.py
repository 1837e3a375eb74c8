"""One thin function for each command."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from mpiforge import archives, files, host, instructions, reports
from mpiforge import build as building
from mpiforge import fetch as fetching
from mpiforge import install as installing
from mpiforge import lint as linting
from mpiforge.audit import run as auditing
from mpiforge.cli import delivery, display
from mpiforge.cli.options import (
    Commands,
    UserPath,
    choosing_options,
    option,
    packages_argument,
    with_project,
)
from mpiforge.errors import InputError
from mpiforge.plan import Step
from mpiforge.project import Project


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mpiforge")
def mpiforge() -> None:
    """Build a tested conda channel for distributed PyTorch over MPI."""


for command in (delivery.publish, delivery.bundle, delivery.export):
    mpiforge.add_command(command)


@mpiforge.command()
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
@with_project
def targets(project: Project, globs: tuple[str, ...], as_json: bool) -> None:
    """List the targets, and the level that each has reached in the channel."""
    rows = reports.describe_targets(project, globs or project.settings.targets or ["*"])
    if as_json:
        display.as_json(rows)
    else:
        display.table(rows, ("id", "platform", "provider", "level", "gpu_archs"))


@mpiforge.command()
@option("--root", type=UserPath(exists=True, file_okay=False), default="/", help="Files to read.")
@option("--machine", metavar="ARCH", help="The CPU of those files' machine, as `uname -m` says.")
@with_project
def detect(project: Project, root: Path, machine: str | None, as_json: bool) -> None:
    """Describe this machine, or a copy of another's files, and name its target."""
    found = asdict(host.detect(project.variants.machines, root, machine))
    (display.as_json if as_json else display.facts)(found)


@mpiforge.command()
@packages_argument
@with_project
def plan(project: Project, packages: tuple[str, ...], as_json: bool) -> None:
    """Show what would be built, in order, and why."""
    rows = [step.to_json() for step in reports.shown(project.plan(project.targets(), packages))]
    (display.as_json if as_json else display.table)(rows)


@mpiforge.command()
@packages_argument
@with_project
def build(project: Project, packages: tuple[str, ...], as_json: bool) -> None:
    """Build and test what the channel lacks, and add it."""
    steps = building.build(project, packages)
    if as_json:
        records = {s.record.stem: s.record.to_json() for s in reports.shown(steps)}
        display.as_json(list(records.values()))
    for target in dict.fromkeys(step.package.target.id for step in steps):
        own = [step for step in steps if step.package.target.id == target]
        display.say(f"\n{target} is ready ({reports.level_of(own)}). Install it with:")
        display.say(f"  {_own_install_line(project, target, own)}")
        display.say(f"or with conda. {instructions.CHANNEL_ORDER}")
        display.say(f"  {building.install_line(project, own)}")


def _own_install_line(project: Project, target: str, steps: Sequence[Step]) -> str:
    # Under pixi, this program is on no PATH of the user's.
    is_pixi = os.environ.get("PIXI_PROJECT_NAME") == "mpiforge"
    settings = project.settings
    same = [o for o in choosing_options(settings) if o.startswith(("--channel=", "--variants="))]
    return shlex.join(
        [
            *(["./pixiw", "run"] if is_pixi else []),
            *("mpiforge", "install", f"./{installing.DEFAULT_PREFIX}"),
            *building.install_specs(project, steps),
            *([f"--target={target}"] if settings.targets else []),
            *same,
        ]
    )


@mpiforge.command()
@click.argument(
    "prefix", type=UserPath(file_okay=False), default=installing.DEFAULT_PREFIX, required=False
)
@packages_argument
@with_project
def install(project: Project, prefix: Path, packages: tuple[str, ...], as_json: bool) -> None:
    """Make or update an environment from the channel, without conda.

    PREFIX is its folder, ./env by default. It gets this machine's target, or those packages of the
    channel that are named. A PACKAGE may also be any of conda-forge's, and have a version.
    """
    done = installing.install(project, prefix, packages)
    if as_json:
        display.as_json(done.to_json())
    for record in done.ours:
        display.say(f"{record.package} {record.version} {record.build} ({record.level})")
    display.say(f"\n{done.prefix} is ready. Use it with:")
    display.say(f'  export PATH={shlex.quote(str(done.prefix / "bin"))}:"$PATH"')


@mpiforge.command()
@packages_argument
@with_project
def test(project: Project, packages: tuple[str, ...], as_json: bool) -> int:
    """Rerun the test sections of the packages in the channel."""
    results = building.retest(project, packages)
    for result in results:
        if result.failure:
            display.error(result.failure)
            display.say("  Its level is now `built`, until `mpiforge test` passes.")
    rows = [result.to_json() for result in results]
    if as_json:
        display.as_json(rows)
    else:
        display.table(rows, ("target", "package", "version", "passed", "level"))
    return int(any(result.failure for result in results))


@mpiforge.command()
@click.argument("paths", nargs=-1, metavar="[FILE]...", type=UserPath(exists=True, dir_okay=False))
@with_project
def audit(project: Project, paths: tuple[Path, ...], as_json: bool) -> int:
    """Check wheels or conda packages against a target; by default, the channel's."""
    chosen = project.targets()
    subjects = [(path, target) for target in chosen for path in paths] or [
        (project.channel.path_of(step.record), step.package.target)
        for step in building.built_steps(project, chosen, ())
    ]
    findings = []
    for path, target in subjects:
        with project.progress.step(f"audit {path.name} for {target.id}"):
            # Not in /tmp, which is often memory on a board.
            found = auditing.audit(
                project, path, target, project.channel.urls(), project.settings.cache
            )
        for finding in found:
            display.say(f"  {finding}")
        findings += found
    if as_json:
        display.as_json([asdict(finding) for finding in findings])
    display.say(f"Findings: {len(findings) or 'none'}.")
    return int(bool(findings))


@mpiforge.command()
@packages_argument
@click.option(
    "-o",
    "--output",
    type=UserPath(dir_okay=False),
    help="Also pack them into this tar archive, to unpack in another machine's cache.",
)
@with_project
def fetch(project: Project, packages: tuple[str, ...], output: Path | None, as_json: bool) -> None:
    """Download and check the sources, without building."""
    if output:
        archives.stem(output)
    cache = project.settings.cache
    steps = project.prepare(project.targets(), packages, every=True)
    sources = {s.sha256: s for step in steps for s in step.package.sources}.values()
    if output:
        paths = (fetching.cached_path(s, cache) for s in sources if s.origin != "local")
        archives.write(output, {str(p.relative_to(cache)): p for p in paths}, project.progress)
    rows = [
        {
            "name": source.name,
            "version": source.version,
            "origin": source.origin,
            "sha256": source.sha256,
            "path": str(fetching.cached_path(source, cache)),
        }
        for source in sources
    ]
    if as_json:
        display.as_json(rows)
    else:
        display.table(rows, ("name", "version", "origin", "path"))


@mpiforge.command()
@click.option(
    "-o",
    "--output",
    type=UserPath(dir_okay=False, allow_dash=True),
    help="The file to write, or - for stdout; ./build/variants/TARGET.yaml by default.",
)
@with_project
def render(project: Project, output: Path | None, as_json: bool) -> None:
    """Write a target's variant file, for building without the driver."""
    chosen = project.targets()
    if output and len(chosen) > 1:
        raise InputError(
            f"{len(chosen)} targets do not fit in one file", "Name one, or leave out --output."
        )
    rows = []
    for target in chosen:
        variant, text = reports.variant_file(project, target)
        path = output or Path("build/variants", f"{target.id}.yaml")
        if path != Path("-"):
            files.write_text(path, text)
            display.say(f"wrote {path}")
        elif not as_json:
            click.echo(text, nl=False)
        rows.append({"target": target.id, "path": str(path), "variant": variant})
    if as_json:
        display.as_json(rows)


@mpiforge.command()
@with_project
def lint(project: Project, as_json: bool) -> int:
    """Check the variant files, and render every recipe for every target."""
    findings = linting.lint(project)
    if as_json:
        display.as_json([asdict(finding) for finding in findings])
    for finding in findings:
        display.say(f"{finding.where}: {finding.problem}. {finding.remedy}")
    if not findings:
        display.say("The variant files and recipes are in order.")
    return int(bool(findings))
