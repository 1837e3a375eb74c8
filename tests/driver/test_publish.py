"""Publishing to a folder and to a real S3 server."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from forge import OTHER_PYTHON, REPOSITORY, TARGET
from places import INDEX, Place, uploads
from servers import PASSWORD, free_port

from mpiforge import remote
from mpiforge.base import conda as rattler
from mpiforge.remote.address import parse_address
from mpiforge.remote.store import update

pytestmark = pytest.mark.delivery

NAMES = ("zlow", "mid", "app")


@pytest.fixture(params=["folder", "s3"])
def place(request, built, monkeypatch):
    monkeypatch.setenv("RATTLER_CACHE_DIR", built.env["RATTLER_CACHE_DIR"])
    if request.param == "folder":
        return Place(built)
    return Place(built, request.getfixturevalue("s3"), request.getfixturevalue("bucket"))


def test_dependencies_go_first_the_index_last_and_a_second_publish_sends_nothing(built, place):
    planned = uploads(built, place.address, "--dry-run")
    assert place.stamps() == {}
    assert not place.folder.exists()
    assert uploads(built, place.address) == planned
    stamps = place.stamps()
    assert sorted(planned) == sorted(stamps)
    packages = [next(n for n in stamps if f"/{p}-" in n and n.endswith(".conda")) for p in NAMES]
    times = [stamps[name] for name in (*packages, INDEX)]
    assert times == sorted(times)
    assert [name for name in planned if name.endswith(".conda")] == packages
    assert place.install_app() == 0

    assert uploads(built, place.address) == uploads(built, place.address, "--dry-run") == []
    assert place.stamps() == stamps


def test_other_peoples_packages_and_page_stay_and_their_stale_indexes_go(built, place):
    theirs = {"name": "theirs", "version": "1", "build": "0", "build_number": 0, "depends": []}
    index = {"packages": {"theirs-1-0.tar.bz2": theirs}, "removed": ["old-1-0.tar.bz2"]}
    place.write(INDEX, json.dumps(index).encode())
    place.write(f"{INDEX}.zst", b"stale")
    place.write("index.html", b"<p>Ours")
    assert "someone else's page" in built.run("publish", place.address).stderr
    after = json.loads(place.read(INDEX))
    assert {key: after[key] for key in index} == index
    assert len(after["packages.conda"]) == 3
    assert f"{INDEX}.zst" not in place.stamps()
    assert place.read("index.html") == b"<p>Ours"

    place.write(INDEX, b"{broken")
    assert "repodata.json is damaged" in built.error("publish", place.address)
    assert place.read(INDEX) == b"{broken"


@pytest.mark.parametrize("known_by", ["record", "content"])
def test_a_published_file_never_changes(built, place, known_by):
    (package,) = built.channel.glob("linux-64/app-*.conda")
    if known_by == "content":
        place.write(f"linux-64/{package.name}", b"another build")
    else:
        record = json.loads(package.with_suffix(".record.json").read_text()) | {"sha256": "0" * 64}
        place.write(f"linux-64/{package.stem}.record.json", json.dumps(record).encode())
    before = place.stamps()
    message = built.error("publish", place.address, status=1)
    assert f"has another linux-64/{package.name}" in message
    assert "--reuse" in message
    assert place.stamps() == before


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + b"?"])
def test_a_damaged_published_package_is_sent_again(built, place, damage):
    built.run("publish", place.address)
    name = next(f"linux-64/{file}" for file in place.listed() if file.startswith("mid-"))
    place.write(name, damage(place.read(name)))
    before = place.stamps()
    assert uploads(built, place.address, "--dry-run") == [name]
    assert place.stamps() == before
    assert uploads(built, place.address) == [name]
    assert place.install_app() == 0
    assert uploads(built, place.address) == []


def test_a_low_level_is_refused_and_a_published_level_only_rises(built, place):
    (path,) = built.channel.glob("linux-64/mid-*.record.json")
    tested = path.read_text()
    untested = tested.replace('"tested"', '"built"')
    path.write_text(untested)
    assert "is only `built`" in built.error("publish", place.address)
    assert place.stamps() == {}
    built.run("publish", place.address, "--min-level", "built")
    path.write_text(tested)
    assert "is only `tested`" in built.error("publish", place.address, "--min-level=gpu-tested")
    assert uploads(built, place.address) == [f"linux-64/{path.name}", "index.html"]
    path.write_text(untested)
    assert uploads(built, place.address, "--min-level", "built") == []


class Cutter:
    """Relays to the S3 server, and kills the client just before the end of its nth upload."""

    def __init__(self, port, nth):
        self._port, self._left = port, nth
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def watch(self, client):
        threading.Thread(target=self._accept, args=(client,), daemon=True).start()
        client.communicate(timeout=120)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, client):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((near, far, client), (far, near, None)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, client):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                self._left -= data.startswith(b"PUT /")
                if client and self._left <= 0 and not data.endswith(b"\r\n\r\n"):
                    sink.sendall(data[:-1])
                    client.kill()
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


# A file is synced when it is whole, and then renamed.
DIE_BEFORE_RENAME = """
import os, stat, sys
from mpiforge.cli import main
left, sync = int(sys.argv.pop(1)), os.fsync
def fsync(descriptor):
    global left
    left -= stat.S_ISREG(os.fstat(descriptor).st_mode)
    left or os.kill(os.getpid(), 9)
    sync(descriptor)
