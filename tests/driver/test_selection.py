"""Several systems and providers in one channel, under strict channel priority."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from forge import REPOSITORY, installed

FROM_VENDOR, FROM_WHEEL = "one-cu129-py312-torch2.13", "two-cu129-py312-torch2.13"


@pytest.fixture
def mixed(forge):
    """System `one` links the vendor's pytorch, and system `two` builds its own."""
    row = {"cuda": "12.9", "python": "3.12", "torch": "2.13", "variant": {"pytorch_build": "*"}}
    forge.variants(
        systems={name: {"platform": "linux-64"} for name in ("one", "two")},
        matrix=[row | {"system": "one"}, row | {"system": "two", "provider": "wheel"}],
    )
    forge.recipe("pytorch")
    forge.theirs = forge.vendor_releases("pytorch")
    shutil.copytree(REPOSITORY / "recipes/mpiforge-system", forge.recipes / "mpiforge-system")
    forge.recipe("base", requirements={"run_constraints": ["mpiforge-system * ${{ system }}"]})
    forge.recipe("pytorch", build={"skip": "torch_provider != 'wheel'"}, tests=[{"script": "true"}])
    forge.recipe("app", needs=["base", "pytorch ==1.0 ${{ pytorch_build }}"])
    return forge


def pixi_installs(forge, system):
    folder = forge.root / f"pixi-{system}"
    folder.mkdir()
    channels = json.dumps([forge.channel.as_uri(), forge.vendor.as_uri()])
    (folder / "pixi.toml").write_text(
        f'[workspace]\nchannels = {channels}\nplatforms = ["linux-64"]\n'
        f'channel-priority = "strict"\n[dependencies]\napp = "*"\n'
        f'mpiforge-system = {{ version = "*", build = "{system}" }}\n'
    )
    pixi = os.environ.get("PIXI_EXE") or REPOSITORY / "pixiw"
    env = os.environ | {"PIXI_CACHE_DIR": str(forge.root / "pixi-cache")}
    subprocess.run([pixi, "install", "--manifest-path", folder], env=env, check=True)
    return installed(folder / ".pixi/envs/default")


def test_each_system_installs_its_own_builds_with_conda_and_pixi(mixed, conda):
    one = {r["package"]: r["build"] for r in mixed.json("build", "--target", FROM_VENDOR)}
    assert mixed.names() == ["app", "base", "mpiforge-system"]
    two = {r["package"]: r["build"] for r in mixed.json("build", "--target", FROM_WHEEL)}
    assert two["pytorch"] != mixed.theirs

    for system, expected in {"one": one | {"pytorch": mixed.theirs}, "two": two}.items():
        expected["mpiforge-system"] = system
        channels = ("--strict-channel-priority", "-c", "./channel", "-c", mixed.vendor.as_uri())
        prefix = mixed.root / system
        mixed.conda(conda, "create", "-p", prefix, *channels, "app", f"mpiforge-system=*={system}")
        assert installed(prefix) == expected
        assert pixi_installs(mixed, system) == expected

    again = mixed.run("build", "--target", FROM_VENDOR).stderr
    assert "start" not in again
    assert shlex.split(again.splitlines()[-1])[-1] == "mpiforge-system=*=one"
    assert "List this channel first" in again

    for system, target in {"one": FROM_VENDOR, "two": FROM_WHEEL}.items():
        mixed.run("install", f"own-{system}", "app", "--target", target)
        assert installed(mixed.root / f"own-{system}") == installed(mixed.root / system)


def test_each_trait_of_the_selector_is_data_that_any_recipe_can_have(forge):
    forge.recipe("app")
    forge.recipe("eager", extra={"always": True})
    forge.recipe("quiet", build={}, tests=[{"script": "true"}], extra={"metapackage": True})
    named = {"string": "mine", "script": "mkdir $PREFIX/share; touch $PREFIX/share/named"}
    forge.recipe("named", build=named, extra={"keep_build_string": True})
    assert sorted(name for name, _ in forge.actions("app")) == ["app", "eager"]

    def listed():
        return {record["package"]: record["file"] for record in forge.json("build")}

    first = listed()
    assert (sorted(first), first["named"]) == (["app", "eager", "named"], "named-1.0.0-mine.conda")
    assert forge.names() == ["app", "eager", "named", "quiet"]
    forge.edit("named")
    assert listed() == first | {"named": "named-1.0.1-mine.conda"}
