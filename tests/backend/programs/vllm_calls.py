"""Makes every call of vLLM's CUDA communicator on three ranks, and checks the values.

vLLM loads the plug-in and makes its groups as in a worker. Rank r's values are `of(r, ...)`.
"""

import inspect
import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from cuda_jobs import stall
from vllm.config import CUDAGraphMode, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.plugins import load_general_plugins

RANK, RANKS = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]), range(3)
AFTER, BEFORE = (RANK + 1) % 3, (RANK - 1) % 3
SIZES = [[2, 2, 2], [1, 4, 2], [3, 0, 1]]
TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64]


def of(rank, *shape, dtype=torch.float32):
    """Sums of these are exact in every type."""
    values = (torch.arange(math.prod(shape)) * (2 * rank + 1) + rank) % 61
    return values.view(shape).to(dtype)


def mine(*shape, dtype=torch.float32):
    return of(RANK, *shape, dtype=dtype).cuda()


def total(*shape, dtype=torch.float32):
    return sum(of(rank, *shape, dtype=dtype) for rank in RANKS)


def gathered(sizes, *shape):
    return torch.cat([of(rank, sizes[rank], *shape) for rank in RANKS])


def unfilled(*shape):
    return torch.full(shape, math.nan).cuda()


def check(found, expected):
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


def reductions(comm):
    for dtype in TYPES:
        given = mine(5, 7, dtype=dtype)
        check(comm.all_reduce(given), total(5, 7, dtype=dtype))
        check(given, of(RANK, 5, 7, dtype=dtype))
    check(comm.all_reduce(mine(5, 7).t()), total(5, 7).t())
    check(comm.all_reduce(mine(700, 576)), total(700, 576))
    for dim in (0, 1, -1):
        check(comm.reduce_scatter(mine(6, 9), dim), total(6, 9).chunk(3, dim)[RANK])
        check(comm.reduce_scatterv(mine(6, 9), dim), total(6, 9).chunk(3, dim)[RANK])
    for sizes in SIZES:
        given, expected = mine(sum(sizes), 3), total(sum(sizes), 3).split(sizes)[RANK]
        check(comm.reduce_scatterv(given, 0, sizes), expected)
        comm.reduce_scatterv_into_output(given, output := unfilled(sizes[RANK], 3), 0, sizes)
        check(output, expected)
        check(given, of(RANK, sum(sizes), 3))


def gathers(comm):
    for dim in (0, 1, -1):
        whole = torch.cat([of(rank, 2, 3, 4) for rank in RANKS], dim)
        check(comm.all_gather(mine(2, 3, 4), dim), whole)
        at_root = comm.gather(mine(2, 3, 4), 1, dim)
        assert (at_root is None) == (RANK != 1)
        if RANK == 1:
            check(at_root, whole)
    for sizes in SIZES:
        check(comm.all_gatherv(mine(sizes[RANK], 3), 0, sizes), gathered(sizes, 3))
        wide, flat = comm.all_gatherv([mine(sizes[RANK], 5), mine(sizes[RANK])], 0, sizes)
        check(wide, gathered(sizes, 5))
        check(flat, gathered(sizes))
    scales = mine(2, 4).view(torch.float8_e4m3fn)
    check(comm.all_gatherv(scales).view(torch.float32), gathered([2, 2, 2], 4))


def messages(comm):
    for root in RANKS:
        check(comm.broadcast(mine(4, 3), root), of(root, 4, 3))
    if RANK:
        check(comm.recv(torch.Size([4, 3]), torch.float32), of(BEFORE, 4, 3))
    comm.send(mine(4, 3))
    if not RANK:
        check(comm.recv(torch.Size([4, 3]), torch.float32), of(BEFORE, 4, 3))
    # As vLLM makes them, without a group. All receive first, and far more than a buffer holds.
    arrived = unfilled(1 << 19)
    ends = [(dist.irecv, arrived, BEFORE), (dist.isend, mine(1 << 19), AFTER)]
    comm.batch_isend_irecv([SimpleNamespace(op=op, tensor=t, group_peer=p) for op, t, p in ends])
    check(arrived, of(BEFORE, 1 << 19))
    if hasattr(comm, "all_to_all_single"):
        output = comm.all_to_all_single(mine(6, 2))
        check(output, torch.cat([of(rank, 6, 2).chunk(3)[RANK] for rank in RANKS]))


def experts(comm):
    rows = [2, 2, 2]
    states, weights, ids = comm.dispatch(mine(2, 8), mine(2, 3), mine(2, 4), True)
    for found, width in ((states, 8), (weights, 3), (ids, 4)):
        check(found, gathered(rows, width))
    states, logits = comm.dispatch_router_logits(mine(2, 8), mine(2, 5), True)
    check(states, gathered(rows, 8))
    check(logits, gathered(rows, 5))
    check(comm.combine(mine(6, 8), True), total(6, 8).chunk(3)[RANK])
    comm.combine_into_output(mine(6, 8), output := unfilled(2, 8), True)
    check(output, total(6, 8).chunk(3)[RANK])
    assert comm.allocate_combine_input((6, 8), torch.float32, comm.device, True) is None


