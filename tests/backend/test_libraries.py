"""Runs the scripts and commands of docs/guides/libraries.md, and compares with one process."""

import importlib.util
import re
import sys
import textwrap

import guides
import jobs
import pytest
import torch
from networks import run_on_hosts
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


# Each trains `model` for STEPS steps, as its library's docs show.
UNEDITED = {
    "Trainer": """
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments(folder, max_steps=STEPS, use_cpu=True, save_strategy="no")
        Trainer(model, arguments, train_dataset=data).train()
    """,
    "Accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        optimizer = torch.optim.AdamW(model.parameters())
        prepared, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(prepared(**batch).loss)
            accelerator.clip_grad_norm_(prepared.parameters(), 1)
            optimizer.step()
    """,
    "Lightning": """
        import lightning
        class Fit(lightning.LightningModule):
            training_step = lambda self, batch: self.model(**batch).loss
            configure_optimizers = lambda self: torch.optim.AdamW(self.parameters())
        fit = Fit()
        fit.model = model
        options = {"max_epochs": 1, "enable_checkpointing": False, "default_root_dir": folder}
        lightning.Trainer(devices=1, num_nodes=2, strategy="ddp", **options).fit(fit, loader)
    """,
}
BEFORE = """
    from transformers import GPT2Config, GPT2LMHeadModel
    STEPS, folder = 8, os.path.dirname(__file__)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=256, n_layer=2, n_head=4)
    model = GPT2LMHeadModel(config)
    rows = (torch.randint(256, (16 * STEPS, 1)) + torch.arange(16)) % 256
    data = [{"input_ids": row, "labels": row} for row in rows]
    loader = torch.utils.data.DataLoader(data, batch_size=8)
    loss = lambda: float(model.eval()(rows, labels=rows).loss)
    first_loss, counts = loss(), []
    def count(*_):
        [line] = [each for each in open("/proc/net/dev") if "lan:" in each]
        counts.append(int(line.split(":")[1].split()[8]))
    from torch.optim.optimizer import register_optimizer_step_post_hook
    register_optimizer_step_post_hook(count)
"""
AFTER = """
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    share = (counts[-1] - counts[0]) / (STEPS - 1) / weights.nbytes
    say("\\n@", share, loss() / first_loss, hash(tuple(weights.tolist())))
"""


@pytest.mark.parametrize("library", UNEDITED)
def test_an_unedited_script_sends_compressed_gradients(tmp_path, library):
    source = "".join(map(textwrap.dedent, (BEFORE, UNEDITED[library], AFTER)))
    on_links = {}
    for gradients in ("exact", "compressed"):
        variables = {"PYTORCH_MPI_GRADIENTS": gradients, "PYTORCH_MPI_REPLACES": "nccl,gloo"}
        (folder := tmp_path / gradients).mkdir()
        outcome = run_on_hosts(folder, source, "12", PYTORCH_MPI_COMPRESSION="off", **variables)
        shares, losses, digests = zip(
            *re.findall(r"(?m)^@ (\S+) (\S+) (\S+)", outcome.stdout), strict=True
        )
        assert digests == (digests[0], digests[0])
        assert float(losses[0]) < 1
        # Lightning's progress bar moves it to stdout.
        said = outcome.stdout + outcome.stderr
        assert said.count("gradients are compressed") == (gradients == "compressed")
        on_links[gradients] = max(map(float, shares))
    assert 1 < on_links["exact"] < 1.1
    assert on_links["compressed"] < 1 / 20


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
