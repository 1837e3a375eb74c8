"""Runs the scripts and commands of docs/guides/libraries.md, and compares with one process."""

import importlib.util
import re
import sys

import guides
import jobs
import pytest
import torch
from test_workers import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="the libraries are missing"),
]

ON_OURS = r"pytorch-mpi rank (\d): all_reduce on cpu"


def run_guide(folder, name, *options, **variables):
    """Return the output of one process and of the guide's command. Each has a folder of its own."""
    source, command = guides.find(name)
    commands = {
        "alone": "python " + command[command.index(name) :],
        "job": command.replace(name, " ".join([*options, name])),
    }
    outputs = []
    for way, line in commands.items():
        (folder / way).mkdir(exist_ok=True)
        (folder / way / name).write_text(source)
        shell = ["sh", "-c", f'cd "$0" && {line}', folder / way]
        outcome = jobs.finish(jobs.start(shell, PYTORCH_MPI_LOG=1, **variables)).succeeded()
        outputs.append(outcome.stdout)
    assert set(re.findall(ON_OURS, outcome.stderr)) == {"0", "1"}
    return outputs


def without_mpi4py(folder):
    (folder / "mpi4py.py").write_text("raise ImportError")
    return {"PYTHONPATH": folder}


def test_trainer_with_lora(tmp_path):
    run_guide(tmp_path, "lora.py")
    guides.assert_same_adapters(tmp_path)


def test_tensor_parallel_generation(tmp_path):
    from transformers import AutoTokenizer

    for way in ("alone", "job"):
        guides.small_llama(vocabulary=50_258).save_pretrained(tmp_path / way / "my-llama")
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(
            tmp_path / way / "my-llama"
        )
    # transformers warns so of the forms that it is about to remove.
    strict = "error:Passing `tp_:FutureWarning"
    alone, job = run_guide(tmp_path, "generate.py", PYTHONWARNINGS=strict)
    assert len(set(alone.split())) > 8
    assert job == alone


def test_accelerate(tmp_path):
    run_guide(tmp_path, "accelerated.py", f"--main_process_port={free_port()}")
    torch.testing.assert_close(*(torch.load(path) for path in tmp_path.glob("*/accelerated.pt")))


@pytest.mark.parametrize("has_mpi4py", [True, False])
def test_lightning(tmp_path, has_mpi4py):
    run_guide(tmp_path, "lit.py", **({} if has_mpi4py else without_mpi4py(tmp_path)))
    alone, job = (torch.load(path)["state_dict"] for path in tmp_path.glob("*/lit.ckpt"))
    torch.testing.assert_close(job, alone)


def test_lightning_under_plain_mpirun_without_mpi4py_is_stopped(tmp_path):
    source = """
        from lightning.fabric import Fabric
        from lightning.fabric.strategies import DDPStrategy
        strategy = DDPStrategy(process_group_backend="mpi")
        Fabric(accelerator="cpu", strategy=strategy, devices=2).launch()
        dist.barrier()
    """
    outcome = jobs.run_script(tmp_path, source, 2, **without_mpi4py(tmp_path))
    assert outcome.status != 0
    assert "for rank 0 of 2, but MPI made this process rank 1 of 2" in outcome.stderr


@pytest.mark.parametrize(("replaces", "carrier"), [("auto", "gloo"), ("nccl,gloo", "mpi")])
def test_accelerate_in_a_notebook_keeps_gloo_unless_asked(tmp_path, replaces, carrier):
    source = f"""
        from accelerate import Accelerator, notebook_launcher

        def work():
            accelerator = Accelerator(cpu=True)
            total = accelerator.reduce(torch.tensor(accelerator.process_index + 1))
            say("@", dist.group.WORLD.name(), total.item())
            accelerator.end_training()

        notebook_launcher(work, num_processes=2, use_port="{free_port()}")
    """
    command = [sys.executable, jobs.write_script(tmp_path, source)]
    outcome = jobs.finish(jobs.start(command, PYTORCH_MPI_REPLACES=replaces)).succeeded()
    assert outcome.lines[:2] == [f"@ {carrier} 3"] * 2
