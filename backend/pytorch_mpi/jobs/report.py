"""Works out where a job's time went, and the one change that would help most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytorch_mpi.cluster.records import Health, Usage
from pytorch_mpi.jobs.supervision import Outcome

# Of the job's time. A smaller loss is not worth a change.
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class RankReport:
    rank: int
    host: str
    computing_seconds: float
    waiting_seconds: float
    transferring_seconds: float
    bytes: int
    compressed_bytes: int
    power_mode: str | None = None
    highest_celsius: float | None = None
    throttled_seconds: float | None = None
    overcurrent_events: int | None = None

    @property
    def seconds(self) -> float:
        return self.computing_seconds + self.waiting_seconds + self.transferring_seconds


@dataclass(frozen=True)
class JobReport:
    status: int
    restarts: int
    # Only those that have used the backend.
    ranks: list[RankReport]
    # The one that the others waited for, if they did so notably.
    slowest_rank: int | None
    advice: str


def make(outcome: Outcome, variables: Mapping[str, str], restarts: int) -> JobReport:
    ranks = [
        _of_rank(usage, node.name, outcome.health.get(node, Health()))
        for _, (node, usage) in sorted(outcome.usage.items())
    ]
    if outcome.status and not outcome.was_interrupted:
        # The times then show who has waited for the failure, and not how the job ran.
        return JobReport(outcome.status, restarts, ranks, None, "")
    ends = [end for link in outcome.layout.links for end in link.ends.values()]
    is_wireless = any(end.is_wireless for end in ends)
    compression = variables.get("PYTORCH_MPI_COMPRESSION") or "auto"
    slowest, advice = find_slowest(ranks), advise(ranks, is_wireless, compression)
    return JobReport(outcome.status, restarts, ranks, slowest.rank if slowest else None, advice)


def _of_rank(usage: Usage, host: str, health: Health) -> RankReport:
    # Calls of several groups can be under way at once.
    computing = max(0, usage.seconds - usage.waiting - usage.transferring)
    computing, waiting, transferring = (
        round(each, 3) for each in (computing, usage.waiting, usage.transferring)
    )
    sent = usage.bytes, usage.compressed_bytes
    board = {name: value for name, value in vars(health).items() if name != "celsius"}
    return RankReport(usage.rank, host, computing, waiting, transferring, *sent, **board)


def find_slowest(ranks: Sequence[RankReport]) -> RankReport | None:
    if len(ranks) < 2:
        return None
    slowest = min(ranks, key=lambda each: each.waiting_seconds)
    is_notable = _waited_for(slowest, ranks) > _NOTABLE_SHARE * slowest.seconds
    return slowest if is_notable else None


def advise(
    ranks: Sequence[RankReport], is_wireless: bool = False, compression: str = "auto"
) -> str:
    if not ranks:
        return "No rank has used the mpi backend. Add --backend mpi."
    total = fmean(each.seconds for each in ranks) or 1
    transferring = fmean(each.transferring_seconds for each in ranks)
    waiting = fmean(each.waiting_seconds for each in ranks)
    slowest = find_slowest(ranks)
    if slowest and (lost := _waited_for(slowest, ranks)) >= transferring:
        remedy = _for_board(slowest) or (
            "Give it less work, or find what holds it up there: its data, its disk or another "
            "program."
        )
        return (
            f"The others waited for rank {slowest.rank}, on {slowest.host}, for "
            f"{lost / total:.0%} of the time. {remedy}"
        )
    if transferring >= _NOTABLE_SHARE * total and (slowest or transferring >= waiting):
        remedy = _for_transfers(len({each.host for each in ranks}), is_wireless, compression)
        return f"Transfers took {transferring / total:.0%} of the time. {remedy}"
    if waiting >= _NOTABLE_SHARE * total:
        return (
            f"The ranks waited for each other in turn for {waiting / total:.0%} of the time. Do "
            "more work between calls, as with a larger batch or accumulated gradients."
        )
    remedy = next(filter(None, map(_for_board, ranks)), "More or faster boards would help most.")
    return (
        f"The ranks computed for {1 - (waiting + transferring) / total:.0%} of the time. {remedy}"
    )


def _waited_for(slowest: RankReport, ranks: Sequence[RankReport]) -> float:
    others = (each.waiting_seconds for each in ranks if each is not slowest)
    return fmean(others) - slowest.waiting_seconds


def _for_board(rank: RankReport) -> str | None:
    if (rank.throttled_seconds or 0) >= _NOTABLE_SHARE * rank.seconds > 0:
        return f"Cool {rank.host} better: heat slowed it for {rank.throttled_seconds:.0f} s."
    if rank.power_mode and "MAXN" not in rank.power_mode:
        return f"Raise the power mode of {rank.host} from {rank.power_mode}, with `sudo nvpmodel`."
    if (rank.overcurrent_events or 0) > rank.seconds:
        return (
            f"Check the power supply of {rank.host}, or lower its power mode: it drew too much "
            f"current {rank.overcurrent_events:,} times."
        )
    return None


def _for_transfers(hosts: int, is_wireless: bool, compression: str) -> str:
    if hosts > 1 and is_wireless:
        return "Connect the boards by cable."
    if hosts > 1 and compression == "off":
        return "Unset PYTORCH_MPI_COMPRESSION, which then compresses without loss."
    if hosts > 1 and compression != "int8":
        return (
            "Use a faster switch, or if some error in the gradients will do, set "
            "PYTORCH_MPI_COMPRESSION=int8."
        )
    return "Accumulate gradients over several batches, so that they travel less often."
