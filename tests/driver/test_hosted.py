"""The real uploaders against a stand-in, which answers the calls in rattler_upload's source."""

import base64
import email
import hashlib
import http.server
import json
import re
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from servers import free_port

from mpiforge.base import conda
from mpiforge.publishing import services
from mpiforge.remote.address import parse_address

pytestmark = pytest.mark.delivery

TOKEN = f"token-{uuid.uuid4().hex}"
# For each service: its token's variable, the destination's path and the channel's.
SERVICES = {
    "artifactory": ("ARTIFACTORY_TOKEN", "artifactory/team", "artifactory/api/conda/team"),
    "quetz": ("QUETZ_API_KEY", "team", "get/team"),
    "prefix": ("PREFIX_API_KEY", "team", "team"),
    "anaconda": ("ANACONDA_API_KEY", "api/team", "conda/team"),
}


class StandIn(http.server.ThreadingHTTPServer):
    def __init__(self, kind):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind = kind
        self.variable, path, self.channel_path = SERVICES[kind]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.destination = f"{kind}+{self.url}/{path}"
        self.packages, self.uploads, self.processes = {}, [], []
        self.is_indexed = self.is_private = True
        self.failures = 0


class Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        service, body = self.server, self._body()
        path = self.path.removeprefix(f"/t/{TOKEN}")
        # A public channel is read whatever the token in the address.
        is_read = self.command == "GET" and re.match(rf"(/t/[^/]+)?/{service.channel_path}/", path)
        is_open = path.startswith("/storage/") or (is_read and not service.is_private)
        if not (is_open or path != self.path or self._is_signed_in()):
            # A careless server, which repeats what it was sent.
            return self._send(401, f"{self.path} {self.headers}".encode())
        if is_read:
            return self._read(path.rpartition("/")[2])
        if found := self._package_in(path, body):
            return self._store(*found)
        if found := re.fullmatch(r"/api/stage/team/[^/]+/1.0/linux-64/(.+)", path):
            assert json.loads(body)["channels"] == ["main"]
            staged = {"post_url": f"{service.url}/storage/{found[1]}", "form_data": {}}
            return self._send(200, json.dumps(staged | {"dist_id": "1"}).encode())
        known = service.kind == "anaconda" and re.match(
            r"/api/(package|release|commit)/team/", path
        )
        return self._send(200 if known and self.command == "POST" else 404)

    do_GET = do_PUT = do_POST = _answer

    def _is_signed_in(self):
        basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
        header, *accepted = {
            "artifactory": ("Authorization", f"Bearer {TOKEN}", f"Basic {basic}"),
            "quetz": ("X-API-Key", TOKEN),
            "prefix": ("Authorization", f"Bearer {TOKEN}"),
            "anaconda": ("Authorization", f"token {TOKEN}"),
        }[self.server.kind]
        return self.headers[header] in accepted

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _package_in(self, path, body):
        digest = hashlib.sha256(body).hexdigest()
        call = {
            "artifactory": r"PUT /artifactory/team/linux-64/(.+)",
            "quetz": rf"POST /api/channels/team/upload/(.+)\?force=false&sha256={digest}",
            "prefix": r"POST /api/v1/upload/team()",
            "anaconda": r"POST /storage/(.+)",
        }[self.server.kind]
        if not (found := re.fullmatch(call, f"{self.command} {path}")):
            return None
        if self.server.kind in ("artifactory", "quetz"):
            return found[1], body
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        file = email.message_from_bytes(head + body).get_payload()[-1]
        return found[1] or file.get_filename(), file.get_payload(decode=True)

    def _store(self, name, data):
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                self.server.processes.append(path.read_bytes().decode(errors="replace"))
        self.server.failures -= 1
        if self.server.failures >= 0:
            return self._send(503)
        self.server.uploads.append(name)
        self.server.packages[name] = data
        return self._send(200)

    def _read(self, name):
        packages = self.server.packages
        if name == "repodata.json" and self.server.is_indexed:
            entries = {n: {"sha256": hashlib.sha256(d).hexdigest()} for n, d in packages.items()}
            return self._send(200, json.dumps({"packages.conda": entries}).encode())
        return self._send(200 if name in packages else 404, packages.get(name, b""))

    def _send(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=SERVICES)
