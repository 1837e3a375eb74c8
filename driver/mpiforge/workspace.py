"""Scratch space, in which one package at a time is built and tested."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpiforge import (
    builders,
    capacity,
    conda,
    emulation,
    files,
    host,
    power,
    prefetch,
    preflight,
    process,
    staging,
)
from mpiforge.audit.run import audit
from mpiforge.demands import in_words
from mpiforge.errors import InputError, StepError
from mpiforge.logs import Log
from mpiforge.plan import Step
from mpiforge.progress import ShowLine
from mpiforge.project import Project
from mpiforge.records import Record
from mpiforge.settings import Settings
from mpiforge.targets import Target

# A test section prints this line once it has used a GPU.
_GPU_MARK = "mpiforge: tested on a GPU"
# The builder's prefixes are 255 characters long, and its own folders need their share.
_MAX_CACHE_PATH = 120
_MAX_FINDINGS = 10


def check_can_build(settings: Settings, targets: Sequence[Target]) -> None:
    path = str(settings.cache)
    if not re.fullmatch(r"[A-Za-z0-9_./+-]+", path) or len(path) > _MAX_CACHE_PATH:
        raise InputError(
            f"cannot build under {path}",
            "configure scripts break on spaces, special characters and very long paths.",
            f"Pass --cache with a plain path of at most {_MAX_CACHE_PATH} characters.",
        )
    for target in targets:
        if target.platform != host.this_platform():
            emulation.check_possible(target, settings.builder)


@dataclass(frozen=True)
class Workspace:
    project: Project
    root: Path
    lock: int

    def stage(self, step: Step) -> None:
        preflight.check(step.package, self.project.settings, self._ccache())
        staging.stage(step, self._staged(step), self.project.settings.cache)

    def log_path(self, step: Step) -> Path:
        return self.project.settings.logs / step.package.target.id / f"{step.record.package}.log"

    def prepare(self, step: Step, needs: Sequence[Record]) -> None:
        """Offer the builder exactly the planned builds of our packages."""
        self._clear(step)
        channel = self.project.channel
        conda.make_channel(self.root / "needs", [(r.subdir, channel.verify(r)) for r in needs])

    def build(self, step: Step, upcoming: Step | None = None) -> Path:
        """Build, with fewer jobs each time that memory runs out. ccache keeps what was done.

        Meanwhile the packages that the `upcoming` step needs are downloaded.
        """

        def watch(line: str) -> None:
            if upcoming and line.startswith(builders.SCRIPT_STARTS):
                prefetch.start(upcoming, self.project.variants.channels, self.root / "tmp")

        self.log_path(step).unlink(missing_ok=True)
        per_job = step.package.recipe.demands.memory_per_job
        jobs = self.project.settings.jobs or capacity.measure().jobs(per_job)
        while True:
            free, kills = capacity.measure(), capacity.memory_kills()
            log = Log(self.log_path(step))
            try:
                return self._build_once(step, log, jobs, watch)
            except StepError:
                if not log.tells_of_no_memory(kernel_has_killed=capacity.memory_kills() > kills):
                    raise
            if jobs == 1:
                raise _too_little_memory(step, free.memory, log)
            self.project.progress.warn(
                f"{step.record.package} ran out of memory with {jobs} jobs; "
                f"going on with {jobs // 2}"
            )
            jobs //= 2
            files.remove_tree(self._output(step))

    def _build_once(self, step: Step, log: Log, jobs: int, watch: ShowLine) -> Path:
        command = builders.build_command(
            self._builder(),
            self._staged(step),
            self._output(step),
            self._channels(),
            step.package.target.platform,
        )
        self._run("build", step, command, log, jobs, watch)
        package = self._output(step) / step.record.subdir / step.record.file
        if not package.is_file():
            raise log.failure(f"the builder made no {step.record.file}")
        return package

    def audit(self, step: Step, package: Path) -> None:
        name = f"{step.record.package} {step.record.version}"
        with self.project.progress.step(f"audit {name}"):
            findings = audit(
                self.project, package, step.package.target, self._channels()[:1], self.root / "tmp"
            )
            if not findings:
                return
            with closing(Log(self.log_path(step))) as log:
                lines = [log.write(str(finding)) for finding in findings]
            raise StepError(
                f"{name} cannot run on {step.package.target.id}",
                *lines[:_MAX_FINDINGS],
                f"Full log: {log.path}",
            )

    def test(self, step: Step, package: Path) -> str:
        """Run a package's test sections, and return the level that it reached."""
        if not step.package.recipe.has_tests:
            self.project.progress.warn(f"{step.record.package} has no tests: its level is `built`")
            return "built"
        command = builders.test_command(
            self._builder(), package, self._output(step), self._channels()
        )
        log = Log(self.log_path(step))
        jobs = self.project.settings.jobs or capacity.measure().cores
        self._run("test", step, command, log, jobs)
        if step.package.target.platform != host.this_platform():
            return "emulated"
        return "gpu-tested" if _GPU_MARK in log.lines() else "tested"

    def finish(self, step: Step) -> None:
        """Free the space. After a failure it is kept instead, for a look inside."""
        self._clear(step)
        files.remove_tree(self._staged(step))

    def _clear(self, step: Step) -> None:
        files.remove_tree(self.root / "needs")
        files.remove_tree(self._output(step))

    def _staged(self, step: Step) -> Path:
        return self.root / "staged" / step.record.stem

    def _output(self, step: Step) -> Path:
        return self.root / step.record.package / "output"

    def _builder(self) -> Path:
        return self.project.tool(self.project.settings.builder)

    def _channels(self) -> list[str]:
        return [(self.root / "needs").as_uri(), *self.project.variants.channels]

    def _ccache(self) -> Path:
        return Path(os.getenv("CCACHE_DIR") or self.project.settings.cache / "ccache").resolve()

    def _run(
        self,
        action: str,
        step: Step,
        command: process.Command,
        log: Log,
        jobs: int,
        watch: ShowLine = lambda line: None,
    ) -> None:
        name = f"{step.record.package} {step.record.version}"
        pretended = conda.pretended(step.package.target)
        env = {
            **builders.ENVIRONMENT,
            **{f"CONDA_OVERRIDE_{key.strip('_').upper()}": v for key, v in pretended.items()},
            # The builder's own helpers, such as patchelf, lie beside it.
            "PATH": f"{os.getenv('PATH', os.defpath)}:{self._builder().parent}",
            # Test environments go here, where the next build clears what a killed one left.
            "TMPDIR": str(self.root / "tmp"),
            "CPU_COUNT": str(jobs),
            "CCACHE_DIR": str(self._ccache()),
        }
        if step.package.target.platform != host.this_platform():
            qemu = self.project.tool("qemu-execve-aarch64")
            command = emulation.wrap(command, step.package.target, qemu, self.root)
        with closing(log), self.project.progress.step(f"{action} {name}") as show:

            def read(line: str) -> None:
                watch(line)
                show(log.write(line))

            status = process.stream(command, read, cwd=self.root, env=env, locks=[self.lock])
            if status < 0:
                log.write(f"Error: the builder was ended by {signal.Signals(-status).name}")
            if status != 0:
                what = "to build" if action == "build" else "its tests"
                raise log.failure(f"{name} failed {what}")