os.fsync = fsync
main()
"""


def publish_killed(place, nth):
    forge = place.forge
    if not place.s3:
        command = [sys.executable, "-c", DIE_BEFORE_RENAME, str(nth), "publish", place.address]
        return subprocess.run(command, cwd=forge.root, env=forge.env).returncode
    cutter = Cutter(place.s3.port, nth)
    forge.env["AWS_ENDPOINT_URL"] = cutter.endpoint
    client = forge.start("publish", place.address)
    forge.env |= place.s3.env
    cutter.watch(client)
    return client.returncode


def test_a_publish_killed_at_each_write_leaves_the_channel_installable(built, place):
    del built.env["MPIFORGE_TARGET"]
    built.run("publish", place.address)
    old = {name: place.read(name) for name in place.stamps()}
    built.edit("mid")
    built.run("build", "--target", TARGET)
    writes = uploads(built, place.address, "--dry-run")
    assert len(writes) == 6
    for nth in range(1, len(writes) + 1):
        copy = place.beside(f"killed-{nth}")
        for name, data in old.items():
            copy.write(name, data)
        assert publish_killed(copy, nth) == -9
        assert copy.install_app() == int(nth > writes.index(INDEX) + 1)
        assert uploads(built, copy.address) == writes[nth - 1 :]
        assert copy.install_app() == 1


def test_publishers_at_once_lose_no_package(built, place):
    """Each has its own build of the last package, and all share the others."""
    del built.env["MPIFORGE_TARGET"]
    targets = [f"x86cpu-cu129-py{python}-torch2.13" for python in (310, 311, 312, 313)]
    built.run("build", *(f"--target={target}" for target in targets))
    for attempt in range(2):
        fresh = place.beside(f"race-{attempt}")
        running = [built.start("publish", fresh.address, "--target", t) for t in targets]
        for process in running:
            _, said = process.communicate(timeout=300)
            assert process.returncode == 0, said
        assert sorted(fresh.listed()) == sorted(p.name for p in built.channel.glob("*/*.conda"))
        assert all(target in fresh.read("index.html").decode() for target in targets)


def test_a_write_between_anothers_read_and_write_is_kept(built, place, monkeypatch):
    for name, value in built.env.items():
        monkeypatch.setenv(name, value)
    store = remote.open_store(parse_address(place.address))
    intruders = [b"second", b"first"]

    def append(old):
        if intruders:
            place.write("notes", (old or b"") + intruders.pop() + b" ")
        return (old or b"") + b"ours"

    assert update(store, "notes", append)
    assert place.read("notes") == b"first second ours"
    assert not store.upload("notes", Path(__file__), print, overwrite=False)
    assert place.read("notes") == b"first second ours"


def test_a_bucket_of_over_a_thousand_objects_lists_whole(built, s3, bucket):
    place = Place(built, s3, bucket)
    # They sort before ours, and so fill the first page.
    for number in range(1010):
        place.write(f"linux-64/aaa-{number}-0.tar.bz2", b"")
    assert len(uploads(built, place.address)) == 9
    assert uploads(built, place.address, "--dry-run") == []
    actions = built.actions("--channel", "empty", "--reuse", place.address)
    assert actions == [(name, "reuse") for name in NAMES]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("password", "refused the credentials (SignatureDoesNotMatch)"),
        ("anonymous", "there are no credentials"),
        ("bucket", "has no bucket"),
        ("down", "cannot reach http://127.0.0.1"),
    ],
)
def test_each_fault_of_a_bucket_gets_one_message(built, s3, bucket, fault, expected):
    if fault == "password":
        built.env["AWS_SECRET_ACCESS_KEY"] += "-wrong"
    elif fault == "anonymous":
        del built.env["AWS_ACCESS_KEY_ID"], built.env["AWS_SECRET_ACCESS_KEY"]
    elif fault == "down":
        built.env["AWS_ENDPOINT_URL"] = f"http://me:{PASSWORD}@127.0.0.1:{free_port()}"
    message = built.error("publish", f"s3://{'absent' if fault == 'bucket' else bucket}", status=1)
    assert expected in message
    assert len(message.splitlines()) == 2
    assert PASSWORD not in message
    assert s3.objects(bucket) == {}


def test_no_secret_reaches_an_output_a_log_a_package_or_the_bucket(built, s3, bucket):
    built.recipe("nosy", script="env | tee $PREFIX/share/env", test="env")
    place = Place(built, s3, bucket)
    runs = [built.run("build", "--reuse", place.address), built.run("publish", place.address)]
    (package,) = built.channel.glob("linux-64/nosy-*.conda")
    rattler.extract(package, built.root / "build/unpacked")
    assert "PREFIX=" in (built.root / "build/unpacked/share/env").read_text()
    kept = (path for path in (built.root / "build").rglob("*") if path.is_file())
    texts = {path: path.read_bytes() for path in kept}
    texts |= {name: place.read(name) for name in place.stamps()}
    texts |= {run.args: (run.stdout + run.stderr).encode() for run in runs}
    assert [name for name, text in texts.items() if PASSWORD.encode() in text] == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([f"s3://me:{PASSWORD}@bucket/path"], "holds a password"),
        (["out", "--url", f"https://127.0.0.1/t/{PASSWORD}/team"], "holds a password"),
        ([f"me:{PASSWORD}@127.0.0.1/team"], "expected a folder"),
        (["http://127.0.0.1:1/team"], "Publish to the folder that it serves"),
        (["quets://127.0.0.1:1/team"], "Did you mean quetz?"),
        (["quetz+http://127.0.0.1:1"], "names no channel"),
        (["mine.yaml"], "is a file"),
        (["out", "--url", "conda.example/team"], "Start it with https://"),
        (["out", "--channel", "empty"], "Run `mpiforge build`"),
        (["out", "--channel", "s3://bucket"], "pass --reuse"),
        (["out", "--target", OTHER_PYTHON], "app is not built"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(built, arguments, expected):
    message = built.error("publish", *arguments)
    assert expected in message
    assert PASSWORD not in message
    assert not (built.root / "out").exists()


def test_a_selector_of_a_killed_or_racing_publisher_stands_in_for_ours(built):
    shutil.copytree(REPOSITORY / "recipes/mpiforge-system", built.recipes / "system")
    for channel in ("channel", "second"):
        built.run("build", "mpiforge-system", "--channel", channel)
    (theirs,) = (built.root / "second").glob("linux-64/*.conda")
    name, record = f"linux-64/{theirs.name}", theirs.with_suffix(".record.json")
    assert theirs.read_bytes() != (built.channel / name).read_bytes()
    for arrived in ([record], [record, theirs]):
        place = Place(built, name=f"after-{len(arrived)}")
        for path in arrived:
            place.write(f"linux-64/{path.name}", path.read_bytes())
        built.run("publish", place.address)
        held = theirs if theirs in arrived else built.channel / name
        digest = hashlib.sha256(held.read_bytes()).hexdigest()
        assert place.read(name) == held.read_bytes()
        assert place.listed()[theirs.name]["sha256"] == digest
        assert json.loads(place.read(f"linux-64/{record.name}"))["sha256"] == digest
        assert uploads(built, place.address) == []
