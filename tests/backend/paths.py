"""Lets ranks of one machine take the paths that they would take between machines."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

# A job's variables.
PATHS = {
    "shared memory": {},
    "tcp": {"PYTORCH_MPI_SHARED_MEMORY": 0, "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"},
}


def on_each_path(count):
    """Run the test's body on every rank of a job of each kind."""
    marks = {name: pytest.mark.ranks(count, **variables) for name, variables in PATHS.items()}
    return pytest.mark.parametrize(
        "path", [pytest.param(name, marks=marks[name]) for name in marks]
    )


def group_as_between_machines(ranks=None):
    """Return a new group without shared memory, in which MPI carries every piece."""
    with mock.patch.dict(os.environ, PYTORCH_MPI_SHARED_MEMORY="0"):
        return dist.new_group(ranks)


def group_named(backend, **options):
    """Return a new group of ours, for which the program names that backend."""
    with mock.patch.dict(os.environ, PYTORCH_MPI_REPLACES="nccl,gloo"):
        return dist.new_group(backend=backend, **options)


def impatient_group(ranks=None):
    """Return a group that times out quickly, however long the ranks take to get here."""
    dist.barrier()
    return dist.new_group(ranks, timeout=timedelta(seconds=2))
