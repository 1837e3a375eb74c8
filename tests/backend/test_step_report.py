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
