"""The records and logs of jobs."""

import json

import pytest
from file_trees import write
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi import cli
from pytorch_mpi.history import log, registry
from pytorch_mpi.jobs.printing import Chunk

# Users have these on their disks. Add other versions, and do not change this one.
VERSION_1 = {
    "7/job.json": """{"version": 1, "number": 7, "name": "lora", "state": "failed", "status": 137,
        "hosts": ["a"], "started": "2027-01-01T09:30:00+01:00", "seconds": 3725.0, "restarts": 2,
        "was_out_of_time": false, "folder": "/w", "shared": ["/w/runs"], "launcher": "a", "pid": 5,
        "ranks": [{"rank": 0, "host": "a", "memory_bytes": 0, "peak_memory_bytes": 7000000000,
        "celsius": 61.5, "seconds_in_calls": 12.25, "status": 137, "killed_for_memory": true}]}""",
    "7/0.0.jsonl": '[0, 1, "stép 1\\n"]\n[2, 2, "late\\n"]\n',
    "7/launcher.0.jsonl": '[1, 2, "pytorch-mpi: restart\\n"]\n',
}


@pytest.fixture
def top(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".local/state/pytorch-mpi/jobs"


@pytest.fixture
def command(capfd):
    def run(line):
        status = cli.main(line.split())
        return status, "".join(capfd.readouterr())

    return run


def test_a_job_of_the_first_version_opens(top, command):
    write(top, VERSION_1)
    stored = json.loads(VERSION_1["7/job.json"])
    assert [{"version": 1} | job for job in json.loads(command("jobs --json")[1])] == [stored]
    assert command("jobs lora")[1].splitlines()[1::3] == [
        "7    lora  failed with 137  2027-01-01 09:30  1:02:05  2         a",
        "   0     a     7,000 MB         62 C    12.2 s     137  killed for memory",
    ]
    assert command("logs 7") == (0, "[0] stép 1\npytorch-mpi: restart\n[0] late\n")
    assert command("logs 7 --rank 0") == (0, "stép 1\nlate\n")


def test_what_a_loss_of_power_has_left_can_be_read(top, command):
    write(top, {"7/job.json": "", "7/0.0.jsonl": '[0, 1, "a\\n"]\n\0\0\n[2, 1, "b\\n"]\n[3, 1, "c'})
    assert [job["state"] for job in json.loads(command("jobs --json")[1])] == ["lost"]
    assert command("logs 7") == (0, "[0] a\n[0] b\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("logs 8", "there is no job '8'"),
        ("stop ../7", "there is no job '../7'"),
        ("logs lora --rank 1", "job 7 (lora) has no rank 1"),
    ],
)
def test_what_is_not_there_is_named(top, command, line, message):
    write(top, VERSION_1)
    status, said = command(line)
    assert (status, message in said) == (2, True)


def test_old_jobs_go_and_a_running_one_stays(top, monkeypatch):
    monkeypatch.setattr(registry, "KEPT_JOBS", 3)
    with registry.entering(registry.Job(0, "a", "running"), is_name_chosen=False):
        for _ in range(5):
            with registry.entering(registry.Job(0, "a", "running"), is_name_chosen=False):
                pass
        found = [(job.number, job.state) for job in registry.list_all()]
        assert found == [(1, "running"), (4, "lost"), (5, "lost"), (6, "lost")]
        assert registry.find("a").number == 1


def test_a_job_of_another_machine_with_this_home_is_not_signalled(top, command):
    job = registry.Job(0, "a", "running", launcher="elsewhere", pid=2**22 + 1)
    with registry.entering(job, is_name_chosen=False):
        status, said = command("stop a")
    assert (status, "started on another machine" in said) == (1, True)


CHUNKS = st.builds(Chunk, st.sampled_from([None, 0, 1]), st.sampled_from([1, 2]), st.binary())


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(CHUNKS, max_size=4), max_size=12))
def test_a_follower_gets_every_byte_in_order_and_the_files_stay_bounded(tmp_path_factory, bursts):
    folder = tmp_path_factory.mktemp("log")
    writer, reader = log.Writer(folder), log.Reader(folder)
    with pytest.MonkeyPatch.context() as patch:
        # A burst fits in one part.
        patch.setattr(log, "PART_BYTES", max([100, *(len(repr(each)) * 2 for each in bursts)]))
        for burst in bursts:
            for chunk in burst:
                writer.write(chunk)
            assert list(reader.read_new()) == burst
        assert all(file.stat().st_size <= log.PART_BYTES for file in folder.iterdir())
        assert len(list(folder.iterdir())) <= 2 * 3
