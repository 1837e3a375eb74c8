"""A failure says who is stuck, and PyTorch's flight recorder has our calls."""

import json
import os
import pickle
import re
import socket
import subprocess
import sys
import time
from datetime import timedelta

import jobs
import pytest
import torch
import torch.distributed as dist

from pytorch_mpi.torch import flight_recorder

c10d = torch._C._distributed_c10d
HOST = re.escape(socket.gethostname())
# Every kind of collective, so that the analyser has to match each. Then rank 1 skips one.
SKIPPING = """
    dist.init_process_group("mpi", timeout=timedelta(seconds=60))
    rank, one, three = dist.get_rank(), torch.ones(2), torch.ones(6)
    parts, pair = list(torch.ones(3, 2)), dist.new_group([0, 2])
    dist.barrier()
    dist.broadcast(one, 1)
    dist.reduce(one, 2)
    dist.all_gather(parts, one)
    dist.all_gather_into_tensor(three, one)
    dist.reduce_scatter(one, parts)
    dist.reduce_scatter_tensor(one, three)
    dist.gather(one, parts if rank == 0 else None)
    dist.scatter(one, parts if rank == 0 else None)
    dist.all_to_all_single(torch.ones(6), three)
    dist.all_to_all(list(torch.ones(3, 2)), parts)
    if rank != 1:
        dist.all_reduce(one, group=pair)
        dist.send(one, 2) if rank == 0 else dist.recv(one, 0)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds={seconds}), dist.group.WORLD)
    if rank != 1:
        dist.all_reduce(three)
    {then}
"""


def analyse(folder):
    pytest.importorskip("torch.distributed.flight_recorder", reason="this PyTorch has no analyser")
    # Only its tables need tabulate.
    start = "from torch.distributed.flight_recorder.fr_trace import main; main()"
    done = subprocess.run([sys.executable, "-c", start, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    ("seconds", "then", "cause"),
    [
        (
            1,
            "time.sleep(60)",
            rf"Rank 1, on {HOST}, has not arrived: it has made 11 of the group's collectives, and "
            r"this is number 12\. Its last call was all_to_all, [\d.]+ s ago\.",
        ),
        (60, "pass", "rank 1 exited without taking part"),
    ],
    ids=["hangs", "exits"],
)
def test_the_error_and_pytorchs_analyser_name_the_rank_that_skips_a_call(
    tmp_path, seconds, then, cause
):
    variables = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "", "XDG_CACHE_HOME": tmp_path}
    outcome = jobs.run_script(tmp_path, SKIPPING.format(seconds=seconds, then=then), 3, **variables)
    assert outcome.status != 0
    assert re.search(cause, outcome.stderr), outcome.stderr
    assert not re.search("Rank [02], on", outcome.stderr)
    [folder] = tmp_path.glob("pytorch-mpi/traces/*")
    assert f"The flight records of 3 of 3 ranks are in {folder} on" in outcome.stderr
    records = [pickle.loads((folder / f"rank_{rank}").read_bytes()) for rank in range(3)]
    assert [len(record["entries"]) for record in records] == [13, 11, 13]

    verdict = analyse(folder)
    assert re.findall(r"Not all ranks joining collective, sequence number: (\d+)", verdict) == [
        "12"
    ]
    assert re.findall(r"missing ranks: (.*)", verdict) == ["{1}"]
    assert "has errors" not in verdict


