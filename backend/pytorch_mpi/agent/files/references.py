"""Finds the modules and files that a text names.

Patterns do this, since parsing a large library takes ten times as long. They may find too much,
such as an import in a docstring, and then one more file is compared.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

# Each of these starts with plain text, which `re` finds quickly.
_IMPORTED = re.compile(r"import\b(?=[ \t]*(\((?:#.*|[^)#])*|[^\n;#]*))")
_IMPORT_CALLS = [
    re.compile(rf"""{function}\(\s*(?:f?["']([\w.]*))?""")
    for function in ("import_module", "__import__", "find_spec")
]
_PATH_CHANGE = re.compile(r"sys\.path\b(?:\.insert|\.append|\.extend|(?:\[.*?\])? *\+?=)(.*)")
_HYDRA_FOLDER = re.compile(r"""config_path *= *["']([^"'\n]+)""")

_BEFORE_IMPORT = re.compile(r"(?:^|[;:])\s*(?:from\b\s*(\.*)\s*([\w.]*)\s*)?$")
_NOT_A_NAME = re.compile(r"#.*|\bas\s+\w+")
# Up to its end, or to where a value is filled in.
_STRING = re.compile(r"""["']([\w./-]{1,200})(?=["'{%:])""")
# Between the parts of a path, in os.path.join and with pathlib.
_JOINT = re.compile(r"""["']\)? *[,/] *["']""")
_OPENED_TO_WRITE = r"""\)?(\.write_|(, *|\.open\()(mode=)?["'][wax])"""
_WORD = re.compile(r"[\w./-]+")
# A computed folder, as in $HERE/train.py and "$(dirname "$0")"/train.py, and a file for output.
_NOT_A_WORD = re.compile(r"""(\$\w+|[)}])["']?/|> *\S+""")


def imports(source: str) -> Iterator[tuple[int, str]]:
    """Yield each name with its number of leading dots. Its last part may be within a module."""
    source = source.replace("\\\n", " ")
    for found in _IMPORTED.finditer(source):
        line = source[max(0, found.start() - 300) : found.start()].rpartition("\n")[2]
        if "#" not in line and (before := _BEFORE_IMPORT.search(line)):
            dots, module = before.groups("")
            for name in re.findall(r"[\w.*]+", _NOT_A_NAME.sub("", found[1])):
                yield len(dots), f"{module}.{name}" if module else name


def import_calls(source: str) -> list[str]:
    """Return as much of each call's name as is written out, such as "models." or nothing."""
    return [name for call in _IMPORT_CALLS for name in call.findall(source)]


def strings(source: str) -> set[str]:
    """Return those that could name a module or a file."""
    joining = "\n".join(line for line in source.split("\n") if "join(" in line or " / " in line)
    return {*_STRING.findall(source), *_STRING.findall(_JOINT.sub("/", joining))}


def only_writes(source: str, file: str) -> bool:
    """Many programs read their settings, and save a copy of the same name with their results."""
    uses = re.findall(f"""["'/]{re.escape(file)}["']({_OPENED_TO_WRITE})?""", source)
    return bool(uses) and all(writing for writing, *_ in uses)


def added_folders(source: str) -> Iterator[str]:
    """Yield what a change of sys.path may add, relative to a folder that is not known."""
    for arguments in _PATH_CHANGE.findall(source):
        parts = _STRING.findall(arguments)
        yield from (".", *parts, "/".join(parts))


def settings_folders(source: str) -> list[str]:
    return _HYDRA_FOLDER.findall(source) if "hydra" in source else []


def words(text: str) -> list[str]:
    """Of a shell's line or a settings file."""
    return _WORD.findall(_NOT_A_WORD.sub(" ", text))


def following(word: str, among: Sequence[str]) -> list[str]:
    return [second for first, second in itertools.pairwise(among) if first == word]


def python_path(shell: str) -> list[str]:
    return [word for value in re.findall(r"PYTHONPATH=(\S+)", shell) for word in words(value)]
