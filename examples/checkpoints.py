"""What the examples use to save, resume and stop.

`save` and `load_newest` need no shared folder: every host keeps a whole copy, and a job resumes
from the newest that any of its hosts has. `find_newest` is for checkpoints of which each rank
writes a part. To start afresh, name another --output folder.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist


def local_rank() -> int:
    """As `pytorch-mpi run`, mpirun and srun give it."""
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
    return int(next(filter(None, map(os.getenv, names)), 0))


def save(path: Path, state: dict) -> None:
    """Replace the file in one step, so that a crash leaves the earlier checkpoint whole."""
    if local_rank() != 0:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The hosts may share this folder after all.
    partial = path.with_suffix(f".partial{dist.get_rank()}")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_newest(path: Path, age_keys: tuple[str, ...]) -> dict | None:
    """Every rank gets the checkpoint whose values under these keys are the highest."""
    own = torch.load(path, map_location="cpu", mmap=True) if path.exists() else None
    ages = [None] * dist.get_world_size()
    dist.all_gather_object(ages, [own.get(key, 0) for key in age_keys] if own else [])
    parcel = [own]
    dist.broadcast_object_list(parcel, src=ages.index(max(ages)))
    return parcel[0]


def find_newest(folder: Path, pattern: str) -> tuple[int, Path | None]:
    """Return the step and the folder of the last checkpoint, which every rank must see.

    The pattern matches a file that is written last, in a folder whose name ends in -STEP.
    """
    found = {int(last.parent.name.rpartition("-")[2]): last.parent for last in folder.glob(pattern)}
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, max(found, default=0))
    if min(steps) != max(steps):
        if dist.get_rank() == 0:
            print(
                f"The hosts have different checkpoints in {folder}. Run `pytorch-mpi collect "
                f"{folder}`, and then add `--share {folder}` or run `pytorch-mpi sync {folder}`.",
                file=sys.stderr,
            )
        dist.barrier()
        sys.exit(1)
    return steps[0], found.get(steps[0])


class StopRequest:
    """SIGTERM, Ctrl-C or Slurm's warning. The handler only takes a note, in mid-step."""

    def __init__(self) -> None:
        self._number = self._agreed = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self._number = number

    def has_come(self) -> bool:
        """Ranks get the signal at different moments, and must stop after the same step."""
        anyones = torch.tensor(self._number)
        dist.all_reduce(anyones, dist.ReduceOp.MAX)
        self._agreed = int(anyones)
        return bool(self._agreed)

    def exit(self) -> NoReturn:
        """Not with status 0, since the training is unfinished. No host is still saving by then."""
        dist.barrier()
        sys.exit(128 + self._agreed)
