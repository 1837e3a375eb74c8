"""A job that crosses a network."""

import os
import subprocess
import sys

import jobs
import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.slow
def test_collectives_and_the_store_work_over_tcp(tmp_path):
    path = f"{os.environ['PATH']}:/usr/sbin"
    probe = [*ISOLATED, "ip", "link", "add", "type", "veth"]
    refusal = subprocess.run(probe, env={"PATH": path}, capture_output=True, text=True)
    if refusal.returncode:
        pytest.skip(f"it needs iproute2 and user namespaces: {refusal.stderr}")

    source = """
        import socket, random_cases
        dist.init_process_group("mpi")
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, count=15, most_elements=500_000)
        tensor = torch.ones(1)
        gloo = dist.new_group(backend="gloo")
        dist.all_reduce(tensor, group=gloo)
        # Otherwise Gloo's thread can let go of the tensor while Python exits, and abort.
        dist.destroy_process_group(gloo)
        del gloo
        say(dist.get_rank(), socket.gethostname(), tensor.item())
    """
    script = jobs.write_script(tmp_path, source)
    mpirun = [*jobs.mpirun(3), "--host", "10.77.0.1:2,10.77.0.2:1"]
    command = [*ISOLATED, jobs.HERE / "two_hosts.sh", tmp_path, *mpirun, sys.executable, script]
    outcome = jobs.finish(jobs.start(command, PATH=path, PYTHONPATH=jobs.HERE)).succeeded()
    assert outcome.lines == ["0 first 3.0", "1 first 3.0", "2 second 3.0"]
