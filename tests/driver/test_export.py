"""Bundles, Dockerfiles and workflows of tiny recipes. tests/stack has those of the real ones."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest
import servers
import yaml
from forge import OTHER_PYTHON, REPOSITORY, TARGET, installed
from working_tree import clone

from mpiforge.config.variants import load_config
from mpiforge.export.runtime import Runtime

pytestmark = pytest.mark.delivery


def test_a_bundle_installs_after_every_channel_is_gone(forge, conda):
    for name in ("base", "extra", "unused"):
        forge.recipe(name)
        forge.vendor_releases(name)
    forge.recipe("app", needs=["base"])
    assert "Run `mpiforge build`" in forge.error("bundle", "early.tar")
    forge.run("build")
    assert "End its name with .tar" in forge.error("bundle", "team.zip")
    assert "expected a package's name" in forge.error("bundle", "a.tar", "--with", "ex tra ==")
    assert "cannot solve" in forge.error("bundle", "a.tar", "--with", "absent", status=1)
    assert not list(forge.root.glob("*.tar"))

    said = forge.run("bundle", "our team.tar.gz", "--with", "extra>=1").stderr
    assert "the bundle gets no install.sh" in said
    for gone in (forge.channel, forge.vendor, forge.root / "cache/packages"):
        shutil.rmtree(gone)
    unpack, install = map(shlex.split, said.splitlines()[-2:])
    subprocess.run(unpack, cwd=forge.root, check=True)
    forge.conda(conda, "create", "--prefix", forge.root / "env", *install[2:])
    assert installed(forge.root / "env").keys() == {"app", "base", "extra"}


def test_a_bundle_installs_itself_without_conda(built):
    built.use_conda_forge()
    built.run("bundle", "it's #1.tar")
    with tarfile.open(built.root / "it's #1.tar") as archive:
        archive.extractall(built.root, filter="data")
    script = built.root / "it's #1/install.sh"
    subprocess.run(["shellcheck", script], check=True)
    options = {"cwd": built.root, "env": {"PATH": "/usr/bin:/bin"}, "capture_output": True}
    done = subprocess.run([script, "my env"], **options)
    assert done.returncode == 0, done.stderr
    assert installed(built.root / "my env").keys() == {"zlow", "mid", "app"}
    assert not list(built.root.glob("my env.*"))
    again = subprocess.run([script, "my env"], **options)
    assert (again.returncode, b"is not empty" in again.stderr) == (2, True)
    assert (built.root / "my env/share/app").exists()

    next(script.parent.glob("linux-64/mid-*.conda")).write_bytes(b"cut short")
    damaged = subprocess.run([script, "other"], **options)
    assert (damaged.returncode, b"error: cannot install" in damaged.stderr) == (1, True)
    assert not list(built.root.glob("other*"))


def test_an_optional_package_travels_once_it_is_built_and_until_it_is_stale(built):
    built.recipe("plus", needs=["app"], extra={"optional": True})
    assert len(built.json("bundle", "without.tar")["packages"]) == 3
    built.run("build", "plus")
    assert len(built.json("bundle", "with.tar")["packages"]) == 4
    assert re.search(r"conda install .* plus\n", built.run("publish", "team").stderr)

    built.edit("app")
    app = built.json("build")[-1]
    assert re.search(r"conda install .* app\n", built.run("publish", "team").stderr)
    page = (built.root / "team/index.html").read_text()
    assert (app["file"] in page, "plus" in page) == (True, False)


def test_fetched_sources_can_be_carried_to_another_cache(forge, server):
    server.files["/lib-1.0.txt"] = b"the source"
    release = {
        "url": f"{server.url}/lib-1.0.txt",
        "sha256": hashlib.sha256(b"the source").hexdigest(),
    }
    forge.variants(sources={"lib": {"default": "1.0", "upstream": {"1.0": release}}})
    forge.recipe("lib", source={"url": "${{ lib_url }}", "sha256": "${{ lib_sha256 }}"})
    forge.run("fetch", "-o", "sources.tar")
    shutil.rmtree(forge.root / "cache/sources")
    server.files.clear()
    assert "cannot download" in forge.error("fetch", status=1)
    subprocess.run(["tar", "-xf", "sources.tar", "-C", "cache"], cwd=forge.root, check=True)
    assert forge.run("fetch").stderr.count("lib-1.0.txt") == 1


@pytest.mark.parametrize(
    ("target", "start"),
    [
        (TARGET, "FROM --platform=linux/amd64 debian:12-slim"),
        ("jp6-cu129-py312-torch2.10", "FROM --platform=linux/arm64 nvcr.io/nvidia/l4t-jetpack:r36"),
        (
            "spark-cu130-py312-torch2.9",
            "FROM --platform=linux/arm64 nvcr.io/nvidia/cuda:13.0.0-cudnn",
        ),
    ],
)
def test_a_dockerfile_starts_from_the_targets_image(forge, target, start):
    assert f"\n{start}" in forge.run("export", "dockerfile", "--target", target, "-o", "-").stdout


def test_a_target_without_a_known_image_needs_one_named(forge):
    jp5 = ("export", "dockerfile", "--target", "jp5-cu122-py310-torch2.6")
    assert "Pass --base" in forge.error(*jp5)
    assert "cannot name an image" in forge.error(*jp5, "--base", "a\nRUN b")
    assert "takes one target" in forge.error("export", "dockerfile", "--target", "jp6-*")
    forge.variants(images=[{"match": {"system": "jp5"}, "base": "ours:1"}])
    assert " ours:1\n" in (forge.root / forge.json(*jp5)["path"]).read_text()
    said = forge.run(*jp5, "--torch-from", "source", "--channel", "ours").stderr
    assert re.search(r"mpiforge bundle .* --torch-from=source --channel=ours ", said)


def test_a_wheel_needs_an_interpreter_with_a_fitting_pytorch(forge):
    assert "is not a program" in forge.error("export", "wheel", "--python", "./absent")
    export = ("export", "wheel", "--python", sys.executable)
    assert "No module named 'torch'" in forge.error(*export)
    (forge.root / "site").mkdir()
    forge.env["PYTHONPATH"] = str(forge.root / "site")
    for version, distributed, expected in [
        ("2.5.0a0+872d972e41.nv24.08", True, "needs PyTorch 2.6 or later"),
        ("2.8.0", False, "without torch.distributed"),
    ]:
        (forge.root / "site/torch.py").write_text(
            f"print('a banner', end=''); __version__ = {version!r}\n"
            f"class version: cuda = None\nclass distributed: is_available = lambda: {distributed}"
        )
        assert expected in forge.error(*export)
    assert "must be made on aarch64" in forge.error(*export, "--target", "armcpu-*312-torch2.13")


def actionlint(path):
    done = subprocess.run([servers.program("bin/actionlint"), path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("glob", ["*", TARGET])
def test_the_workflow_of_the_real_matrix_passes_actionlint(forge, glob):
    forge.use_real_recipes()
    del forge.env["MPIFORGE_SOURCES"]
    made = forge.json("export", "workflow", "--target", glob)
    actionlint(forge.root / made["path"])
    jobs = yaml.safe_load(made["text"])["jobs"]
    assert ("shared" in jobs) == (glob == "*")
    if glob == "*":
        runners = {j["target"]: j["runner"] for j in jobs["build"]["strategy"]["matrix"]["include"]}
        assert runners[TARGET] == ["ubuntu-24.04"]
        assert runners["spark-cu130-py312-torch2.13"] == ["ubuntu-24.04-arm"]
        assert runners["jp6-cu126-py310-torch2.8"] == ["self-hosted", "jp6-cuda12.6"]
        assert "jp5-cu122-py310-torch2.6" not in runners


def test_a_noarch_package_does_not_put_all_shared_builds_on_one_runner(forge):
    forge.use_real_recipes()
    targets = [f"--target={system}-*-py31[12]-torch2.13" for system in ("x86cpu", "armcpu")]
    made = forge.json("export", "workflow", "deepspeed", *targets)
    jobs = yaml.safe_load(made["text"])["jobs"]["shared"]["strategy"]["matrix"]["include"]
    assert sorted((job["builds"].split()[1:], *job["runner"]) for job in jobs) == [
        (["hjson-py"], "ubuntu-24.04"),
        (["ucx", "openmpi"], "ubuntu-24.04"),
        (["ucx", "openmpi"], "ubuntu-24.04-arm"),
    ]


class Actions:
    """Runs a workflow's jobs in order, each in a cleaned checkout, with folders for artifacts."""

    def __init__(self, checkout, env, context):
        self.checkout, self.env, self.context = checkout, env, context
        self.artifacts = checkout.with_name("artifacts")

    def run(self, workflow):
        """Return the packages that were compiled, and the last step's output."""
        shutil.rmtree(self.artifacts, ignore_errors=True)
        outputs = []
        for job in workflow["jobs"].values():
            for row in job.get("strategy", {}).get("matrix", {}).get("include", [{}]):
                self.context |= {f"matrix.{key}": value for key, value in row.items()}
                outputs += [self._step(step, workflow["env"]) for step in job["steps"]]
        return sorted(re.findall(r"^start  build (\S+)", "".join(outputs), re.M)), outputs[-1]

    def _filled(self, values):
        def value(found):
            name, _, default = found[1].partition(" || ")
            return self.context.get(name) or default.strip("'")

        return {k: re.sub(r"\$\{\{ (.*?) }}", value, str(v)) for k, v in values.items()}

    def _step(self, step, env):
        given, action = self._filled(step.get("with", {})), step.get("uses", "")
        folder = self.checkout / given.get("path", "")
        if step.get("if") == "failure()" or ("if" in step and not given["name"]):
            pass
        elif "checkout" in action:
            for made in ("build", "channel"):
                shutil.rmtree(self.checkout / made, ignore_errors=True)
        elif "upload" in action:
            shutil.copytree(folder, self.artifacts / given["name"])
        elif "name" in given:
            shutil.copytree(self.artifacts / given["name"], folder)
        elif "pattern" in given:
            for artifact in self.artifacts.glob(given["pattern"]):
                shutil.copytree(artifact, folder / artifact.name)
        else:
            env = self.env | self._filled(env | step.get("env", {}))
            command = ["bash", "-e", "-c", step["run"]]
            done = subprocess.run(
                command, cwd=self.checkout, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            return done.stderr
        return ""


def test_the_workflows_commands_build_each_package_once_and_publish_all(built, s3, bucket):
    checkout = built.root / "checkout"
    clone(checkout, without=("recipes", "tests"))
    pure = {"noarch": "generic", "script": ["mkdir -p $PREFIX/share; touch $PREFIX/share/pure"]}
    built.recipe("pure", build=pure, extra={"optional": True})
    built.recipe("plus", needs=["app", "pure"], extra={"optional": True})
    shutil.copytree(built.recipes, checkout / "recipes")
    shutil.copytree(REPOSITORY / "recipes/mpiforge-system", checkout / "recipes/system")
    shutil.copy(built.root / "mine.yaml", checkout / "it's mine.yaml")
    del built.env["MPIFORGE_RECIPES"]
    outside = built.root.with_suffix(".yaml")
    shutil.copy(built.root / "mine.yaml", outside)
    assert "a runner would not find" in built.error("export", "workflow", "--variants", outside)

    unset = ("AWS_ACCESS", "AWS_SECRET", "AWS_ENDPOINT", "MPIFORGE_", "PIXI_", "RATTLER_")
    env = {name: value for name, value in built.env.items() if not name.startswith(unset)}
    env |= {"MPIFORGE_CACHE": built.env["MPIFORGE_CACHE"], "HOME": os.environ["HOME"]}
    export = ["./pixiw", "run", "mpiforge", "export", "workflow", "--variants", "it's mine.yaml"]
    targets = ["plus", "--target", TARGET, "--target", OTHER_PYTHON]
    subprocess.run([*export, *targets, "-o", "workflow.yml"], cwd=checkout, env=env, check=True)
    actionlint(checkout / "workflow.yml")
    workflow = yaml.safe_load((checkout / "workflow.yml").read_text())
    context = {f"{k}.{name}": value for name, value in s3.env.items() for k in ("vars", "secrets")}
    actions = Actions(checkout, env, context | {"vars.MPIFORGE_DESTINATION": f"s3://{bucket}/team"})

    compiled, said = actions.run(workflow)
    assert compiled == [
        "app",
        "app",
        "mid",
        *["mpiforge-system"] * 2,
        "plus",
        "plus",
        "pure",
        "zlow",
    ]
    assert len(re.findall(r"conda install .* plus=", said)) == 2
    assert len([key for key in s3.objects(bucket) if key.endswith(".conda")]) == 8
    assert f"{TARGET} is published" in said
    assert f"{OTHER_PYTHON} is published" in said
    compiled, said = actions.run(workflow)
    assert compiled == []
    assert "Sent 0 of" in said


def test_system_libraries_that_are_too_old_for_the_wheel_are_named(tmp_path, monkeypatch):
    def link(output, code, *flags):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", output, *flags]
        subprocess.run(command, input=code, text=True, cwd=tmp_path, check=True)

    def install_verbs(version):
        (tmp_path / "versions").write_text(f"IBVERBS_{version} {{ global: *; }};")
        flags = ("-Wl,-soname,libibverbs.so.1", "-Wl,--version-script=versions")
        link("libibverbs.so.1", "void ibv(void) {}", *flags)

    for folder in ("lib", "conda-meta"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    install_verbs("1.16")
    link("lib/libib.so", "void ibv(void); void f(void) { ibv(); }", "-L.", "-l:libibverbs.so.1")
    (tmp_path / "conda-meta/ucx.json").write_text('{"name": "ucx", "files": ["lib/libib.so"]}')
    rules = load_config().exports.wheel
    runtime = Runtime(tmp_path, tmp_path / "wheel", rules, ["*"], lambda arguments: None)
    runtime.assemble(["ucx"])
    assert runtime.lacking_in_system() == []
    install_verbs("1.14")
    assert runtime.lacking_in_system() == ["IBVERBS_1.16"]