def service(request, built):
    with StandIn(request.param) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        built.env |= {running.variable: TOKEN, "MPIFORGE_PUBLIC": "1"}
        yield running
        running.shutdown()


def packages(forge):
    names = ("zlow", "mid", "app")
    paths = (next(forge.channel.glob(f"linux-64/{name}-*.conda")) for name in names)
    return {path.name: path.read_bytes() for path in paths}


def test_a_service_gets_what_it_lacks_in_order_and_keeps_what_it_has(built, service):
    rows = built.json("publish", service.destination, "--dry-run")
    assert rows == [{"file": f"linux-64/{name}", "action": "upload"} for name in packages(built)]
    assert service.uploads == []
    service.failures = 1
    said = built.run("publish", service.destination).stderr
    assert service.uploads == list(packages(built))
    assert service.packages == packages(built)
    assert f"conda install -c {service.url}/{service.channel_path} " in said
    assert any(f"upload\0{service.kind}" in command for command in service.processes)
    assert not any(TOKEN in text for text in (said, *service.processes))

    # Before the service has indexed them, too.
    service.is_indexed = False
    kept = [{"file": f"linux-64/{name}", "action": "keep"} for name in packages(built)]
    assert built.json("publish", service.destination) == kept
    service.is_indexed = True
    service.packages = {service.uploads[-1]: b"another build"}
    assert "a published file never changes" in built.error("publish", service.destination, status=1)
    assert len(service.uploads) == 3


def test_each_fault_of_a_service_gets_one_message_without_the_token(built, service):
    def refusal(destination=service.destination):
        done = built.run("publish", destination, status=1)
        assert TOKEN not in done.stderr
        _, message = done.stderr.split("error: ")
        assert len(message.splitlines()) == 2
        return message

    down = service.destination.replace(str(service.server_port), str(free_port()))
    assert "no answer" in refusal(down)
    built.env[service.variable] = f"wrong-{TOKEN}"
    assert "refused access (401)" in refusal()
    service.is_private = False
    server = service.url + {"artifactory": "/artifactory", "anaconda": "/api"}.get(service.kind, "")
    remedy = f"Set {service.variable}, or sign in with `rattler-build auth login`."
    assert refusal() == f"{server} refused the credentials (401)\n  {remedy}\n"
    del built.env[service.variable]
    assert f"needs credentials\n  Set {service.variable}" in refusal()
    assert service.uploads == []


def test_credentials_also_come_from_rattlers_file(built, service):
    del built.env[service.variable]
    kind = "CondaToken" if service.kind in ("quetz", "anaconda") else "BearerToken"
    (built.root / "auth.json").write_text(json.dumps({"127.0.0.1": {kind: TOKEN}}))
    built.env["RATTLER_AUTH_FILE"] = str(built.root / "auth.json")
    built.run("publish", service.destination)
    assert service.packages == packages(built)


@pytest.mark.parametrize("service", ["artifactory"], indirect=True)
def test_artifactory_takes_a_user_and_password(built, service):
    del built.env[service.variable]
    built.env |= {"ARTIFACTORY_USERNAME": "me", "ARTIFACTORY_PASSWORD": TOKEN}
    built.run("publish", service.destination)
    assert service.packages == packages(built)


@pytest.mark.parametrize("service", ["anaconda"], indirect=True)
def test_nothing_becomes_public_unasked(built, service):
    del built.env["MPIFORGE_PUBLIC"]
    assert "Pass --public" in built.error("publish", service.destination)
    assert service.uploads == []


@pytest.mark.parametrize("start", ["", "{domain}/", "api.{domain}/", "conda.{domain}/"])
@pytest.mark.parametrize(("end", "label"), [("", "main"), ("/label/rc", "rc")])
def test_an_owner_alone_names_anacondas_own_hosting(start, end, label):
    """Addresses are only worked out here, and nothing is asked."""
    domain = conda.default_host().partition(".")[2]
    found = services.endpoints(parse_address(f"anaconda://{start.format(domain=domain)}team{end}"))
    assert found.server == f"https://api.{domain}"
    assert found.channel == f"https://conda.{domain}/team{end}"
    assert found.options == ["--owner=team", f"--channel={label}"]
