"""Writes reference/commands.md from the help of `mpiforge` and `pytorch-mpi`.

`update_commands.py --check` fails if the page is out of date.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from mpiforge.cli.commands import mpiforge

PAGE = Path(__file__).parent / "reference/commands.md"
BACKEND = Path(__file__).resolve().parents[1] / "backend"
WIDTH = 100
INTRODUCTION = """\
<!-- docs/update_commands.py writes this page from the commands' help. Do not edit it. -->

# Commands

[`mpiforge`](#mpiforge) builds and delivers the packages, and [`pytorch-mpi`](#pytorch-mpi) runs
jobs. In a checkout, write `./pixiw run mpiforge COMMAND`. `./pixiw run build-all` is short for
`mpiforge build`, and `./pixiw run publish` for `mpiforge publish`. Options go after the command.

Other pages give the [variables and defaults](variables.md) of the options, and the commands'
[JSON and exit codes](output.md).
"""


def section(title: str, text: str) -> str:
    level = "###" if " " in title else "##"
    return f"\n{level} {title}\n\n```text\n{text.strip()}\n```\n"


def walk(context: click.Context) -> Iterator[click.Context]:
    yield context
    if isinstance(context.command, click.Group):
        for name, command in sorted(context.command.commands.items()):
            yield from walk(click.Context(command, context, name))


def mpiforge_sections() -> Iterator[str]:
    """The options that all commands share are listed once, after the list of commands."""
    root, *others = walk(click.Context(mpiforge, info_name="mpiforge", terminal_width=WIDTH))
    leaves = [context for context in others if not isinstance(context.command, click.Group)]
    rows = {
        context: [row for p in context.command.params if (row := p.get_help_record(context))]
        for context in leaves
    }
    common = [row for row in rows[leaves[0]] if all(row in own for own in rows.values())]

    yield section(root.command_path, root.get_help())
    formatter = root.make_formatter()
    formatter.write_dl(common)
    yield section("Options of every mpiforge command", formatter.getvalue())
    for context in leaves:
        formatter = context.make_formatter()
        context.command.format_usage(context, formatter)
        context.command.format_help_text(context, formatter)
        if own := [row for row in rows[context] if row not in common]:
            with formatter.section("Options"):
                formatter.write_dl(own)
        yield section(context.command_path, formatter.getvalue())


def launcher_sections(*words: str) -> Iterator[str]:
    """The launcher runs from its source, which needs no torch. -B keeps bytecode out of there."""
    command = [sys.executable, "-B", "-m", "pytorch_mpi", *words, "--help"]
    # argparse takes its width from COLUMNS, and leaves two of them free.
    env = os.environ | {"COLUMNS": str(WIDTH + 2), "PYTHONPATH": str(BACKEND), "NO_COLOR": "1"}
    text = subprocess.check_output(command, env=env, text=True)
    yield section(" ".join(["pytorch-mpi", *words]), text)
    # Only subcommands are indented by exactly four spaces.
    for name in re.findall(r"(?m)^ {4}(\w\S*)", text):
        yield from launcher_sections(*words, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    only_check = parser.parse_args().check
    text = "".join([INTRODUCTION, *mpiforge_sections(), *launcher_sections()])
    if not only_check:
        PAGE.write_text(text)
    elif PAGE.read_text() != text:
        print(f"{PAGE} is out of date. Run docs/update_commands.py.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
