"""Ranks with different versions of PyTorch, or of the backend."""

import os
import sys

import jobs
import pytest
import torch
from paths import PATHS

pytestmark = pytest.mark.extended


def run_beside(script, *other, **variables):
    command = [*jobs.mpirun(1), sys.executable, script, ":", "-n", "1", *other]
    return jobs.finish(jobs.start(command, PYTHONPATH=jobs.HERE, **variables))


@pytest.mark.parametrize("path", PATHS)
def test_ranks_with_different_pytorch_versions_agree_with_one_process(tmp_path, path):
    other_python = os.environ.get("OTHER_PYTHON")
    if not other_python:
        pytest.skip("the test-mixed task runs it, with a second environment")
    source = """
        import random_cases
        dist.init_process_group("mpi")
        overflows = [None, None]
        dist.all_gather_object(overflows, torch.tensor(1e3).to(torch.float8_e4m3fn).item())
        random_cases.float8_overflows_to_nan = overflows != [448, 448]
        terms = torch.tensor([[448.0, -448, 448, 448], [448, -448, 16, 18]]).to(torch.float8_e4m3fn)
        expected = random_cases.reduced(list(terms), "SUM")
        dist.all_reduce(terms[dist.get_rank()])
        random_cases.assert_same(terms[dist.get_rank()], expected)
        for collective in random_cases.EVERY:
            random_cases.check(collective, dist.group.WORLD, count=60, most_elements=400_000)
        model = torch.nn.Linear(3, 1, bias=False)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(torch.arange(3.0) * (1 + dist.get_rank())).backward()
        assert model.weight.grad.tolist() == [[0, 1.5, 3]]
        say(dist.get_rank(), torch.__version__)
    """
    script = jobs.write_script(tmp_path, source)
    own, other = run_beside(script, other_python, script, **PATHS[path]).succeeded().lines
    assert own == f"0 {torch.__version__}"
    assert other.startswith("1 2.")
    assert torch.__version__ not in other


# The first release announces nothing: its first message is an empty greeting with an odd tag.
@pytest.mark.parametrize(("protocol", "note", "tag"), [(1, b"", 1), (99, b"99", 2)])
def test_a_rank_with_another_wire_protocol_is_refused(tmp_path, protocol, note, tag):
    other = f"""
import time
from mpi4py import MPI
world = MPI.COMM_WORLD.Dup()
world.Split_type(MPI.COMM_TYPE_SHARED).Allgather(bytes(4), bytearray(8))
world.Send({note}, 0, {tag})
time.sleep(60)
"""
    script = jobs.write_script(tmp_path, "dist.init_process_group('mpi'); say('started')")
    outcome = run_beside(script, sys.executable, "-c", other)
    assert outcome.status != 0
    assert "started" not in outcome.stdout
    assert f"of rank 1 has wire protocol {protocol}, and that of rank 0 has 10." in outcome.stderr
