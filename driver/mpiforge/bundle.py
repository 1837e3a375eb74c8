"""Packs a target's packages and all that they need into a channel that works without a network."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpiforge import (
    archives,
    build,
    conda,
    indexes,
    instructions,
    packages,
    page,
    parcels,
    templating,
)
from mpiforge.errors import InputError
from mpiforge.indexes import Entry
from mpiforge.parcels import Parcel
from mpiforge.project import Project
from mpiforge.targets import Target

_INSTALLER = "micromamba"


@dataclass(frozen=True)
class Bundle:
    path: Path
    target: str
    packages: list[str]
    # To run in the folder that holds the archive: one to unpack it, then either of the others.
    commands: list[str]


def bundle(project: Project, archive: Path, extra: Sequence[str]) -> Bundle:
    """`extra` are specs for further packages."""
    top = archives.stem(archive)
    target = project.one_target()
    for spec in extra:
        conda.check_spec(spec)
    records = build.built_records(project, [target])
    ours = parcels.ours(project, records)
    with project.progress.step(f"solve {target.id}"):
        solution = _solve(project, target, [*(record.exact_spec for record in records), *extra])
    own_files = {record.file for record in records}
    packed = [*ours, *(_download(project, e) for e in solution if e["fn"] not in own_files)]

    members: dict[str, Path | bytes] = {parcel.name: parcel.path for parcel in packed}
    members |= {parcel.note_name: parcel.note for parcel in ours}
    for subdir in {"noarch", target.platform}:
        entries = {parcel.file: parcel.entry for parcel in packed if parcel.subdir == subdir}
        index = indexes.with_entries(indexes.parse(None, subdir, ""), entries)
        members[indexes.name_in(subdir)] = indexes.to_text(index).encode()

    wanted = [*instructions.specs(records, records), *extra]
    # Not --offline, with which conda reads no index that it has not cached, not even a folder's.
    conda_line = ["conda", "install", "--override-channels", "-c", f"./{top}", *wanted]
    shown = [parcel.record for parcel in ours if parcel.record and not parcel.record.selector]
    offer = instructions.Offer(target.id, shown, shlex.join(conda_line), [])
    members[page.NAME] = page.render([offer])
    commands = [shlex.join(["tar", "-xf", f"./{archive.name}"]), offer.conda]

    project.settings.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bundle-", dir=project.settings.cache) as scratch:
        if installer := _installer(project, target, Path(scratch)):
            cuda = target.cuda if target.gpu_archs else None
            script = templating.render("install.sh", target=target, specs=wanted, cuda=cuda)
            members |= {**installer, "install.sh": script.encode()}
            commands.append(shlex.join([f"./{top}/install.sh", "NEW_FOLDER"]))
        archives.write(archive, {f"{top}/{n}": m for n, m in members.items()}, project.progress)
    return Bundle(archive, target.id, [parcel.name for parcel in packed], commands)


def _solve(project: Project, target: Target, specs: Sequence[str]) -> list[Entry]:
    """Solve for the oldest machine of the target, which need not be like this one."""
    virtual = conda.pretended(target)
    if "glibc" in target.variant:
        virtual["__glibc"] = target.variant["glibc"]
    channels = [*project.channel.urls(), *project.variants.channels]
    found = conda.solve(specs, channels, target.platform, virtual, with_pip=True)
    return [conda.entry_of(record) for record in found]


def _download(project: Project, solved: Entry) -> Parcel:
    path, entry = packages.fetch(solved, project.settings.cache, project.progress)
    return Parcel(entry["subdir"], path.name, path, entry)


def _installer(project: Project, target: Target, scratch: Path) -> dict[str, Path]:
    """Return the files of a conda installer that needs nothing else, if the channels have one."""
    if not conda.search(_INSTALLER, project.variants.channels, target.platform):
        project.progress.warn(
            f"the channels have no {_INSTALLER} for {target.platform}, so the bundle gets no "
            "install.sh and needs conda"
        )
        return {}
    package = next(e for e in _solve(project, target, [_INSTALLER]) if e["name"] == _INSTALLER)
    conda.extract(_download(project, package).path, scratch)
    if not (program := scratch / "bin" / _INSTALLER).is_file():
        raise InputError(f"{package['url']} holds no bin/{_INSTALLER}", "Check the channels.")
    licences = (path for path in (scratch / "info/licenses").rglob("*") if path.is_file())
    return {
        f"installer/{_INSTALLER}": program,
        **{f"installer/{path.relative_to(scratch / 'info')}": path for path in licences},
    }
