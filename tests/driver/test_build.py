import json
import os
import pty
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from forge import OTHER_PYTHON, TARGET, installed

import pytorch_mpi.version
from mpiforge.base import tools
from mpiforge.cli.commands import mpiforge


def test_build_goes_in_dependency_order_and_pins_exact_builds(chain):
    assert chain.actions() == [("zlow", "build"), ("mid", "build"), ("app", "build")]
    low, mid, app = chain.json("build")

    depends = {entry["name"]: entry["depends"] for entry in chain.indexed()}
    assert depends["mid"] == [f"zlow ==1.0 {low['build']}"]
    assert depends["app"] == [f"mid ==1.0 {mid['build']}"]
    assert app["build"] == f"py312_h{app['fingerprint'][:10]}_0"
    assert (app["format"], app["level"], app["target"]) == (1, "tested", TARGET)
    assert app["file"] in (chain.root / f"build/logs/{TARGET}/app.log").read_text()
    levels = {target["id"]: target["level"] for target in chain.json("targets", "x86cpu-*")}
    assert (levels[TARGET], levels[OTHER_PYTHON]) == ("tested", "rendered")


def test_only_what_changed_and_its_dependents_are_rebuilt(chain):
    chain.run("build")
    before = {path: path.read_bytes() for path in chain.channel.glob("*/*")}
    assert "start" not in chain.run("build").stderr
    assert {path: path.read_bytes() for path in chain.channel.glob("*/*")} == before

    (chain.recipes / "zlow/recipe.yaml~").write_text("an editor's backup")
    shared = [("zlow", "reuse"), ("mid", "reuse"), ("app", "build")]
    assert chain.actions("--target", OTHER_PYTHON) == shared
    chain.edit("mid")
    assert [(step["action"], step["reason"]) for step in chain.json("plan")] == [
        ("reuse", "already in the channel"),
        ("build", "its recipe changed"),
        ("build", "mid changed"),
    ]


def test_conda_update_follows_a_rebuild_and_an_undone_edit(chain, conda):
    prefix = chain.root / "env"
    line = shlex.split(chain.run("build").stderr.splitlines()[-1])
    assert line == ["conda", "install", "-c", "./channel", "-c", chain.vendor.as_uri(), "app"]
    chain.conda(conda, "create", "-p", prefix, *line[2:])
    first = installed(prefix)

    chain.edit("mid")
    edited = {record["package"]: record["build"] for record in chain.json("build")}
    chain.conda(conda, "update", "-p", prefix, *line[2:])
    assert installed(prefix) == edited != first

    (chain.recipes / "mid/notes.txt").unlink()
    undone = {record["package"]: record["build"] for record in chain.json("build")}
    chain.conda(conda, "update", "-p", prefix, *line[2:])
    assert installed(prefix) == undone
    assert undone["mid"] == first["mid"].replace("_0", "_2")
    assert undone["zlow"] == first["zlow"]


def test_two_targets_share_packages_and_each_gets_its_own_install_line(chain):
    done = chain.run("build", "--target", TARGET, "--target", OTHER_PYTHON)
    assert chain.names() == ["app", "app", "mid", "zlow"]
    assert re.findall(r"conda install .* app=1.0=(py\d+)_", done.stderr) == ["py312", "py311"]
    assert {action for _, action in chain.actions("--target", "x86cpu-cu129-py31[12]*.13")} == {
        "reuse"
    }


def test_a_named_package_brings_only_what_it_needs(chain):
    chain.run("build", "mid")
    assert chain.names() == ["mid", "zlow"]
    assert "Did you mean mid?" in chain.error("build", "midd")


def test_a_path_source_is_part_of_the_fingerprint(forge):
    code = forge.root / "code"
    code.mkdir()
    (code / "value").write_text("1")
    script, test = "cp value $PREFIX/value", "grep 1 $PREFIX/value"
    forge.recipe("app", source={"path": "../../code"}, script=script, test=test)
    forge.run("build")
    (code / "__pycache__").mkdir()
    (code / "__pycache__/x.pyc").touch()
    assert forge.actions() == [("app", "reuse")]
    (code / "value").write_text("2")
    assert forge.json("plan")[0]["reason"] == "its source changed"


def test_an_executable_bit_is_part_of_the_fingerprint_and_the_umask_is_not(forge):
    forge.recipe("app")
    script = forge.recipes / "app/tool"
    script.write_text("true\n")
    forge.run("build")
    script.chmod(0o600)
    assert forge.actions() == [("app", "reuse")]
    script.chmod(0o700)
    assert forge.json("plan")[0]["reason"] == "its recipe changed"


