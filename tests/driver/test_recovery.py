"""Whatever stops a build, the channel stays valid and the next run goes on."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from forge import TARGET, wait_for

RESUMED = [("zlow", "reuse"), ("mid", "build"), ("app", "build")]


def test_a_failed_test_keeps_the_package_out(chain):
    chain.recipe("mid", needs=["zlow"], test=f"echo looking; test -e {chain.root}/mended")
    message = chain.error("build", status=1)
    assert message.startswith("mid 1.0 failed its tests")
    assert "| looking" in message
    assert f"Full log: build/logs/{TARGET}/mid.log" in message
    assert chain.names() == ["zlow"]
    assert chain.actions() == RESUMED

    (chain.root / "mended").touch()
    chain.run("build")
    assert chain.names() == ["app", "mid", "zlow"]


def test_a_failed_build_shows_the_cause_and_not_the_noise(forge):
    forge.recipe("app", script="seq 500; echo 'a.c:3:1: error: no such type'; seq 500; exit 2")
    message = forge.error("build", status=1)
    assert "| a.c:3:1: error: no such type" in message
    assert len(message.splitlines()) < 6


def test_an_unsolvable_requirement_is_named(forge):
    forge.recipe("app", needs=["nowhere"])
    assert "nowhere" in forge.error("build", status=1)


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.full
@pytest.mark.parametrize("step", ["script", "test"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_no_process_and_resumes(chain, step, stop):
    mark = chain.root / "pid"
    hang_once = f"test -e {mark} || {{ echo $$ > {mark}.new; mv {mark}.new {mark}; sleep 100; }}"
    chain.recipe("mid", needs=["zlow"], **{step: hang_once})
    driver = chain.start("build", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    wait_for(mark.exists)
    driver.send_signal(stop)
    _, said = driver.communicate(timeout=30)

    assert driver.returncode == {signal.SIGINT: 130, signal.SIGKILL: -9}[stop]
    assert "Traceback" not in said
    wait_for(lambda: not is_running(int(mark.read_text())), seconds=10)
    assert chain.names() == ["zlow"]
    assert chain.actions() == RESUMED
    chain.run("build")
    assert chain.names() == ["app", "mid", "zlow"]


KILL_BEFORE_RENAME = """
import os, sys
from mpiforge.cli import main
remaining = int(sys.argv.pop())
def count(event, arguments):
    global remaining
    if event == "os.rename" and "channel" in str(arguments[1]):
        remaining -= 1
        if remaining == 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


# Two empty indexes, then the record, the package and its index.
@pytest.mark.parametrize("renames", [1, 2, 3, 4, 5])
def test_a_kill_between_any_two_writes_to_the_channel_is_repaired(forge, renames):
    forge.recipe("app")
    command = [sys.executable, "-c", KILL_BEFORE_RENAME, "build", str(renames)]
    assert subprocess.run(command, cwd=forge.root, env=forge.env).returncode == -9
    assert forge.names() == []
    was_finished = renames == 5
    assert ("start  build" not in forge.run("build").stderr) == was_finished
    assert forge.names() == ["app"]
    assert not list(forge.channel.rglob("*.partial"))


@pytest.mark.full
@pytest.mark.parametrize("same_cache", [True, False])
def test_two_builds_at_once_build_each_package_once(chain, same_cache):
    other = chain.root / ("cache" if same_cache else "other")
    if not same_cache:
        other.mkdir()
        (other / "tools").symlink_to(chain.root / "cache/tools")
    drivers = [chain.start("build"), chain.start("build", "--cache", other)]
    said = "".join(driver.communicate(timeout=300)[1] for driver in drivers)
    assert [driver.returncode for driver in drivers] == [0, 0], said
    assert said.count("done   build") == 3
    assert chain.names() == ["app", "mid", "zlow"]


