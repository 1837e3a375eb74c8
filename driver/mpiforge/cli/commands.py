"""One thin function for each command."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click

from mpiforge import progress
from mpiforge.audit import run as auditing
from mpiforge.base import archives
from mpiforge.building import build as building
from mpiforge.building.matrix import build_each
from mpiforge.building.retest import retest
from mpiforge.building.workspace import check_can_build, open_workspace
from mpiforge.channel import Channel, instructions
from mpiforge.channel import install as installing
from mpiforge.channel.records import lowest_level
from mpiforge.cli import delivery, display, options
from mpiforge.config import Config
from mpiforge.errors import InputError
from mpiforge.machine import detection
from mpiforge.machine.selection import select_targets
from mpiforge.planning import lint as linting
from mpiforge.planning import queries
from mpiforge.planning.plan import plan
from mpiforge.planning.resolve import resolve
from mpiforge.planning.source_cache import cached_path
from mpiforge.recipes.rendering import variant_text
from mpiforge.settings import Settings, project_version


@click.group(cls=options.Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mpiforge")
def mpiforge() -> None:
    """Build a tested conda channel for distributed PyTorch over MPI."""


for command in (delivery.publish, delivery.bundle, delivery.export):
    mpiforge.add_command(command)


@mpiforge.command()
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
def targets(settings: Settings, config: Config, globs: tuple[str, ...]) -> None:
    """List the targets, and the level that each has reached in the channel."""
    rows = queries.describe_targets(replace(settings, targets=globs or settings.targets), config)
    if not display.result(rows):
        display.table(rows, ("id", "platform", "provider", "level", "gpu_archs"))


@mpiforge.command()
@options.option(
    "--root",
    type=options.UserPath(exists=True, file_okay=False),
    default="/",
    help="Files to read.",
)
@options.option(
    "--machine", metavar="ARCH", help="The CPU of those files' machine, as `uname -m` says."
)
def detect(settings: Settings, config: Config, root: Path, machine: str | None) -> None:
    """Describe this machine, or a copy of another's files, and name its target."""
    found = asdict(detection.detect(config.machines, root, machine))
    if not display.result(found):
        display.facts(found)


@mpiforge.command("plan")
@options.packages_argument
def show_plan(settings: Settings, config: Config, packages: tuple[str, ...]) -> None:
    """Show what would be built, in order, and why."""
    resolution = resolve(settings, config, select_targets(settings, config), packages)
    rows = [step.to_json() for step in plan(resolution).listed]
    if not display.result(rows):
        display.table(rows)


@mpiforge.command()
@options.packages_argument
def build(settings: Settings, config: Config, packages: tuple[str, ...]) -> None:
    """Build and test what the channel lacks, and add it."""
    chosen = select_targets(settings, config)
    built = building.build(settings, config, chosen, packages)
    display.result(list({s.record.stem: s.record.to_json() for s in built.listed}.values()))
    everything = Channel(settings.channel).contents().records
    for target in dict.fromkeys(step.target.id for step in built.steps):
        own = built.records_of(target)
        specs = instructions.specs(own, everything)
        ready = f"{target} is ready ({lowest_level(own)}, mpiforge {project_version()})"
        display.say(f"\n{ready}. Install it with:")
        display.say(f"  {_own_install_line(settings, target, specs)}")
        display.say(f"or with conda. {instructions.CHANNEL_ORDER}")
        display.say(f"  {_conda_install_line(settings.channel, config.channels, specs)}")


@mpiforge.command()
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
def matrix(settings: Settings, config: Config, globs: tuple[str, ...]) -> int:
    """Build and test many targets, going on past failures, and end with a table.

    By default these are all targets for this kind of CPU.
    """
    named = globs or settings.targets
    chosen = select_targets(replace(settings, targets=named), config, ["*"])
    outcomes = list(build_each(settings, config, [t for t in chosen if named or t.is_native]))
    rows = [asdict(outcome) for outcome in outcomes]
    if not display.result(rows):
        display.table(rows)
    results = {outcome.result for outcome in outcomes}
    return int("failed" in results or results == {"unavailable"})


def _own_install_line(settings: Settings, target: str, specs: Sequence[str]) -> str:
    # Under pixi, this program is on no PATH of the user's.
    pixi = ["./pixiw", "run"] if os.environ.get("PIXI_PROJECT_NAME") == "mpiforge" else []
    same = [
        o for o in options.choosing_options(settings) if o.startswith(("--channel=", "--variants="))
    ]
    named = [f"--target={target}"] if settings.targets else []
    prefix = f"./{installing.DEFAULT_PREFIX}"
    return shlex.join([*pixi, "mpiforge", "install", prefix, *specs, *named, *same])


def _conda_install_line(channel: Path, others: Sequence[str], specs: Sequence[str]) -> str:
    path = os.path.relpath(channel)
    # conda takes a bare word for the name of a hosted channel.
    folder = str(channel.resolve()) if path.startswith(".") else f"./{path}"
    return instructions.conda_line([folder, *others], specs)


