"""When a job is started again, on a clock that the tests set."""

import itertools
from types import SimpleNamespace

import pytest

from pytorch_mpi.errors import CommandError
from pytorch_mpi.findings import Finding
from pytorch_mpi.jobs import restarts, standard_input
from pytorch_mpi.jobs.preparation import Job
from pytorch_mpi.jobs.supervision import Options, Outcome

DOWN = [Finding("b", "ssh", "it is down", "Plug it in.")]


class Site:
    """Each try takes the next of the results, and the last one repeats."""

    def __init__(self, *results):
        self.now, self.tries, self.said = 0, [], []
        self._results = itertools.chain(results, itertools.repeat(results[-1]))

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def run(self, max_restarts):
        jobs = itertools.repeat(Job(None, [], None, None, {}))
        attempts = restarts.run(
            jobs, max_restarts, Options(), self.said.append, self._try, self.monotonic, self.sleep
        )
        return [attempt.status for attempt in attempts]

    def _try(self, job, options, say):
        self.tries.append((self.now, job.variables["TORCHELASTIC_RESTART_COUNT"], options))
        if isinstance(result := next(self._results), Exception):
            raise result
        return result


def ended(status, **facts):
    return Outcome(SimpleNamespace(ranks={}), status=status, **facts)


@pytest.mark.parametrize(
    ("results", "statuses"),
    [
        ([ended(5), ended(6), ended(0)], [5, 6, 0]),
        ([ended(5)], [5, 5, 5, 5]),
        ([ended(143, was_interrupted=True)], [143]),
        ([ended(143), ended(138)], [143, 138]),
    ],
    ids=["success", "limit", "stopped", "Slurm's warning"],
)
def test_only_a_failure_is_followed_by_a_restart(results, statuses):
    assert Site(*results).run(max_restarts=3) == statuses


def test_a_restart_waits_for_a_lost_hosts_ranks_and_names_the_attempt_that_they_belong_to():
    site = Site(ended(1, job="first", seconds_until_gone=13), ended(0))
    assert site.run(max_restarts=1) == [1, 0]
    tries = [(when, count, options.earlier_jobs) for when, count, options in site.tries]
    assert tries == [(0, "0", []), (13, "1", ["first"])]


def test_the_first_start_does_not_wait_for_a_host():
    site = Site(DOWN)
    assert (site.run(max_restarts=9), site.now) == ([], 0)
    assert site.said == ["error: b: it is down\n  Plug it in."]


def test_each_restart_waits_ten_minutes_for_its_hosts_and_says_so_once():
    nine_minutes = [DOWN] * 270
    site = Site(ended(1), *nine_minutes, ended(2), DOWN)
    assert (site.run(max_restarts=9), site.now) == ([1, 2], 19 * 60)
    waiting = "waiting up to 10 minutes to restart, because of b: it is down"
    assert site.said[1::2] == [waiting] * 2
    assert site.said[-1].startswith("error: b: it is down")


def test_a_try_that_does_not_start_leaves_the_input_alone(monkeypatch):
    """A reader of an idle pipe would stay, with its thread, for each of the 300 tries."""
    opened = []
    monkeypatch.setattr(standard_input.Replay, "for_attempt", lambda _: opened.append(True))
    assert (Site(ended(1), DOWN).run(max_restarts=1), opened) == ([1], [])


def test_an_error_during_a_restart_counts_only_at_the_end_of_the_wait():
    site = Site(ended(1), CommandError("b stopped answering", "Check it."))
    with pytest.raises(CommandError, match="b stopped answering"):
        site.run(max_restarts=1)
    assert site.now == 600
    assert site.said[1].endswith("because of b stopped answering")
