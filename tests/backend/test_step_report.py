"""What `run --report` finds out about the steps of a real training program."""

import re

import jobs
import pytest
import torch

pytestmark = pytest.mark.extended

WEIGHT_BYTES = 2 * 1000 * 1000 * 4
# Its start takes longer than all its steps, and so does one of those.
PROGRAM = """
    import contextlib
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(2)))
    if os.environ["WORLD_SIZE"] != "1":
        dist.init_process_group("mpi")
        model = {wrap}(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    time.sleep(2)
    for step in range(9):
        optimizer.zero_grad()
        for is_last in [False] * {accumulated} + [True]:
            with contextlib.nullcontext() if is_last else model.no_sync():
                time.sleep(0.05)
                model(torch.randn(8, 1000)).square().mean().backward()
        optimizer.step()
        time.sleep(2 * (step == 4))
"""
DDP = "torch.nn.parallel.DistributedDataParallel"


def test_one_board_without_a_process_group_predicts_for_more(tmp_path):
    source = PROGRAM.format(wrap=DDP, accumulated=0)
    options = {"PYTORCH_MPI_COMPRESSION": "off"}
    report, text = jobs.report_of(tmp_path, source, 1, "--report-link=100", **options)
    step = report["step"]
    assert (step["steps"], step["bytes"]) == (7, 0)
    assert 0.05 < step["seconds"] < 2
    one, two, four, eight = step["predictions"]
    assert (one["exact_speed"], one["compressed_speed"]) == (1, 1)
    for each, share in ((two, 1), (four, 1.5), (eight, 1.75)):
        on_link = share * WEIGHT_BYTES / (0.94 * 12.5e6)
        assert on_link < each["exact_seconds"] < on_link + step["seconds"] + 0.01
        assert one["exact_seconds"] < each["compressed_seconds"] < each["exact_seconds"]
    assert "links of 100 Mbit/s as assumed" in text
    assert re.search(r"Four boards would do \d\.\d times .* `--gradients compressed`", text)


@pytest.mark.parametrize(("gradients", "sent"), [("exact", WEIGHT_BYTES), ("compressed", 100_000)])
def test_a_step_of_three_batches_has_the_bytes_of_one_exchange(tmp_path, gradients, sent):
    source = PROGRAM.format(wrap=DDP, accumulated=2)
    step = jobs.report_of(tmp_path, source, 2, f"--gradients={gradients}")[0]["step"]
    assert step["gradients"] == gradients
    assert step["seconds"] > 0.15
    assert step["bytes"] == pytest.approx(sent, rel=0.2)
    one, two, *_ = step["predictions"]
    assert two["exact_seconds"] - one["exact_seconds"] < WEIGHT_BYTES / (0.94 * 125e6) + 0.01


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU in this PyTorch")
def test_a_sharded_model_has_a_step_and_no_prediction(tmp_path):
    source = PROGRAM.format(wrap="torch.distributed.fsdp.fully_shard", accumulated=0)
    report, text = jobs.report_of(tmp_path, f"\n    import torch.distributed.fsdp{source}", 2)
    assert report["step"]["bytes"] >= WEIGHT_BYTES
    assert report["step"]["predictions"] == []
    assert "There is no prediction" in text


def test_two_models_and_late_layers_count_whatever_else_the_program_does(tmp_path):
    source = """
        class Wrapping(torch.optim.SGD):
            def step(self):
                return super().step()

        models = [torch.nn.Linear(1000, 1000, bias=False) for _ in range(2)]
        sparse = torch.nn.Parameter(torch.eye(4).to_sparse())
        optimizers = torch.optim.SGD([models[0].weight, sparse]), Wrapping([models[1].weight])
        torch.__future__.set_swap_module_params_on_conversion(True)
        for step in range(12):
            models[1].requires_grad_(step > 1)
            for model, optimizer in zip(models, optimizers):
                optimizer.zero_grad()
                for _ in range(2):
                    model(torch.ones(2, 1000, requires_grad=True)).sum().backward()
                optimizer.step()
            time.sleep(step < 3)  # The median is then a later one.
        models[0].load_state_dict(models[1].state_dict())
    """
    report, _ = jobs.report_of(
        tmp_path, source, 1, "--report-link=10", PYTORCH_MPI_COMPRESSION="off"
    )
    assert report["step"]["steps"] == 10
    one, two, *_ = report["step"]["predictions"]
    added = two["exact_seconds"] - one["exact_seconds"]
    assert added == pytest.approx(WEIGHT_BYTES / (0.94 * 1.25e6), rel=0.05)


def test_waiting_in_another_call_is_not_taken_for_one_boards_work(tmp_path):
    source = """
        dist.init_process_group("mpi")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for _ in range(6):
            model(torch.ones(2, 64)).sum().backward()
            optimizer.step()
            for rank in range(2):
                time.sleep(0.3 * (dist.get_rank() == rank))
                dist.barrier()
    """
    step = jobs.report_of(tmp_path, source, 2)[0]["step"]
    one, two, *_ = step["predictions"]
    assert 0.29 < one["exact_seconds"] < two["exact_seconds"] - 0.2
