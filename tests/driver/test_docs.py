"""The manual's links lead somewhere, and its reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from mpiforge.cli.commands import mpiforge

REPOSITORY = Path(__file__).resolve().parents[2]
README = REPOSITORY / "README.md"
DOCS = REPOSITORY / "docs"
PAGES = [README, REPOSITORY / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
VARIABLE = r"\b(?:MPIFORGE|PYTORCH_MPI)_[A-Z_]*[A-Z]\b"
# The launcher and the backend set these for themselves.
INTERNAL_VARIABLES = {
    f"PYTORCH_MPI_{name}" for name in ("CLAIMED_RANK", "JOB", "MIXED_HOSTS", "PLACEMENT")
}
INTERNAL_VARIABLES |= {
    "PYTORCH_MPI_LINKS",
    "PYTORCH_MPI_CABLES",
    "PYTORCH_MPI_FOLDER",
    "PYTORCH_MPI_ADDRESS",
}
INTERNAL_VARIABLES |= {"PYTORCH_MPI_REPORT", "PYTORCH_MPI_REMOTE_SHELL", "PYTORCH_MPI_TIME_STEPS"}
INTERNAL_VARIABLES |= {"PYTORCH_MPI_CHILD_IS_RANK", "PYTORCH_MPI_VLLM_ARGUMENTS"}


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def links(page):
    """Yield the file and the anchor of each relative link."""
    for address in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in address:
            name, _, anchor = address.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def variables_of(command):
    own = {parameter.envvar for parameter in command.params if parameter.envvar}
    return own.union(*map(variables_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), {README}
    while waiting:
        reached |= waiting
        waiting = {file for page in waiting for file, _ in links(page) if file in PAGES} - reached
    assert reached == set(PAGES)


def test_the_pages_that_variant_files_name_exist():
    text = "".join(file.read_text() for file in REPOSITORY.glob("variants/*.yaml"))
    named = set(re.findall(r"docs/[\w/.-]*\w", text))
    assert named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_files_that_pages_name_exist():
    folders = "backend|benchmarks|docs|driver|examples|recipes|tests|variants"
    text = "".join(map(prose, PAGES))
    named = set(re.findall(rf"`((?:{folders})/[\w/.-]*)`", text))
    # The reader is asked to write this one.
    named.remove("recipes/hello/recipe.yaml")
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_reference_lists_exactly_the_variables_that_users_can_set():
    backend = REPOSITORY / "backend"
    sources = [*backend.glob("pytorch_mpi/**/*.py"), *backend.glob("cmake/*.py")]
    sources += backend.glob("csrc/**/*.?pp")
    # Quotes tell a variable from a macro.
    read = {name for file in sources for name in re.findall(f'"({VARIABLE})"', file.read_text())}
    listed = set(re.findall(VARIABLE, (DOCS / "reference/variables.md").read_text()))
    assert listed == variables_of(mpiforge) | (read - INTERNAL_VARIABLES)


def test_the_command_reference_is_current():
    command = [sys.executable, DOCS / "update_commands.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
