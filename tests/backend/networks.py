"""Runs jobs on the hosts of switch.sh."""

import os
import subprocess
import sys

import jobs
import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]


def run_behind_switch(folder, hosts, command, **variables):
    """Run a command on the first of so many hosts."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    probe = [*ISOLATED, "sh", "-c", "ip link add type veth && ip link add type bridge"]
    refusal = subprocess.run(probe, env={"PATH": path}, capture_output=True, text=True)
    if refusal.returncode:
        pytest.skip(f"it needs iproute2 and user namespaces: {refusal.stderr}")

    switch = [*ISOLATED, jobs.HERE / "switch.sh", folder, str(hosts)]
    # MPI takes each host to have cores of its own, and would spin on them.
    variables |= {"PATH": path, "OMPI_MCA_mpi_yield_when_idle": 1}
    variables.setdefault("PYTHONPATH", jobs.HERE)
    return jobs.finish(jobs.start([*switch, *command], **variables)).succeeded()


def run_on_hosts(folder, source, hosts, **variables):
    """`hosts` has a digit for each rank: the number of its host."""
    script = jobs.write_script(folder, source)
    (folder / "hosts").write_text("".join(f"10.77.0.{host}\n" for host in hosts))
    mpirun = ["mpirun", "--bind-to", "none", "--map-by", "seq", "--hostfile", folder / "hosts"]
    wrapper = [sys.executable, jobs.HERE / "on_cables.py"] * ("CABLES" in variables)
    command = [*mpirun, "-n", str(len(hosts)), *wrapper, sys.executable, script]
    return run_behind_switch(folder, max(hosts), command, **variables)
