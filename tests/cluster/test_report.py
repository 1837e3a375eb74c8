"""What `run --report` says of a job whose faults are known."""

import json
import re

import pytest
from testbed import succeeded

pytestmark = pytest.mark.alone

STEPS = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("mpi")
delay, elements, in_calls = float(sys.argv[1]), int(sys.argv[2]), 0
for _ in range(20):
    time.sleep(delay if dist.get_rank() == 1 else 0.01)
    values, start = torch.randn(elements).bfloat16().float(), time.monotonic()
    dist.all_reduce(values)
    in_calls += time.monotonic() - start
sys.stdout.write(f"@ {dist.get_rank()} {in_calls}\\n")
"""
# The names are those of a Jetson Orin.
HOT_BOARD = """
mount -t tmpfs tmpfs /sys/class/thermal; cd /sys/class/thermal; mkdir thermal_zone0 cooling_device0
echo 97500 >thermal_zone0/temp; echo cpufreq-cpu0 >cooling_device0/type
echo 4 >cooling_device0/cur_state
"""


def report_of(node1, *arguments):
    """Return it as data and as a table, and each rank's time in calls by its own clock."""
    words = ["--hostfile=hosts", "--report", "--report-json=report.json", "python", "-c", STEPS]
    done = succeeded(node1.pytorch_mpi("run", *words, *map(str, arguments)))
    print(done.stderr)
    clocked = [float(each) for _, each in sorted(re.findall(r"@ (\d) (\S+)", done.stdout))]
    return json.loads(node1.path("report.json").read_text()), done.stderr, clocked


def test_the_report_names_a_slow_rank_and_its_hot_board(cluster, node1):
    with cluster.hosts[1].changed(HOT_BOARD, "umount /sys/class/thermal"):
        report, table, clocked = report_of(node1, 0.2, 1000)
    assert [(each["rank"], each["host"]) for each in report["ranks"]] == [
        (rank, host.name) for rank, host in enumerate(cluster.hosts)
    ]
    first, slow, third = report["ranks"]
    assert report["slowest_rank"] == 1
    assert slow["computing_seconds"] > 4
    for rank, in_calls in zip(report["ranks"], clocked, strict=True):
        assert rank["waiting_seconds"] == pytest.approx(in_calls, rel=0.2, abs=0.5)
    assert slow["waiting_seconds"] < min(first["waiting_seconds"], third["waiting_seconds"])
    assert slow["highest_celsius"] == 97.5
    assert slow["throttled_seconds"] > 4
    assert re.match(r"The others waited for rank 1, on node2, .* Cool node2", report["advice"])
    assert re.search(r"(?m)^ +1 +node2 +\d\.\d s .* 98 C +\d+ s$", table)
    assert table.endswith(f"The slowest is rank 1.\n{report['advice']}\n")


def test_on_a_slow_switch_the_time_is_transferring_and_the_bytes_are_the_links(cluster, node1):
    with cluster.limited_to("100mbit"):
        report, _, clocked = report_of(node1, 0.01, 1 << 20)
        queue = cluster.on_switch("tc -s qdisc show dev lan2")
    on_link = int(re.search(r"Sent (\d+) bytes", queue)[1])
    assert report["slowest_rank"] is None
    assert re.match(r"Transfers took \d\d% of the time. Use a faster switch", report["advice"])
    for rank, in_calls in zip(report["ranks"], clocked, strict=True):
        assert rank["bytes"] == pytest.approx(20 * (4 << 20) * 4 / 3, rel=0.01)
        assert 0.85 * on_link < rank["compressed_bytes"] < min(on_link, 0.6 * rank["bytes"])
        assert 0.7 * on_link / 12.5e6 < rank["transferring_seconds"] < 1.05 * in_calls


TRAINING = """
import time, torch, torch.distributed as dist
dist.init_process_group("mpi")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for _ in range(10):
    optimizer.zero_grad()
    time.sleep(0.2)
    model(torch.randn(64, 1024)).square().mean().backward()
    optimizer.step()
"""


def test_the_report_advises_compressed_gradients_which_then_spare_the_link(cluster, node1):
    def run(*options):
        words = ["--hostfile=hosts", "--report-json=report.json", *options]
        with cluster.limited_to("100mbit"):
            done = succeeded(node1.pytorch_mpi("run", *words, "python", "-c", TRAINING))
            queue = cluster.on_switch("tc -s qdisc show dev lan2")
        report = json.loads(node1.path("report.json").read_text())
        return report, done.stderr, int(re.search(r"Sent (\d+) bytes", queue)[1])

    exact, _, on_link = run()
    assert exact["advice"].endswith("add `--gradients compressed`.")
    assert exact["step"]["bytes"] == pytest.approx((4 << 20) * 4 / 3, rel=0.01)
    assert exact["step"]["link"]["is_measured"]
    assert exact["step"]["link"]["mbit_per_s"] == pytest.approx(100, rel=0.3)
    compressed, said, now_on_link = run("--gradients=compressed")
    assert said.count("gradients are compressed 81.9 times") == 1
    assert compressed["step"]["bytes"] < exact["step"]["bytes"] / 50
    # The rest is DDP's first broadcast, and the measuring of the link.
    assert now_on_link < on_link / 4
