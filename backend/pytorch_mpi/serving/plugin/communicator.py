"""vLLM's CUDA communicator, with our backend in the place of NCCL's library."""

import inspect
import os
from typing import Any

import vllm
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.parallel_state import set_custom_all_reduce
from vllm.logger import init_logger

from pytorch_mpi.serving.plugin.calls import Calls
from pytorch_mpi.torch.patches.groups import carries_cuda

TESTED = "0.32 and 0.36"
# Each of vLLM's other ways between GPUs needs NCCL, or memory that both can map.
_VARIABLES = {
    "VLLM_DISABLE_PYNCCL": "1",
    # This means torch.distributed, as against NVLink's copy engines.
    "VLLM_PP_TRANSPORT": "nccl",
    "VLLM_USE_NCCL_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
}
# vLLM calls these only for NCCL's symmetric memory, and to join another job.
_ONLY_NCCLS = (
    "register_comm_window",
    "register_comm_window_raw",
    "deregister_comm_window",
    "from_unique_id_bytes",
)

_logger = init_logger("vllm.pytorch_mpi")


class Communicator(CudaCommunicator):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse(_find_unknown_calls())
        os.environ.update(_VARIABLES)
        set_custom_all_reduce(False)
        super().__init__(*args, **kwargs)
        _refuse(_find_other_ways(self))
        if not carries_cuda(self.device_group):
            raise RuntimeError(
                "The mpi backend stands in for NCCL here, and cannot carry a group that vLLM makes "
                "outside torch.distributed. Leave out --enable-elastic-ep."
            )
        self.pynccl_comm = Calls(self.device_group, self.device)
        _logger.info("pytorch-mpi carries the calls of group %s.", self.unique_name)
        # A pipeline's stages send between two forward passes. All other groups call within one.
        if self.unique_name.partition(":")[0] != "pp":
            _keep_calls_out_of_graphs()


def _find_unknown_calls() -> list[str]:
    def parameters(owner: type, name: str) -> list[str] | None:
        method = getattr(owner, name, None)
        return list(inspect.signature(method).parameters) if method else None

    return [
        f"PyNcclCommunicator.{name}"
        for name, _ in inspect.getmembers(PyNcclCommunicator, inspect.isroutine)
        if not (name.startswith("_") or name in _ONLY_NCCLS)
        and parameters(PyNcclCommunicator, name) != parameters(Calls, name)
    ]


def _find_other_ways(made: CudaCommunicator) -> list[str]:
    """Also return ours, if it has no place."""
    active = [
        name
        for name, way in vars(made).items()
        if name.endswith("_comm") and way is not None and not getattr(way, "disabled", False)
    ]
    lacking = [] if "pynccl_comm" in vars(made) else ["pynccl_comm"]
    return [f"CudaCommunicator.{name}" for name in (*active, *lacking)]


def _refuse(differences: list[str]) -> None:
    """A call that went round us could return memory that nothing has filled."""
    if differences:
        raise RuntimeError(
            f"pytorch-mpi cannot stand in for NCCL in vLLM {vllm.__version__}, which differs from "
            f"the tested releases in {', '.join(differences)}. Upgrade pytorch-mpi, or install "
            f"one of those releases, which are {TESTED}."
        )


def _keep_calls_out_of_graphs() -> None:
    """The host runs our calls, so a CUDA graph cannot hold one, nor can a fused kernel."""
    if not (config := get_current_vllm_config_or_none()):
        return
    compilation = config.compilation_config
    compilation.pass_config.fuse_allreduce_rms = compilation.pass_config.fuse_gemm_comms = False
    if compilation.cudagraph_mode != CUDAGraphMode.NONE:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        _logger.info("pytorch-mpi turns CUDA graphs off, since each would hold a collective.")