@mpiforge.command()
@click.argument(
    "prefix",
    type=options.UserPath(file_okay=False),
    default=installing.DEFAULT_PREFIX,
    required=False,
)
@options.packages_argument
def install(settings: Settings, config: Config, prefix: Path, packages: tuple[str, ...]) -> None:
    """Make or update an environment from the channel, without conda.

    PREFIX is its folder, ./env by default. It gets this machine's target, or those packages of the
    channel that are named. A PACKAGE may also be any of conda-forge's, and have a version.
    """
    done = installing.install(settings, config, prefix, packages)
    display.result(done.to_json())
    for record in done.ours:
        display.say(f"{record.package} {record.version} {record.build} ({record.level})")
    display.say(f"\n{done.prefix} is ready. Use it with:")
    display.say(f'  export PATH={shlex.quote(str(done.prefix / "bin"))}:"$PATH"')


@mpiforge.command()
@options.packages_argument
def test(settings: Settings, config: Config, packages: tuple[str, ...]) -> int:
    """Rerun the test sections of the packages in the channel."""
    chosen = select_targets(settings, config)
    check_can_build(settings, chosen)
    steps = queries.built_steps(resolve(settings, config, chosen, packages), packages)
    with open_workspace(settings, config) as workspace:
        results = [retest(step, workspace, Channel(settings.channel)) for step in steps]
    for result in results:
        if result.failure:
            display.error(result.failure)
            display.say("  Its level is now `built`, until `mpiforge test` passes.")
    rows = [result.to_json() for result in results]
    if not display.result(rows):
        display.table(rows, ("target", "package", "version", "passed", "level"))
    return int(any(result.failure for result in results))


@mpiforge.command()
@click.argument(
    "paths", nargs=-1, metavar="[FILE]...", type=options.UserPath(exists=True, dir_okay=False)
)
def audit(settings: Settings, config: Config, paths: tuple[Path, ...]) -> int:
    """Check wheels or conda packages against a target; by default, the channel's."""
    chosen, channel = select_targets(settings, config), Channel(settings.channel)
    subjects = [(path, target) for target in chosen for path in paths] or [
        (channel.path_of(step.record), step.target)
        for step in queries.built_steps(resolve(settings, config, chosen))
    ]
    findings = []
    for path, target in subjects:
        with progress.step(f"audit {path.name} for {target.id}"):
            # Not in /tmp, which is often memory on a board.
            found = auditing.audit(path, target, config, channel.urls(), settings.cache)
        for finding in found:
            display.say(f"  {finding}")
        findings += found
    display.result([asdict(finding) for finding in findings])
    display.say(f"Findings: {len(findings) or 'none'}.")
    return int(bool(findings))


@mpiforge.command()
@options.packages_argument
@options.output_option(
    "Also pack them into this tar archive, to unpack in another machine's cache.", dir_okay=False
)
def fetch(
    settings: Settings, config: Config, packages: tuple[str, ...], output: Path | None
) -> None:
    """Download and check the sources, without building."""
    if output:
        archives.stem(output)
    cache, chosen = settings.cache, select_targets(settings, config)
    resolution = resolve(settings, config, chosen, packages, "fetch")
    sources = {s.sha256: s for package in resolution.packages for s in package.sources}.values()
    if output:
        paths = (cached_path(s, cache) for s in sources if s.origin != "local")
        archives.write(output, {str(p.relative_to(cache)): p for p in paths})
    rows = [
        {
            "name": source.name,
            "version": source.version,
            "origin": source.origin,
            "sha256": source.sha256,
            "path": str(cached_path(source, cache)),
        }
        for source in sources
    ]
    if not display.result(rows):
        display.table(rows, ("name", "version", "origin", "path"))


@mpiforge.command()
@options.file_option("./build/variants/TARGET.yaml")
def render(settings: Settings, config: Config, output: Path | None) -> None:
    """Write a target's variant file, for building without mpiforge."""
    chosen = select_targets(settings, config)
    if output and len(chosen) > 1:
        raise InputError(
            f"{len(chosen)} targets do not fit in one file", "Name one, or leave out --output."
        )
    resolution = resolve(settings, config, chosen)
    rows = []
    for target in chosen:
        variant = queries.plain_variant(target, resolution, settings.cache)
        text = f"# The variant of {target.id}.\n{variant_text(variant)}"
        path = output or Path("build/variants", f"{target.id}.yaml")
        display.write(path, text)
        rows.append({"target": target.id, "path": str(path), "variant": variant})
    display.result(rows)


@mpiforge.command()
def lint(settings: Settings, config: Config) -> int:
    """Check the variant files, and render every recipe for every target."""
    findings = linting.lint(settings, config)
    display.result([asdict(finding) for finding in findings])
    for finding in findings:
        display.say(f"{finding.where}: {finding.problem}. {finding.remedy}")
    if not findings:
        display.say("The variant files and recipes are in order.")
    return int(bool(findings))
