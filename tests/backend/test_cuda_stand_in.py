"""The stand-in shows the faults that the other tests count on it to show."""

from concurrent.futures import ThreadPoolExecutor

import cuda_jobs
import jobs
import pytest
import stand_in
import torch
from cuda_jobs import full, holds, on_ranks, stall

pytestmark = [*cuda_jobs.marks, stand_in.required]
alone = on_ranks(1, "host")


@alone
@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_gives_wrong_numbers(waits):
    tensor, first = full(5, 1), torch.cuda.current_stream()
    stall(0.3)
    tensor += 1
    with torch.cuda.stream(second := torch.cuda.Stream()):
        if waits:
            second.wait_stream(first)
        assert holds(tensor * 10, 20 if waits else 10)
    torch.cuda.synchronize()


@alone
def test_operators_give_the_cpus_values_and_errors():
    def compute(values):
        chosen = values[values[:, 0] > 0].t().double()
        return chosen.softmax(1) @ chosen.t(), *values.topk(2), torch.cumsum(values, 0, out=values)

    values = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close([each.cpu() for each in compute(values.cuda())], [*compute(values)])
    with pytest.raises(RuntimeError, match="same device"):
        values.cuda() + values
    with pytest.raises(RuntimeError, match="must match the size"):
        values.cuda() + values.cuda().t()


@alone
def test_random_numbers_follow_the_gpus_seed_alone():
    def draw():
        return torch.nn.functional.dropout(torch.randn(99, device="cuda")).cpu()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.cuda.manual_seed(0)
    assert draw().equal(first)
    assert not second.equal(first)
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("is_expandable", [False, True])
def test_the_gpu_and_pinned_memory_share_one_limit(tmp_path, is_expandable):
    source = """
        import pytest, stand_in
        def take(mebibytes, **where):
            return torch.empty(mebibytes << 20, dtype=torch.uint8, **where)
        with stand_in.only_free(100 << 20):
            take(80, device="cuda").fill_(1)
            say(torch.cuda.memory_snapshot()[0]["is_expandable"])
            with pytest.raises(RuntimeError, match="out of memory"):
                take(64, pin_memory=True)
            torch.cuda.empty_cache()
            pinned = take(64, pin_memory=True)
            with pytest.raises(torch.OutOfMemoryError):
                take(80, device="cuda")
        say(torch.cuda.get_device_properties(0).is_integrated)
    """
    allocator = f"expandable_segments:{is_expandable}"
    variables = cuda_jobs.variables("host", PYTORCH_CUDA_ALLOC_CONF=allocator)
    outcome = jobs.run_script(tmp_path, source, **variables).succeeded()
    assert outcome.lines == ["1", str(is_expandable)]


def query_during_a_capture(mode, thread):
    event, graph = torch.cuda.current_stream().record_event(), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph, capture_error_mode=mode):
        event.query() if thread == "own" else other.submit(event.query).result()


@alone
@pytest.mark.parametrize(("mode", "thread"), [("thread_local", "other"), ("relaxed", "own")])
def test_a_lenient_capture_allows_a_query(mode, thread):
    query_during_a_capture(mode, thread)
    assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize(("mode", "thread"), [("global", "other"), ("thread_local", "own")])
def test_a_query_ruins_a_strict_capture(tmp_path, mode, thread):
    source = f"import test_cuda_stand_in as tests; tests.query_during_a_capture{mode, thread}"
    outcome = jobs.run_script(tmp_path, source, **cuda_jobs.variables("host"))
    assert "operation not permitted when stream is capturing" in outcome.stderr
    assert "operation failed due to a previous error during capture" in outcome.stderr


def test_a_kernels_error_comes_late_and_sticks(tmp_path):
    source = """
        import pytest
        values, index = torch.ones(3).cuda(), torch.tensor([3]).cuda()
        torch.cuda._sleep(300_000_000)
        values[index]
        for action in (torch.cuda.synchronize, values.cpu, values.neg, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert triggered"):
                action()
        say("stuck")
    """
    assert jobs.run_script(tmp_path, source, **cuda_jobs.variables("host")).lines == ["stuck"]
