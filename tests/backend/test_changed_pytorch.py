"""A PyTorch in which a private name has changed harms only programs that ask for our backend."""

import sys

import jobs
import pytest

from pytorch_mpi.torch.patches import private_names

# As sitecustomize.py, this renames a word throughout PyTorch's Python code, as a release might.
RENAME = """
import os
from importlib.machinery import SourceFileLoader

word, get_code = os.environ["RENAMED"].encode(), SourceFileLoader.get_code


def get_changed_code(loader, name):
    if name.startswith(("torch.distributed", "torch.nn.parallel")):
        source = loader.get_data(loader.path)
        if word in source:
            return loader.source_to_code(source.replace(word, word + b"_v2"), loader.path)
    return get_code(loader, name)


SourceFileLoader.get_code = get_changed_code
"""
GLOO_AND_THEN_OURS = """
    def ask(function):
        try:
            function(backend="mpi")
        except RuntimeError as error:
            say(error)

    ask(dist.init_process_group)
    dist.init_process_group("gloo")
    ask(dist.new_group)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1), process_group=dist.new_group()
    )
    model(torch.tensor([2.0 * dist.get_rank()])).backward()
    say(model.module.weight.grad.item(), dist.is_mpi_available())
    ours = [name for name, value in vars(dist.distributed_c10d).items()
            if type(value) is type(ask) and "pytorch_mpi" in value.__code__.co_filename]
    assert sorted(ours) == ["init_process_group", "is_mpi_available", "new_group"], ours
    dist.barrier()
"""


def run(folder, renamed, source, **variables):
    (folder / "sitecustomize.py").write_text(RENAME)
    command = [*jobs.mpirun(2), sys.executable, jobs.write_script(folder, source)]
    variables |= {"PYTHONPATH": folder, "RENAMED": renamed}
    return jobs.finish(jobs.start(command, **variables))


MEETING = """
    import functools
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    meeting = {"init_method": f"file://{__file__}.store", "rank": rank, "world_size": 2}
    dist.init_process_group = functools.partial(dist.init_process_group, **meeting)
"""


def test_this_pytorch_has_them_all():
    assert private_names.find_missing() is None


@pytest.mark.parametrize(
    "renamed",
    [
        "_new_process_group_helper",
        pytest.param("backend_options", marks=pytest.mark.extended),
        pytest.param("pg_coalesce_state", marks=pytest.mark.extended),
        pytest.param("ProcessGroupMPI", marks=pytest.mark.extended),
    ],
)
def test_gloo_works_and_asking_for_ours_gives_one_message(tmp_path, renamed):
    outcome = run(tmp_path, renamed, MEETING + GLOO_AND_THEN_OURS).succeeded()
    assert outcome.stderr == ""
    assert outcome.lines[:2] == ["1.0 False"] * 2
    message = outcome.lines[2]
    assert outcome.lines[2:] == [message] * 4
    assert "does not fit PyTorch" in message
    assert renamed in message
    assert "Update mpiforge" in message


@pytest.mark.extended
def test_a_job_that_was_to_be_carried_does_not_run_on_another_backend(tmp_path):
    source = MEETING + '    dist.init_process_group("gloo")'
    outcome = run(tmp_path, "_new_group_with_tag", source, PYTORCH_MPI_REPLACES="gloo")
    assert outcome.status != 0
    assert "_new_group_with_tag. Update mpiforge" in outcome.stderr
    assert "PYTORCH_MPI_REPLACES=none" in outcome.stderr


@pytest.mark.extended
def test_under_mpirun_a_program_that_names_no_backend_gets_the_message(tmp_path):
    outcome = run(tmp_path, "_new_group_with_tag", "dist.init_process_group()")
    assert "_new_group_with_tag. Update mpiforge" in outcome.stderr
    assert "PYTORCH_MPI_REPLACES" not in outcome.stderr


@pytest.mark.skipif(not jobs.HAS_NCCL, reason="this PyTorch has no NCCL")
def test_nccl_is_left_to_pytorch(tmp_path):
    source = """
        c10d = dist.distributed_c10d
        def reached(*arguments, **options):
            say(*{"nccl"} & {str(each) for each in (*arguments, *options.values())})
            os._exit(0)
        c10d._new_process_group_helper = reached
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    """
    variables = {"PYTORCH_MPI_REPLACES": "auto"}
    assert run(tmp_path, "_new_group_with_tag", source, **variables).lines == ["nccl"] * 2


def test_a_patch_that_fails_takes_the_earlier_ones_back(tmp_path):
    source = """
        import pytorch_mpi
        from pytorch_mpi.torch import flight_recorder
        def fail():
            raise TypeError("an immutable type")
        flight_recorder.patches = fail
        before = dict(vars(dist.distributed_c10d))
        pytorch_mpi.register()
        after = vars(dist.distributed_c10d)
        say(*sorted(name for name in after if after[name] is not before.get(name, after)))
        dist.init_process_group("mpi")
    """
    outcome = jobs.run_script(tmp_path, source, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert outcome.stdout == "init_process_group is_mpi_available new_group\n"
    assert "TypeError('an immutable type'). Update mpiforge" in outcome.stderr
