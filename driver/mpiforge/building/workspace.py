"""Scratch space, in which one package at a time is built and tested."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpiforge import progress
from mpiforge.audit.run import audit
from mpiforge.base import conda, files, tools
from mpiforge.base.process import Command
from mpiforge.building import builders, emulation, prefetch, preflight, staging
from mpiforge.building.gpu_tests import GpuTests
from mpiforge.building.logs import Log
from mpiforge.channel import Channel, Record
from mpiforge.config import Config, Target
from mpiforge.errors import InputError, StepError
from mpiforge.machine import capacity, power
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.planning import source_cache
from mpiforge.planning.plan import Step
from mpiforge.progress import ShowLine
from mpiforge.recipes.resources import in_words
from mpiforge.settings import Settings, project_version

# The builder's prefixes are 255 characters long, and its own folders need their share.
_MAX_CACHE_PATH = 120
_MAX_FINDINGS = 10


def check_can_build(settings: Settings, targets: Sequence[Target]) -> None:
    if not files.is_plain(settings.cache) or len(str(settings.cache)) > _MAX_CACHE_PATH:
        raise InputError(
            f"cannot build under {settings.cache}",
            "configure scripts break on spaces, special characters and very long paths.",
            f"Pass --cache with a plain path of at most {_MAX_CACHE_PATH} characters.",
        )
    for target in targets:
        if not target.is_native:
            emulation.check_possible(target, settings.builder)


@dataclass(frozen=True)
class Workspace:
    root: Path
    lock: int
    settings: Settings
    config: Config
    gpu_tests: GpuTests

    def stage(self, step: Step) -> None:
        preflight.check(step.package, self.settings)
        cached = {s.name: source_cache.fetch(s, self.settings.cache) for s in step.package.sources}
        staging.stage(step, self._staged(step), cached)

    def log_path(self, step: Step) -> Path:
        return self.settings.logs / step.target.id / f"{step.record.package}.log"

    def prepare(self, step: Step, channel: Channel, needs: Sequence[Record]) -> None:
        """Offer the builder exactly the planned builds of our packages."""
        self._clear(step)
        conda.make_channel(self.root / "needs", [(r.subdir, channel.verify(r)) for r in needs])

    def build(self, step: Step, upcoming: Step | None = None) -> Path:
        """Build, with fewer jobs each time that memory runs out. ccache keeps what was done.

        Meanwhile the packages that the `upcoming` step needs are downloaded.
        """

        def watch(line: str) -> None:
            nonlocal upcoming
            if upcoming and line.startswith(builders.SCRIPT_STARTS):
                prefetch.start(upcoming, self.config.channels, self.root / "tmp")
                upcoming = None

        self.log_path(step).unlink(missing_ok=True)
        per_job = step.package.recipe.resources.memory_per_job
        jobs = self.settings.jobs or capacity.measure().jobs(per_job)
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
            progress.warn(
                f"{step.record.package} ran out of memory with {jobs} jobs; "
                f"going on with {jobs // 2}"
            )
            jobs //= 2
            files.remove_tree(self._output(step))

    def _build_once(self, step: Step, log: Log, jobs: int, watch: ShowLine) -> Path:
        command = builders.build_command(
            self._builder(), self._staged(step), self._output(step), self._channels(), step.target
        )
        self._run_builder("build", step, command, log, jobs, watch)
        package = self._output(step) / step.record.subdir / step.record.file
        if not package.is_file():
            raise log.failure(f"the builder made no {step.record.file}")
        return package

    def audit(self, step: Step, package: Path) -> None:
        with progress.step(f"audit {step.title}"):
            findings = audit(
                package, step.target, self.config, self._channels()[:1], self.root / "tmp"
            )
            if not findings:
                return
            log = Log(self.log_path(step))
            log.write("\n".join(map(str, findings)))
            raise StepError(
                f"{step.title} cannot run on {step.target.id}",
                *log.lines()[:_MAX_FINDINGS],
                f"Full log: {log.path}",
            )

    def test(self, step: Step, package: Path) -> str:
        """Run a package's test sections, and return the level that it reached."""
        if not step.package.recipe.has_tests:
            progress.warn(f"{step.record.package} has no tests: its level is `built`")
            return "built"
        command = builders.test_command(
            self._builder(), package, self._output(step), self._channels()
        )
        log = Log(self.log_path(step))
        jobs = self.settings.jobs or capacity.measure().cores
        with self.gpu_tests.naming_the_way_past(step.target):
            self._run_builder("test", step, command, log, jobs)
        return self.gpu_tests.level(log.lines()) if step.target.is_native else "emulated"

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
        return tools.provision(self.settings.builder, self.settings.cache)

    def _channels(self) -> list[str]:
        return [(self.root / "needs").as_uri(), *self.config.channels]

    def _run_builder(
        self,
        action: str,
        step: Step,
        command: Command,
        log: Log,
        jobs: int,
        watch: ShowLine = lambda line: None,
    ) -> None:
        virtual = virtual_packages_for(step.target)
        first = self.gpu_tests.for_builder(self.root) if action == "test" else []
        env = {
            **tools.BUILDER_ENVIRONMENT,
            **{f"CONDA_OVERRIDE_{key.strip('_').upper()}": v for key, v in virtual.items()},
            # The builder's own helpers, such as patchelf, lie beside it.
            "PATH": ":".join([*first, os.getenv("PATH", os.defpath), str(self._builder().parent)]),
            # Test environments go here, where the next build clears what a killed one left.
            "TMPDIR": str(self.root / "tmp"),
            "CPU_COUNT": str(jobs),
            "CCACHE_DIR": str(self.settings.ccache),
        }
        if not step.target.is_native:
            qemu = tools.provision("qemu-execve-aarch64", self.settings.cache)
            command = emulation.wrap(command, step.target, qemu, self.root)
        log.write(f"mpiforge {project_version()}: {action} {step.title} for {step.target.id}")
        with progress.step(f"{action} {step.title}") as show:

            def read(line: str) -> None:
                watch(line)
                show(line)

            if not log.run(command, read, cwd=self.root, env=env, lock=self.lock):
                what = "to build" if action == "build" else "its tests"
                raise log.failure(f"{step.title} failed {what}")


def _too_little_memory(step: Step, free: int, log: Log) -> StepError:
    expected = step.package.recipe.resources.memory
    needs = f"about {in_words(expected)}" if expected > free else f"more than {in_words(free)}"
    return StepError(
        f"{step.title} ran out of memory, even with one job",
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
def open_workspace(settings: Settings, config: Config) -> Iterator[Workspace]:
    """Take this machine's scratch space and the channel, waiting for other builds to end."""
    wait = "waiting for another build to finish"
    root = settings.cache / "work"
    with (
        files.locked(root.with_suffix(".lock"), wait) as lock,
        Channel(settings.channel).lock(wait),
    ):
        _clear_leftovers(root)
        (root / "tmp").mkdir()
        if advice := power.advice():
            progress.warn(advice)
        yield Workspace(root, lock, settings, config, GpuTests.choose(settings))