# The small disk exists only inside the namespace, so what it holds is copied out afterwards.
ON_A_SMALL_DISK = """
mkdir -p "$0" kept && mount -t tmpfs -o size=2m tmpfs "$0" && mount --bind . kept || exit 99
"$@"; status=$?
[ "$0" != channel ] || cp -r channel/. kept/channel
exit $status
"""


@pytest.mark.full
@pytest.mark.parametrize("full", ["channel", "cache/work", "build"])
def test_a_full_disk_gets_one_message_and_loses_nothing(chain, full):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode != 0:
        pytest.skip("this machine allows no private mount namespace")
    big = "head -c 3000000 /dev/urandom | tee $PREFIX/share/big | base64"
    chain.recipe("mid", needs=["zlow"], script=big)
    wrapper = ["unshare", "-Urm", "sh", "-c", ON_A_SMALL_DISK, full]
    message = chain.error("build", wrapper=wrapper, status=1)
    assert "Free some space" in message
    assert chain.names() == ["zlow"]
    chain.run("build")
    assert chain.names() == ["app", "mid", "zlow"]


def test_a_deleted_package_is_rebuilt_under_a_new_name(forge):
    forge.recipe("app")
    (first,) = forge.json("build")
    (forge.channel / "linux-64" / first["file"]).unlink()
    (second,) = forge.json("build")
    assert [entry["build"] for entry in forge.indexed()] == [second["build"]]
    assert second["build_number"] == 1


def test_a_record_from_the_future_or_a_damaged_one_is_left_alone(forge):
    forge.recipe("app")
    (record,) = forge.json("build")
    (path,) = forge.channel.glob("*/*.record.json")
    for text, remedy in [(json.dumps(record | {"format": 99}), "Upgrade"), ("{", "Restore it")]:
        path.write_text(text)
        assert remedy in forge.error("build")
        assert path.read_text() == text


def test_pruning_updates_the_index_and_a_cut_package_is_not_reused(forge):
    forge.recipe("app")
    (old,) = forge.json("build")
    forge.edit("app")
    (new,) = forge.json("build")
    (forge.channel / "linux-64" / old["file"]).unlink()
    forge.run("build")
    assert [entry["build"] for entry in forge.indexed()] == [new["build"]]

    (forge.channel / "linux-64" / new["file"]).write_bytes(b"")
    (newest,) = forge.json("build")
    assert [entry["build"] for entry in forge.indexed()] == [newest["build"]] != [new["build"]]


def test_a_package_with_one_flipped_bit_is_built_again_with_its_dependents(built):
    (path,) = built.channel.glob("linux-64/mid-*.conda")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "Run `mpiforge build`" in built.error("install", status=1)
    done = built.run("build", "--json")
    assert f"{path.name} is damaged" in done.stderr
    numbers = {record["package"]: record["build_number"] for record in json.loads(done.stdout)}
    assert numbers == {"zlow": 0, "mid": 1, "app": 1}
    assert built.names() == ["app", "app", "mid", "zlow"]


@pytest.mark.full
def test_a_cut_or_deleted_builder_is_installed_again(forge):
    forge.recipe("app")
    (forge.root / "cache/tools").unlink()
    forge.run("plan")
    (builder,) = forge.root.glob("cache/tools/*/bin/rattler-build")
    size = builder.stat().st_size
    for damage in (lambda: os.truncate(builder, size // 2), builder.unlink):
        damage()
        assert "done   install rattler-build" in forge.run("plan").stderr
        assert builder.stat().st_size == size
    assert "install rattler-build" not in forge.run("build").stderr


def test_a_folder_of_the_users_is_never_taken_for_scratch_space(forge):
    forge.recipe("app")
    thesis = forge.root / "cache/work/thesis.tex"
    thesis.parent.mkdir()
    thesis.write_text("years")
    assert "Pass --cache" in forge.error("build")
    assert thesis.read_text() == "years"
    thesis.unlink()
    forge.run("build", "--cache", "recipes/../cache")
