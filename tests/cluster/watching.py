"""Starts a job, and watches it while it runs."""

import queue
import re
import subprocess
import threading
import time

import figures
from testbed import PATIENCE, finish, wait_until


def start(host, *arguments, **streams):
    return host.start(host.prefix / "bin/pytorch-mpi", *arguments, **streams)


def await_line(job, beginning):
    def read():
        return any(line.startswith(beginning) for line in job.stdout)

    # A thread, since a job that hangs would keep its pipe open for good.
    found = queue.SimpleQueue()
    threading.Thread(target=lambda: found.put(read()), daemon=True).start()
    assert found.get(timeout=PATIENCE), job.stderr.read()


def find(host, words):
    """Return the process whose command ends in these words."""
    [pid] = [pid for pid, command in host.processes().items() if command.endswith(words)]
    return pid


def await_silence(cluster):
    """A process that a job has left behind would stay for much longer."""
    wait_until(lambda: not cluster.processes(), 30)


def assert_ends(cluster, job, since, seconds):
    done = finish(job, 60)
    await_silence(cluster)
    figures.report("seconds until all has ended", time.monotonic() - since, seconds)
    assert done.returncode != 0
    assert "Raise --grace." not in done.stderr
    return done


class Log:
    """Takes a job's stdout and stderr as they come, with the time of each line."""

    def __init__(self, host, *arguments, env=None):
        self.job, self.lines = start(host, *arguments, env=env, stderr=subprocess.STDOUT), []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __repr__(self):
        return "".join(line for _, line in self.lines)

    def await_line(self, pattern, since=0, patience=180):
        """Return the time of the first such line since then, and its match."""
        deadline = time.monotonic() + patience
        while True:
            has_ended = not self._reader.is_alive()
            for moment, line in list(self.lines):
                if moment >= since and (match := re.search(pattern, line)):
                    return moment, match
            assert not has_ended and time.monotonic() < deadline, f"no {pattern!r} in:\n{self}"
            time.sleep(0.05)

    def finish(self):
        status = self.job.wait(PATIENCE)
        self._reader.join(5)
        return status

    def _read(self):
        for line in self.job.stdout:
            self.lines.append((time.monotonic(), line))


def left_running(cluster):
    """sshd cannot learn of a job's end while its link is cut."""
    found = (each for host in cluster.processes().values() for each in host.values())
    return [command for command in found if "sshd" not in command]
