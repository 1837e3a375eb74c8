"""Changes a host's files, in an order that loses nothing wherever it is cut off.

New files arrive in a *stage*, a hidden folder on the file system that they are for, and are then
renamed into place. What has their place is first renamed into the stage, so nothing is ever written
over. It is deleted only after it has been read there, and found to be what sync had sent. A stage
that an interrupted sync has left is emptied by the next one, which preserves all that was taken.
"""

import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pytorch_mpi.sync import rsync, survey
from pytorch_mpi.sync.files import BYTECODE, MARK_PREFIX, OWN_PREFIX, parent_of
from pytorch_mpi.sync.plan import Fate, Plan
from pytorch_mpi.sync.shell import Shell, each, words
from pytorch_mpi.sync.survey import Seen

_WEEK_SECONDS = 7 * 24 * 3600
# Beyond this, it is faster to flush the whole file system.
_MOST_FILES_FLUSHED = 100
_FUNCTIONS = r"""
home_store=$HOME/.local/state/pytorch-mpi
store_in() { printf %s "$(realpath "$1")/.pytorch-mpi-set-aside-$(id -u)"; }
# set_aside STAGE FATE KIND. Files stay on their disk, since they might not fit on another.
set_aside() {
  [ -d "$1/$2" ] || return 0
  store=$(store_in "$1/../..")
  disk=$(stat -c %d "$1")
  if [ "$disk" = "$(stat -Lc %d "$HOME")" ]; then store=$home_store
  elif [ "$disk" != "$(stat -c %d "$1/../..")" ] ||
    ! { mkdir -p "$store" 2>/dev/null && [ -O "$store" ]; }; then store=$(store_in "$1/.."); fi
  mkdir -p "$store/$3" && chmod 700 "$store" && place=$(mktemp -d "$store/$3/$now-XXXXXX") &&
    mv -T "$1/$2" "$place" && printf '%s\0' "$place"
}
clear_stage() {
  rm -rf "$1/new"
  set_aside "$1" preserved set-aside && set_aside "$1" removed set-aside &&
    set_aside "$1" replaced set-aside && rm -rf "$1"
}
"""


class SetAside(NamedTuple):
    paths: list[str]
    # The folder on the host that now holds them, under their absolute paths.
    place: str
    is_for_a_week: bool


