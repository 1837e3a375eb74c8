"""The install lines and the page of a published channel."""

import shlex
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from forge import OTHER_PYTHON, REPOSITORY, TARGET
from places import uploads

pytestmark = pytest.mark.delivery


def test_the_printed_lines_install_one_of_several_systems(built, conda):
    del built.env["MPIFORGE_TARGET"]
    shutil.rmtree(built.channel)
    shutil.copytree(REPOSITORY / "recipes/mpiforge-system", built.recipes / "system")
    constraint = {"run_constraints": ["mpiforge-system * ${{ system }}"]}
    built.recipe(
        "zlow", requirements=constraint, script="echo ${{ system }} > $PREFIX/share/system"
    )
    gpu = TARGET.replace("cpu", "gpu")
    # Two machines: the second builds a selector of its own for a system that is published.
    built.run("build", "--target", TARGET, "--target", gpu)
    built.run("build", "mpiforge-system", "--target", TARGET, "--channel", "second")
    said = built.run("publish", "it's here").stderr
    assert uploads(built, "it's here", "--channel", "second") == []
    lines = [line for line in said.splitlines() if line.startswith("  conda install")]
    for line, system in zip(lines, ("x86cpu", "x86gpu"), strict=True):
        built.conda(conda, "create", "--prefix", built.root / system, *shlex.split(line)[2:])
        assert (built.root / system / "share/system").read_text() == f"{system}\n"

    workspace = built.root / "workspace"
    workspace.mkdir()
    for_gpu = pixi_lines(said.partition(f"{gpu} is published")[2])
    env = {name: value for name, value in built.env.items() if not name.startswith("PIXI_")}
    env["CONDA_OVERRIDE_CUDA"] = "12.2"
    for words in (["pixi", "init", "--channel", built.vendor.as_uri()], *for_gpu):
        subprocess.run([REPOSITORY / "pixiw", *words[1:]], cwd=workspace, env=env, check=True)
    assert (workspace / ".pixi/envs/default/share/system").read_text() == "x86gpu\n"


def pixi_lines(said):
    return [shlex.split(line) for line in said.splitlines() if line.startswith("  pixi")]


@pytest.mark.parametrize(
    ("target", "needs"),
    [
        ("x86gpu-cu129-py312-torch2.13", ["__cuda"]),
        ("jp6-cu129-py312-torch2.10", ["__cuda >=12", "__glibc >=2.34"]),
        ("spark-cu130-py312-torch2.13", ["__cuda >=13", "__glibc >=2.39"]),
    ],
)
def test_the_printed_pixi_lines_solve_for_a_gpu_target(forge, target, needs):
    # The boards' own glibc and CUDA, on this machine's CPU.
    forge.variants(systems={name: {"platform": "linux-64"} for name in ("jp6", "spark")})
    forge.recipe("app", requirements={"run": needs}, tests=[])
    forge.env["MPIFORGE_TARGET"] = target
    forge.run("build")
    said = forge.run("publish", "team", "--min-level", "built").stderr
    assert "List this channel first" in said
    env = {name: value for name, value in forge.env.items() if not name.startswith("PIXI_")}
    *setup, add = pixi_lines(said)
    init = ["pixi", "init", "--channel", forge.vendor.as_uri()]
    for words in (init, *setup, [*add, "--no-install"]):
        subprocess.run([REPOSITORY / "pixiw", *words[1:]], cwd=forge.root, env=env, check=True)
    assert "/team/linux-64/app-1.0" in (forge.root / "pixi.lock").read_text()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_each_target_and_keeps_markup_as_text(built):
    del built.env["MPIFORGE_TARGET"]
    summary = """<script>alert("é")</script> <img src=x onerror='f()'> &amp; </td>"""
    built.recipe("mid", needs=["zlow"], about={"summary": summary, "license_file": "LICENSE"})
    newest = built.json("build", "--target", TARGET, "--target", OTHER_PYTHON)
    built.run("publish", "team", "--url", "https://conda.example/<b>")
    page = Page((built.root / "team/index.html").read_text())
    assert not page.tags & {"script", "img"}
    assert page.text.count(summary) == 2
    for record in newest:
        assert f"./linux-64/{record['file']}" in page.links
        if record["package"] == "app":
            assert f"{record['target']} tested" in page.text
            line = f"conda install -c 'https://conda.example/<b>' -c {built.vendor.as_uri()}"
            assert f"{line} app=1.0={record['build']}" in page.text
    files = [link for link in page.links if not link.startswith("#")]
    assert len(files) == 12
    assert all((built.root / "team" / link).is_file() for link in files)
