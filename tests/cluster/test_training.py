"""The examples, on three hosts."""

import json
import re

import pytest
from testbed import succeeded
from training import assert_trained_like_one_process, losses, python

SHOW_CHOICE_OF_PML = {"OMPI_MCA_pml_base_verbose": "10"}


@pytest.fixture(autouse=True)
def hosts_cannot_find_themselves_by_name(cluster):
    with cluster.changing_all(lambda host: host.naming_itself_on_loopback()):
        yield


@pytest.mark.parametrize(
    ("options", "pml"),
    [([], "ob1"), pytest.param(["--transport", "ucx"], "ucx", marks=pytest.mark.full)],
)
def test_three_hosts_train_to_the_weights_of_one_process(cluster, node1, options, pml):
    words = ["run", "--hostfile", "hosts", *options, "train_ddp.py", "--epochs", "3"]
    # The default is tried with no setting at all, and test_run.py checks what it chooses.
    done = succeeded(node1.pytorch_mpi(*words, env=SHOW_CHOICE_OF_PML if options else None))
    assert "3 ranks on cpu" in done.stdout
    if options:
        assert re.findall(r"component (\w+) selected", done.stderr) == [pml] * 3
    else:
        # mpirun reports a harmless race with its own child on a busy machine.
        assert [line for line in done.stderr.splitlines() if "setpgid" not in line] == []
    assert_trained_like_one_process(node1, 3, "runs/ddp")
    assert [len(list(host.path("runs/ddp").iterdir())) for host in cluster.hosts] == [2, 1, 1]

    read_events = """
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
print([event.value for event in EventAccumulator("runs/ddp").Reload().Scalars("loss")])
"""
    logged = json.loads(python(node1, "-c", read_events))
    assert len(logged) == 3
    assert logged == pytest.approx(losses(done.stdout), abs=1e-5)


@pytest.mark.full
def test_a_gloo_script_for_torchrun_runs_unchanged(node1):
    done = succeeded(node1.pytorch_mpi("run", "--hostfile", "hosts", "torchrun_gloo.py"))
    assert "3 ranks over gloo" in done.stdout
    assert_trained_like_one_process(node1, 3, "runs/gloo")


@pytest.mark.full
def test_fsdp2_in_bfloat16_follows_one_process_in_float32(node1):
    done = node1.pytorch_mpi(
        "run", "--hostfile", "hosts", "--share=runs", "train_fsdp.py", "--steps", "20"
    )
    expected, of_saved, of_one_process = json.loads(python(node1, "one_process_fsdp.py", "20"))
    found = losses(succeeded(done).stdout)
    assert found == pytest.approx(expected, rel=0.01)
    assert found != pytest.approx(expected, rel=1e-5), "that is float32"
    assert of_saved == pytest.approx(of_one_process, rel=0.01)
    assert of_saved < 0.6 * expected[0]
