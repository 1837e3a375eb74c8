"""One wheel for a PyTorch that is already installed: the backend, and all that it runs on."""

import configparser
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpiforge import progress
from mpiforge.audit.elf import read_binary
from mpiforge.base import conda, files, process, templating, tools
from mpiforge.building.build import build
from mpiforge.building.logs import Log
from mpiforge.building.workspace import Workspace, open_workspace
from mpiforge.channel import Channel, Record
from mpiforge.config import Config, Target, targets
from mpiforge.config.exports import WheelRules
from mpiforge.errors import InputError
from mpiforge.export.interpreter import Interpreter, probe
from mpiforge.export.runtime import LOCATOR, Runtime
from mpiforge.machine import capacity
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.machine.selection import select_target, select_targets
from mpiforge.planning.resolve import resolve
from mpiforge.recipes.rendering import RenderedRecipe
from mpiforge.settings import Settings, project_version

_TOOLS = ("ccache", "patchelf ==0.17.2", "pip", "wheel")
# Takes the place of the build machine's path inside the carried files.
_NO_PREFIX = "/nonexistent"


@dataclass(frozen=True)
class Wheel:
    path: Path
    interpreter: Interpreter
    target: str
    carries: Sequence[Record]

    def to_json(self) -> dict[str, object]:
        return {
            "path": str(self.path),
            "target": self.target,
            "python": self.interpreter.python,
            "torch": self.interpreter.torch,
            "mpiforge": project_version(),
            "carries": [record.to_json() for record in self.carries],
        }


def wheel(settings: Settings, config: Config, python: str, folder: Path) -> Wheel:
    """Build it, test it, and only then put it in the folder."""
    if not (rules := config.exports.wheel):
        raise InputError("no variant file has `wheel`", "Add it to your exports.yaml.")
    with progress.step(f"ask {python} about its PyTorch"):
        interpreter = probe(python)
    target = _target_for(interpreter, settings, config)
    _check(interpreter, target, config)
    compiler = _compiler()
    packages = resolve(settings, config, [target], [rules.package]).packages
    recipe = next(package.recipe for package in packages if package.recipe.name == rules.package)
    if len(recipe.path_digests) != 1:
        raise InputError(
            f"{recipe.folder} cannot be exported as a wheel", "It needs one source, with `path`."
        )
    folder.mkdir(parents=True, exist_ok=True)
    carried = [step.record for step in build(settings, config, [target], rules.carries).listed]
    pins = (f"python {interpreter.python}.*", *_TOOLS, *rules.tools)
    toolbox = tools.environment("wheel-tools", pins, settings.cache)
    with open_workspace(settings, config) as workspace:
        maker = _Maker(workspace, rules, interpreter, target, toolbox, compiler)
        made = maker.make(recipe, carried)
        with files.replacing(folder / made.name) as partial:
            shutil.copyfile(made, partial)
        files.remove_tree(maker.root)
    return Wheel(folder / made.name, interpreter, target.id, carried)


def _major(version: str) -> str:
    return version.partition(".")[0]


def _target_for(interpreter: Interpreter, settings: Settings, config: Config) -> Target:
    """Only the target's system and CUDA matter, since Python and PyTorch are the user's."""
    target = select_target(settings, config)
    if not interpreter.cuda or _major(interpreter.cuda) == _major(target.cuda):
        return target
    for other in select_targets(settings, config, [f"{target.system}-*"]):
        if _major(other.cuda) == _major(interpreter.cuda):
            return other
    progress.warn(
        f"this PyTorch has CUDA {interpreter.cuda}, and {target.id} has {target.cuda}, so GPU "
        "tensors can travel only through host memory. Pass --target to change that."
    )
    return target


def _check(interpreter: Interpreter, target: Target, config: Config) -> None:
    if not target.is_native or interpreter.machine != target.machine:
        raise InputError(
            f"a wheel for {target.id} must be made on {target.machine}, with a Python for it",
            "Run this on the board, or in its container.",
        )
    series = ".".join(re.findall(r"\d+", interpreter.torch)[:2])
    general = [e for e in config.exclusions if {*e.match.patterns} <= {"python", "torch"}]
    asked = replace(target, python=interpreter.python, torch=series)
    reason = targets.exclusion_reason(general, asked)
    if reason or not interpreter.is_distributed:
        raise InputError(
            f"cannot make a wheel for PyTorch {interpreter.torch} on Python {interpreter.python}",
            reason or "It was built without torch.distributed.",
            "Install another PyTorch, or take one from a channel with `mpiforge build`.",
        )
    if not interpreter.has_headers:
        raise InputError(
            f"{interpreter.path} lacks Python.h",
            f"Install its headers, as with `apt-get install python{interpreter.python}-dev`.",
        )


