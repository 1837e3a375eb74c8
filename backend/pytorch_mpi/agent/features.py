"""Asks this machine's Open MPI and UCX for what not every build has."""

import os
import subprocess
from pathlib import Path

from pytorch_mpi import mpirun
from pytorch_mpi.agent.calls import remote

# Our recipe adds this setting to Open MPI.
SAME_SUBNET_SETTING = "reachable_weighted_same_subnet_only"
OUR_BUILD, RDMA = "ours", "rdma"

_QUESTIONS = {
    OUR_BUILD: ("ompi_info --parsable --level 9 --param reachable weighted", SAME_SUBNET_SETTING),
    # UCX lists the settings of the plug-ins that load. That for RDMA needs a recent rdma-core.
    RDMA: ("ucx_info -c", "ROCE_LOCAL_SUBNET"),
}


@remote
def has(feature: str) -> bool:
    command, sign = _QUESTIONS[feature]
    conflicting = mpirun.find_conflicting_variables()
    variables = {name: value for name, value in os.environ.items() if name not in conflicting}
    if path := mpirun.find_path():
        variables["PATH"] = str(Path(path).parent)
    try:
        answer = subprocess.run(command.split(), env=variables, capture_output=True, timeout=8)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return sign.encode() in answer.stdout
