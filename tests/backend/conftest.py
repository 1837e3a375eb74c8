"""Runs the body of a test marked `ranks(count, VARIABLE=value)` on every rank of an MPI job."""

import inspect

import jobs
import pytest
import stand_in
from pool import Pool


class Pools:
    """Keeps the latest job for as long as tests ask for the same one."""

    def __init__(self):
        self._wanted = None
        self._pool = None

    def get(self, count, variables):
        if self._wanted != (count, variables) or not self._pool.is_usable:
            self.close()
            self._wanted, self._pool = (count, variables), Pool(count, variables)
        return self._pool

    def close(self):
        pool, self._pool, self._wanted = self._pool, None, None
        if pool:
            pool.close()


@pytest.fixture(scope="session", autouse=True)
def pools():
    pools = Pools()
    yield pools
    pools.close()


def pytest_runtest_setup(item):
    if stand_in.is_needed and item.get_closest_marker("cuda"):
        stand_in.build()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: repr(item.get_closest_marker("ranks")))


def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    function, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
    patience = jobs.PATIENCE * (10 if pyfuncitem.get_closest_marker("slow") else 1)
    pool = fixtures["pools"].get(*mark.args, mark.kwargs)
    pool.run(function.__module__, function.__name__, arguments, patience)
    return True
