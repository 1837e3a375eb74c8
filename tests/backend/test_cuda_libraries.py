"""The scripts of docs/guides/libraries.md on two hosts, or on two workers that share a GPU."""

import importlib.util
import re
import shlex
import sys

import cuda_jobs
import guides
import jobs
import pytest
import torch
from networks import run_behind_switch
from test_workers import free_port

pytestmark = [
    *cuda_jobs.marks,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="the libraries are missing"),
    pytest.mark.parametrize("wait", cuda_jobs.WAITS),
    pytest.mark.parametrize(
        "where", ["one_machine" if torch.cuda.is_available() else "across_hosts"]
    ),
]


def run_guide(folder, wait, where, name, *arguments):
    """Return the output of one process and of the job. Each has a folder of its own."""
    script = folder / name
    script.write_text(guides.find(name)[0])
    # Lightning imports it, and the machine's may be for another MPI than the kit's.
    (folder / "mpi4py.py").write_text("raise ImportError")
    for way in ("alone", "job"):
        (folder / way).mkdir(exist_ok=True)
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_REPLACES="nccl", PYTORCH_MPI_LOG=1)
    variables |= {"HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": 0, "TRITON_CACHE_DIR": folder}
    python = jobs.torchrun(1) if name == "zero.py" else [sys.executable]  # DeepSpeed wants a rank.
    command = ["env", "-C", folder / "alone", *python, script, *arguments]
    alone = jobs.finish(jobs.start(command, **variables)).succeeded()

    # Each worker has a torchrun of its own, so that both have the local rank 0.
    address = "10.77.0.1" if where == "across_hosts" else "127.0.0.1"
    torchrun = ["env", "-C", folder / "job", sys.executable, "-m", "torch.distributed.run"]
    torchrun += ["--nnodes=2", f"--master-addr={address}", f"--master-port={free_port()}"]
    first, second = (
        shlex.join(map(str, [*torchrun, f"--node-rank={rank}", script, *arguments]))
        for rank in (0, 1)
    )
    if where == "across_hosts":
        second = shlex.join([f"{folder}/remote-shell", "10.77.0.2", second])
    both = ["sh", "-c", f"{second} >&2 & {first} && wait $!"]
    variables |= cuda_jobs.LATE
    if where == "across_hosts":
        job = run_behind_switch(folder, 2, both, RATE="1gbit", **variables)
        assert "between 2 machines" in job.stderr
    else:
        job = jobs.finish(jobs.start(both, **variables)).succeeded()
    for rank in (0, 1):
        call = re.search(rf"pytorch-mpi rank {rank}: all_reduce on cuda:0: .*", job.stderr)
        assert ("the stream waits" in call.group()) == (wait == "stream")
    return alone.stdout, job.stdout


def save_with_tokenizer(model, name, folder):
    """The kit has no network, so a small model lies where a script looks first."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["?", "The", "Board", "boards", "in", "cellar", *map(str, range(506))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for way in ("alone", "job"):
        model.save_pretrained(folder / way / name)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / way / name)


def test_trainer_with_lora(tmp_path, wait, where):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=512, n_embd=32, n_layer=2, n_head=4)
    save_with_tokenizer(GPT2LMHeadModel(config), "distilbert/distilgpt2", tmp_path)
    run_guide(tmp_path, wait, where, "lora.py")
    guides.assert_same_adapters(tmp_path)


def test_tensor_parallel_generation(tmp_path, wait, where):
    save_with_tokenizer(guides.small_llama(vocabulary=512), "my-llama", tmp_path)
    alone, job = run_guide(tmp_path, wait, where, "generate.py", "./my-llama")
    assert len(set(alone.split())) > 8
    assert job == alone


def test_accelerate(tmp_path, wait, where):
    run_guide(tmp_path, wait, where, "accelerated.py")
    torch.testing.assert_close(
        *(torch.load(path, "cpu") for path in tmp_path.glob("*/accelerated.pt"))
    )


def test_lightning(tmp_path, wait, where):
    run_guide(tmp_path, wait, where, "lit.py")
    alone, job = (torch.load(path, "cpu")["state_dict"] for path in tmp_path.glob("*/lit.ckpt"))
    torch.testing.assert_close(job, alone)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is missing")
def test_deepspeed(tmp_path, wait, where):
    run_guide(tmp_path, wait, where, "zero.py")
    alone, job = (torch.load(path, "cpu") for path in tmp_path.glob("*/zero.pt"))
    torch.testing.assert_close(job, alone, atol=1e-4, rtol=0)
