"""Says what a sync did on a host, and what it left as it was."""

from collections.abc import Collection, Iterator

from pytorch_mpi.errors import excerpt
from pytorch_mpi.findings import Finding, sanitize, some
from pytorch_mpi.sync.files import Tree
from pytorch_mpi.sync.originals import Originals
from pytorch_mpi.sync.updating import Outcome

_CODE = (".py", ".pyc", ".so")


def summaries(tree: Tree, outcome: Outcome) -> Iterator[str]:
    tops = sorted(tree.only or ())
    place = sanitize(f"{tree.root}/{tops[0]}") if len(tops) == 1 else str(tree.root)
    if outcome.files:
        count = f"{outcome.files:,} file{'s' * (outcome.files > 1)}"
        yield f"{place} got {count}, {outcome.bytes / 1e6:,.1f} MB"
    elif not (tree.files or tree.is_named):
        yield f"{place} got no file, since it has none here that git does not ignore"
    elif outcome.plan.kept or outcome.plan.left_over or outcome.set_aside:
        yield f"{place} got no file"
    else:
        yield f"{place} is up to date"
    for paths, store, is_for_a_week in outcome.set_aside:
        how_long = "for a week" if is_for_a_week else "until you delete it"
        yield f"set aside {_some(tree, paths)} in {sanitize(store)}, {how_long}"
    for store in outcome.recovered:
        yield f"what an interrupted sync had taken away is in {sanitize(store)}"


def findings(
    host: str, originals: Originals, outcome: Outcome, *, for_job: bool
) -> Iterator[Finding]:
    tree, wanted, plan = originals.tree, originals.wanted, outcome.plan
    again = f"`pytorch-mpi sync{' --environment' * tree.is_environment}"
    again += " ..." * tree.is_named

    def fault(paths: Collection[str], cause: str, remedy: str) -> list[Finding]:
        return [Finding(host, "files", cause.format(_some(tree, paths)), remedy)] if paths else []

    def warning(paths: Collection[str], cause: str, remedy: str) -> Iterator[Finding]:
        return map(Finding.as_warning, fault(paths, cause, remedy))

    yield from fault(
        [*plan.send, *plan.take_away], "{} changed there during the sync", f"Run {again}` again."
    )
    yield from warning(
        plan.kept,
        "it keeps its own {}, which sync did not put there",
        f"To set its own aside and send this machine's, use {again} --overwrite`. If each host "
        "is to have its own, " + ("leave them out." if tree.is_named else "have git ignore them."),
    )
    # A module is imported if it is there, and a file that was moved here would be read twice.
    moved = {(_name(path), wanted[path].digest) for path in wanted} if plan.left_over else set()
    misleading = {
        path
        for path in plan.left_over
        if for_job and (path.endswith(_CODE) or (_name(path), plan.entries[path].digest) in moved)
    }
    cause = "it has {}, which this machine does not have, and which may be left from an old copy"
    remedy = (
        f"To set them aside, use {again} --overwrite`. If they belong there, have git ignore them."
    )
    yield from fault(misleading, cause, remedy)
    yield from warning([p for p in plan.left_over if p not in misleading], cause, remedy)
    yield from warning(
        plan.not_emptied,
        "it keeps the folder {}, which is gone here, since it holds files that sync did not send",
        "Move or remove them there.",
    )
    yield from warning(
        outcome.outdated,
        "it has an old copy of {}, which git now ignores, so that it is no longer sent",
        "Send it with `pytorch-mpi sync PATH`, remove it there, or stop ignoring it.",
    )
    yield from warning(
        outcome.unsteady,
        "{} changed on this machine during the sync",
        f"Run {again}` again, or have git ignore what is still being written.",
    )


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _some(tree: Tree, paths: Collection[str]) -> str:
    return some([excerpt(path.removeprefix(f"{tree.root}/")) for path in sorted(paths)], 3)
