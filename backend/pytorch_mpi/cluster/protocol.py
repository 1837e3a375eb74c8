"""How records travel, and the variables and sockets by which a job's processes find each other."""

import hashlib
import json
import os
import socket
import struct
from typing import Any

from pytorch_mpi.cluster.records import Record

# In every process of a job, with the job's id as its value.
JOB_VARIABLE = "PYTORCH_MPI_JOB"
# How many ranks each node is meant to run, in rank order, as in 2,1,2.
PLACEMENT_VARIABLE = "PYTORCH_MPI_PLACEMENT"
# The addresses of all links that carry MPI, or INFINIBAND, where one network does not say it all.
# RELAYED is among them if some hosts have no cable to each other.
LINKS_VARIABLE = "PYTORCH_MPI_LINKS"
INFINIBAND, RELAYED = "infiniband", "relayed"
# The subnets of the cables that join this rank's host to others, where no switch does.
CABLES_VARIABLE = "PYTORCH_MPI_CABLES"
# A rank's own address on the job's network.
ADDRESS_VARIABLE = "PYTORCH_MPI_ADDRESS"
# Set if ranks are to tell their agents where their time goes.
REPORT_VARIABLE = "PYTORCH_MPI_REPORT"
# Set if the program leaves its rank to a process that it starts, as vLLM does.
CHILD_IS_RANK_VARIABLE = "PYTORCH_MPI_CHILD_IS_RANK"
# What torchrun, mpirun and srun call the same things.
RANK_VARIABLES = (
    ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"),
    ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
    ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", ""),
)
# After a failure, mpirun gets this long to end the job by itself.
GRACE_SECONDS = 3.0
LOST_AFTER_SECONDS, LEAST_LOST_AFTER_SECONDS = 10, 3

# Tells our lines from whatever a shell's start-up files or a library prints.
_MARK = b"@pytorch-mpi "


def encode(message: object) -> bytes:
    """A record becomes a JSON object, with its class under the empty key."""
    text = json.dumps(message, default=lambda record: {"": type(record).__name__, **vars(record)})
    return b"%b%b\n" % (_MARK, text.encode())


def decode(line: bytes) -> Any:
    """Return None for a line that is not ours."""
    kinds = {kind.__name__: kind for kind in Record.__subclasses__()}

    def revive(fields: dict[str, Any]) -> object:
        return kinds[fields.pop("")](**fields) if "" in fields else fields

    try:
        return json.loads(line.partition(_MARK)[2], object_hook=revive)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def find_own_peer(connection: socket.socket) -> int | None:
    """Return the process at the other end, unless it is another user's."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    process, user, _ = struct.unpack("iII", credentials)
    return process if user == os.getuid() else None


def agent_socket(job: str) -> str:
    """It leaves no file. Anyone can list its name, and so that hides the id, which is its key."""
    return f"\0pytorch-mpi-{hashlib.sha256(os.fsencode(job)).hexdigest()[:16]}"


def stopping_socket(job: str) -> str:
    """The agent binds it once the job has been told to stop."""
    return f"{agent_socket(job)}-stopping"


def is_stopping(job: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(stopping_socket(job)) == 0