def test_a_jobs_start_removes_the_records_that_are_over_a_week_old(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_NCCL_DUMP_ON_TIMEOUT", raising=False)
    traces = tmp_path / "pytorch-mpi/traces"
    for days in (6, 8):
        (traces / f"{days}").mkdir(parents=True)
        (traces / f"{days}/rank_0").touch()
        os.utime(traces / f"{days}", (time.time() - days * 86400,) * 2)
    assert flight_recorder.file_prefix("job") == f"{traces}/job/rank_"
    assert [folder.name for folder in traces.iterdir()] == ["6"]
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert flight_recorder.file_prefix("job").startswith("/dev/null/")


@pytest.mark.extended
def test_a_stopped_rank_is_named_and_a_long_record_comes_whole(tmp_path):
    source = """
        dist.init_process_group("mpi")
        rank, group = dist.get_rank(), dist.new_group(timeout=timedelta(seconds=1))
        for _ in range(2500):
            dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), 19)
        dist.barrier(group) if rank == 0 else time.sleep(60)
    """
    variables = {"TORCH_NCCL_DUMP_ON_TIMEOUT": 1, "TORCH_FR_DUMP_TEMP_FILE": tmp_path / "a b/r"}
    said = jobs.run_script(tmp_path, source, 3, **variables).stderr
    assert re.search(f"Rank 1, on {HOST}, has not arrived: it has made 0 of", said)
    assert re.search(f"Rank 2, on {HOST}, does not answer", said)
    assert sorted(path.name for path in (tmp_path / "a b").iterdir()) == ["r0", "r1"]
    entries = pickle.loads((tmp_path / "a b/r1").read_bytes())["entries"]
    assert [entry["collective_seq_id"] for entry in entries] == list(range(501, 2501))


@pytest.mark.ranks(2)
def test_a_receive_that_times_out_says_what_its_peer_did_last():
    group = dist.new_group()
    dist.broadcast(torch.ones(1), 1)
    if dist.get_rank() == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
        with pytest.raises(RuntimeError, match=f"Rank 1, on {HOST}, is running. .* broadcast, "):
            dist.recv(torch.ones(1), 1, group)
    else:
        time.sleep(1.5)
    dist.barrier()


@pytest.mark.ranks(2)
def test_pytorchs_dumps_have_our_calls_beside_gloos():
    ours, gloo = dist.new_group(group_desc="ours"), dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(3, 5, dtype=torch.float64), group=ours)
    dist.all_reduce(torch.ones(7), group=gloo)
    if dist.get_rank() == 0:
        work = dist.broadcast(torch.ones(1), 1, ours, async_op=True)
        active = pickle.loads(c10d._dump_fr_trace(onlyActive=True))["entries"]
        assert [e["collective_seq_id"] for e in active if e["process_group"][1] == "ours"] == [2]
    dist.barrier()
    work.wait() if dist.get_rank() == 0 else dist.broadcast(torch.ones(1), 1, ours)

    for dump in (pickle.loads(c10d._dump_fr_trace()), json.loads(c10d._dump_fr_trace_json())):
        assert dump["pg_config"][ours.group_name]["ranks"] == "[0, 1]"
        first, second = (e for e in dump["entries"] if e["process_group"][0] == ours.group_name)
        assert first["profiling_name"] == "nccl:all_reduce"
        assert (first["input_sizes"], first["input_dtypes"]) == ([[3, 5]], ["Double"])
        assert (first["state"], second["state"]) == ("completed", "completed")
        if torch.__version__ >= "2.10":
            assert "gloo:all_reduce" in {entry["profiling_name"] for entry in dump["entries"]}


@pytest.mark.ranks(2)
def test_a_dump_that_names_our_backend_has_each_call_once():
    if torch.__version__ < "2.16":
        pytest.skip("a dump can name a backend from PyTorch 2.16 on")
    for group in (dist.new_group(), dist.new_group(backend="cpu:mpi,cuda:gloo")):
        dist.all_reduce(torch.ones(3), group=group)
        for name in ("mpi", "gloo"):
            entries = json.loads(c10d._dump_fr_trace_json(backend=name))["entries"]
            assert [e["process_group"][0] for e in entries].count(group.group_name) == 1


@pytest.mark.ranks(2)
def test_a_callbacks_collective_has_the_same_number_on_every_rank():
    """Rank 0 has queued a later call by the time its callback runs, and rank 1 has not."""
    group = dist.new_group()
    time.sleep(0.3 * dist.get_rank())
    first = dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True)
    chained = first.get_future().then(lambda _: dist.all_reduce(torch.ones(2), group=group))
    if dist.get_rank() == 1:
        chained.wait()
    dist.all_reduce(torch.ones(3), group=group, async_op=True).wait()
    chained.wait()
    entries = pickle.loads(c10d._dump_fr_trace())["entries"]
    own = (each for each in entries if each["process_group"][0] == group.group_name)
    numbers = {each["input_sizes"][0][0]: each["collective_seq_id"] for each in own}
    assert numbers == {1 << 20: 1, 2: 2, 3: 3}


@pytest.mark.ranks(2, TORCH_FR_BUFFER_SIZE=0)
@pytest.mark.extended
def test_a_buffer_of_no_entries_turns_the_recorder_off():
    dist.barrier()
    assert pickle.loads(c10d._dump_fr_trace())["entries"] == []
