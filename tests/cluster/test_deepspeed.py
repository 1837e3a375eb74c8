"""DeepSpeed from our recipe, on two hosts."""

import json
import os
import re
import subprocess

import pytest
from testbed import HERE, succeeded
from training import losses, python

pytestmark = pytest.mark.full

MODEL = "distilbert/distilgpt2"
TOLERANCE = {"torch.float32": 1e-4, "torch.bfloat16": 0.03}


@pytest.fixture(scope="module")
def zero(testbed):
    """One job for all cases, since starting DeepSpeed takes longer than training."""
    hosts = testbed.write("two", "node1\nnode2\n")
    done = testbed.hosts[0].pytorch_mpi("run", "--hostfile", hosts, "zero_stages.py")
    return json.loads(succeeded(done).stdout.partition("\nresult ")[2].splitlines()[0])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_over_our_backend_follows_one_process(zero, stage, dtype):
    [run] = [run for run in zero["runs"] if (run["stage"], run["dtype"]) == (stage, dtype)]
    print(run["losses"], zero["expected"])
    assert run["backend"] == "pytorch_mpi._C"
    assert run["losses"] == pytest.approx(zero["expected"], rel=TOLERANCE[dtype])
    assert run["losses"][-1] < 0.7 * run["losses"][0]


@pytest.fixture
def model_cache(cluster):
    """The test hosts reach no hub, so this machine downloads for them."""
    folder = cluster.scratch / "hub"
    files = ["*.json", "merges.txt", "model.safetensors"]
    code = (
        f"import huggingface_hub as hub; hub.snapshot_download({MODEL!r}, allow_patterns={files})"
    )
    env = os.environ | {"HF_HUB_CACHE": str(folder)}
    subprocess.run([cluster.prefix / "bin/python", "-c", code], env=env, check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def test_the_example_fine_tunes_distilgpt2(cluster, node1, model_cache):
    text = "Purple boards in the cellar trade gradients until the kettle sings. " * 8
    for host in cluster.hosts:
        host.path("text.txt").write_text(text)
    hub = {"HF_HUB_CACHE": str(model_cache), "HF_HUB_OFFLINE": "1"}
    words = ["run", "--hostfile", cluster.write("two", "node1\nnode2\n")]
    words += ["-x", "HF_HUB_CACHE", "-x", "HF_HUB_OFFLINE", "finetune_deepspeed.py", "text.txt"]
    words += ["--zero-stage", "3", "--steps", "3", "--length", "16", "--batch-size", "1"]
    done = succeeded(node1.pytorch_mpi(*words, env=hub))
    assert "2 ranks over mpi" in done.stdout
    assert len(losses(done.stdout)) == 3

    compare = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokens = AutoTokenizer.from_pretrained("runs/deepspeed")({text!r}, return_tensors="pt").input_ids
for name in ({MODEL!r}, "runs/deepspeed"):
    model = AutoModelForCausalLM.from_pretrained(name)
    print(model(tokens[:, :16], labels=tokens[:, :16]).loss.item())
"""
    before, after = map(float, python(node1, "-c", compare, env=hub).split())
    print(f"{before=} {after=}")
    assert after < 0.9 * before


def test_the_guide_trains_like_one_process(cluster, node1):
    guide = (HERE.parents[1] / "docs/guides/libraries.md").read_text()
    source, command = re.search(r"(?s)(# zero.py\n.*?)```\n\n```sh\n(.*?)\n```", guide).groups()
    cluster.write("zero.py", source)
    done = succeeded(node1.pytorch_mpi(*command.split()[1:], env={"PYTORCH_MPI_LOG": "1"}))
    assert set(re.findall(r"pytorch-mpi rank (\d): all_reduce on cpu", done.stderr)) == {"0", "1"}
    one_process = """
import torch
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 1), torch.randn(16, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for _ in range(5):
    optimizer.zero_grad()
    (model(data) - data[:, :1]).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
torch.testing.assert_close(torch.load("zero.pt"), model.state_dict(), atol=1e-4, rtol=0)
"""
    python(node1, "-c", one_process)