def _compiler() -> str:
    # conda's would need a newer libstdc++ than the one that this PyTorch loads.
    if not (found := shutil.which(os.environ.get("CXX") or "c++")):
        raise InputError(
            "found no C++ compiler",
            "Install this system's, as with `apt-get install g++`, or name its program in CXX.",
        )
    return found


@dataclass(frozen=True)
class _Maker:
    workspace: Workspace
    rules: WheelRules
    interpreter: Interpreter
    target: Target
    toolbox: Path
    compiler: str

    @property
    def root(self) -> Path:
        return self.workspace.root / "wheel"

    @property
    def _log(self) -> Path:
        return self.workspace.settings.logs / self.target.id / "wheel.log"

    def make(self, recipe: RenderedRecipe, carried: Sequence[Record]) -> Path:
        self._log.unlink(missing_ok=True)
        subject = f"PyTorch {self.interpreter.torch} on {self.target.id}"
        Log(self._log).write(f"mpiforge {project_version()}: export a wheel for {subject}")
        (source,) = recipe.path_digests
        files.copy_tree((recipe.folder / source).resolve(), self.root / "source")
        files.copy_tree(recipe.folder, self.root / "recipe")
        self._install(carried)
        plain = self._compile(recipe.resources.memory_per_job)
        with progress.step(f"add {', '.join(r.package for r in carried)}"):
            self._tool("python", "-m", "wheel", "unpack", "--dest", self.root / "tree", plain)
            (tree,) = (self.root / "tree").iterdir()
            self._add_runtime(tree, carried)
            (self.root / "packed").mkdir()
            self._tool("python", "-m", "wheel", "pack", "--dest-dir", self.root / "packed", tree)
        (made,) = (self.root / "packed").iterdir()
        # So that the test cannot pass on a file that the wheel lacks.
        for used in ("linked", "carried", "tree"):
            files.remove_tree(self.root / used)
        self._test(made)
        return made

    def _install(self, carried: Sequence[Record]) -> None:
        """Install the packages twice: to link against, and to copy from."""
        channel, platform = Channel(self.workspace.settings.channel), self.target.platform
        with progress.step(f"install {', '.join(self.rules.carries)}"):
            needs = self.root / "needs"
            conda.make_channel(needs, [(r.subdir, channel.verify(r)) for r in carried])
            packages = conda.solve(
                [*(record.exact_spec for record in carried), *self.rules.links],
                [needs.as_uri(), *self.workspace.config.channels],
                platform,
                virtual_packages_for(self.target),
                constraints=[f"{name} <0.0a0" for name in self.rules.avoid],
            )
            conda.install(packages, self.root / "linked", platform)
            conda.install(packages, self.root / "carried", platform, written_prefix=_NO_PREFIX)

    def _compile(self, memory_per_job: int) -> Path:
        settings, linked = self.workspace.settings, self.root / "linked"
        env = {
            **self._with_tools(),
            **dict.fromkeys(
                (*self.rules.prefix_variables, *self.rules.build_variables), str(linked)
            ),
            "PATH": f"{linked / 'bin'}:{self.toolbox / 'bin'}:{os.getenv('PATH', os.defpath)}",
            # It could lead to another copy's headers.
            "CPATH": "",
            "CXX": self.compiler,
            # Error messages name source files, and need not name the maker's cache.
            "CXXFLAGS": f"{os.getenv('CXXFLAGS', '')} -ffile-prefix-map={self.root}=.".lstrip(),
            "CCACHE_DIR": str(settings.ccache),
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CMAKE_BUILD_PARALLEL_LEVEL": str(
                settings.jobs or capacity.measure().jobs(memory_per_job)
            ),
        }
        command: process.Command = [
            *_pip(self.interpreter.path, "wheel"),
            *("--verbose", "--no-build-isolation", f"--wheel-dir={self.root / 'plain'}"),
            # A fixed build folder lets ccache hit.
            f"--config-settings=build-dir={self.root / 'build'}",
            self.root / "source",
        ]
        self._run(f"build {self.rules.package} for PyTorch {self.interpreter.torch}", command, env)
        (plain,) = (self.root / "plain").iterdir()
        return plain

    def _add_runtime(self, tree: Path, carried: Sequence[Record]) -> None:
        known, module = self.workspace.config.libraries, f"{self.rules.package}_runtime"
        module = re.sub(r"\W", "_", module)
        made = (path for path in tree.rglob("*") if path.is_file())
        extensions = [(path, binary) for path in made if (binary := read_binary(path))]
        runtime = Runtime(
            self.root / "carried",
            tree / module,
            self.rules,
            (*known.system, *known.driver, *known.toolkit, *self.rules.from_system),
            lambda arguments: self._tool("patchelf", *arguments),
        )
        runtime.assemble([record.package for record in carried], extensions)
        if lacking := runtime.lacking_in_system():
            progress.warn(
                "the wheel needs newer system libraries for RoCE and InfiniBand than this machine "
                f"has ({', '.join(lacking)}), and will use TCP until rdma-core is upgraded. An "
                "environment from `mpiforge install` brings its own."
            )

        locator = self.root / "locate.c"
        locator.write_text(templating.render("locate.c", variables=self.rules.prefix_variables))
        flags = ("-shared", "-fPIC", "-O2", "-nodefaultlibs", "-lc", "-ldl")
        self._call(
            [self.compiler, "-x", "c", locator, *flags, "-o", runtime.folder / "lib" / LOCATOR]
        )

        commands = [c for c in self.rules.commands if (runtime.folder / "bin" / c).is_file()]
        launcher = templating.render("launcher.py", commands=commands)
        (runtime.folder / "__init__.py").write_text(launcher)
        (metadata,) = tree.glob("*.dist-info")
        _add_commands(metadata / "entry_points.txt", {c: f"{module}:{c}" for c in commands})
        for package, licences in runtime.licences().items():
            shutil.copytree(licences, metadata / "licenses" / package)
        records = json.dumps([record.to_json() for record in carried], indent=2)
        (runtime.folder / "records.json").write_text(records)

    def _test(self, made: Path) -> None:
        """Run the test in a venv that sees the user's packages, and so changes none of them."""
        venv = self.root / "venv"
        self._call([self.interpreter.path, "-m", "venv", "--without-pip", venv])
        self._call([*_pip(venv / "bin/python", "install"), made], self._with_tools())
        (packages,) = venv.glob("lib/python*/site-packages")
        folders = self.interpreter.search_path
        lines = (f"import site; site.addsitedir({folder!a})\n" for folder in folders)
        (packages / "users_packages.pth").write_text("".join(lines))
        env = {"PATH": f"{venv / 'bin'}:{os.getenv('PATH', os.defpath)}"}
        env |= self.workspace.gpu_tests.variables
        with self.workspace.gpu_tests.naming_the_way_past(self.target):
            self._run(f"test {made.name}", ["sh", "-c", self.rules.test], env, self.root / "recipe")

    def _with_tools(self) -> dict[str, str]:
        """Lend the user's Python our build tools, which are pure Python, without installing any."""
        packages = self.toolbox / f"lib/python{self.interpreter.python}/site-packages"
        return {"PYTHONPATH": ":".join(filter(None, (str(packages), os.getenv("PYTHONPATH"))))}

    def _tool(self, name: str, *arguments: str | Path) -> None:
        self._call([self.toolbox / "bin" / name, *arguments], {"PYTHONPATH": ""})

    def _call(self, command: process.Command, env: Mapping[str, str] | None = None) -> None:
        answer = process.capture(command, env=env)
        if answer.returncode != 0:
            log = Log(self._log)
            log.write(answer.stdout + answer.stderr)
            raise log.failure(f"{Path(command[0]).name} failed while making the wheel")

    def _run(
        self, title: str, command: process.Command, env: Mapping[str, str], cwd: Path | None = None
    ) -> None:
        log = Log(self._log)
        with progress.step(title) as show:
            if not log.run(command, show, cwd=cwd or self.root, env=env, lock=self.workspace.lock):
                raise log.failure(f"failed to {title}")


def _pip(python: Path, action: str) -> process.Command:
    quiet = ("--isolated", "--disable-pip-version-check", "--no-cache-dir")
    return [python, "-m", "pip", *quiet, action, "--no-deps", "--no-index"]


def _add_commands(path: Path, commands: Mapping[str, str]) -> None:
    entry_points = configparser.ConfigParser(delimiters=["="], interpolation=None)
    entry_points.optionxform = str  # type: ignore[assignment,method-assign]
    entry_points.read(path, encoding="utf-8")
    entry_points.read_dict({"console_scripts": commands})
    with path.open("w", encoding="utf-8") as file:
        entry_points.write(file)
