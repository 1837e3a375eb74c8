"""A job that crosses a network."""

import os
import statistics
import subprocess
import sys

import jobs
import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]
ISOLATED += ["--pid", "--fork", "--kill-child", "--mount-proc"]

pytestmark = pytest.mark.slow


def run_on_two_hosts(folder, source, slots, **variables):
    path = f"{os.environ['PATH']}:/usr/sbin"
    probe = [*ISOLATED, "ip", "link", "add", "type", "veth"]
    refusal = subprocess.run(probe, env={"PATH": path}, capture_output=True, text=True)
    if refusal.returncode:
        pytest.skip(f"it needs iproute2 and user namespaces: {refusal.stderr}")

    script = jobs.write_script(folder, source)
    mpirun = [*jobs.mpirun(sum(slots)), "--host", "10.77.0.1:{},10.77.0.2:{}".format(*slots)]
    command = [*ISOLATED, jobs.HERE / "two_hosts.sh", folder, *mpirun, sys.executable, script]
    return jobs.finish(
        jobs.start(command, PATH=path, PYTHONPATH=jobs.HERE, **variables)
    ).succeeded()


def test_collectives_and_the_store_work_over_tcp(tmp_path):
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
    outcome = run_on_two_hosts(tmp_path, source, slots=(2, 1))
    assert outcome.lines == ["0 first 3.0", "1 first 3.0", "2 second 3.0"]


def test_an_all_reduce_uses_both_directions_of_a_link_at_once(tmp_path):
    """If they took turns, it would need twice the time in which its bytes cross one of them."""
    source = """
        dist.init_process_group("mpi")
        tensor = torch.empty(1 << 20)
        for _ in range(9):
            tensor.uniform_()
            dist.barrier()
            start = time.monotonic()
            dist.all_reduce(tensor)
            say(time.monotonic() - start)
    """
    rate = 200_000_000
    qdisc = f"tbf rate {rate}bit burst 32kb latency 50ms"
    outcome = run_on_two_hosts(tmp_path, source, slots=(1, 1), QDISC=qdisc)
    one_way = 32 * (1 << 20) / rate
    assert 0.7 * one_way < statistics.median(map(float, outcome.lines)) < 1.4 * one_way
