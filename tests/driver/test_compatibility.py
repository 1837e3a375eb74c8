"""What earlier releases accepted, printed and stored, as releases.py recorded it from them."""

import json
import tarfile

import pytest
import releases
from forge import OTHER_PYTHON, installed

NAMES = sorted(path.stem for path in releases.RELEASED.glob("*.json"))
PACKAGES = ["zlow", "mid", "app"]


@pytest.fixture(params=NAMES)
def released(request, forge):
    """Unpack the release's files into the forge, and return its interface."""
    with tarfile.open(releases.RELEASED / f"{request.param}.tar.xz") as tar:
        tar.extractall(forge.root, filter="data")
    mine = forge.root / "mine.yaml"
    mine.write_text(mine.read_text().replace(releases.RECORDED_IN, str(forge.root)))
    return json.loads((releases.RELEASED / f"{request.param}.json").read_text())


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}


def builds(channel):
    records = (json.loads(path.read_text()) for path in channel.glob("*/*.record.json"))
    return {record["package"]: record["build"] for record in records}


def test_the_first_release_is_on_record():
    assert "730aa2d" in NAMES


def test_flags_variables_and_target_ids_stay(forge, released):
    assert set(released["parameters"]) <= set(releases.parameters(forge))
    assert set(released["targets"]) <= set(releases.target_ids(forge))


@pytest.mark.full
def test_exit_codes_and_json_keys_stay(forge, released):
    assert {run["status"] for run in released["runs"].values()} == {0, 1, 2}
    for line, expected in released["runs"].items():
        found = releases.outcome(forge, line)
        assert found["status"] == expected["status"], line
        assert set(expected["keys"]) <= set(found["keys"]), line


def test_a_stored_channel_is_reused_whole_and_built_upon(forge, released):
    before = files(forge.channel)
    (forge.root / "tool.tar").unlink()
    assert "start" not in forge.run("build").stderr
    assert files(forge.channel) == before

    other = forge.actions("--target", OTHER_PYTHON)
    assert other == [("zlow", "reuse"), ("mid", "reuse"), ("app", "build")]
    forge.edit("mid")
    assert [record["build_number"] for record in forge.json("build")] == [0, 1, 1]
    assert {action for _, action in forge.actions()} == {"reuse"}
    # This build's record covers the executable bit, which the stored one's did not.
    (forge.root / "code/tool").chmod(0o644)
    assert dict(forge.actions())["mid"] == "build"


def test_a_published_copy_is_reused_and_needs_no_upload(forge, released):
    team = files(forge.root / "team")
    said = forge.run("build", "--channel", "second", "--reuse", "team").stderr
    assert "start  build" not in said
    assert builds(forge.root / "second") == builds(forge.channel)
    rows = forge.json("publish", "team", "--channel", "second")
    assert {row["file"] for row in rows if row["action"] == "upload"} <= {"index.html"}
    assert files(forge.root / "team") == team


def test_a_bundle_installs_and_is_reused(forge, released):
    with tarfile.open(forge.root / "bundle.tar") as tar:
        tar.extractall(forge.root, filter="data")
    assert forge.actions("--channel", "none", "--reuse", "bundle") == [
        (name, "reuse") for name in PACKAGES
    ]
    expected = builds(forge.channel) | builds(forge.vendor)
    forge.variants(channels=[(forge.root / "bundle").as_uri()])
    forge.run("install", "env", "--channel", "bundle")
    assert installed(forge.root / "env") == expected
    assert (forge.root / "env/share/app").read_text() == "3.12 red\n"


def test_a_current_build_is_preferred_to_a_released_one(forge, released):
    forge.run("build", "--channel", "second")
    current = files(forge.root / "second")
    assert "start" not in forge.run("build", "--channel", "second", "--reuse", "team").stderr
    assert files(forge.root / "second") == current
