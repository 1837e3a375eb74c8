"""A build resolves and plans once, and again only if the channel has changed meanwhile."""

import subprocess
import sys

from forge import wait_for

COUNTING = """
import sys
from mpiforge.building import build
from mpiforge.cli import main
def count(frame, event, value):
    if event == "call" and frame.f_code in (build.plan.__code__, build.resolve.__code__):
        print("step", frame.f_code.co_name, flush=True)
sys.setprofile(count)
main()
"""


def start_counting(forge, **streams):
    command = [sys.executable, "-c", COUNTING, "build"]
    options = {"cwd": forge.root, "env": forge.env, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **options, **streams)


def steps(process):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return [line.removeprefix("step ") for line in printed.splitlines()]


def test_a_build_with_a_locked_dependency_plans_once(forge):
    forge.variants(rules=[{"match": {"system": "*"}, "variant": {"pytorch_build": "h*"}}])
    forge.recipe("pytorch")
    forge.vendor_releases("pytorch")
    forge.recipe("app", needs=["pytorch ==1.0 ${{ pytorch_build }}"])
    assert steps(start_counting(forge)) == ["resolve", "plan"]
    assert forge.names() == ["app"]
    assert steps(start_counting(forge)) == ["resolve", "plan"]


def test_a_build_that_waited_for_another_plans_again(forge):
    started, gate, said = (forge.root / name for name in ("started", "gate", "said"))
    forge.recipe("app", script=f"touch {started}; until test -e {gate}; do sleep 0.1; done")
    first = forge.start("build")
    try:
        wait_for(started.exists)
        with said.open("w") as stderr:
            second = start_counting(forge, stderr=stderr)
        wait_for(lambda: "waiting for another build" in said.read_text())
    finally:
        gate.touch()
        first.communicate()
    assert steps(second) == ["resolve", "plan"] * 2
    assert "reuse app" in said.read_text()
