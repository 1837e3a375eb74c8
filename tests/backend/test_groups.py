"""Subgroups, other backends beside MPI, the store, and time-outs."""

import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from paths import impatient_group
from torch.distributed.device_mesh import init_device_mesh

import pytorch_mpi.torch.world

pytestmark = pytest.mark.ranks(3)

SHORT = timedelta(milliseconds=500)
# PyTorch 2.6 joins Gloo's threads while it holds the GIL, which one needs to free a last tensor.
kept_from_gloos_threads = []


def sum_of_ranks(group=None):
    tensor = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(tensor, group=group)
    kept_from_gloos_threads.append(tensor)
    return tensor.item()


def restart(*arguments, **options):
    dist.destroy_process_group()
    dist.init_process_group(*arguments, **options)


def test_backend_is_called_mpi():
    assert dist.get_backend() == dist.get_backend(dist.new_group()) == dist.Backend.MPI == "mpi"
    assert dist.is_mpi_available()
    assert dist.is_backend_available("mpi")


def test_subgroup_without_rank_0():
    group = dist.new_group([1, 2])
    if dist.get_rank() != 0:
        assert (dist.get_rank(group), sum_of_ranks(group)) == (dist.get_rank() - 1, 110)


def test_local_synchronization_needs_only_the_members():
    if dist.get_rank() != 0:
        group = dist.new_group([1, 2], use_local_synchronization=True)
        assert (dist.get_backend(group), sum_of_ranks(group)) == ("mpi", 110)
    assert sum_of_ranks(dist.new_group()) == 111
    restart("mpi")  # PyTorch 2.14 now names groups differently on rank 0, which would hang Gloo.


def test_gloo_group_beside_mpi_needs_no_master_addr():
    group = dist.new_group(backend="gloo")
    assert (dist.get_backend(group), sum_of_ranks(group)) == ("gloo", 111)


def test_store_is_shared_and_listens_on_loopback_only():
    store = dist.distributed_c10d._get_default_store()
    store.set(f"key {dist.get_rank()}", f"from {dist.get_rank()}")
    assert store.get("key 2") == b"from 2"
    if dist.get_rank() == 0:
        links = {str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        listening = {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}
        port = pytorch_mpi.torch.world.join(SHORT)._store_port
        assert f"0100007F:{port:04X}" in listening


def test_device_mesh():
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("all", "alone"))
    assert sum_of_ranks(mesh.get_group("all")) == 111
    assert sum_of_ranks(mesh.get_group("alone")) == 10 ** dist.get_rank()


def test_groups_progress_independently():
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(300_000), torch.ones(300_000)]
    order = [0, 1] if dist.get_rank() == 0 else [1, 0]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert all(tensor.eq(3).all() for tensor in tensors)


def test_work_outlives_its_destroyed_group():
    group, tensor = dist.new_group(), torch.ones(300_000)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.destroy_process_group(group)
    del group
    work.wait()
    assert tensor.eq(3).all()


@pytest.mark.parametrize(
    "backend", ["mpi", "MPI", "cpu:mpi,cuda:mpi", "cpu:mpi,cuda:gloo", "cpu:gloo,cuda:mpi", None]
)
def test_default_group_can_be_made_again(backend):
    dist.distributed_c10d._get_default_store().set("left over", "1")
    restart(backend)
    assert sum_of_ranks() == sum_of_ranks(dist.new_group()) == 111
    assert not dist.distributed_c10d._get_default_store().check(["left over"])
    dist.barrier()
    restart("mpi")


def test_arguments_meant_for_other_backends_are_accepted(tmp_path):
    rank = dist.get_rank()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        restart("mpi", "env://", rank=rank, world_size=3)
        restart("mpi", store=dist.FileStore(str(tmp_path / "store"), 3), rank=rank, world_size=3)
    assert sum_of_ranks(dist.new_group(backend="gloo")) == 111
    assert (tmp_path / "store").stat().st_size > 0
    restart("mpi", device_id=torch.device("cpu"))
    assert sum_of_ranks() == 111
    with pytest.warns(UserWarning, match=f"MPI made this process rank {rank} of 3"):
        restart("mpi", rank=0, world_size=0)
    assert sum_of_ranks() == 111


@pytest.mark.parametrize(("shift", "size"), [(1, 3), (0, 4), (None, 2)])
def test_numbers_by_which_a_script_would_share_out_wrong_data_are_refused(shift, size):
    own = dist.get_rank()
    rank = -1 if shift is None else (own + shift) % 3
    with pytest.raises(RuntimeError, match=f"of {size}, but MPI made this process rank {own} of 3"):
        restart("mpi", rank=rank, world_size=size)
    dist.init_process_group("mpi")
    assert sum_of_ranks() == 111