def shortcuts(comm):
    """With None, vLLM takes the ordinary call."""
    assert comm.custom_all_gather(mine(2, 3)) is None
    assert comm.custom_reduce_scatter(mine(6, 3)) is None
    assert comm.get_symmetric_memory_buffer("role", (6, 3), torch.float32, comm.device) is None
    for pause, go_on in (
        (comm.suspend, comm.resume),
        (comm.checkpoint_prepare, comm.checkpoint_restore),
    ):
        pause()
        go_on()
        check(comm.all_reduce(mine(3)), total(3))


def past_the_communicator(calls):
    """Samplers and the balancer of experts call PyNcclCommunicator themselves."""
    most = torch.stack([of(rank, 9) for rank in RANKS]).amax(0)
    calls.all_reduce(mine(9), output := unfilled(9), dist.ReduceOp.MAX)
    check(output, most)
    calls.reduce(output := unfilled(9), given := mine(9), 2)
    check(given, of(RANK, 9))
    if RANK == 2:
        check(output, total(9))
    for sizes in SIZES:
        calls.scatter(output := unfilled(sizes[RANK], 2), mine(sum(sizes), 2), sizes, 1)
        check(output, of(1, sum(sizes), 2).split(sizes)[RANK])
    taken = [sizes[RANK] for sizes in SIZES]
    output = unfilled(sum(taken), 2)
    calls.all_to_all_single(output, mine(sum(SIZES[RANK]), 2), taken, SIZES[RANK])
    check(output, torch.cat([of(r, sum(SIZES[r]), 2).split(SIZES[r])[RANK] for r in RANKS]))

    # The values are ready only once that stream has done its work.
    side, late, arrived = torch.cuda.Stream(), unfilled(1 << 19), unfilled(1 << 19)
    values = mine(1 << 19)
    torch.cuda.synchronize()
    calls.bind_stream(side)
    with torch.cuda.stream(side):
        stall(0.3)
        late.copy_(values)
    calls.group_start()
    calls.recv(arrived, BEFORE, stream=side)
    calls.send(late, AFTER, stream=side)
    calls.group_end()
    summed = calls.all_reduce(late, stream=side)
    side.synchronize()
    check(arrived, of(BEFORE, 1 << 19))
    check(summed, total(1 << 19))
    with pytest.raises(AttributeError, match="needs NCCL's own library"):
        _ = calls.nccl


class Noting:
    """Notes which of a communicator's methods have been asked for."""

    def __init__(self, comm, asked):
        self._comm, self._asked = comm, asked

    def __getattr__(self, name):
        self._asked.add(name)
        return getattr(self._comm, name)


def start(tensor, stages):
    load_general_plugins()
    parallel = ParallelConfig(tensor_parallel_size=tensor, pipeline_parallel_size=stages, nnodes=3)
    parallel.master_port, parallel.node_rank = int(os.environ["MASTER_PORT"]), RANK
    config = VllmConfig()
    config.parallel_config = parallel
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(3, RANK, "env://", local_rank=0)
        parallel_state.initialize_model_parallel(tensor, stages)
    return config


def with_tensor_parallelism():
    config, asked = start(3, 1), set()
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    real = parallel_state.get_tp_group().device_communicator
    for calls in (reductions, gathers, messages, shortcuts):
        calls(Noting(real, asked))
    past_the_communicator(real.pynccl_comm)
    with set_current_vllm_config(config):
        # vLLM makes this group only for a model with experts.
        of_experts = parallel_state._EP = parallel_state.init_model_parallel_group(
            [list(RANKS)], 0, "nccl", group_name="ep", use_all2all=True
        )
        comm = Noting(of_experts.device_communicator, asked)
        experts(comm)
        if hasattr(comm, "retire_device_collectives"):
            # It is for kernels such as DeepEP's, which have a network of their own.
            with pytest.raises(ValueError, match="requires fault-tolerant all2all"):
                comm.retire_device_collectives()
    Noting(real, asked).destroy()
    public = {name for name, _ in inspect.getmembers(real, inspect.ismethod) if name[0] != "_"}
    return "unchecked:", *sorted(public - asked)


def as_a_pipeline():
    config = start(1, 3)
    group = parallel_state.get_pp_group()
    if RANK:
        check(group.recv_tensor_dict()["hidden"], of(BEFORE, 4, 8))
    if RANK < 2:
        group.send_tensor_dict({"hidden": mine(4, 8)})
    messages(group.device_communicator)
    # The last stage broadcasts its tokens a step before the others ask for them.
    sibling, tokens = group.make_sibling_device_group(), mine(1024, dtype=torch.int64)
    dist.broadcast(mine(1), 2, sibling)
    if RANK == 2:
        dist.broadcast(tokens, 2, sibling)
    group.barrier()
    if RANK < 2:
        dist.broadcast(tokens, 2, sibling)
    check(tokens, of(2, 1024, dtype=torch.int64))
    return "graphs:", config.compilation_config.cudagraph_mode.name


if __name__ == "__main__":
    os.write(1, " ".join(["@", *globals()[sys.argv[1]](), "\n"]).encode())
    dist.barrier()
