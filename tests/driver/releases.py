"""Records what a release accepts, prints and stores, for test_compatibility.py.

    python tests/driver/releases.py CHECKOUT NAME

It works in a private /mnt, so that the stored files name no folder of the recording machine.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from forge import OTHER_PYTHON, Forge

RELEASED = Path(__file__).with_name("released")
RECORDED_IN = "/mnt"
STORED = ("recipes", "code", "tool.tar", "vendor", "mine.yaml", "channel", "team", "bundle.tar")
RUNS = [
    "targets",
    "detect",
    "plan",
    "build",
    "test",
    "audit",
    "fetch",
    "render",
    "lint",
    "publish team",
    "publish elsewhere --dry-run",
    "bundle again.tar",
    "export dockerfile",
    "export workflow",
    "plan --target nowhere",
    "build --no-such-flag",
    "build nothing",
    f"test --target {OTHER_PYTHON}",
    "publish team --min-level gpu-tested",
    "build broken",
]
LIST_PARAMETERS = """
import json
from mpiforge.cli.commands import mpiforge
def walk(command, path):
    for p in command.params:
        traits = [p.envvar, p.multiple, p.nargs, p.required, getattr(p, "is_flag", False)]
        spellings = p.opts if p.param_type_name == "option" else [f"#{command.params.index(p)}"]
        for spelling in spellings:
            yield f"{path} {spelling} {json.dumps(traits)}"
            yield from (f"{path} {spelling}={value}" for value in getattr(p.type, "choices", ()))
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{path} {name}")
print(*walk(mpiforge, "mpiforge"), sep="\\n")
"""


def parameters(forge):
    command = [sys.executable, "-c", LIST_PARAMETERS]
    return subprocess.check_output(command, env=forge.env, text=True).splitlines()


def target_ids(forge):
    providers = ("conda-forge", "wheel", "source")
    rows = (row for p in providers for row in forge.json("targets", "*", "--torch-from", p))
    return [f"{row['id']} {row['provider']}" for row in rows]


def shape(value, path=""):
    """Name each key, with the type of its value. Variant keys are data, and may come and go."""
    if isinstance(value, dict) and not path.endswith((".variant", ".configuration")):
        return {line for key, child in value.items() for line in shape(child, f"{path}.{key}")}
    if isinstance(value, list) and value:
        return {line for item in value for line in shape(item, f"{path}[]")}
    # Which facts are known depends on the machine.
    is_fact = path.count(".") == 1 and "[]" not in path
    return {path if is_fact else f"{path} {type(value).__name__}"}


def outcome(forge, line):
    process = forge.start(*line.split(), "--json")
    stdout, _ = process.communicate(timeout=600)
    return {"status": process.returncode, "keys": sorted(shape(json.loads(stdout or "null")))}


def store(forge, checkout):
    """Build recipes that use each thing which a fingerprint covers, and deliver them."""
    root = forge.root
    (root / "code").mkdir()
    (root / "code/tool").write_text("echo stored\n")
    (root / "code/tool").chmod(0o755)
    with tarfile.open(root / "tool.tar", "w") as tar:
        tar.add(root / "code", "tool")
    sha256 = hashlib.sha256((root / "tool.tar").read_bytes()).hexdigest()
    upstream = {"1.0": {"url": (root / "tool.tar").as_uri(), "sha256": sha256}}
    keys = {"pytorch_build": "h*", "cuda_home": "/opt/cuda", "colour": "red"}
    forge.variants(
        sources={"tool": {"default": "1.0", "upstream": upstream}},
        rules=[{"match": {"system": "*"}, "variant": keys}],
    )
    forge.recipe("pytorch", script="echo ${{ colour }} ${{ pytorch_build }}")
    forge.vendor_releases("pytorch")
    shutil.copytree(checkout / "recipes/mpiforge-system", forge.recipes / "mpiforge-system")
    forge.recipe("zlow", source={"url": "${{ tool_url }}", "sha256": "${{ tool_sha256 }}"})
    shutil.copy(root / "code/tool", forge.recipes / "zlow")
    script = "cp tool $PREFIX/share; echo ${{ cuda_home }}"
    forge.recipe("mid", needs=["zlow"], source={"path": "../../code"}, script=script)
    needs = ["mid", "pytorch ==1.0 ${{ pytorch_build }}"]
    forge.recipe("app", needs=needs, script="echo ${{ python }} ${{ colour }} > $PREFIX/share/app")
    forge.recipe("broken", script="false", about={}, extra={"optional": True})
    forge.run("build")
    forge.run("publish", "team")
    forge.run("bundle", "bundle.tar")


def record(checkout, name, shared_cache):
    forge = Forge(Path(RECORDED_IN), shared_cache)
    forge.env["PYTHONPATH"] = str(checkout / "driver")
    store(forge, checkout)
    with tarfile.open(RELEASED / f"{name}.tar.xz", "w:xz") as tar:
        for member in STORED:
            tar.add(forge.root / member, member)
    interface = {
        "parameters": parameters(forge),
        "targets": target_ids(forge),
        "runs": {line: outcome(forge, line) for line in RUNS},
    }
    (RELEASED / f"{name}.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    from mpiforge.settings import default_cache

    if not os.path.ismount(RECORDED_IN):
        mount = f'mount -t tmpfs tmpfs {RECORDED_IN} && exec "$@"'
        os.execvp("unshare", ["unshare", "-Urm", "sh", "-c", mount, "sh", *sys.orig_argv])
    record(Path(sys.argv[1]).resolve(), sys.argv[2], default_cache())
