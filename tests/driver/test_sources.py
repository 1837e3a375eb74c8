import hashlib
import io
import socket
import tarfile

import pytest

from mpiforge.planning import debian

needs_debian = pytest.mark.skipif(not debian.is_available(), reason="this machine is not Debian")
POOL = "pool/main/t/tool/tool_1.0.orig.tar.gz"


def tarball(text):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("tool/origin")
        member.size = len(text)
        tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


UPSTREAM, OLDER, DEBIAN = tarball("2.0"), tarball("1.5"), tarball("1.0")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def tool(forge, server):
    """A recipe whose source is on a loopback server, which is also apt's only mirror."""
    server.files = {"/tool-2.0.tar.gz": UPSTREAM, "/old.tar.gz": OLDER, f"/debian/{POOL}": DEBIAN}
    (forge.root / "sources.list").write_text(f"deb {server.url}/debian stable main\n")
    (forge.root / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{forge.root}/sources.list";\n'
        'Dir::Etc::sourceparts "/dev/null";\nDir::Etc::parts "/dev/null";\n'
    )
    forge.env["APT_CONFIG"] = str(forge.root / "apt.conf")
    del forge.env["MPIFORGE_SOURCES"]
    forge.recipe(
        "tool",
        package={"name": "tool", "version": "${{ tool_version }}"},
        source={"url": "${{ tool_url }}", "sha256": "${{ tool_sha256 }}"},
        script="cp origin $PREFIX/origin",
        test='test "$(cat $PREFIX/origin)" = "$PKG_VERSION"',
    )
    list_source(forge, server.url)
    return forge


def list_source(forge, url, query="", **debian_extras):
    upstream = {
        "2.0": {"url": f"{url}/tool-2.0.tar.gz{query}", "sha256": sha256(UPSTREAM).upper()},
        "1.5": {"url": f"{url}/old.tar.gz", "sha256": sha256(OLDER)},
    }
    in_debian = {"version": "1.0", "file": POOL, "sha256": sha256(DEBIAN), **debian_extras}
    forge.variants(sources={"tool": {"default": "2.0", "upstream": upstream, "debian": in_debian}})


def origins(records):
    return [(s["origin"], s["version"]) for record in records for s in record["sources"]]


def test_upstream_comes_first_and_is_downloaded_once(tool, server, closed_port):
    tool.run("plan")
    tool.run("render")
    assert server.requests == []
    assert tool.json("fetch")[0]["sha256"] == sha256(UPSTREAM)
    assert origins(tool.json("build")) == [("upstream", "2.0")]
    assert server.requests == ["/tool-2.0.tar.gz"]

    list_source(tool, closed_port)
    assert tool.actions() == [("tool", "reuse")]


def test_another_listed_version_can_be_chosen(tool):
    assert origins(tool.json("build", "--source-version", "tool=1.5")) == [("upstream", "1.5")]
    assert "Choose from 1.5, 2.0" in tool.error("plan", "--source-version", "tool=3")
    assert "Did you mean tool?" in tool.error("plan", "--source-version", "tol=2.0")


@needs_debian
def test_debian_stands_in_for_an_unreachable_upstream_until_refresh(tool, server, closed_port):
    list_source(tool, closed_port)
    assert "taking Debian's tool 1.0" in tool.run("build").stderr
    list_source(tool, server.url)
    assert origins(tool.json("build")) == [("debian", "1.0")]
    assert server.requests == [f"/debian/{POOL}"]
    assert origins(tool.json("build", "--refresh")) == [("upstream", "2.0")]
    assert origins(tool.json("build")) == [("upstream", "2.0")]


@needs_debian
def test_sources_forbids_the_switch_either_way(tool, server, closed_port):
    list_source(tool, closed_port)
    assert "Connection refused" in tool.error("fetch", "--sources", "upstream", status=1)
    assert server.requests == []

    list_source(tool, server.url)
    del server.files[f"/debian/{POOL}"]
    assert "404" in tool.error("fetch", "--sources", "debian", status=1)
    assert server.requests == [f"/debian/{POOL}"]


def test_a_debian_version_that_does_not_suit_is_never_taken(tool, server, closed_port):
    list_source(tool, closed_port, exclude=[{"match": {"cuda": ">=12"}, "reason": "Too old."}])
    assert "cannot download tool 2.0" in tool.error("build", status=1)
    assert "Too old." in tool.json("plan", "--sources", "debian")[0]["reason"]
    assert "Too old." in tool.error("build", "--sources", "debian")
    assert server.requests == []


def test_a_wrong_hash_stops_the_build_and_is_no_reason_to_fall_back(tool, server):
    server.files["/tool-2.0.tar.gz"] = OLDER
    message = tool.error("build", status=1)
    assert f"expected {sha256(UPSTREAM)}" in message
    assert f"got      {sha256(OLDER)}" in message
    assert server.requests == ["/tool-2.0.tar.gz"]
    assert tool.names() == []
    assert not list(tool.root.glob("cache/sources/*/*"))


def test_a_cut_download_is_retried_and_a_damaged_cache_refilled(tool, server):
    server.cut = 2
    path = tool.root / tool.json("fetch")[0]["path"]
    assert len(server.requests) == 3
    path.write_bytes(b"rotten")
    tool.run("fetch")
    assert path.read_bytes() == UPSTREAM


def test_own_archives_and_folders_are_built_and_recorded(tool, server):
    (tool.root / "my copy.tar.gz").write_bytes(OLDER)
    assert origins(tool.json("build", "--source", "tool=my copy.tar.gz")) == [("local", "1.5")]

    (tool.root / "tree").mkdir()
    (tool.root / "tree/origin").write_text("3.1")
    assert "--source-version tool=VERSION" in tool.error("build", "--source", "tool=tree")
    (tool.root / "tree").rename(tool.root / "tool-3.1")
    assert origins(tool.json("build", "--source", "tool=tool-3.1")) == [("local", "3.1")]
    assert server.requests == []


def test_a_secret_in_an_address_reaches_no_output_log_or_record(tool, server, closed_port):
    list_source(tool, "http://me:hunter2@127.0.0.1")
    said = tool.error("build")
    list_source(tool, closed_port, query="?token=hunter2")
    said += tool.error("build", "--sources", "upstream", status=1)
    list_source(tool, server.url, query="?token=hunter2")
    done = tool.run("build", "--json")
    stored = [*tool.root.glob("build/logs/*/*"), *tool.channel.glob("*/*.json")]
    assert "hunter2" not in said + done.stdout + done.stderr + "".join(
        p.read_text() for p in stored
    )


@needs_debian
def test_the_mirrors_password_reaches_no_variant_file_or_message(tool, closed_port):
    mirror = closed_port.replace("//", "//me:hunter2@")
    (tool.root / "sources.list").write_text(f"deb {mirror}/debian stable main\n")
    rendered = tool.run("render", "--sources", "debian", "-o", "-").stdout
    assert f"{closed_port}/debian/{POOL}" in rendered
    assert "hunter2" not in rendered + tool.error("fetch", "--sources", "debian", status=1)
