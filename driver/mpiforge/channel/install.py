"""Makes or updates an environment from the channel, for a machine that has no conda."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpiforge import progress
from mpiforge.base import conda, files
from mpiforge.channel import instructions
from mpiforge.channel.local import Channel
from mpiforge.channel.records import Record, listed
from mpiforge.config import Config, Target
from mpiforge.errors import InputError
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.machine.selection import select_target
from mpiforge.settings import Settings

DEFAULT_PREFIX = Path("env")


@dataclass(frozen=True)
class Environment:
    prefix: Path
    # The records of those of its packages that came from the channel.
    ours: list[Record]

    def to_json(self) -> dict[str, object]:
        return {"prefix": str(self.prefix), "packages": [record.to_json() for record in self.ours]}


def install(settings: Settings, config: Config, prefix: Path, asked: Sequence[str]) -> Environment:
    """Our packages move to their latest builds. All else stays, and changes only if it must."""
    for spec in asked:
        conda.check_spec(spec)
    channel = Channel(settings.channel)
    records = channel.contents().records
    if not records or not channel.is_indexed():
        state = "has a damaged package or index" if records else "holds no packages"
        raise InputError(
            f"{channel.root} {state}", "Run `mpiforge build` first, or pass --channel."
        )
    our_names = {record.package for record in records}
    _check_prefix(prefix, our_names)
    prefix = prefix.resolve()
    target = _choose_target(settings, config, records)
    wanted, limits = _specs(target, records, asked)
    with files.locked(
        settings.cache / "install.lock", f"waiting for another install into {prefix}"
    ):
        before = conda.installed(prefix)
        # The channel decides which build of ours is next, whatever was asked for earlier.
        kept = {n: n if n in our_names else s for n, s in conda.requests(before).items()}
        specs = kept | wanted
        with progress.step(f"solve {target.id}"):
            solution = conda.solve(
                list(specs.values()),
                [*channel.urls(), *config.channels],
                target.platform,
                virtual_packages_for(target),
                constraints=limits,
                with_pip=True,
                preferred=[p for p in before if p.name.normalized not in {*our_names, *wanted}],
            )
        old, new = conda.python_series(before), conda.python_series(solution)
        if old and new and old != new and "python" not in wanted:
            raise InputError(
                f"{prefix} has Python {old}, and these packages need {new}",
                f"Name a new folder. Or add python={new}, and install pip's packages again.",
            )
        chosen = {package.file_name for package in solution}
        ours = [r for r in records if r.file in chosen and r.subdir in (target.platform, "noarch")]
        for record in ours:
            channel.verify(record)
        with progress.step(f"install {len(solution)} packages"):
            # conda knows an environment by this file, and so does a run after an interrupted one.
            (prefix / "conda-meta").mkdir(parents=True, exist_ok=True)
            (prefix / "conda-meta/history").touch()
            conda.install(solution, prefix, target.platform)
            conda.note_requests(prefix, specs)
    return Environment(prefix, instructions.in_order(ours))


def _check_prefix(prefix: Path, our_names: set[str]) -> None:
    is_environment = (prefix / "conda-meta").is_dir()
    if not is_environment and str(prefix).partition("=")[0].lower() in our_names:
        raise InputError(
            f"{prefix} is a package, and the environment's folder comes first",
            f"Run `mpiforge install ./{DEFAULT_PREFIX} {prefix}`, or give the folder's full path.",
        )
    if not is_environment and any(prefix.glob("*")):
        raise InputError(
            f"{prefix} holds other files, and is not a conda environment",
            "Name a new or empty folder. For a venv that has PyTorch, use `mpiforge export wheel`.",
        )
    if prefix.resolve() == Path(sys.prefix).resolve():
        raise InputError(f"mpiforge itself runs from {prefix}", "Name another folder.")


def _choose_target(settings: Settings, config: Config, records: Sequence[Record]) -> Target:
    """Without --target, the channel's only target for this kind of machine is as good."""
    target = select_target(settings, config)
    if not target.is_native:
        raise InputError(
            f"{target.id} does not run on this machine",
            "Copy the channel to that one and install there, or make a `mpiforge bundle`.",
        )
    built = {record.target for record in records}
    fitting = [name for name in built if name.startswith(f"{target.system}-")]
    if settings.targets or target.id in built or len(fitting) != 1:
        return target
    return next((other for other in config.targets if other.id in fitting), target)


def _specs(
    target: Target, records: Sequence[Record], asked: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the specs to install, by name, and the constraints that keep to the target's builds.

    A package of ours that is named with a version is the user's own choice, and lifts those.
    """
    specs = {conda.spec_name(spec): spec for spec in asked}
    named = specs.keys() & {record.package for record in listed(records)}
    bare = {name for name in named if specs[name].lower() == name}
    # A record names only the first target that it was built for.
    shared = [
        replace(r, target=target.id) if r.configuration.items() <= target.variant.items() else r
        for r in records
    ]
    own = instructions.latest(target.id, shared if named else records)
    built = {record.package for record in listed(own)}
    if bare - built or not (named or built):
        what = f"no {' or '.join(sorted(bare - built))}" if named else "nothing"
        raise InputError(
            f"the channel holds {what} for {target.id}",
            f"It has packages for {', '.join(sorted({record.target for record in records}))}.",
            "Run `mpiforge build` first, or pass --target.",
        )
    for record in own:
        if record.package in bare:
            specs[record.package] = record.exact_spec
        elif record.metapackage or not (named or record.optional):
            specs.setdefault(record.package, record.exact_spec)
    return specs, [r.exact_spec for r in listed(own)] if bare == named else []
