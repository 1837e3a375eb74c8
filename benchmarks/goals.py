"""The backend's speed goals, judged from a comparison's results."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import names
from names import BUILTIN, GLOO, OURS, PEERS, UNCOMPRESSED, Json

from pytorch_mpi.bench.table import format_size

_MIB = 1 << 20
_RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
}
_LEADS = {4: {BUILTIN: 1.8, GLOO: 20}, 4096: {BUILTIN: 1.5, GLOO: 20}}
_LEADS[64 * _MIB] = {BUILTIN: 2.5, GLOO: 4}
_NEVER_UNDER = 0.95
_LARGE = 16 * _MIB
_AT_THE_WIRE = {"all_reduce": 0.97, "all_gather": 0.97, "reduce_scatter": 0.97}
_ON_TWO_LEVELS = {"all_reduce": 1.5, "all_gather": 1.5}
_IN_RANK_ORDER = {"all_reduce": 0.85, "all_gather": 0.85}


class Goal(NamedTuple):
    subject: str
    relation: str
    limit: float
    measured: float | None  # None where a peer or a tool was missing.

    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "holds" if _RELATIONS[self.relation](self.measured, self.limit) else "MISSED"


def lead(seconds: Json, peers: tuple[str, ...] = PEERS) -> float | None:
    """Return how many times as fast ours is as the best of those peers that ran."""
    times = [float(median(seconds[peer])) for peer in peers if peer in seconds]
    return min(times) / float(median(seconds[OURS])) if times else None


def judge(results: Json) -> list[Goal]:
    """Return the goals that these results bear on. All are stated for float32."""
    judges: dict[str, Callable[[Json], Iterator[Goal]]] = {
        names.ONE_MACHINE: _one_machine,
        names.FOUR_RANKS: _four_ranks,
        names.TCP: _tcp,
        names.SHAPED: _shaped,
        names.THREE_HOSTS: partial(_on_switch, "Three hosts", _AT_THE_WIRE),
        names.FOUR_HOSTS: partial(_on_switch, "Four hosts", _AT_THE_WIRE),
        names.EIGHT_HOSTS: partial(_on_switch, "Eight hosts", _AT_THE_WIRE),
        names.TWO_HOSTS_OF_FOUR: partial(_on_switch, "Two hosts of four", _ON_TWO_LEVELS),
        names.FOUR_HOSTS_OF_TWO: partial(_on_switch, "Four hosts of two", _IN_RANK_ORDER),
    }
    return [
        goal
        for name, setting in results["settings"].items()
        if "skipped" not in setting and results["dtype"] == "float32"
        for goal in judges[name](setting)
    ]


def _one_machine(setting: Json) -> Iterator[Goal]:
    for row in _rows(setting, "all_reduce"):
        for peer, limit in _LEADS.get(row["bytes"], {}).items():
            subject = f"all_reduce of {format_size(row['bytes'])}, times as fast as {peer}"
            yield Goal(subject, "at least", limit, lead(row["seconds"], (peer,)))
    for operation in names.OPERATIONS:
        yield from _worst_lead(operation, _rows(setting, operation), PEERS, _NEVER_UNDER)
    if "training" not in setting:
        return
    times = {dtype: median(seconds) for dtype, seconds in setting["half_precision"].items()}
    for dtype in ("bfloat16", "float16"):
        subject = f"all_reduce of 16 Mi {dtype}, share of float32's time"
        yield Goal(subject, "at most", 0.7, times[dtype] / times["float32"])
    for peer in PEERS:
        subject = f"DistributedDataParallel step, times as fast as {peer}"
        yield Goal(subject, "over", 1, lead(setting["training"], (peer,)))
    extra = setting["extra_memory"][OURS] / _MIB
    yield Goal("Extra MiB for an all_reduce of 1 GiB", "under", 64, extra)
    delay = 1000 * median(setting["import_seconds"])
    yield Goal("Milliseconds added to `import torch`", "at most", 20, delay)


def _four_ranks(setting: Json) -> Iterator[Goal]:
    return _worst_lead("Four ranks", setting["collectives"], (GLOO,), 1 / 1.5)


def _tcp(setting: Json, label: str = "TCP") -> Iterator[Goal]:
    return _worst_lead(f"{label}, all_reduce", _rows(setting, "all_reduce"), PEERS, _NEVER_UNDER)


def _shaped(setting: Json) -> Iterator[Goal]:
    yield from _tcp(setting, "1 Gbit/s")
    link = setting.get("link_bytes_per_second")
    for row in _uncompressed_rows(setting, "all_reduce"):
        if row["bytes"] >= _LARGE:
            # Between two ranks, the whole tensor's bytes cross the link once in each direction.
            share = link and row["bytes"] / median(row["seconds"][OURS]) / link
            subject = f"1 Gbit/s, all_reduce of {format_size(row['bytes'])}, share of iperf3's rate"
            yield Goal(subject, "at least", 0.9, share)


def _on_switch(label: str, limits: dict[str, float], setting: Json) -> Iterator[Goal]:
    for operation, limit in limits.items():
        rows = _uncompressed_rows(setting, operation)
        yield from _worst_lead(f"{label}, uncompressed {operation}", rows, (GLOO,), limit)


def _rows(setting: Json, operation: str) -> list[Json]:
    return [row for row in setting["collectives"] if row["operation"] == operation]


def _uncompressed_rows(setting: Json, operation: str) -> list[Json]:
    """Return rows that judge the schedule alone, which a codec's gain could hide."""
    return [
        row | {"seconds": row["seconds"] | {OURS: row["seconds"][UNCOMPRESSED]}}
        for row in _rows(setting, operation)
    ]


def _worst_lead(
    label: str, rows: list[Json], peers: tuple[str, ...], limit: float
) -> Iterator[Goal]:
    leads = [(ratio, row["bytes"]) for row in rows if (ratio := lead(row["seconds"], peers))]
    if not leads:
        return
    ratio, size = min(leads)
    ran = [peer for peer in peers if any(peer in row["seconds"] for row in rows)]
    against = ran[0] if len(ran) == 1 else "the better peer"
    subject = f"{label} at its worst size ({format_size(size)}), times as fast as {against}"
    yield Goal(subject, "at least", limit, ratio)
