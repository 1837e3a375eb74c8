"""A rank that leaves without running exit handlers lets the others finish their work."""

import sys

import jobs
import pytest

LEAVE_WHILE_RANK_0_SAVES = """
    import threading
    from os import _exit

    def exit_from_a_thread():
        threading.Thread(target=_exit, args=[0]).start()
        threading.Event().wait()

    def run_another_program():
        os.execvp("echo", ["echo", "another program"])

    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    if rank == 2:
        from mpi4py import MPI  # It starts MPI, and counts on its own exit handler to end it.
    dist.init_process_group("mpi")
    try:
        os.execvp("no such program", ["name"])
    except FileNotFoundError:
        dist.barrier()
    if rank > 0:
        dist.destroy_process_group()
        {1: lambda: os._exit(0), 2: exit_from_a_thread, 3: run_another_program}[rank]()
    for peer in range(1, dist.get_world_size()):
        try:
            dist.recv(torch.ones(1), peer)
        except dist.DistBackendError as error:
            assert "exited" in str(error)
    torch.save(torch.arange(3), sys.argv[1])
    say("saved", torch.load(sys.argv[1]).tolist())
"""
RUN = [sys.executable, "-m", "pytorch_mpi", "run", "-n", "2"]


@pytest.mark.parametrize(
    ("launcher", "others_say"),
    [
        pytest.param([*jobs.mpirun(4), sys.executable], ["another program"], id="mpirun"),
        pytest.param(RUN, [], id="run", marks=pytest.mark.extended),
        pytest.param(jobs.torchrun(2), [], id="torchrun", marks=pytest.mark.extended),
    ],
)
def test_rank_0_saves_after_the_others_have_left(tmp_path, launcher, others_say):
    script = jobs.write_script(tmp_path, LEAVE_WHILE_RANK_0_SAVES)
    outcome = jobs.finish(jobs.start([*launcher, script, tmp_path / "state.pt"]))
    assert outcome.succeeded().lines == [*others_say, "saved [0, 1, 2]"]