def test_a_recipe_may_link_to_a_shared_folder(forge):
    forge.recipe("app", script="cp $RECIPE_DIR/shared/value $PREFIX", test="grep 1 $PREFIX/value")
    (forge.recipes / "shared").mkdir()
    (forge.recipes / "shared/value").write_text("1")
    (forge.recipes / "app/shared").symlink_to("../shared")
    forge.run("build")
    (forge.recipes / "shared/value").write_text("11")
    assert forge.actions() == [("app", "build")]


def test_a_package_is_tested_where_the_toolkit_has_another_path(forge):
    script = "cp ${{ cuda_home }}/include/cuda.h $PREFIX; echo ${{ toolkit }}"
    forge.recipe("app", script=script, test="grep 12090 $PREFIX/cuda.h")
    for home in ("copy", "board"):
        (forge.root / home / "include").mkdir(parents=True)
        (forge.root / home / "include/cuda.h").write_text("#define CUDA_VERSION 12090\n")
    forge.run("build", "--cuda-home", "copy")
    assert [result["passed"] for result in forge.json("test", "--cuda-home", "board")] == [True]
    assert forge.actions() == [("app", "build")]


def test_the_next_steps_packages_are_fetched_during_this_build(forge):
    forge.recipe("heavy")
    build = forge.vendor_releases("heavy")
    cached = Path(forge.env["RATTLER_CACHE_DIR"], f"pkgs/heavy-1.0-{build}")
    shutil.rmtree(cached, ignore_errors=True)
    wait = f"timeout 60 sh -c 'until test -e {cached}; do sleep 0.1; done'"
    forge.recipe("first", script=f"echo compiling; {wait}")
    forge.recipe("second", needs=["first", "heavy"])
    forge.run("build")
    assert forge.names() == ["first", "second"]


@pytest.mark.parametrize("group", [[], ["export"]])
def test_help_shows_each_commands_whole_description(forge, group):
    listing = forge.run(*group, "--help").stdout.partition("Commands:")[2]
    commands = mpiforge.commands["export"].commands if group else mpiforge.commands
    for command in commands.values():
        assert command.help.partition("\n")[0] in " ".join(listing.split())


def test_a_variant_key_counts_only_where_it_is_used(forge):
    forge.recipe("plain")
    forge.recipe("script", script="echo ${{ colour }}")
    forge.recipe("branch", requirements={"run": [{"if": "shiny", "then": "plain"}]})
    forge.variants(variant={"colour": "red", "shiny": False})
    forge.run("build")
    forge.variants(variant={"colour": "blue", "shiny": True})
    assert dict(forge.actions()) == {"plain": "reuse", "script": "build", "branch": "build"}


def test_the_linked_build_is_kept_until_refresh(forge):
    def our_pin(*options):
        (record,) = forge.json("build", *options)
        return next(e["depends"] for e in forge.indexed() if e["build"] == record["build"])

    forge.variants(rules=[{"match": {"system": "*"}, "variant": {"pytorch_build": "h*"}}])
    forge.recipe("pytorch")
    first = forge.vendor_releases("pytorch", "first")
    forge.recipe("app", needs=["pytorch ==1.0 ${{ pytorch_build }}"])
    assert our_pin() == [f"pytorch ==1.0 {first}"]

    forge.recipe("pytorch")
    second = forge.vendor_releases("pytorch", "second")
    assert forge.actions() == [("app", "reuse")]
    forge.edit("app")
    assert our_pin() == [f"pytorch ==1.0 {first}"]
    assert our_pin("--refresh") == [f"pytorch ==1.0 {second}"]
    assert forge.actions() == [("app", "reuse")]


def test_test_reruns_the_test_sections_and_records_the_level(forge):
    switch = forge.root / "behaviour.sh"
    switch.write_text("true")
    forge.recipe("app", test=f"bash {switch}")
    assert "Run `mpiforge build`" in forge.error("test")
    forge.run("build")

    switch.write_text("echo 'error: it broke'; false")
    done = forge.run("test", "--json", status=1)
    assert "it broke" in done.stderr
    assert [result["passed"] for result in json.loads(done.stdout)] == [False]
    assert forge.json("build")[0]["level"] == "built"
    assert "is only `built`" in forge.error("publish", "team")

    switch.write_text("echo 'mpiforge: tested on a GPU'")
    assert forge.json("test")[0]["level"] == "gpu-tested"
    assert forge.json("build")[0]["level"] == "gpu-tested"


def test_a_recipe_without_tests_is_not_called_tested(forge):
    forge.recipe("app", tests=[])
    assert forge.json("build")[0]["level"] == "built"
    assert [finding["problem"] for finding in forge.json("lint", status=1)] == ["it has no tests"]


