"""Changes a host's files, in an order that loses nothing wherever it is cut off.

New files arrive in a *stage*, a hidden folder on the file system that they are for, and are then
renamed into place. What has their place is first renamed into the stage, so nothing is ever written
over. It is deleted only after it has been read there, and found to be what sync had sent. A stage
that an interrupted sync has left is emptied by the next one, which preserves all that was taken.
What had arrived is kept beside what is set aside, and the next copy goes on from it.
"""

import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pytorch_mpi.agent.files.manifest import BYTECODE, MARK_PREFIX, OWN_PREFIX
from pytorch_mpi.errors import CommandError
from pytorch_mpi.sync import rsync, survey
from pytorch_mpi.sync.files import parent_of, parents_within
from pytorch_mpi.sync.plan import Fate, Plan
from pytorch_mpi.sync.shell import MAKE_ROOM, DiskIsFull, Shell, each, words
from pytorch_mpi.sync.survey import Seen

_WEEK_SECONDS = 7 * 24 * 3600
# Beyond this, it is faster to flush the whole file system.
_MOST_FILES_FLUSHED = 100
_FUNCTIONS = r"""
home_store=$HOME/.local/state/pytorch-mpi
store_in() { printf %s "$(realpath "$1")/.pytorch-mpi-set-aside-$(id -u)"; }
# choose_store STAGE. Files stay on their disk, since they might not fit on another.
choose_store() {
  store=$(store_in "$1/../..")
  disk=$(stat -c %d "$1")
  if [ "$disk" = "$(stat -Lc %d "$HOME")" ]; then store=$home_store
  elif [ "$disk" != "$(stat -c %d "$1/../..")" ] ||
    ! { mkdir -p "$store" 2>/dev/null && [ -O "$store" ]; }; then store=$(store_in "$1/.."); fi
}
# set_aside STAGE FATE KIND
set_aside() {
  [ -d "$1/$2" ] || return 0
  choose_store "$1"
  mkdir -p "$store/$3" && chmod 700 "$store" && place=$(mktemp -d "$store/$3/$now-XXXXXX") &&
    mv -T "$1/$2" "$place" && printf '%s\0' "$place"
}
partial_of() { printf 'partial/%.16s' "$(printf %s "$(uname -n) ${1%/*}" | b2sum)"; }
keep_partial() {
  [ -n "$(find "$1/new" -type f -size +1M -print -quit 2>/dev/null)" ] || return 0
  choose_store "$1"
  partial=$store/$(partial_of "$1")
  mkdir -p "$store/partial" && chmod 700 "$store" && rm -rf "$partial" &&
    mv -T "$1/new" "$partial" && touch "$partial"
}
# rsync writes into these files, so none may be another's too.
take_partial() {
  for store in "$home_store" "$(store_in "$1/../..")" "$(store_in "$1/..")"; do
    [ -O "$store" ] && [ -d "$store/partial" ] || continue
    mv -T "$store/$(partial_of "$1")" "$1/new" 2>/dev/null || continue
    chmod -R u+w "$1/new" && find "$1/new" ! -type d \( ! -type f -o -links +1 \) -delete
    echo taken && break
  done
}
clear_stage() {
  keep_partial "$1" || :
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
        stores = " ".join(f'"$(store_in {place})"' for place in places)
        # A week must have passed by both clocks, since either may be wrong.
        said = self._shell.run(
            f"""
            for stage in {words(left)}; do
              if [ -d "$stage" ]; then clear_stage "$stage"; else rm -f "$stage"; fi
            done
            for store in "$home_store" {stores}; do
              [ -O "$store" ] || continue
              find "$store"/partial/* -maxdepth 0 -mtime +6 -exec rm -rf {{}} + 2>/dev/null || :
              for old in "$store"/removed/*; do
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
        self, sizes: Mapping[str, int], program: Callable[[], str], progress: Callable[[int], None]
    ) -> None:
        """Send those paths that are not in a stage yet."""
        lacking = (path for path in sizes if path not in self._staged)
        for mount, group in _grouped(lacking, self._mount_of).items():
            is_new = self._stage(mount) not in self._made
            target = f"{self._make(mount)}/new"
            staged = {path: target + path[len(mount) :] for path in group}
            arrived = self._resume(target, set(staged.values())) if is_new else {}
            self._require_room(
                target, sum(max(0, sizes[path] - arrived.get(staged[path], 0)) for path in group)
            )
            try:
                rsync.send(self._shell, program(), mount, sorted(group), target, progress)
            except DiskIsFull:
                self._shell.run(f"rm -rf {shlex.quote(target)} || :")
                raise
            self._staged |= staged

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
            self._shell.run(f"rm -rf {words(f'{each}/new' for each in self._made)}; clear_stages")

    def _resume(self, target: str, wanted: set[str]) -> dict[str, int]:
        """Return the sizes of those that an interrupted sync has sent, in part or whole."""
        if not self._shell.run(f"take_partial {shlex.quote(parent_of(target))}"):
            return {}
        found = survey.scan(self._shell, [target], "-mindepth 1")
        needed = wanted.union(*(parents_within(path, target) for path in wanted))
        # A new folder is moved into place with all that it holds.
        self._shell.run(each(found.keys() - needed, "rm -rf"))
        return {path: seen.size for path, seen in found.items()}

    def _require_room(self, target: str, needed: int) -> None:
        said = self._shell.run(f"stat -fc '%a %S %b' {shlex.quote(target)}")
        blocks, block_size, total = map(int, said.split())
        # Some file systems give no size.
        if total and needed > (free := blocks * block_size):
            raise CommandError(
                f"its disk is full (the files need {needed / 1e6:,.1f} MB, and "
                f"{free / 1e6:,.1f} MB are free)",
                MAKE_ROOM,
            )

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
