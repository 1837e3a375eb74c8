"""Random changes on both sides, with syncs between them, of which some are killed."""

import os
import random
import shutil
from pathlib import Path

import pytest
from sync_site import Site, contents

NAMES = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "c/d", "c/e", "f g", "h.py"]


def make_room(root, name):
    for part in [*reversed(Path(name).parents[:-1]), Path(name)]:
        path = root / part
        if path.is_symlink() or path.is_file():
            path.unlink()
    shutil.rmtree(root / name, ignore_errors=True)
    (root / name).parent.mkdir(parents=True, exist_ok=True)


def overlap(one, other):
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


class World:
    def __init__(self, site, seed):
        self.site, self.random = site, random.Random(seed)
        self.versions = []
        # What the host has written and still has, and what --overwrite has taken from it.
        self.own, self.taken = {}, set()
        # The launcher's files at each sync. A copy of one is not the host's alone.
        self.offered = set()

    def change(self, root):
        present, name = contents(root), self.random.choice(NAMES)
        # Deleting what a killed sync has left would be the user's own loss.
        visible = sorted(each for each in present if not each.startswith(".pytorch-mpi-"))
        old = self.random.choice(visible) if visible else None
        action = self.random.choice(
            ["write", "write", "edit", "restore", "link", "rename", "delete"]
        )
        text = f"{len(self.versions):06}"
        if action == "edit" and old and not (root / old).is_symlink():
            before = (root / old).stat()
            (root / old).write_text(text)
            os.utime(root / old, ns=(before.st_atime_ns, before.st_mtime_ns))
            self.versions.append((old, text))
        elif action in ("rename", "delete") and old:
            (root / old.partition("/")[0]).rename(self.site.top / "moved")
            make_room(root, name if action == "rename" else old.partition("/")[0])
            (self.site.top / "moved").rename(root / name if action == "rename" else self.trash())
        elif action == "link":
            make_room(root, name)
            (root / name).symlink_to(self.random.choice(["c", "a", "nowhere"]))
        else:
            if action == "restore" and self.versions:
                name, text = self.random.choice(self.versions)
            make_room(root, name)
            (root / name).write_text(text)
            os.utime(root / name, (self.random.choice([0, 10**9, 2 * 10**9 + 10**8]),) * 2)
            self.versions.append((name, text))
        if root == self.site.there:
            now = contents(root).items()
            self.own = dict((self.own.items() & now) | (now - present.items()))

    def trash(self):
        return self.site.top / f"trash-{self.random.random()}"

    def sync(self):
        site = self.site
        options = ["--overwrite"] * (self.random.random() < 0.2)
        ours = contents(site.work)
        self.offered |= ours.items()
        ending = self.random.choice(["finished", "finished", "host", "launcher"])
        if ending == "host":
            is_finished = site.lose_power(self.random.randrange(32), *options) == 0
        elif ending == "launcher":
            is_finished = site.attempt(*options, CUT_AFTER=self.random.randrange(14000))[0] == 0
        else:
            is_finished = bool(site.sync(*options))

        theirs = contents(site.there)
        gone = self.own.items() - theirs.items() - self.offered
        assert options or not gone
        self.taken |= gone
        self.own = dict(self.own.items() & theirs.items())
        if is_finished:
            aside = site.set_aside()
            assert self.taken <= aside
            assert theirs.items() - ours.items() <= self.own.items()
            for name, _ in ours.items() - theirs.items():
                # The host may also have made an empty folder of that name.
                is_blocked = any(overlap(name, own) for own in self.own)
                assert not options and (is_blocked or (site.there / name).is_dir()), name
            assert not list(site.there.glob(".pytorch-mpi-*"))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))]
)
def test_nothing_that_a_host_wrote_is_lost_and_all_else_is_equal(
    tmp_path, monkeypatch, capfd, seed
):
    site = Site(tmp_path, monkeypatch, capfd)
    world = World(site, seed)
    site.sync()
    for _ in range(20):
        for _ in range(world.random.randrange(1, 6)):
            world.change(world.random.choice([site.work, site.work, site.there]))
        world.sync()


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.full)])
def test_a_host_may_lose_power_at_any_step(tmp_path, monkeypatch, capfd, stride):
    site = Site(tmp_path, monkeypatch, capfd)
    for step in range(0, 200, stride):
        for name in ("replaced", "own", f"folder{step}/removed"):
            make_room(site.work, name)
            (site.work / name).write_text(f"before {step}")
        site.sync("--overwrite")
        (site.there / "own").write_text(f"own {step}")
        (site.work / "replaced").write_text(f"killed {step}")
        shutil.rmtree(site.work / f"folder{step}")
        status = site.lose_power(step, "--overwrite")

        # Whichever version the host has now must be known as one that was sent.
        (site.work / "replaced").write_text(f"after {step}")
        site.sync()
        theirs = contents(site.there)
        assert sorted(path.name for path in site.there.iterdir()) == ["own", "replaced"]
        assert theirs["replaced"] == f"after {step}"
        assert ("own", f"own {step}") in theirs.items() | site.set_aside()
        if status == 0:
            break
    assert step > 20 and status == 0
