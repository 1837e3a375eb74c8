"""`mpiforge install`, on tiny real packages."""

import json
import shlex
import subprocess

import pytest
from forge import OTHER_PYTHON, installed


def builds(records):
    return {record["package"]: record["build"] for record in records}


def test_the_target_is_installed_and_then_follows_a_rebuild(built):
    first = built.json("install")
    assert first["prefix"] == str(built.root / "env")
    assert installed(built.root / "env") == builds(first["packages"]) == builds(built.json("build"))
    assert (built.root / "env/share/python").read_text() == "3.12\n"

    built.edit("mid")
    # The channel counts, and not recipes that have changed since.
    assert built.json("install") == first
    rebuilt = builds(built.json("build"))
    built.run("install")
    assert installed(built.root / "env") == rebuilt != builds(first["packages"])


def test_a_named_package_of_ours_brings_only_what_it_needs(built):
    built.run("install", "small", "MID")
    assert installed(built.root / "small").keys() == {"zlow", "mid"}


def test_a_package_that_serves_all_targets_comes_with_this_targets_builds(built):
    build = {"noarch": "generic", "script": "mkdir $PREFIX/share; touch $PREFIX/share/plugin"}
    built.recipe("plugin", build=build, requirements={"run": ["app"]})
    built.run("build")
    built.run("build", "--target", OTHER_PYTHON)
    built.run("install", "env", "plugin")
    assert (built.root / "env/share/python").read_text() == "3.12\n"
    built.run("install", "shared", "mid", "--target", OTHER_PYTHON)
    assert installed(built.root / "shared").keys() == {"zlow", "mid"}


def test_packages_that_need_only_each_other_stay(built):
    built.recipe("hen")
    built.vendor_releases("hen")
    built.recipe("egg", requirements={"run": ["hen"]})
    built.vendor_releases("egg")
    built.run("install", "env", "egg")
    # As an older conda leaves itself and its solver.
    for name, other in ("hen", "egg"), ("egg", "hen"):
        (path,) = built.root.glob(f"env/conda-meta/{name}-*.json")
        note = json.loads(path.read_text()) | {"depends": [other], "requested_specs": []}
        path.write_text(json.dumps(note))
    built.run("install")
    assert installed(built.root / "env").keys() == {"zlow", "mid", "app", "hen", "egg"}


@pytest.mark.full
@pytest.mark.parametrize("installer", ["mpiforge", "conda"])
def test_other_packages_are_added_and_keep_their_builds_through_an_update(built, conda, installer):
    built.recipe("extra")
    first = built.vendor_releases("extra")
    if installer == "conda":
        built.conda(conda, "create", "-p", built.root / "env", "-c", built.vendor.as_uri(), "extra")
    else:
        built.run("install", "env", "extra >=1")
    built.recipe("extra")
    second = built.vendor_releases("extra", "newer")
    built.edit("zlow")
    ours = builds(built.json("build"))
    built.run("install")
    assert installed(built.root / "env") == ours | {"extra": first}
    built.run("install", "env", "extra")
    assert installed(built.root / "env") == ours | {"extra": second}


@pytest.mark.full
def test_an_environments_python_changes_only_when_it_is_named(forge):
    for version in ("3.11.1", "3.12.1"):
        forge.recipe("python", package={"name": "python", "version": version})
        forge.vendor_releases("python")
    forge.recipe("pip")
    forge.vendor_releases("pip")
    forge.recipe("app", requirements={"run": ["python ${{ python }}.*"]})
    forge.run("build", "--target", OTHER_PYTHON)
    forge.run("install", "--target", OTHER_PYTHON)
    forge.run("build")
    assert "has Python 3.11, and these packages need 3.12" in forge.error("install")
    forge.run("install", "env", "python=3.12")
    assert [*forge.root.glob("env/conda-meta/python-3.12.1-*")]


def test_the_printed_lines_install_and_find_each_target(built):
    said = built.run("build", "--target", OTHER_PYTHON).stderr
    (line,) = (line for line in said.splitlines() if " mpiforge install " in line)
    del built.env["MPIFORGE_TARGET"]
    built.run(*shlex.split(line.partition("mpiforge ")[2]))
    assert (built.root / "env/share/python").read_text() == "3.11\n"

    export = built.run("install", "it's $mine").stderr.splitlines()[-1]
    path = subprocess.check_output(["sh", "-c", f'{export}; echo "$PATH"'], text=True)
    assert path.startswith(f"{built.root}/it's $mine/bin:/")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["recipes"], 2, "is not a conda environment"),
        (["mine.yaml"], 2, "is a file"),
        (["app"], 2, "the environment's folder comes first"),
        (["env", "--channel", "nowhere"], 2, "holds no packages"),
        (["env", "https://example.invalid/a.conda"], 2, "expected a package's name"),
        (["env", "absent"], 1, "cannot solve"),
        (["env", "--target", "x86gpu-cu129-py312-torch2.13"], 2, "holds nothing for x86gpu"),
        (["env", "app", "--target", OTHER_PYTHON], 2, f"holds no app for {OTHER_PYTHON}"),
        (["env", "--target", "jp6-cu129-py312-torch2.10"], 2, "does not run on this machine"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(built, arguments, status, message):
    def listing():
        return sorted([*built.root.glob("[!r]*"), *built.recipes.rglob("*")])

    before = listing()
    assert message in built.error("install", *arguments, status=status)
    assert listing() == before
