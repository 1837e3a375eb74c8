"""Packs a target's packages and all that they need into a channel that works without a network."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpiforge import progress
from mpiforge.base import archives, conda, templating
from mpiforge.channel import Channel, Entry, instructions, repodata
from mpiforge.channel.records import listed
from mpiforge.config import Config, Target
from mpiforge.errors import InputError
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.machine.selection import select_target
from mpiforge.planning.packages import EVERY
from mpiforge.planning.queries import built_records
from mpiforge.planning.resolve import resolve
from mpiforge.publishing import artifacts, page
from mpiforge.publishing.artifacts import Artifact
from mpiforge.settings import Settings

_INSTALLER = "micromamba"


@dataclass(frozen=True)
class Bundle:
    path: Path
    target: str
    packages: list[str]
    # To run in the folder that holds the archive: one to unpack it, then either of the others.
    commands: list[str]


def bundle(settings: Settings, config: Config, archive: Path, extra: Sequence[str]) -> Bundle:
    """`extra` are specs for further packages."""
    top = archives.stem(archive)
    target = select_target(settings, config)
    for spec in extra:
        conda.check_spec(spec)
    records = built_records(resolve(settings, config, [target], [EVERY]))
    channel = Channel(settings.channel)
    ours = artifacts.ours(channel, records)
    channels = [*channel.urls(), *config.channels]
    with progress.step(f"solve {target.id}"):
        solution = _solve(target, channels, [*(record.exact_spec for record in records), *extra])
    own_files = {record.file for record in records}
    others = (entry for entry in solution if entry["fn"] not in own_files)
    packed = [*ours, *(artifacts.downloaded(entry, settings.cache) for entry in others)]

    members: dict[str, Path | bytes] = {artifact.name: artifact.path for artifact in packed}
    members |= {artifact.note_name: artifact.note for artifact in ours}
    for subdir in {"noarch", target.platform}:
        entries = {
            artifact.file: artifact.entry for artifact in packed if artifact.subdir == subdir
        }
        index = repodata.with_entries(repodata.parse(None, subdir, ""), entries)
        members[repodata.name_in(subdir)] = repodata.to_text(index).encode()

    wanted = [*instructions.specs(records, records), *extra]
    # Not --offline, with which conda reads no index that it has not cached, not even a folder's.
    conda_line = ["conda", "install", "--override-channels", "-c", f"./{top}", *wanted]
    described = listed(artifact.record for artifact in ours if artifact.record)
    with_conda = instructions.InstallInstructions(target.id, described, shlex.join(conda_line), [])
    members[page.NAME] = page.render([with_conda])
    commands = [shlex.join(["tar", "-xf", f"./{archive.name}"]), with_conda.conda]

    settings.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bundle-", dir=settings.cache) as scratch:
        if conda.search(_INSTALLER, config.channels, target.platform):
            found = next(
                e for e in _solve(target, channels, [_INSTALLER]) if e["name"] == _INSTALLER
            )
            installer = _installer(artifacts.downloaded(found, settings.cache), Path(scratch))
            cuda = target.cuda if target.gpu_archs else None
            script = templating.render("install.sh", target=target, specs=wanted, cuda=cuda)
            members |= {**installer, "install.sh": script.encode()}
            commands.append(shlex.join([f"./{top}/install.sh", "NEW_FOLDER"]))
        else:
            progress.warn(
                f"the channels have no {_INSTALLER} for {target.platform}, so the bundle gets no "
                "install.sh and needs conda"
            )
        archives.write(archive, {f"{top}/{n}": m for n, m in members.items()})
    return Bundle(archive, target.id, [artifact.name for artifact in packed], commands)


def _solve(target: Target, channels: Sequence[str], specs: Sequence[str]) -> list[Entry]:
    """Solve for the oldest machine of the target, which need not be like this one."""
    virtual = virtual_packages_for(target)
    if "glibc" in target.variant:
        virtual["__glibc"] = target.variant["glibc"]
    found = conda.solve(specs, channels, target.platform, virtual, with_pip=True)
    return [conda.entry_of(record) for record in found]


def _installer(package: Artifact, scratch: Path) -> dict[str, Path]:
    """Return the files of a conda installer that needs nothing else."""
    conda.extract(package.path, scratch)
    if not (program := scratch / "bin" / _INSTALLER).is_file():
        raise InputError(f"{package.name} holds no bin/{_INSTALLER}", "Check the channels.")
    licences = (path for path in (scratch / "info/licenses").rglob("*") if path.is_file())
    return {
        f"installer/{_INSTALLER}": program,
        **{f"installer/{path.relative_to(scratch / 'info')}": path for path in licences},
    }
