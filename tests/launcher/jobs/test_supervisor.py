"""Failures, stops and lost hosts, on a clock that the tests set."""

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster.records import Answer, Event
from pytorch_mpi.jobs.supervisor import Effects, Limits, Phase, Supervisor

RANKS = {"desk": 0, "a": 1, "b": 2}
TICK = 0.125


class Job:
    """Its agents answer at the next tick unless they are silent, and mpirun heeds SIGHUP."""

    def __init__(self, joined=RANKS, **limits):
        self.now, self.mpirun_status = 0, None
        self.calls, self.signals, self.said, self._answers = [], [], [], []
        self.silent, self.cut_off, self.unconfirmed = set(), set(), set()
        self.ends_mpirun = {signal.SIGHUP, signal.SIGKILL}
        effects = Effects(self._call, self._signal, self.cut_off.__contains__, self.said.append)
        self.supervisor = Supervisor(RANKS, Limits(**limits), effects)
        for host, count in joined.items():
            for _ in range(count):
                self.supervisor.hear(host, Event("joined"))

    def _call(self, host, call):
        self.calls.append((self.now, host, call.name, *call.arguments))
        if host not in self.silent:
            value = host not in self.unconfirmed if call.name == "confirm" else None
            self._answers.append((host, Answer(call.name, value)))

    def _signal(self, number):
        self.signals.append((self.now, number))
        if number in self.ends_mpirun and self.mpirun_status is None:
            self.mpirun_status = -number

    def wait(self, seconds):
        """Return whether the job is over, at which the clock stops."""
        end = self.now + seconds
        while self.now < end and self.supervisor.phase != Phase.OVER:
            self.now += TICK
            while self._answers:
                self.supervisor.hear(*self._answers.pop(0))
            self.supervisor.advance(self.now, self.mpirun_status)
        return self.supervisor.phase == Phase.OVER

    def status(self, within):
        assert self.wait(within), self.supervisor.phase
        return self.supervisor.status

    def called(self, name):
        return {host: arguments for _, host, called, *arguments in self.calls if called == name}

    def errors(self):
        return [text.partition("\n")[0] for text in self.said]


def test_a_job_runs_for_as_long_as_it_likes_and_succeeds_once_its_ranks_are_confirmed():
    job = Job()
    assert not job.wait(3600)
    assert (job.calls, job.signals) == ([], [])
    job.mpirun_status = 0
    assert job.status(within=1) == 0
    assert job.called("confirm") == {"a": [1], "b": [2]}
    assert (job.called("finish"), job.said) == ({host: [0] for host in RANKS}, [])


def test_an_mpirun_that_succeeds_without_its_ranks_is_not_believed():
    job = Job()
    job.mpirun_status, job.unconfirmed = 0, {"b"}
    assert job.status(within=1) == 1
    assert job.errors() == ["error: mpirun has ended before the ranks did"]


def test_a_host_that_swaps_gets_two_minutes_to_confirm():
    job = Job()
    job.mpirun_status, job.silent = 0, {"b"}
    assert not job.wait(119)
    assert job.status(within=2) == 1
    assert job.errors()[0] == "error: b stopped answering"


def test_ranks_that_mpirun_never_starts_are_named_after_two_minutes():
    job = Job(joined={"a": 1, "b": 1})
    assert not job.wait(119)
    assert job.status(within=2) == 1
    assert job.errors() == ["error: mpirun has not started the ranks on b in 120 s"]


@pytest.mark.parametrize(("ended", "status"), [(7, 7), (-11, 139), (None, 1)])
def test_after_a_failure_an_mpirun_that_hangs_is_killed_and_the_rank_gives_the_status(
    ended, status
):
    job = Job()
    job.supervisor.hear("b", Event("ended", ended))
    assert not job.wait(3)
    assert job.status(within=1) == status
    assert [number for _, number in job.signals] == [signal.SIGKILL]
    assert job.called("finish") == {host: [status] for host in RANKS}


