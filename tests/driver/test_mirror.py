"""Copies of the locked dependencies that our own packages would hide."""

import shutil

import pytest
from forge import TARGET
from places import uploads
from servers import PASSWORD, nginx, write_netrc

from mpiforge.base import conda as rattler

pytestmark = pytest.mark.delivery


@pytest.fixture
def theirs(built):
    """The build of the vendor's pytorch, which the only recipe needs."""
    shutil.rmtree(built.recipes)
    built.recipes.mkdir()
    built.recipe("pytorch")
    build = built.vendor_releases("pytorch")
    built.recipe("app", needs=["pytorch ==1.0 ${{ pytorch_build }}"])
    return build


def test_a_linked_package_is_mirrored_from_a_channel_with_a_password(built, theirs):
    write_netrc(built.root)
    with nginx(built.vendor, built.root / "nginx") as url:
        rules = [{"match": {"system": "*"}, "variant": {"pytorch_build": "*"}}]
        built.variants(channels=[url], rules=rules)
        built.run("build", "--channel", "mixed")
        built.recipe("pytorch", script="echo ours")
        said = built.run("build", "pytorch", "--channel", "mixed").stderr
        name = f"linux-64/pytorch-1.0-{theirs}.conda"
        assert (built.root / "mixed" / name).read_bytes() == (built.vendor / name).read_bytes()
        assert PASSWORD not in said

        (built.root / "mixed" / name).write_bytes(b"cut")
        built.run("build", "pytorch", "--channel", "mixed")
        assert (built.root / "mixed" / name).read_bytes() == (built.vendor / name).read_bytes()


def test_a_destination_that_mixes_providers_gets_the_package_that_it_hides(built, theirs):
    built.variants(rules=[{"match": {"system": "*"}, "variant": {"pytorch_build": "*"}}])
    del built.env["MPIFORGE_TARGET"]
    built.run("build", "--target", TARGET, "--channel", "linked")
    built.run("publish", "team", "--channel", "linked")
    built.recipe("pytorch", script="echo ours")
    built.run("build", "pytorch", "--target", TARGET, "--channel", "own")
    assert f"linux-64/pytorch-1.0-{theirs}.conda" in uploads(built, "team", "--channel", "own")
    assert uploads(built, "team", "--channel", "own") == []
    channels = [(built.root / "team").as_uri(), built.vendor.as_uri()]
    assert theirs in {
        str(record.build) for record in rattler.solve(["app"], channels, "linux-64", {})
    }