class Stages:
    def __init__(self, shell: Shell, host_name: str) -> None:
        self._shell = shell
        # Another host may be at work in the same folder.
        self._prefix = f"{OWN_PREFIX}stage-{host_name}-"
        self._name = self._prefix + secrets.token_hex(4)
        self._mounts: set[str] = set()
        self._made: set[str] = set()
        self._staged: dict[str, str] = {}

    def tidy(self, found: Iterable[str], mounts: set[str]) -> list[str]:
        """Clear what earlier syncs have left. Return the places of what they had taken away."""
        self._mounts = mounts
        left = [path for path in found if parent_of(path) in mounts and self.is_litter(path)]
        places = (shlex.quote(mount + up) for mount in mounts for up in ("", "/.."))
        stores = " ".join(f'"$(store_in {place})"/removed' for place in places)
        # A week must have passed by both clocks, since either may be wrong.
        said = self._shell.run(
            f"""
            for stage in {words(left)}; do
              if [ -d "$stage" ]; then clear_stage "$stage"; else rm -f "$stage"; fi
            done
            for store in "$home_store"/removed {stores}; do
              [ -O "$store" ] || continue
              for old in "$store"/*; do
                [ "${{old##*/}}" \\< {_date(-_WEEK_SECONDS)} ] || continue
                find "$old" -maxdepth 0 -mtime +6 -exec rm -rf {{}} + || :
              done
            done
            """,
            lasting=f"{_FUNCTIONS}now={_date(0)}",
        )
        return said.split("\0")[:-1]

    def is_litter(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        return name[:-8] == self._prefix or name.startswith(MARK_PREFIX)

    def fill(
        self, paths: Iterable[str], program: Callable[[], str], progress: Callable[[int], None]
    ) -> None:
        """Send those that are not in a stage yet."""
        lacking = (path for path in paths if path not in self._staged)
        for mount, group in _grouped(lacking, self._mount_of).items():
            target = f"{self._make(mount)}/new"
            rsync.send(self._shell, program(), mount, sorted(group), target, progress)
            self._staged |= {path: target + path[len(mount) :] for path in group}

    def read(self, paths: Collection[str]) -> dict[str, Seen]:
        """Say what has arrived for those paths."""
        staged = [self._staged[path] for path in paths]
        seen = survey.scan(self._shell, staged, "-maxdepth 0") if staged else {}
        seen = survey.read(self._shell, seen)
        return {path: seen[self._staged[path]] for path in paths if self._staged[path] in seen}

    def apply(
        self, plan: Plan, bytecode: Collection[str], found: Mapping[str, Seen]
    ) -> list[SetAside]:
        for mount in set(map(self._mount_of, plan.take_away)):
            self._make(mount)
        self._shell.run("\n".join(self._script(plan, bytecode)))
        done = []
        groups = _grouped(plan.take_away, lambda p: f"{plan.take_away[p]} {self._mount_of(p)}")
        for group in groups.values():
            fate, stage = plan.take_away[group[0]], self._stage(self._mount_of(group[0]))
            is_ours = fate != "preserved" and self._are_unchanged(f"{stage}/{fate}", group, found)
            if is_ours and fate == "replaced":
                self._shell.run(f"rm -rf {shlex.quote(stage)}/replaced")
                continue
            kind = "removed" if is_ours else "set-aside"
            place = self._shell.run(f"set_aside {shlex.quote(stage)} {fate} {kind}")
            done.append(SetAside(sorted(group), place.rstrip("\0"), is_ours))
        return done

    def clear(self) -> None:
        if self._made:
            self._shell.run("clear_stages")

    def _script(self, plan: Plan, bytecode: Collection[str]) -> Iterator[str]:
        # After a loss of power, a file in its place must not be empty.
        if len(plan.send) > _MOST_FILES_FLUSHED:
            yield each(self._made, "sync -f")
        elif plan.send:
            staged = words(self._staged[path] for path in plan.send)
            yield f"find {staged} -maxdepth 0 -type f -exec sync {{}} +"
        for mode, paths in _grouped(plan.modes, lambda path: f"{plan.modes[path]:o}").items():
            yield each(paths, f"chmod {mode}")
        yield from self._take_away({p: f for p, f in plan.take_away.items() if p not in plan.send})
        yield each((f"{folder}/{BYTECODE}" for folder in plan.emptied), "rm -rf")
        yield each(plan.emptied, "rmdir --ignore-fail-on-non-empty")
        # A new folder is moved as a whole.
        topmost = (path for path in plan.send if parent_of(path) not in plan.send)
        for folder, paths in _grouped(topmost, parent_of).items():
            yield from self._take_away({p: plan.take_away[p] for p in paths if p in plan.take_away})
            yield _move([self._staged[path] for path in paths], folder)
        loose = (path for path in bytecode if parent_of(parent_of(path)) not in plan.send)
        for folder, paths in _grouped(loose, parent_of).items():
            moving = _move([self._staged[path] for path in paths], folder)
            yield f"mkdir -p {shlex.quote(folder)} && {moving} || :"

    def _take_away(self, fates: Mapping[str, Fate]) -> Iterator[str]:
        def holding(path: str) -> str:
            return f"{self._stage(self._mount_of(path))}/{fates[path]}{parent_of(path)}"

        for folder, paths in _grouped(fates, holding).items():
            yield f"mkdir -p {shlex.quote(folder)}"
            yield _move(paths, folder)

    def _are_unchanged(self, holding: str, paths: list[str], found: Mapping[str, Seen]) -> bool:
        """The host may have written one between the last look and its move."""
        held = survey.scan(self._shell, [holding + path for path in paths], "-maxdepth 0")
        digests = {p: seen.digest for p, seen in survey.read(self._shell, held).items()}
        return digests == {holding + path: found[path].digest for path in paths}

    def _make(self, mount: str) -> str:
        if (stage := self._stage(mount)) not in self._made:
            self._made.add(stage)
            clearing = f'for stage in {words(self._made)}; do clear_stage "$stage"; done'
            self._shell.run(
                f"mkdir -m 700 {shlex.quote(stage)}; mkdir {shlex.quote(stage)}/new",
                lasting=f"clear_stages() {{ {clearing}; }}; "
                "trap 'trap : PIPE; clear_stages >/dev/null 2>&1' EXIT",
            )
        return stage

    def _stage(self, mount: str) -> str:
        return f"{mount}/{self._name}"

    def _mount_of(self, path: str) -> str:
        while (path := parent_of(path)) not in self._mounts:
            assert path
        return path


def drop_bytecode(shell: Shell, paths: Iterable[str], found: Mapping[str, Seen]) -> None:
    """Python knows a source by its size and the second of its last change, which is not enough."""
    patterns = [
        shlex.quote(f"{folder}/{BYTECODE}/{name[:-3]}.") + "*.pyc"
        for folder, _, name in (path.rpartition("/") for path in paths if path.endswith(".py"))
        if f"{folder}/{BYTECODE}" in found
    ]
    if patterns:
        shell.run(f"printf '%s\\0' {' '.join(patterns)} | xargs -0 rm -f || :")


def _move(paths: list[str], folder: str) -> str:
    command = f"mv --no-clobber -t {shlex.quote(folder)}"
    return each(paths, command) if len(paths) > 20 else f"{command} {words(paths)}"


def _grouped(paths: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return groups


def _date(seconds_from_now: int) -> str:
    return time.strftime("%Y-%m-%dT%H.%M.%SZ", time.gmtime(time.time() + seconds_from_now))
