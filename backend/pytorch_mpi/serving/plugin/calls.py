"""The calls of vLLM's PyNcclCommunicator, on a process group. Names and parameters are vLLM's.

Ranks count within the group. Like NCCL, these go by the tensors' sizes and not by their shapes.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Stream: TypeAlias = torch.Stream | None
_SUM = dist.ReduceOp.SUM


def _on(stream: Stream) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream


class Calls:
    available, disabled = True, False
    # vLLM compares it before it uses a feature of later releases.
    nccl_version = 0

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self.device = group, device
        self.rank, self.world_size = group.rank(), group.size()
        self._depth = 0
        self._deferred: list[tuple[Any, Stream]] = []

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This model or option needs NCCL's own library, for its {name!r}, and the mpi backend "
            "stands in for NCCL here. Split the model as a pipeline, or leave that option out."
        )

    def all_reduce(
        self,
        in_tensor: Tensor,
        out_tensor: Tensor | None = None,
        op: Any = _SUM,
        stream: Stream = None,
    ) -> Tensor:
        with _on(stream):
            if out_tensor is None:
                out_tensor = in_tensor.clone()
            else:
                out_tensor.copy_(in_tensor.reshape(out_tensor.shape))
            dist.all_reduce(out_tensor, op, self._group)
        return out_tensor

    def all_gather(
        self, output_tensor: Tensor, input_tensor: Tensor, stream: Stream = None
    ) -> None:
        with _on(stream):
            self._group._allgather_base(output_tensor.view(-1), input_tensor.reshape(-1)).wait()

    def all_gatherv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: list[int], stream: Stream = None
    ) -> None:
        with _on(stream):
            dist.all_gather(list(output_tensor.split(sizes)), input_tensor, self._group)

    def reduce_scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, op: Any = _SUM, stream: Stream = None
    ) -> None:
        sizes = [output_tensor.numel()] * self.world_size
        with _on(stream):
            self.reduce_scatterv(output_tensor.view(-1), input_tensor.reshape(-1), sizes, op)

    def reduce_scatterv(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        sizes: list[int],
        op: Any = _SUM,
        stream: Stream = None,
    ) -> None:
        with _on(stream):
            dist.reduce_scatter(output_tensor, list(input_tensor.split(sizes)), op, self._group)

    def reduce(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        root: int,
        op: Any = _SUM,
        stream: Stream = None,
    ) -> None:
        with _on(stream):
            result = input_tensor.clone()
            dist.reduce(result, op=op, group=self._group, group_dst=root)
            if self.rank == root:
                output_tensor.copy_(result.view(output_tensor.shape))

    def scatter(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        sizes: list[int],
        root: int = 0,
        stream: Stream = None,
    ) -> None:
        received = [sizes[self.rank] * (rank == root) for rank in range(self.world_size)]
        if self.rank != root:
            input_tensor, sizes = output_tensor[:0], [0] * self.world_size
        self.all_to_all_single(output_tensor, input_tensor, received, sizes, stream)

    def all_to_all_single(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        stream: Stream = None,
    ) -> None:
        # With NCCL, a buffer may have rows to spare.
        received = output_tensor[: sum(output_split_sizes)]
        sent = input_tensor[: sum(input_split_sizes)]
        with _on(stream):
            dist.all_to_all_single(
                received, sent, output_split_sizes, input_split_sizes, self._group
            )

    def broadcast(self, tensor: Tensor, src: int, stream: Stream = None) -> None:
        with _on(stream):
            dist.broadcast(tensor, group=self._group, group_src=src)

    def send(self, tensor: Tensor, dst: int, stream: Stream = None) -> None:
        self.batch_isend_irecv([self._describe(dist.isend, tensor, dst)], stream)

    def recv(self, tensor: Tensor, src: int, stream: Stream = None) -> None:
        self.batch_isend_irecv([self._describe(dist.irecv, tensor, src)], stream)

    def batch_isend_irecv(self, p2p_ops: Sequence[Any], stream: Stream = None) -> None:
        self.group_start()
        # vLLM makes some of these without a group.
        own = (self._describe(each.op, each.tensor, each.group_peer) for each in p2p_ops)
        self._deferred += [(each, stream) for each in own]
        self.group_end()

    def group_start(self) -> None:
        """Sends and receives then start together. Collectives have one order, and need not wait."""
        self._depth += 1

    def group_end(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        deferred, self._deferred = self._deferred, []
        started = []
        for stream in dict.fromkeys(stream for _, stream in deferred):
            with _on(stream):
                batch = [each for each, own in deferred if own is stream]
                started += [(work, stream) for work in dist.batch_isend_irecv(batch)]
        for work, stream in started:
            with _on(stream):
                work.wait()

    def bind_stream(self, stream: Stream) -> None:
        """Our calls may come from any stream."""

    def suspend(self) -> None:
        """We keep no memory of the GPU's between calls."""

    def resume(self) -> None:
        """See `suspend`."""

    def destroy(self) -> None:
        """vLLM destroys the process group itself."""

    def _describe(self, call: object, tensor: Tensor, peer: int) -> Any:
        return dist.P2POp(call, tensor, group=self._group, group_peer=peer)
