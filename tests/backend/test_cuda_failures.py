"""Peers that die or stay away, and a GPU that is stuck."""

from contextlib import suppress
from datetime import timedelta

import cuda_jobs
import figures
import jobs
import pytest
import stand_in
import torch
import torch.distributed as dist
from cuda_jobs import MIB, full, on_ranks, stall

pytestmark = cuda_jobs.marks

START = """
    from cuda_jobs import full, holds, stall
    dist.init_process_group("mpi")
    rank, tensor = dist.get_rank(), full(1000, 1)
    impatient = dist.new_group(timeout=timedelta(seconds=2))
    dist.all_reduce(full(1, 1))
    dist.barrier()
"""


def run(folder, source, wait="stream"):
    return jobs.run_script(folder, START + source, 2, **cuda_jobs.variables(wait))


@pytest.mark.timed
def test_killing_a_peer_ends_the_job_while_a_stream_waits_for_it(tmp_path):
    source = """
    if rank == 1:
        time.sleep(1)
        say(time.time())
        os.kill(os.getpid(), 9)
    dist.all_reduce(tensor)
    say("returned")
    torch.cuda.synchronize()
    """
    outcome = run(tmp_path, source)
    killed_at, returned = outcome.lines
    assert (outcome.status, returned) == (137, "returned")
    assert "rank 1" in outcome.stderr
    assert "signal 9" in outcome.stderr
    figures.report("seconds until the job has ended", outcome.ended_at - float(killed_at), 10)


def test_a_time_out_releases_the_stream_and_fails_the_next_call_and_the_job(tmp_path):
    source = """
    if rank == 1:
        time.sleep(4)
        sys.exit()
    work = dist.all_reduce(tensor, group=impatient, async_op=True)
    work.wait()
    say("NaN:", tensor.cpu().isnan().all().item())
    for call in (work.wait, lambda: dist.all_reduce(torch.ones(1)), lambda: dist.send(tensor, 1)):
        try:
            call()
        except dist.DistBackendError as error:
            say("raised:", error)
    """
    outcome = run(tmp_path, source)
    cause = "all_reduce failed on rank 0: timed out after 2 s waiting for rank 1."
    first, *errors = outcome.stdout.split("raised: ")
    assert first == "NaN: True\n"
    assert [each.startswith(cause) and "has not arrived" in each for each in errors] == [True] * 3
    assert outcome.status == 1
    assert cause in outcome.stderr


def test_a_failure_after_the_programs_last_line_fails_the_job(tmp_path):
    source = """
    if rank == 0:
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)
    dist.destroy_process_group()
    """
    outcome = run(tmp_path, source)
    assert outcome.status == 1
    assert "all_reduce failed on rank 0: rank 1 exited without taking part" in outcome.stderr


def test_a_receive_that_fails_spoils_its_tensor_and_the_job(tmp_path):
    source = """
    if rank == 0:
        dist.recv(tensor, 1)
        say(tensor.cpu().isnan().all().item())
    """
    outcome = run(tmp_path, source)
    assert (outcome.status, outcome.lines) == (1, ["True"])
    assert "recv from rank 1 with tag 0 failed on rank 0: the peer exited" in outcome.stderr


def test_calls_on_a_programs_last_lines_are_completed(tmp_path):
    source = """
    large, never_matched = full(300_000, rank), dist.irecv(full(5, 0), 1 - rank, tag=9)
    if rank == 0:
        stall(0.5)
        dist.broadcast(tensor.copy_(large[:1000]), 0)
        dist.send(large, 1)
        sys.exit()
    dist.broadcast(tensor, 0)
    time.sleep(1.5)
    dist.recv(large, 0)
    say(holds(tensor, 0), holds(large, 0))
    """
    assert run(tmp_path, source).succeeded().lines == ["True True"]


def test_a_message_from_a_rank_that_has_exited_waits_for_a_busy_gpu(tmp_path):
    source = """
    if rank == 0:
        dist.send(torch.zeros(1000), 1)
        sys.exit()
    stall(1.5)
    dist.recv(tensor, 0)
    say(holds(tensor, 0))
    """
    assert run(tmp_path, source, "host").succeeded().lines == ["True"]


def test_a_stuck_stream_times_out_too(tmp_path):
    source = """
    stall(4)
    dist.all_reduce(tensor, group=impatient)
    """
    outcome = run(tmp_path, source)
    assert outcome.status == 1
    assert "timed out after 2 s waiting for this rank's device" in outcome.stderr


@stand_in.required
@pytest.mark.parametrize("wait", cuda_jobs.WAITS)
def test_a_kernel_that_faults_the_gpu_ends_the_job_with_its_error(tmp_path, wait):
    source = """
    if rank == 0:
        stall(0.3)
        tensor[torch.arange(1000, 1001, device="cuda")]
    dist.all_reduce(tensor)
    say(tensor.sum().item())
    """
    outcome = run(tmp_path, source, wait)
    assert outcome.status != 0
    assert "2000.0" not in outcome.stdout
    assert "device-side assert triggered" in outcome.stderr


@stand_in.required
@on_ranks(1, "host")
@pytest.mark.parametrize("stuck", ["kernel", "copy", "copy of a message", "copy within the GPU"])
def test_the_time_out_holds_wherever_the_gpu_is_stuck(stuck):
    group = dist.new_group(timeout=timedelta(seconds=0.3))
    tensor, other = full(MIB // 2, 1), full(MIB, 2)
    with stand_in.copies_taking(latency=0 if stuck == "kernel" else 1.2):
        with pytest.raises(dist.DistBackendError, match=r"0\.3 s waiting for this rank's device"):
            if stuck == "kernel":
                stall(1.2)
                dist.all_reduce(tensor, group=group)
            elif stuck == "copy":
                dist.all_gather([other[: MIB // 2]], tensor, group)
            elif stuck == "copy of a message":
                group.send([tensor[:5]], 0, 0).wait()
            else:  # The input overlaps the output, and so is cloned first.
                dist.all_gather([other[1:]], other[:-1], group)
        assert stand_in.count("unfinished_copies") or not torch.cuda.current_stream().query()


@stand_in.required
@on_ranks(2, "host")
def test_after_a_call_has_raised_no_copy_of_it_is_under_way():
    """Ranks that differ notice at once, when their first copies have only begun."""
    group, tensor = dist.new_group(), full((3 + dist.get_rank()) * MIB, 1)
    with stand_in.copies_taking(latency=0.05):
        with pytest.raises(dist.DistBackendError, match="calls differ"):
            dist.all_reduce(tensor, group=group)
        assert stand_in.count("unfinished_copies") == 0


@stand_in.required
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=on_ranks(2, "host", PYTORCH_MPI_DEVICE_PATH=path))
        for path in ("staged", "direct")
    ],
)
def test_after_a_call_has_raised_the_copy_of_its_own_share_has_ended(path):
    """Rank 1 sends nothing, so that this is the root's only copy."""
    group = dist.new_group()
    if dist.get_rank() == 1:
        with suppress(dist.DistBackendError):
            dist.gather(full(0, 1), None, 0, group)
        return
    own, gathered = full(5, 1), [full(5, 0), full(5, 0)]
    with stand_in.copies_taking(latency=0.3):
        with pytest.raises(dist.DistBackendError, match="calls differ"):
            dist.gather(own, gathered, 0, group)
        assert stand_in.count("unfinished_copies") == 0
