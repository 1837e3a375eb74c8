"""`pixi run bench-serving`: how fast vLLM decodes on three hosts, beside Gloo. Use a quiet machine.

It is written as a test for the sake of the test hosts, and pytest collects it only by name.
"""

import statistics
import time

import vllm_servers
from testbed import succeeded

SUBNET, DELAY_MICROSECONDS, RATE = "10.78.0", 500, "1gbit"
TOKENS, PAIRS = 32, 5
BACKENDS = {8000: "nccl,gloo", 8001: "none"}


def tokens_a_second(host, port):
    """Without the prompt and the request's own cost, which an answer of one token has too."""
    # The other server's processes spin for a second after its last request.
    time.sleep(1.5)
    first, whole = (vllm_servers.seconds_for(host, count, port) for count in (1, 1 + TOKENS))
    return TOKENS / (whole - first)


def compare(host, split):
    logs = []
    for port, replaces in BACKENDS.items():
        options = ["--hostfile=hosts", f"--network={SUBNET}.0/24", f"--port={port}", split]
        options.append(f"--name=on{port}")
        logs.append(vllm_servers.start(host, *options, PYTORCH_MPI_REPLACES=replaces))
        vllm_servers.await_ready(logs[-1])
    assert ['the mpi backend carries "gloo"' in str(log) for log in logs] == [True, False]
    _, *pairs = ([tokens_a_second(host, port) for port in BACKENDS] for _ in range(1 + PAIRS))
    for port in BACKENDS:
        succeeded(host.pytorch_mpi("stop", f"on{port}"))
    ours, gloo = map(statistics.median, zip(*pairs, strict=True))
    ratios = [one / other for one, other in pairs]
    return (
        f"{split}: {ours:.1f} tokens/s, and {gloo:.1f} on Gloo; {statistics.median(ratios):.2f} "
        f"times as fast, from {min(ratios):.2f} to {max(ratios):.2f}"
    )


def test_decoding(boards):
    with boards.delayed_network(SUBNET, DELAY_MICROSECONDS, RATE):
        for split in ("--tensor-parallel-size=3", "--pipeline-parallel-size=3"):
            print(compare(boards.hosts[0], split))
