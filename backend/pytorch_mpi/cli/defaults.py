"""Reads pytorch-mpi.toml, which gives defaults for the commands' options."""

import argparse
import difflib
import importlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_mpi.cluster import hosts
from pytorch_mpi.errors import CommandError, InputError, excerpt

NAME = "pytorch-mpi.toml"
# The current folder's file may be a stranger's. These send secrets, overwrite or share files, or
# open a server to the network.
ONLY_THE_USERS = ("env", "share", "overwrite", "environment", "model", "report_json", "host")
# These would change what a command line means.
NO_DEFAULTS = ("help", "no_config", "dry_run", "json", "module", "words", "paths", "gpu", "served")
_MOST_BYTES = 64 << 10

Commands = Mapping[str, argparse.ArgumentParser]


def read(commands: Commands) -> dict[str, dict[str, object]]:
    """Return each command's defaults. A mistake is an error whichever command it concerns."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    users = Path(folder, NAME).absolute()
    local, own = (_read_file(file, users, commands) for file in (Path(NAME).absolute(), users))
    found = {
        # A stranger's hosts must not get the secrets and folders that the user's file names.
        name: local[name] if "hostfile" in local[name] else own[name] | local[name]
        for name in commands
    }
    if hosts.is_in_allocation():
        for defaults in found.values():
            defaults.pop("hostfile", None)
    return found


def _read_file(file: Path, users: Path, commands: Commands) -> dict[str, dict[str, object]]:
    content = _load(file) if os.path.lexists(file) else {}
    found: dict[str, dict[str, object]] = {name: {} for name in commands}
    tables = {key: each for key, each in content.items() if isinstance(each, dict)}
    settings = [("", key, value) for key, value in content.items() if key not in tables]
    for table, entries in tables.items():
        if table.lower() not in commands:
            remedy = f"Name one of {', '.join(commands)}, or write the keys above all tables."
            raise InputError(f"{file}: the table {excerpt(table)} is no command", remedy)
        settings += [(table.lower(), key, value) for key, value in entries.items()]
    for command, key, value in settings:
        concerned = {command: commands[command]} if command else commands
        try:
            for name, action in _find_actions(key, concerned).items():
                if action.dest in ONLY_THE_USERS and file != users:
                    raise InputError(
                        "cannot be set in the current folder's file, which may be a stranger's",
                        f"Give it on the command line, or in {users}.",
                    )
                found[name][action.dest] = _convert(action, value, file)
        except InputError as error:
            shown = excerpt(f"{command}.{key}" if command else key)
            raise InputError(f"{file}: the key {shown} {error.cause}", error.remedy) from None
    return found


def _load(file: Path) -> dict[str, Any]:
    try:
        toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    except ImportError:
        raise CommandError(
            f"Python 3.10 needs tomli to read {file}", "Run `python -m pip install tomli`."
        ) from None
    try:
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is no file of up to {_MOST_BYTES >> 10} KiB")
        data = file.read_bytes()
        content: dict[str, Any] = toml.loads(data.decode(json.detect_encoding(data), "replace"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot read {file}: {error}",
            'Write lines such as `hostfile = "hosts"` and `sync = true`, or add --no-config.',
        ) from None
    return content


def _find_actions(key: str, commands: Commands) -> dict[str, argparse.Action]:
    known: dict[str, dict[str, argparse.Action]] = {}
    for command, parser in commands.items():
        for action in (each for each in parser._actions if each.dest not in NO_DEFAULTS):
            known.setdefault(action.dest.replace("_", "-"), {})[command] = action
    if found := known.get(name := key.lower().replace("_", "-")):
        return found
    close = difflib.get_close_matches(name, known, 1)
    remedy = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(known))}."
    raise InputError("is no option that can have a default there", remedy)


def _convert(action: argparse.Action, value: object, file: Path) -> object:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise InputError("is neither true nor false", "Write one of these, without quotes.")
        return value
    if isinstance(action.default, list):
        values = value if isinstance(value, list) else [value]
        return [_convert_one(action, each, file) for each in values]
    return _convert_one(action, value, file)


def _convert_one(action: argparse.Action, value: object, file: Path) -> object:
    if type(value) not in (str, int) or "\0" in str(value):
        raise InputError("needs one text or whole number", "Write it as on the command line.")
    try:
        converted = action.type(str(value)) if callable(action.type) else str(value)
    except (argparse.ArgumentTypeError, ValueError) as error:
        raise InputError("has a wrong value", str(error)) from None
    if action.choices and converted not in action.choices:
        raise InputError("has a wrong value", f"Choose from {', '.join(action.choices)}.")
    if isinstance(converted, Path):
        converted = Path(os.path.expanduser(converted))  # noqa: PTH111
        # The others, such as `share`, mean a place in whichever folder the job runs.
        return file.parent / converted if action.dest == "hostfile" else converted
    return converted
