"""The command `serve`."""

import json
import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytorch_mpi.cli import display, running
from pytorch_mpi.cli.long_jobs import Run, after_copying
from pytorch_mpi.cluster.hosts import find as find_hosts
from pytorch_mpi.findings import sanitize
from pytorch_mpi.jobs import preparation, program, restarts, survey
from pytorch_mpi.jobs.preparation import Job
from pytorch_mpi.jobs.printing import STDERR, Chunk
from pytorch_mpi.jobs.supervision import Outcome
from pytorch_mpi.jobs.supervisor import Phase
from pytorch_mpi.planning.layout import Layout
from pytorch_mpi.serving import model, planning
from pytorch_mpi.serving import options as vllms
from pytorch_mpi.sync import models
from pytorch_mpi.sync.copying import Request


def serve(options: Namespace) -> int:
    """Serve one model on all hosts with vLLM, whose own options may follow the model's name."""
    wanted = vllms.read(options.others)
    wanted.host, wanted.port = options.host or wanted.host, options.port or wanted.port
    if not wanted.served_model_name:
        wanted.served_model_name = [options.served]
        wanted.words.insert(0, f"--served-model-name={options.served}")
    ranks = options.ranks
    if wanted.tensor_parallel_size and wanted.pipeline_parallel_size:
        ranks = ranks or wanted.tensor_parallel_size * wanted.pipeline_parallel_size
    what = program.own_module("pytorch_mpi.serving.server")
    job = running.make_long_job(what, find_hosts(options.hostfile), ranks, options)
    if options.dry_run:
        return 0 if _plan(job, options.served, wanted, display.say) else 1
    name = options.name or sanitize(Path(options.served).absolute().name)
    return _Server(job, options, wanted).record(name)


def _plan(job: Job, name: str, wanted: vllms.Options, say: preparation.Say) -> Job | None:
    """Try the plan out before anything is copied. Return None if the job cannot start."""
    planner = planning.Planner(*model.find(name, wanted), wanted, say)
    # Rank 0 takes the requests, and on loopback only its own machine can send any.
    others = survey.without_this_machine(job.hosts)
    job = replace(job, hosts=sorted(job.hosts, key=others.__contains__), plan=planner.plan)
    with preparation.prepare(job, say, has_agents=True) as launch:
        if not launch.layout:
            restarts.say_findings(launch.findings, say)
        return job if launch.layout else None


class _Server(Run):
    def __init__(self, job: Job, options: Namespace, wanted: vllms.Options) -> None:
        super().__init__(job, options)
        self._wanted = wanted
        self._announced: Outcome | None = None

    def _tries(self) -> Iterator[Job]:
        name, wanted = self._options.served, self._wanted
        if not (job := _plan(self._job, name, wanted, self._say)):
            return
        if not Path(name).is_dir():
            name = models.at_revision(name, wanted.revision)
        request = Request([wanted.config] if wanted.config else [], [name])
        for number, copied in enumerate(after_copying(job, request, self._say)):
            if number == 0:
                self._say("starting vLLM, which can take some minutes")
            yield copied

    def _is_up(self, attempt: Outcome) -> bool:
        return attempt.is_ready

    def _observe(self, attempt: Outcome, phase: Phase) -> None:
        if attempt.is_ready and attempt is not self._announced:
            self._announced = attempt
            self._say(invite(self._wanted, attempt.layout, self._job))
        super()._observe(attempt, phase)

    def _show(self, chunk: Chunk) -> None:
        """Until a detached server is ready, vLLM's output shows how far it has come."""
        self._terminal.write(chunk._replace(stream=STDERR) if self._options.detach else chunk)


def invite(wanted: vllms.Options, layout: Layout, job: Job) -> str:
    """Say where the server is, with a request to try."""
    head, (host, port, path) = layout.by_rank[0], planning.find_address(wanted)
    is_local = bool(path) or host in ("localhost", "::1") or host.startswith("127.")
    if host in ("0.0.0.0", "::"):
        host = head.name
    place = "localhost" if path else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"http{'s' * bool(wanted.ssl_certfile)}://{place}/v1"
    assert wanted.served_model_name
    body = {
        "model": wanted.served_model_name[0],
        "messages": [{"role": "user", "content": "Hello"}],
    }
    curl = ["curl", f"{url}/chat/completions", *(["--unix-socket", path] if path else [])]
    curl += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    request = shlex.join(curl)
    if wanted.api_key or planning.has_key(job.variables):
        request += f' -H "Authorization: Bearer ${planning.KEY_VARIABLE}"'
    where = f" on {head.name} itself" * (is_local and head is not layout.launcher)
    return f"the model is served at {path or url}. Try this{where}:\n  {request}"
