"""What the launcher, the agents and the ranks must agree on."""

import json
import os
import socket
import struct
from collections.abc import Mapping
from typing import Any

# Raise it whenever an agent of the last release would miss or misread a request.
VERSION = 1

# In every process of a job, with the job's id as its value.
JOB_VARIABLE = "PYTORCH_MPI_JOB"
# How many ranks each node is meant to run, in rank order, as in 2,1,2.
PLACEMENT_VARIABLE = "PYTORCH_MPI_PLACEMENT"
# The addresses of all links that carry MPI, or INFINIBAND, where one network does not say it all.
LINKS_VARIABLE = "PYTORCH_MPI_LINKS"
INFINIBAND = "infiniband"
# A rank's own address on the job's network.
ADDRESS_VARIABLE = "PYTORCH_MPI_ADDRESS"
# Set if ranks are to tell their agents where their time goes.
REPORT_VARIABLE = "PYTORCH_MPI_REPORT"
# After a failure, mpirun gets this long to end the job by itself.
GRACE_SECONDS = 3.0

# Tells our lines from whatever a shell's start-up files or a library prints.
_MARK = "@pytorch-mpi "

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return f"{_MARK}{json.dumps(message)}\n".encode()


def decode(line: bytes) -> Message | None:
    try:
        message: Message = json.loads(line.partition(_MARK.encode())[2])
    except ValueError:
        return None
    return message


def pack_variables(variables: Mapping[str, str]) -> list[list[str]]:
    """Each character stands for one byte, so that the hosts' locales change no value."""
    return [[os.fsencode(each).decode("latin-1") for each in pair] for pair in variables.items()]


def unpack_variables(packed: list[list[str]]) -> dict[bytes, bytes]:
    return {name.encode("latin-1"): value.encode("latin-1") for name, value in packed}


def find_own_peer(connection: socket.socket) -> int | None:
    """Return the process at the other end, unless it is another user's."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    process, user, _ = struct.unpack("iII", credentials)
    return process if user == os.getuid() else None


def agent_socket(job: str) -> str:
    """An abstract address, which needs no disk and leaves no file."""
    return f"\0pytorch-mpi-{job}"


def stopping_socket(job: str) -> str:
    """The agent binds it once the job has been told to stop."""
    return f"{agent_socket(job)}-stopping"