def test_a_lost_host_is_named_once_and_gets_three_seconds_to_end_its_own_ranks():
    job = Job()
    job.wait(100)
    for _ in range(2):
        job.supervisor.hear("b", Event("closed"))
    assert job.status(within=1) == 1
    assert job.errors() == ["error: b stopped answering"]
    assert (job.called("finish").keys(), job.supervisor.all_gone_at) == ({"desk", "a"}, 103)


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_restart_outwaits_a_silent_host_which_is_named_only_if_it_is_cut_off(is_cut_off):
    job = Job(lost_after=60)
    job.silent.add("b")
    job.cut_off.update(["b"] * is_cut_off)
    job.mpirun_status = 9
    assert job.status(within=3) == 9
    assert job.errors() == ["error: b stopped answering"] * is_cut_off
    assert job.supervisor.all_gone_at == job.now + 63


def test_no_rank_is_signalled_before_every_host_knows_of_the_stop():
    job = Job()
    job.silent.add("b")
    job.supervisor.receive_signal(signal.SIGTERM)
    job.wait(2)
    assert (job.called("announce_stop").keys(), job.called("pass_on")) == (RANKS.keys(), {})
    job.wait(TICK)
    assert job.called("pass_on") == {host: [signal.SIGTERM] for host in RANKS}


def test_a_stop_ends_when_the_last_host_has_saved():
    job = Job()
    job.supervisor.receive_signal(signal.SIGTERM)
    for host in RANKS:
        assert (job.wait(9), job.signals) == (False, [])
        job.supervisor.hear(host, Event("stopped"))
    assert job.status(within=1) == 143
    assert job.said == ["waiting up to 30 s for the ranks to save; Ctrl-C ends them now"]


def test_the_grace_ends_on_time():
    job = Job(grace=600)
    job.supervisor.receive_signal(signal.SIGTERM)
    assert (job.wait(600), job.signals) == (False, [])
    assert job.status(within=1) == 143
    assert job.errors()[-1] == "warning: the ranks have not ended in time"


@pytest.mark.parametrize(("later", "is_over"), [(0.25, False), (0.5, True)])
def test_a_second_ctrl_c_ends_the_grace_but_an_echo_of_the_first_does_not(later, is_over):
    job = Job()
    job.supervisor.receive_signal(signal.SIGINT)
    job.wait(later)
    job.supervisor.receive_signal(signal.SIGINT)
    assert job.wait(1) == is_over
    assert job.status(within=31) == 130


def test_a_hang_up_gives_no_time_to_save_and_a_warning_only_goes_to_mpirun():
    job = Job()
    job.supervisor.receive_signal(signal.SIGUSR1)
    assert (job.wait(60), job.signals) == (False, [(0, signal.SIGUSR1)])
    job.supervisor.receive_signal(signal.SIGHUP)
    assert (job.status(within=1), job.called("pass_on")) == (129, {})


def test_the_doctors_time_out():
    job = Job(timeout=200)
    assert not job.wait(199)
    assert (job.status(within=2), job.supervisor.timed_out) == (1, True)


HOSTS = st.sampled_from(list(RANKS))
ENDINGS = st.one_of(
    st.tuples(HOSTS, st.sampled_from([Event("closed"), Event("ended", 5), Event("ended")])),
    st.sampled_from([signal.SIGINT, signal.SIGTERM, signal.SIGHUP]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.tuples(ENDINGS, st.integers(0, 4)), min_size=1), st.sets(HOSTS), st.booleans())
def test_whatever_happens_a_job_ends_in_time_and_on_every_host(events, silent, mpirun_hangs):
    job = Job()
    job.silent = silent
    job.ends_mpirun -= {signal.SIGHUP} if mpirun_hangs else set()
    for event, pause in events:
        if job.supervisor.phase != Phase.OVER:
            if isinstance(event, tuple):
                job.supervisor.hear(*event)
            else:
                job.supervisor.receive_signal(event)
            job.wait(pause)
    assert job.status(within=40) != 0
    assert job.now < 40 and job.mpirun_status is not None
    lost = {host for host in RANKS if f"error: {host} stopped answering" in job.errors()}
    assert job.called("finish").keys() | lost == RANKS.keys()