def test_a_group_with_the_processes_of_another_job_is_refused():
    """Libraries for reinforcement learning make one in this way, to send weights to a server."""
    make = dist.distributed_c10d._new_process_group_helper
    with pytest.raises(RuntimeError, match=r"rank 0 of 5, but .* cannot connect different jobs"):
        make(5, 0, [], "nccl", dist.HashStore(), "weights", timeout=timedelta(seconds=60))


def test_mpi_group_under_a_gloo_default_group(tmp_path):
    rank = dist.get_rank()
    restart("gloo", f"file://{tmp_path}/same", rank=rank, world_size=3)
    assert sum_of_ranks(dist.new_group(backend="mpi")) == 111
    restart("gloo", f"file://{tmp_path}/shifted", rank=(rank + 1) % 3, world_size=3)
    with pytest.raises(RuntimeError, match=f"but rank {rank} of 3 for MPI"):
        dist.new_group(backend="mpi")
    dist.barrier()
    restart("mpi")


def test_timeout_names_the_collective_and_the_missing_rank():
    group = impatient_group()
    if dist.get_rank() != 1:
        started = time.monotonic()
        late = r"all_reduce failed on rank \d: timed out after 2 s waiting for rank 1\."
        with pytest.raises(dist.DistBackendError, match=late):
            dist.all_reduce(torch.ones(2), group=group)
        assert time.monotonic() - started >= 2
        with pytest.raises(RuntimeError, match="cannot run in this group, where an earlier call"):
            dist.barrier(group, async_op=True).get_future().wait()
    assert sum_of_ranks() == 111


@pytest.mark.parametrize("timeout", [timedelta(0), timedelta(days=400_000)], ids=str)
def test_timeouts_that_mean_never(timeout):
    group = dist.new_group(timeout=timeout)
    time.sleep(0.1 * dist.get_rank())
    assert dist.barrier(group, async_op=True).wait(timeout)


@pytest.mark.parametrize("way", ["set_timeout", "_set_pg_timeout"])
def test_timeout_can_be_changed(way):
    group = dist.new_group(timeout=timedelta(seconds=20))
    if way == "_set_pg_timeout":
        dist.distributed_c10d._set_pg_timeout(SHORT, group)
    elif hasattr(group, way):
        group.set_timeout(SHORT)
    else:
        pytest.skip("this PyTorch's groups have no set_timeout")
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.5 s"):
            dist.barrier(group)
    dist.barrier()


def test_sequence_number_counts_the_groups_collectives():
    group = dist.new_group()
    before = group._get_sequence_number_for_group()
    for _ in range(3):
        sum_of_ranks(group)
    sum_of_ranks()
    assert group._get_sequence_number_for_group() == before + 3


def test_receive_times_out_and_takes_no_later_message():
    group, tensor = impatient_group(), torch.zeros(1)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"recv from rank 2 with tag 5 .* timed out after 2"):
            dist.recv(torch.zeros(1), 2, group, tag=5)
    dist.barrier()
    if dist.get_rank() == 2:
        dist.send(torch.ones(1), 0, group, tag=5)
    if dist.get_rank() == 0:
        dist.recv(tensor, 2, group, tag=5)
        assert tensor.item() == 1


def test_monitored_barrier_names_every_missing_rank():
    group = dist.new_group()
    if torch.__version__ >= "2.14":
        dist.monitored_barrier(group, timedelta(seconds=60))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"after 0\.5 s waiting for ranks 1, 2"):
            group.monitored_barrier(SHORT)
    dist.barrier()


def test_abort_ends_a_wait():
    group = dist.new_group()
    if dist.get_rank() == 0:
        works = [dist.barrier(group, async_op=True), dist.irecv(torch.ones(1), 1, group)]
        dist.distributed_c10d._abort_process_group(group)
        assert group not in dist.distributed_c10d._world.pg_map
        for work in works:
            with pytest.raises(RuntimeError, match="was aborted"):
                work.wait()
    dist.barrier()
    if dist.get_rank() != 0:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("call", ["collective", "asynchronous", "receive"])
def test_a_long_wait_leaves_the_core_idle(call):
    rank, tensor = dist.get_rank(), torch.ones(1)
    dist.barrier()
    if rank == 0:
        time.sleep(1.5)
    wall, cpu = time.monotonic(), time.process_time()
    if call == "receive":
        for work in [dist.irecv(tensor, 0)] if rank else [dist.isend(tensor, r) for r in (1, 2)]:
            work.wait()
    elif work := dist.all_reduce(tensor, async_op=call == "asynchronous"):
        work.get_future().wait()
    if rank != 0:
        assert time.process_time() - cpu < 0.15 * (time.monotonic() - wall)
