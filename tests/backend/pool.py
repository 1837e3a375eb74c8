"""One MPI job that runs test after test, since starting a job takes longer than most tests.

Run as a script, this file is one rank of such a job.
"""

import faulthandler
import importlib
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import connection
from pathlib import Path

import jobs
import pytest


class Pool:
    def __init__(self, count, variables):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        folder = Path(self._folder.name)
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*jobs.mpirun(count), sys.executable, __file__, folder],
                env=jobs.environment(**variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._count = count
        self._ranks = []
        self.is_usable = True

    def run(self, module, function, arguments, patience):
        """Call the function on every rank, and fail or skip as the ranks do."""
        self.is_usable = False
        deadline = time.monotonic() + patience
        while len(self._ranks) < self._count:
            self._require_life(deadline)
            try:
                self._ranks.append(connection.Client(f"{self._folder.name}/{len(self._ranks)}"))
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.05)

        for rank in self._ranks:
            rank.send((module, function, arguments, patience))
        busy, skipped = list(self._ranks), None
        while busy:
            self._require_life(deadline)
            for rank in connection.wait(busy, timeout=1):
                busy.remove(rank)
                try:
                    verdict, details = rank.recv()
                except (EOFError, ConnectionError):
                    verdict, details = "failed", "it died"
                if verdict == "failed":
                    self._fail(f"rank {self._ranks.index(rank)}: {details}")
                skipped = skipped or details
        self.is_usable = True
        if skipped:
            pytest.skip(skipped)

    def close(self):
        """End the job. One that has passed its tests must also exit cleanly."""
        for rank in self._ranks:
            rank.close()
        try:
            if self.is_usable:
                assert self._process.wait(jobs.PATIENCE) == 0, self._log.read_text()
        finally:
            jobs.stop(self._process)
            self._folder.cleanup()

    def _require_life(self, deadline):
        if self._process.poll() is not None:
            self._fail(f"mpirun exited with status {self._process.returncode}")
        if time.monotonic() > deadline:
            self._fail("the ranks did not finish in time")

    def _fail(self, reason):
        jobs.stop(self._process)
        pytest.fail(f"{reason}\nThe job's output:\n{self._log.read_text()[-6000:]}", pytrace=False)


def serve(folder):
    import torch.distributed as dist

    sys.path.append(str(jobs.HERE.parent))  # As pytest.ini does.
    dist.init_process_group("mpi", timeout=timedelta(seconds=jobs.PATIENCE))
    with connection.Listener(f"{folder}/{dist.get_rank()}") as listener:
        tests = listener.accept()
    while True:
        try:
            module, function, arguments, patience = tests.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(0.9 * patience)  # The log tells where a rank hung.
        try:
            getattr(importlib.import_module(module), function)(**arguments)
            tests.send(("passed", None))
        except pytest.skip.Exception as skip:
            tests.send(("skipped", skip.msg))
        except (Exception, pytest.fail.Exception):
            tests.send(("failed", traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve(sys.argv[1])
