"""What the backend must get right with GPU tensors. Every rank runs each case.

Expected values are worked out on the CPU. A tensor gets its values only behind a kernel that is
still running when the call is made, so a missing wait gives a wrong result.
"""

import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

# Less than a piece, and several copies with a short last one.
_LENGTHS = (5, 700_001)
# Some tens of milliseconds.
_DELAY_CYCLES = 30_000_000
_LATE_PEER_SECONDS = 0.2
# Far past the 4 s after which Orin's driver may end a wait, and common when rank 0 saves a model.
_VERY_LATE_SECONDS = 10
# More than CUDA's launch queue holds.
_MANY_KERNELS = 3000


def _values(rank: int, length: int, part: int = 0) -> torch.Tensor:
    return (torch.arange(length) % 251 + 1000 * rank + 300 * part).float()


def _sum(length: int, part: int = 0) -> torch.Tensor:
    return torch.stack([_values(rank, length, part) for rank in _ranks()]).sum(0)


def _ranks() -> range:
    return range(dist.get_world_size())


def _late(*values: torch.Tensor) -> list[torch.Tensor]:
    sources = [each.cuda() for each in values]
    tensors = [torch.full_like(each, -1).cuda() for each in values]
    torch.cuda._sleep(_DELAY_CYCLES)
    return [tensor.copy_(source) for tensor, source in zip(tensors, sources, strict=True)]


def _expect(tensors: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for tensor, values in zip(tensors, expected, strict=True):
        if wrong := int((tensor.cpu() != values).sum()):
            raise ArithmeticError(f"{wrong} of {values.numel()} values are wrong")


def _with_room(
    inputs: list[torch.Tensor], length: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the inputs, and an output for each rank."""
    tensors = _late(*inputs, *(torch.zeros(length) for _ in _ranks()))
    return tensors[: len(inputs)], tensors[len(inputs) :]


def all_reduce(rank: int, length: int) -> None:
    tensors = _late(_values(rank, length))
    dist.all_reduce(tensors[0])
    _expect(tensors, [_sum(length)])


def reduce(rank: int, length: int) -> None:
    tensors = _late(_values(rank, length))
    dist.reduce(tensors[0], 0)
    _expect(tensors, [_values(rank, length) if rank else _sum(length)])


def broadcast(rank: int, length: int) -> None:
    tensors = _late(_values(rank, length))
    dist.broadcast(tensors[0], 0)
    _expect(tensors, [_values(0, length)])


def all_gather(rank: int, length: int) -> None:
    (own,), outputs = _with_room([_values(rank, length)], length)
    dist.all_gather(outputs, own)
    _expect(outputs, [_values(peer, length) for peer in _ranks()])


def gather(rank: int, length: int) -> None:
    (own,), outputs = _with_room([_values(rank, length)], length)
    dist.gather(own, None if rank else outputs, 0)
    if rank == 0:
        _expect(outputs, [_values(peer, length) for peer in _ranks()])


def scatter(rank: int, length: int) -> None:
    parts, outputs = _with_room([_values(rank, length, peer) for peer in _ranks()], length)
    dist.scatter(outputs[0], None if rank else parts, 0)
    _expect(outputs[:1], [_values(0, length, rank)])


def reduce_scatter(rank: int, length: int) -> None:
    parts, outputs = _with_room([_values(rank, length, peer) for peer in _ranks()], length)
    dist.reduce_scatter(outputs[0], parts)
    _expect(outputs[:1], [_sum(length, rank)])


def all_to_all(rank: int, length: int) -> None:
    parts, outputs = _with_room([_values(rank, length, peer) for peer in _ranks()], length)
    dist.all_to_all(outputs, parts)
    _expect(outputs, [_values(peer, length, rank) for peer in _ranks()])


def send_and_receive(rank: int, length: int) -> None:
    own, received = _late(_values(rank, length), torch.zeros(length))
    group, source = dist.group.WORLD, _ranks()[rank - 1]
    works = [group.recv([received], source, 0), group.send([own], (rank + 1) % len(_ranks()), 0)]
    for work in works:
        work.wait()
    _expect([received], [_values(source, length)])


def future_on_another_stream(rank: int, length: int) -> None:
    tensors = _late(_values(rank, length))
    future = dist.all_reduce(tensors[0], async_op=True).get_future()
    with torch.cuda.stream(torch.cuda.Stream()):
        _expect(future.wait(), [_sum(length)])


def input_that_is_freed(rank: int, length: int) -> None:
    (own,), outputs = _with_room([_values(rank, length)], length)
    other = torch.zeros(length).cuda()
    work = dist.all_gather(outputs, own, async_op=True)
    del own
    torch.empty_like(other).copy_(other)
    work.wait()
    _expect(outputs, [_values(peer, length) for peer in _ranks()])


def _while_waiting(
    action: Callable[[torch.Tensor], object], seconds: float = _LATE_PEER_SECONDS
) -> None:
    """Rank 0 does something that can wait for the whole GPU, before its peer has come."""
    rank, length = dist.get_rank(), _LENGTHS[-1]
    tensor, spare = _values(rank, length).cuda(), torch.zeros(8).cuda()
    dist.barrier()
    if rank:
        time.sleep(seconds)
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        action(spare)
        _expect([tensor], [_sum(length)])


def _reuse_memory() -> None:
    """The host runs ahead of a late peer, as in FSDP2, and must not need more memory for that."""
    rank, length = dist.get_rank(), 3 << 20
    own, reserved = _values(rank, length).cuda(), []
    dist.barrier()
    time.sleep(_LATE_PEER_SECONDS * bool(rank))
    for _ in range(8):
        dist.all_gather([torch.empty_like(own) for _ in _ranks()], own)
        reserved.append(torch.cuda.memory_reserved())
    if growth := reserved[-1] - reserved[0]:
        raise MemoryError(f"a loop of calls has taken {growth >> 20} MiB more than its first")


def _free_memory(_: torch.Tensor) -> None:
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


def _on_each_stream(case: Callable[[int, int], None]) -> None:
    for length in _LENGTHS:
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                case(dist.get_rank(), length)


_CALLS = (all_reduce, reduce, broadcast, all_gather, gather, scatter, reduce_scatter, all_to_all)
_ORDERS = (send_and_receive, future_on_another_stream, input_that_is_freed)
_HAZARDS: dict[str, Callable[[torch.Tensor], object]] = {
    "a kernel's first launch": torch.ceil,
    "pinning memory": lambda _: torch.empty(3 << 20, dtype=torch.uint8, pin_memory=True),
    "freeing memory": _free_memory,
    "item()": lambda spare: spare[0].item(),
    "a full launch queue": lambda spare: [spare.add_(1) for _ in range(_MANY_KERNELS)],
}

CASES: dict[str, Callable[[], None]] = {
    case.__name__.replace("_", " "): functools.partial(_on_each_stream, case)
    for case in (*_CALLS, *_ORDERS)
} | {
    f"{name} during a call": functools.partial(_while_waiting, action)
    for name, action in _HAZARDS.items()
}
# They can fail only where a stream waits.
CASES_OF_STREAMS: dict[str, Callable[[], None]] = {
    "memory that is reused": _reuse_memory,
    "a peer that is 10 s late": functools.partial(_while_waiting, torch.neg, _VERY_LATE_SECONDS),
}