def test_jobs_and_ccache_reach_the_build(forge):
    script = "echo seen $CPU_COUNT ${{ env.get('CCACHE_DIR') }}"
    forge.recipe("app", script=script)
    forge.env["CCACHE_DIR"] = str(forge.root / "cc")
    forge.run("build", "--jobs", 7, "--logs", "here")
    assert f"seen 7 {forge.root}/cc" in (forge.root / f"here/{TARGET}/app.log").read_text()


@pytest.mark.full
@pytest.mark.usefixtures("conda")
def test_conda_build_builds_and_tests_the_same_recipes(chain):
    chain.recipe("app", needs=["mid"], test="false")
    assert "app 1.0 failed its tests" in chain.error("build", "--builder=conda-build", status=1)
    assert [record["builder"] for record in chain.json("build", "mid")] == ["conda-build"] * 2
    assert chain.names() == ["mid", "zlow"]


def test_plain_rattler_build_takes_the_rendered_variant(chain, shared_cache):
    chain.run("render", "--output", "variant.yaml")
    program = tools.provision("rattler-build", shared_cache)
    for name in ("zlow", "mid", "app"):
        command = [program, "build", "-r", f"recipes/{name}", "-m", "variant.yaml"]
        subprocess.run([*command, "-c", chain.vendor.as_uri()], cwd=chain.root, check=True)
    assert len(list(chain.root.glob("output/linux-64/*.conda"))) == 3


def test_paths_with_spaces_work_except_for_the_cache(chain, conda):
    recipes = chain.recipes.rename(chain.root / "my [new] récipes")
    options = ("--recipes", recipes, "--channel", "my channel", "--logs", "my logs")
    assert "Pass --cache" in chain.error("build", *options, "--cache", chain.root / "my cache")
    assert not (chain.root / "my channel").exists()

    line = shlex.split(chain.run("build", *options).stderr.splitlines()[-1])
    chain.conda(conda, "create", "-p", chain.root / "env", *line[2:])
    assert set(installed(chain.root / "env")) == {"zlow", "mid", "app"}


def test_progress_is_live_in_a_terminal_and_plain_elsewhere(forge):
    forge.recipe("app", script="echo halfway there; sleep 1")
    plain = forge.run("build").stderr
    assert "\x1b" not in plain
    assert re.search(r"start  build app 1.0\ndone   build app 1.0 \(0:\d\d\)\n", plain)

    forge.edit("app")
    forge.env |= {"TERM": "xterm", "COLUMNS": "100"}
    screen, terminal = pty.openpty()
    process = forge.start("build", stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"conda install" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    process.communicate()
    assert re.search(rb"build app 1.0 \(0:\d\d\)  \S*halfway there", shown)


def test_a_build_shows_the_projects_one_version(forge):
    forge.recipe("app")
    version = forge.run("--version").stdout.split()[-1]
    assert version == pytorch_mpi.version.PROJECT
    done = forge.run("build", "--json")
    assert [(r["version"], r["mpiforge"]) for r in json.loads(done.stdout)] == [("1.0", version)]
    assert f"is ready (tested, mpiforge {version})" in done.stderr
    log = (forge.root / f"build/logs/{TARGET}/app.log").read_text()
    assert log.startswith(f"mpiforge {version}: build app 1.0 for {TARGET}\n")


def test_the_matrix_goes_on_past_failures_and_builds_a_broken_package_once(forge):
    tries = forge.root / "tries"
    forge.recipe("low", script=f"echo ${{{{ torch_series }}}} | tee -a {tries} | grep -vx 2.10")
    forge.recipe("app", needs=["low"], script="echo ${{ python }}")
    forge.variants(
        systems={"other": {"platform": "linux-64"}},
        matrix=[{"system": "other", "cuda": "12.9", "python": "3.12", "torch": "2.13"}],
        rules=[
            {"match": {"system": "other"}, "variant": {"toolkit": "system", "cuda_home": "/no"}}
        ],
    )
    forge.recipe("kit", script="echo ${{ toolkit }} ${{ cuda_home }}")
    globs = ("x86cpu-cu129-py31[12]-torch2.10", "other-*", TARGET)
    done = forge.run("matrix", *globs, status=1)
    assert [re.split(r"  +", line) for line in done.stderr.splitlines()[-5:]] == [
        ["target", "result", "reason"],
        ["x86cpu-cu129-py311-torch2.10", "failed", "low 1.0 failed to build"],
        ["x86cpu-cu129-py312-torch2.10", "failed", "low 1.0 failed to build"],
        ["other-cu129-py312-torch2.13", "unavailable", mock.ANY],
        [TARGET, "tested", "-"],
    ]
    assert tries.read_text().split() == ["2.10", "2.13"]
    assert [row["result"] for row in forge.json("matrix", *globs[1:])] == ["unavailable", "tested"]
    forge.run("matrix", "other-*", status=1)
