"""transformers' Trainer resumes from its own checkpoints, on hosts that share no disk."""

import re

import environments
import pytest
from testbed import HOME, succeeded, wait_until
from training import python
from watching import Log, left_running

pytestmark = pytest.mark.full

MODEL = "distilbert/distilgpt2"
# The launcher is on another machine, node1.
RUN = ("run", "--hostfile=two", "--backend=mpi", "--share=runs", "-xPYTORCH_MPI_LOG=1")
# As the guide says for the CPU.
PLAIN = ("-xACCELERATE_TORCH_DEVICE=cpu", "plain_trainer.py")
# After the first checkpoint, and well before the second.
MIDWAY = r"'epoch': '0\.96'"


@pytest.fixture(autouse=True)
def two(cluster):
    cluster.write("two", "node2\nnode3\n")


def assert_same_adapters(host, first, second):
    compare = f"""
import torch, safetensors.torch as files
a, b = (files.load_file(f"runs/{{each}}/adapter_model.safetensors") for each in {first, second})
torch.testing.assert_close(a, b, rtol=0, atol=0)
assert all(weight.abs().sum() > 0 for weight in a.values())
"""
    python(host, "-c", compare)


def test_a_stop_and_a_lost_disk_change_no_weight(cluster, node1):
    unbroken = succeeded(node1.pytorch_mpi(*RUN, *PLAIN, "runs/unbroken"))
    assert set(re.findall(r"rank (\d): all_reduce on cpu", unbroken.stderr)) == {"0", "1"}

    log = Log(node1, *RUN, "--name=stopped", *PLAIN, "runs/stopped")
    log.await_line(MIDWAY)
    succeeded(node1.pytorch_mpi("stop", "stopped"))
    assert log.finish() == 143
    resumed = succeeded(node1.pytorch_mpi(*RUN, *PLAIN, "runs/stopped")).stdout
    assert resumed.count("resuming from runs/stopped/checkpoint-20\n") == 2
    assert_same_adapters(node1, "unbroken", "stopped")

    lost = cluster.hosts[1]
    log = Log(node1, *RUN, "--max-restarts=1", "--lost-after=3", *PLAIN, "runs/lost")
    log.await_line(MIDWAY)
    with cluster.cut_off(lost):
        log.await_line("node2 stopped answering")
        wait_until(lambda: not lost.mounts() and "--max-restarts" in "".join(left_running(cluster)))
        lost.as_root(f"cd {HOME}; rm -rf runs .cache .local")
    assert log.finish() == 0, log
    assert str(log).count("resuming from runs/lost/checkpoint-20\n") == 2
    assert_same_adapters(node1, "unbroken", "lost")


@pytest.fixture
def downloaded(cluster):
    environments.download_model(cluster, MODEL)
    yield
    for host in cluster.hosts:
        host.as_root(f"rm -rf {HOME}/.cache/huggingface")


def test_the_example_finds_a_synced_model_and_saves_when_it_is_stopped(cluster, node1, downloaded):
    text = "".join(f"Board {number} in the cellar trades gradients. " for number in range(60))
    succeeded(node1.run("sh", "-c", f"echo {text} >text.txt"))
    # The hub's address is one of the test hosts, where nothing answers.
    hub = {"HF_ENDPOINT": "http://node1:9"}
    words = ["sync", "--hostfile=two", "--overwrite", f"--model={MODEL}", "text.txt"]
    assert "distilgpt2 got " in succeeded(node1.pytorch_mpi(*words, env=hub)).stderr
    run = [*RUN, f"--env=HF_ENDPOINT={hub['HF_ENDPOINT']}", "finetune_lora.py", "text.txt"]
    run += ["--steps=40", "--length=16", "--batch-size=1"]
    # It finds the model also without the variable below, after the hub's retries.
    succeeded(node1.pytorch_mpi(*run, "--output=runs/unbroken"))
    run.insert(1, "-xHF_HUB_OFFLINE=1")

    log = Log(node1, *run)
    log.await_line("'loss'")
    succeeded(node1.pytorch_mpi("stop", "finetune_lora.py"))
    step = int(log.await_line(r"saved after step (\d+)")[1][1])
    assert (log.finish(), 10 <= step < 40) == (143, True)
    assert f"2 ranks, starting after step {step}\n" in succeeded(node1.pytorch_mpi(*run)).stdout
    assert_same_adapters(node1, "unbroken/adapter", "lora/adapter")
