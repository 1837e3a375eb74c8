"""The options that all commands share, each with its MPIFORGE_ variable."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from mpiforge.base import tools
from mpiforge.config.variants import load_config
from mpiforge.planning.resolve import check_names
from mpiforge.settings import Settings

Command = Callable[..., int | None]
Decorator = Callable[[Command], Command]


class UserPath(click.Path):
    """A path in which ~ works even where no shell expanded it, as after `NAME=`."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Path(value).expanduser(), param, ctx)


class _ChannelFolder(UserPath):
    def __init__(self) -> None:
        super().__init__(file_okay=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail("expected a folder. For a published channel, pass --reuse.", param, ctx)
        return super().convert(value, param, ctx)


class _Pair(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "pair"
    envvar_list_splitter = ":"

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name, _, rest = value.partition("=")
        if not name or not rest:
            self.fail(f"expected {param.metavar if param else 'NAME=VALUE'}.", param, ctx)
        return name.strip().lower(), self._kind.convert(rest, param, ctx)


def option(flag: str, name: str = "", **details: Any) -> Decorator:
    variable = "MPIFORGE_" + flag.lstrip("-").upper().replace("-", "_")
    return click.option(*filter(None, (flag, name)), envvar=variable, show_envvar=True, **details)


packages_argument = click.argument("packages", nargs=-1, metavar="[PACKAGE]...")


def output_option(text: str, default: str | None = None, **checks: bool) -> Decorator:
    return click.option("-o", "--output", type=UserPath(**checks), default=default, help=text)


def file_option(default: str) -> Decorator:
    text = f"The file to write, or - for stdout; {default} by default."
    return output_option(text, dir_okay=False, allow_dash=True)


def choice(choices: Sequence[str]) -> Any:
    return click.Choice(choices, case_sensitive=False)


_FOLDER = UserPath(file_okay=False)
_COMMON = (
    option("--target", "targets", multiple=True, metavar="GLOB", help="Targets; repeatable."),
    option("--torch-from", metavar="PROVIDER", type=str.lower, help="Where PyTorch comes from."),
    option("--channel", type=_ChannelFolder(), help="The channel to fill; ./channel by default."),
    option(
        "--reuse",
        multiple=True,
        metavar="ADDRESS",
        help="Take packages from this published channel, where it has them; repeatable.",
    ),
    option("--recipes", type=UserPath(exists=True, file_okay=False), help="Other recipes."),
    option(
        "--variants",
        multiple=True,
        type=UserPath(exists=True),
        help="Your own variant file, or a folder of them; repeatable.",
    ),
    option("--sources", type=choice(["upstream", "debian"]), help="Use this origin only."),
    option(
        "--source",
        "local_sources",
        multiple=True,
        metavar="NAME=PATH",
        type=_Pair(UserPath(exists=True)),
        help="Use your own archive or folder; repeatable.",
    ),
    option(
        "--source-version",
        "source_versions",
        multiple=True,
        metavar="NAME=VERSION",
        type=_Pair(click.STRING),
        help="Use another listed release; repeatable.",
    ),
    option(
        "--cuda-home",
        type=UserPath(exists=True, file_okay=False),
        help="Build with this CUDA toolkit, not conda's.",
    ),
    option("--refresh", is_flag=True, help="Solve PyTorch and try upstream sources anew."),
    option("--builder", type=choice(tools.BUILDERS), help="rattler-build by default."),
    option(
        "--jobs",
        metavar="N",
        type=click.IntRange(min=1),
        help="Compilers at once; by default, what memory and cores allow.",
    ),
    option("--no-gpu-tests", is_flag=True, help="Hide the GPU from the packages' tests."),
    option("--cache", type=_FOLDER, help="For sources, tools, ccache and scratch space."),
    option("--logs", type=_FOLDER, help="Where logs go; ./build/logs by default."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, on stdout."),
)


def choosing_options(settings: Settings) -> list[str]:
    """Return the options with which another command would mean the same packages."""
    default = Settings()
    pairs = [
        ("torch-from", settings.torch_from),
        ("channel", settings.channel != default.channel and settings.channel),
        ("recipes", settings.recipes != default.recipes and settings.recipes),
        ("sources", settings.sources),
        ("cuda-home", settings.cuda_home),
        *(("variants", path) for path in settings.variants),
        *(("source", f"{name}={path}") for name, path in settings.local_sources.items()),
        *(("source-version", f"{name}={v}") for name, v in settings.source_versions.items()),
    ]
    return [f"--{flag}={value}" for flag, value in pairs if value]


class Commands(click.Group):
    """Gives each command the common options, and passes it the Settings and the Config."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        # click would cut the description to one line.
        cmd.short_help = (cmd.help or "").partition("\n\n")[0]
        if cmd.callback and not isinstance(cmd, click.Group):
            cmd.callback = functools.partial(_run, cmd.callback)
            for add_option in _COMMON:
                add_option(cmd)
        super().add_command(cmd, name)


def _run(command: Command, /, as_json: bool, **arguments: Any) -> int | None:
    given = {field.name: arguments.pop(field.name) for field in fields(Settings)}
    for pairs in ("local_sources", "source_versions"):
        given[pairs] = dict(given[pairs])
    settings = Settings(**{name: value for name, value in given.items() if value})
    if given["cache"]:
        # Downloaded conda packages are the largest part, so they move too.
        os.environ.setdefault("RATTLER_CACHE_DIR", str(settings.cache / "rattler"))
    config = load_config(settings.variants)
    check_names(settings, config)
    return command(settings, config, **arguments)
