"""The scripts of docs/guides/libraries.md on two boards, whose parts one GPU plays."""

import importlib.util
import re
import sys

import cuda_jobs
import guides
import jobs
import pytest
import torch
from test_workers import free_port

pytestmark = [
    *cuda_jobs.with_kernels,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="the libraries are missing"),
    pytest.mark.parametrize("wait", cuda_jobs.WAITS),
]


def run_guide(folder, wait, name, *arguments):
    """Return the output of one process and of the job. Each has a folder of its own."""
    script = folder / name
    script.write_text(guides.find(name)[0])
    # Lightning imports it, and the machine's may be for another MPI than the kit's.
    (folder / "mpi4py.py").write_text("raise ImportError")
    # Each worker has a torchrun of its own, so that both have the local rank 0.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [("job", [*torchrun, f"--node-rank={rank}"]) for rank in (0, 1)]
    variables = cuda_jobs.variables(wait, PYTORCH_MPI_REPLACES="nccl", PYTORCH_MPI_LOG=1)
    started = []
    for way, launcher in [("alone", [sys.executable]), *launchers]:
        (folder / way).mkdir(exist_ok=True)
        command = ["env", "-C", folder / way, *launcher, script, *arguments]
        started.append(jobs.start(command, HF_HUB_OFFLINE=1, **variables))
    try:
        alone, *workers = [jobs.finish(each).succeeded() for each in started]
    finally:
        for each in started:
            jobs.stop(each)
    for rank, worker in enumerate(workers):
        call = re.search(rf"pytorch-mpi rank {rank}: all_reduce on cuda:0: .*", worker.stderr)
        assert ("the stream waits" in call.group()) == (wait == "stream")
    return alone.stdout, workers[0].stdout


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


def test_trainer_with_lora(tmp_path, wait):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=512, n_embd=32, n_layer=2, n_head=4)
    save_with_tokenizer(GPT2LMHeadModel(config), "distilbert/distilgpt2", tmp_path)
    run_guide(tmp_path, wait, "lora.py")
    guides.assert_same_adapters(tmp_path)


def test_tensor_parallel_generation(tmp_path, wait):
    save_with_tokenizer(guides.small_llama(vocabulary=512), "my-llama", tmp_path)
    alone, job = run_guide(tmp_path, wait, "generate.py", "./my-llama")
    assert len(set(alone.split())) > 8
    assert job == alone


def test_accelerate(tmp_path, wait):
    run_guide(tmp_path, wait, "accelerated.py")
    torch.testing.assert_close(*(torch.load(path) for path in tmp_path.glob("*/accelerated.pt")))


def test_lightning(tmp_path, wait):
    run_guide(tmp_path, wait, "lit.py")
    alone, job = (torch.load(path)["state_dict"] for path in tmp_path.glob("*/lit.ckpt"))
    torch.testing.assert_close(job, alone)
