"""Works out where a job's time went, and the one change that would help most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytorch_mpi import settings
from pytorch_mpi.cluster.records import Health, Usage
from pytorch_mpi.jobs import prediction
from pytorch_mpi.jobs.prediction import Link, Prediction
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
class StepReport:
    """The median training step of the rank that computes longest."""

    steps: int
    rank: int
    seconds: float
    waiting_seconds: float
    transferring_seconds: float
    bytes: int
    compressed_bytes: int
    gradients: str
    # What the predictions are for. A job that shards its model has neither.
    link: Link | None
    predictions: list[Prediction]


@dataclass(frozen=True)
class JobReport:
    status: int
    restarts: int
    # Only those that have used the backend.
    ranks: list[RankReport]
    # The one that the others waited for, if they did so notably.
    slowest_rank: int | None
    advice: str
    step: StepReport | None = None


def make(
    outcome: Outcome, variables: Mapping[str, str], restarts: int, link_mbit: int | None = None
) -> JobReport:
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
    slowest, step = find_slowest(ranks), _of_step(outcome, compression, link_mbit)
    if step and step.predictions and len(outcome.layout.by_rank) == 1:
        remedies = filter(None, map(_for_board, ranks))
        advice = " ".join([advise_on_boards(step.predictions), *remedies])
    else:
        is_asked = variables.get(settings.GRADIENTS) == "compressed"
        may_compress = bool(step and step.predictions and not is_asked)
        advice = advise(ranks, is_wireless, compression, may_compress=may_compress)
    return JobReport(
        outcome.status, restarts, ranks, slowest.rank if slowest else None, advice, step
    )


def _of_step(outcome: Outcome, compression: str, link_mbit: int | None) -> StepReport | None:
    if not outcome.steps:
        return None
    step = max(outcome.steps.values(), key=lambda each: (each.computing, -each.waiting))
    measured = (
        Link.measured(usage.link_rate, usage.link_delay)
        for _, usage in outcome.usage.values()
        if usage.link_rate
    )
    link = Link(link_mbit) if link_mbit else next(measured, prediction.USUAL_LINK)
    return StepReport(
        step.count,
        step.rank,
        round(step.seconds, 6),
        round(step.waiting, 6),
        round(step.transferring, 6),
        bytes=step.bytes,
        compressed_bytes=step.compressed_bytes,
        gradients="compressed" if step.is_compressed else "exact",
        link=link if step.exchanges else None,
        predictions=(
            prediction.predict(step, link, may_code=compression != "off") if step.exchanges else []
        ),
    )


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


def advise_on_boards(predictions: Sequence[Prediction]) -> str:
    """For a job on one board."""
    four = next(each for each in predictions if each.boards == 4)
    if four.compressed_speed > (1 + _NOTABLE_SHARE) * four.exact_speed:
        speed, how = four.compressed_speed, "with `--gradients compressed`"
    else:
        speed, how = four.exact_speed, "with exact gradients"
    remedy = " For more, accumulate gradients over several batches." * (speed < four.boards / 2)
    return f"Four boards would do {speed:.1f} times the work of this one, {how}.{remedy}"


def advise(
    ranks: Sequence[RankReport],
    is_wireless: bool = False,
    compression: str = "auto",
    *,
    may_compress: bool = False,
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
        hosts = len({each.host for each in ranks})
        remedy = _for_transfers(hosts, is_wireless, compression, may_compress)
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


def _for_transfers(hosts: int, is_wireless: bool, compression: str, may_compress: bool) -> str:
    if hosts > 1 and is_wireless:
        return "Connect the boards by cable."
    if hosts > 1 and may_compress:
        return "If some error in the gradients will do, add `--gradients compressed`."
    if hosts > 1 and compression == "off":
        return "Unset PYTORCH_MPI_COMPRESSION, which then compresses without loss."
    if hosts > 1 and compression != "int8":
        return (
            "Use a faster switch, or if some error in the gradients will do, set "
            "PYTORCH_MPI_COMPRESSION=int8."
        )
    return "Accumulate gradients over several batches, so that they travel less often."
