"""Publishing to a folder and to a real S3 server."""

import hashlib
import json
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest
from forge import OTHER_PYTHON, REPOSITORY, TARGET, installed
from servers import PASSWORD, free_port, nginx, write_netrc

from mpiforge import conda as rattler
from mpiforge import stores

pytestmark = pytest.mark.delivery

INDEX = "linux-64/repodata.json"
NAMES = ("zlow", "mid", "app")


class Place:
    """A folder or a path in a bucket, as the tests look into it."""

    def __init__(self, forge, s3=None, bucket=None, name="team"):
        self.forge, self.s3, self.bucket, self.name = forge, s3, bucket, name
        self.folder = forge.root / name
        self.address = f"s3://{bucket}/{name}" if s3 else str(self.folder)

    def beside(self, name):
        return Place(self.forge, self.s3, self.bucket, name)

    def stamps(self):
        """Return each file's name, with something that changes whenever it is written."""
        if self.s3:
            objects = self.s3.objects(self.bucket).items()
            start = f"{self.name}/"
            return {k[len(start) :]: o["LastModified"] for k, o in objects if k.startswith(start)}
        paths = (path for path in self.folder.rglob("[!.]*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.stat().st_mtime_ns for path in paths}

    def read(self, name):
        if self.s3:
            return self.s3.read(self.bucket, f"{self.name}/{name}")
        return (self.folder / name).read_bytes()

    def write(self, name, data):
        if self.s3:
            self.s3.client.put_object(Bucket=self.bucket, Key=f"{self.name}/{name}", Body=data)
        else:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)

    def listed(self):
        return json.loads(self.read(INDEX))["packages.conda"]

    def install_app(self):
        """Check every listed file, install from a copy, and return the build number of `app`."""
        copy = self.forge.root / f"copy-{len([*self.forge.root.glob('copy-*')])}"
        for name in self.stamps():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(self.read(name))
        for file, entry in self.listed().items():
            path = copy / "linux-64" / file
            assert hashlib.sha256(path.read_bytes()).hexdigest() == entry["sha256"]
            assert path.with_suffix(".record.json").exists()
        solution = rattler.solve(["app"], [copy.as_uri()], "linux-64", {})
        rattler.install(solution, copy / "env", "linux-64")
        assert installed(copy / "env").keys() == {"zlow", "mid", "app"}
        return int(installed(copy / "env")["app"].rpartition("_")[2])


@pytest.fixture(params=["folder", "s3"])
def place(request, built, monkeypatch):
    monkeypatch.setenv("RATTLER_CACHE_DIR", built.env["RATTLER_CACHE_DIR"])
    if request.param == "folder":
        return Place(built)
    return Place(built, request.getfixturevalue("s3"), request.getfixturevalue("bucket"))


def uploads(forge, *arguments):
    return [row["file"] for row in forge.json("publish", *arguments) if row["action"] == "upload"]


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
    store = stores.open_store(stores.address.parse_address(place.address))
    intruders = [b"second", b"first"]

    def append(old):
        if intruders:
            place.write("notes", (old or b"") + intruders.pop() + b" ")
        return (old or b"") + b"ours"

    assert stores.base.update(store, "notes", append)
    assert place.read("notes") == b"first second ours"
    assert not store.create("notes", Path(__file__), print)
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


def test_a_linked_package_is_mirrored_from_a_channel_with_a_password(built):
    shutil.rmtree(built.recipes)
    built.recipes.mkdir()
    built.recipe("pytorch")
    theirs = built.vendor_releases("pytorch")
    built.recipe("app", needs=["pytorch ==1.0 ${{ pytorch_build }}"])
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


def test_a_destination_that_mixes_providers_gets_the_package_that_it_hides(built):
    shutil.rmtree(built.recipes)
    built.recipes.mkdir()
    built.recipe("pytorch")
    theirs = built.vendor_releases("pytorch")
    built.recipe("app", needs=["pytorch ==1.0 ${{ pytorch_build }}"])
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
