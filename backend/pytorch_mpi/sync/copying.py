"""Copies the current folder, other paths, models and the environment to all hosts at once.

    files (what to send) -> originals (their digests) -> remote (what each host is) -> updating

On each host, updating goes:

    survey (what it has, and its manifest) -> plan -> staging (rsync, and the moves into place)
"""

import secrets
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from pytorch_mpi.agent.files.manifest import MARK_PREFIX
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import CommandError, excerpt
from pytorch_mpi.findings import Finding, has_faults, some
from pytorch_mpi.jobs import survey
from pytorch_mpi.jobs.preparation import Say
from pytorch_mpi.share.checks import is_shared
from pytorch_mpi.sync import files, messages, models, remote
from pytorch_mpi.sync.originals import Originals
from pytorch_mpi.sync.remote import Description
from pytorch_mpi.sync.updating import Update
from pytorch_mpi.sync.visits import READING, Progress, Visit, on_each, require_programs, visiting


class Request(NamedTuple):
    # Without either, the current folder is copied.
    paths: Sequence[Path] = ()
    models: Sequence[str] = ()
    # The folders that jobs share. What a host shows there is this machine's own.
    shared: Sequence[str] = ()
    environment: bool = False
    overwrite: bool = False
    # What would give a job a wrong result is then a fault, and not only a warning.
    for_job: bool = False


def copy(hosts: Sequence[Host], request: Request, progress: Progress, say: Say) -> list[Visit]:
    # As in from_pretrained, a model's name may be a folder's.
    folders = [name for name in request.models if Path(name).is_dir()]
    targets = models.targets_of(path for name in folders for path in Path(name).rglob("*"))
    trees = files.of_paths([*request.paths, *map(Path, folders), *targets], request.shared)
    of_models = [models.find(name, say) for name in request.models if name not in folders]
    if not (others := survey.without_this_machine(hosts)):
        return []
    require_programs("rsync", "git")
    if not (request.paths or request.models):
        if request.for_job and is_shared(str(Path.cwd()), request.shared):
            return []
        files.refuse_shared(str(Path.cwd()), request.shared)
        trees = [files.of_folder(Path.cwd(), request.shared)]
    if links := files.find_leading_out(trees):
        say(
            f"warning: these links lead to what is not sent: {some(list(map(excerpt, links)), 3)}\n"
            "  Name that too, unless the hosts have it."
        )
    with visiting(others) as (visits, pool):
        # The hosts are logged in to meanwhile.
        trees = [*([files.of_environment()] if request.environment else ()), *trees, *of_models]
        here, there = visits[0].description, visits[1:]

        def describe(visit: Visit) -> None:
            if visit.description.system != here.system and request.environment:
                raise _other_system(visit.description, here)

        def reading(percentage: int) -> None:
            progress(READING, f"{percentage}%")

        def serve(visit: Visit) -> None:
            shell, name = visit.shell, visit.host.name
            rsync = visit.find_rsync(here)
            if not all(visit.served_by):
                visit.lock(progress)
            for originals, server in zip(sources, visit.served_by, strict=True):
                if originals and not server:
                    update = Update(
                        shell, visit.description.name, originals, overwrite=request.overwrite
                    )
                    outcome = update.run(rsync, lambda n: progress(name, f"{n}%"))
                    visit.summaries += messages.summaries(originals.tree, outcome)
                    visit.findings += messages.findings(
                        name, originals, outcome, for_job=request.for_job
                    )
            # Another sync need not wait for the slowest host.
            shell.close()

        on_each(pool, there, describe)
        _find_shared([str(tree.root) for tree in trees], visits, pool)
        sources: list[Originals | None] = []
        for index, tree in enumerate(trees):
            servers = [(visit, visit.served_by[index]) for visit in there if not visit.has_failed]
            for visit in (visit for visit, server in servers if server):
                visit.summaries.append(f"{tree.root} is on a shared file system")
            is_needed = any(server is None for _, server in servers)
            sources.append(Originals(tree, reading) if is_needed else None)
        on_each(pool, there, serve)
    for visit in there:
        if not (request.for_job or all(map(models.is_where_ranks_look, of_models))):
            cause = "its ranks will not look in this cache, since they do not get XDG_CACHE_HOME"
            remedy = f"Export HF_HUB_CACHE={shlex.quote(str(of_models[0].root))} for the job."
            visit.findings.append(Finding(visit.host.name, "files", cause, remedy, "warning"))
        for server in visit.served_by:
            if server and has_faults(server.findings) and not visit.has_failed:
                cause = f"it shares a folder with {server.host.name}, whose sync failed"
                visit.fail(cause, "Mend that, and sync again.")
    return there


def _other_system(there: Description, here: Description) -> CommandError:
    install = f"./pixiw run build-all && ./pixiw run mpiforge install {shlex.quote(sys.prefix)}"
    return CommandError(
        f"it is {there.system}, and the environment is for {here.system}",
        f"In a clone of mpiforge there, run `{install}`. Then sync without --environment.",
    )


def _find_shared(roots: Sequence[str], visits: Sequence[Visit], pool: Executor) -> None:
    """Of the machines that share a folder, the first serves it. A read-only one is not noticed."""
    prefix = f"{MARK_PREFIX}{secrets.token_hex(8)}-"
    numbers = {visit: number for number, visit in enumerate(visits)}

    def look(visit: Visit) -> None:
        for marks in remote.find_marks(visit.shell, roots, prefix):
            first = min(map(int, marks), default=numbers[visit])
            visit.served_by.append(visits[first] if first < numbers[visit] else None)

    on_each(pool, visits, lambda each: remote.mark(each.shell, roots, f"{prefix}{numbers[each]}"))
    on_each(pool, visits[1:], look)
    on_each(pool, visits, lambda each: each.shell.run("unmark"))
