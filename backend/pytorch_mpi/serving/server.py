"""The program of each rank. It runs one node of vLLM, whose worker becomes the rank for MPI."""

import json
import os
import signal
import socket
import sys
import threading
import time
from multiprocessing import resource_tracker

from pytorch_mpi.agent import machine
from pytorch_mpi.agent.ranks.server_address import Address
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Event
from pytorch_mpi.torch import agent_link

# The address and each rank's arguments, as JSON. Other users could read a key on a command line.
ARGUMENTS_VARIABLE = "PYTORCH_MPI_VLLM_ARGUMENTS"
_POLLING_SECONDS = 0.5


def main() -> None:
    address, arguments = json.loads(os.environ.pop(ARGUMENTS_VARIABLE))
    rank, size = agent_link.rank_and_size()
    # Without it, vLLM takes the address of the default route, which may be the Wi-Fi's.
    os.environ["VLLM_HOST_IP"] = os.environ[protocol.ADDRESS_VARIABLE]
    _keep_own_gpu()
    _start_resource_tracker()
    if rank == 0:
        Address(*address).claim().detach()
        threading.Thread(target=_tell_when_ready, args=[Address(*address)], daemon=True).start()
    model, *options = arguments[rank]
    sys.argv = ["vllm", "serve", model, *_place_in_job(rank, size), *options]
    try:
        from vllm.entrypoints.cli.main import main as vllm

        vllm()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as ending:
        if ending.code:
            raise
    # vLLM reports success also when it has shut down because a worker died.
    if not protocol.is_stopping(os.environ[protocol.JOB_VARIABLE]):
        sys.exit(f"pytorch-mpi: error: vLLM has ended on {socket.gethostname()}, unasked")


def _place_in_job(rank: int, size: int) -> list[str]:
    if size == 1:
        return []
    return [
        f"--nnodes={size}",
        f"--node-rank={rank}",
        f"--master-addr={os.environ['MASTER_ADDR']}",
        f"--master-port={os.environ['MASTER_PORT']}",
        *["--headless"] * (rank > 0),
    ]


def _keep_own_gpu() -> None:
    """Each node of vLLM takes the first that it sees."""
    if (count := machine.count_gpus()) > 1:
        visible = machine.list_visible_gpus()
        index = int(os.environ["LOCAL_RANK"]) % count
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index] if visible else str(index)


def _start_resource_tracker() -> None:
    """Outside our process group and without the job's mark, so that it is not killed with us.

    It then removes vLLM's shared memory, of which each restart would otherwise leave more behind.
    """
    group, job = os.getpgrp(), os.environ.pop(protocol.JOB_VARIABLE)
    os.setpgid(0, 0)
    resource_tracker.ensure_running()
    os.setpgid(0, group)
    os.environ[protocol.JOB_VARIABLE] = job


def _tell_when_ready(address: Address) -> None:
    while not address.answers():
        time.sleep(_POLLING_SECONDS)
    agent_link.send(Event("ready"))