def _too_little_memory(step: Step, free: int, log: Log) -> StepError:
    expected = step.package.recipe.demands.memory
    needs = f"about {in_words(expected)}" if expected > free else f"more than {in_words(free)}"
    return StepError(
        f"{step.record.package} {step.record.version} ran out of memory, even with one job",
        f"It needs {needs}, and {in_words(free)} was free.",
        f"{preflight.MORE_MEMORY} Then the same command goes on from here.",
        f"Full log: {log.path}",
    )


def _clear_leftovers(root: Path) -> None:
    mark = root / ".mpiforge"
    leftovers = [path for path in root.glob("*") if path != mark]
    if leftovers and not mark.exists():
        raise InputError(
            f"{root} holds files that mpiforge did not make, and every build empties it",
            "Pass --cache with a folder of its own.",
        )
    for leftover in leftovers:
        files.remove_tree(leftover)
    root.mkdir(exist_ok=True)
    mark.touch()


@contextmanager
def open_workspace(project: Project) -> Iterator[Workspace]:
    """Take this machine's scratch space and the channel, waiting for other builds to end."""

    def wait() -> None:
        project.progress.note("waiting for another build to finish")

    root = project.settings.cache / "work"
    with files.locked(root.with_suffix(".lock"), wait) as lock, project.channel.lock(wait):
        _clear_leftovers(root)
        (root / "tmp").mkdir()
        if advice := power.advice():
            project.progress.warn(advice)
        yield Workspace(project, root, lock)
