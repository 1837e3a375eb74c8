"""Each rank's share of its host's cores."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.launch import cores


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 24), st.integers(1, 24))
def test_shares_of_cores_are_even_and_keep_hardware_threads_together(count, ranks):
    machine = [cores.Core({core, core + count}) for core in range(count)]
    shares = [cores.share(machine, rank, ranks) for rank in range(ranks)]
    if ranks > count:
        assert set(shares) == {(frozenset(range(2 * count)), 1)}
        return
    assert sorted(cpu for share in shares for cpu in share.cpus) == list(range(2 * count))
    assert {share.threads for share in shares} <= {count // ranks, -(-count // ranks)}
    assert all(len({cpu % count for cpu in share.cpus}) == share.threads for share in shares)


@pytest.mark.parametrize("ranks", [2, 4, 5, 10])
def test_on_a_spark_each_rank_gets_its_share_of_the_fast_cores(tmp_path, monkeypatch, ranks):
    fast = {*range(5, 10), *range(15, 20)}
    for cpu in range(20):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{(1000 if cpu in fast else 720) + cpu // 10 * 13}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(20)))
    shares = [cores.share(cores.find(tmp_path), rank, ranks).cpus for rank in range(ranks)]
    assert sorted(cpu for share in shares for cpu in share) == list(range(20))
    assert {len(share) for share in shares} == {20 // ranks}
    assert {len(share & fast) for share in shares} <= {10 // ranks, -(-10 // ranks)}


def test_a_containers_quota_limits_the_threads_and_binds_nothing():
    assert cores.share([cores.Core({cpu}) for cpu in range(16)], 1, 2, quota=4) == (
        set(range(16)),
        2,
    )
