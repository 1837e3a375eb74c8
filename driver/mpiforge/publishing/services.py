"""Uploads to a hosted service through rattler-build. The service keeps its own index."""

import base64
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from mpiforge import progress
from mpiforge.base import conda, process, tools
from mpiforge.base.download import status_in
from mpiforge.errors import InputError, MpiforgeError
from mpiforge.publishing.artifacts import Artifact
from mpiforge.remote.address import Address
from mpiforge.remote.web import WebChannel

_ATTEMPTS = 2
# The variable in which rattler-build looks for each service's token.
_TOKENS = {
    "artifactory": "ARTIFACTORY_TOKEN",
    "quetz": "QUETZ_API_KEY",
    "prefix": "PREFIX_API_KEY",
    "anaconda": "ANACONDA_API_KEY",
}
_NO_CREDENTIALS = re.compile(r"keychain|auth file|api key", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoints:
    # Where the uploader sends packages, and the options that name the channel there.
    server: str
    options: list[str]
    # Where clients read them.
    channel: str


def endpoints(address: Address) -> Endpoints:
    if address.service == "anaconda":
        return _anaconda_endpoints(address)
    server, name = _split(address, address.path)
    downloads = {"artifactory": "/api/conda", "quetz": "/get"}.get(str(address.service), "")
    return Endpoints(server, [f"--channel={name}"], f"{server}{downloads}/{name}")


def _anaconda_endpoints(address: Address) -> Endpoints:
    domain = conda.default_host().removeprefix("conda.")
    path, _, label = f"/{address.path}".partition("/label/")
    if path in ("", "/") and re.fullmatch(r"[\w-]+", address.host):
        address, path = replace(address, host=domain), address.host
    server, owner = _split(address, path.lstrip("/"))
    downloads = f"{_origin(address)}/conda"
    if address.host in (domain, f"api.{domain}", f"conda.{domain}"):
        server, downloads = f"https://api.{domain}", f"https://conda.{domain}"
    return Endpoints(
        server,
        [f"--owner={owner}", f"--channel={label or 'main'}"],
        f"{downloads}/{owner}" + (f"/label/{label}" if label else ""),
    )


def _origin(address: Address) -> str:
    return f"{'http' if address.scheme.endswith('+http') else 'https'}://{address.host}"


def _split(address: Address, path: str) -> tuple[str, str]:
    """Return the server's address and the channel's name."""
    folder, _, name = path.rpartition("/")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{address} names no channel", f"Pass {address.scheme}://HOST/CHANNEL.")
    return f"{_origin(address)}/{folder}".rstrip("/"), name


class Service:
    def __init__(self, address: Address, cache: Path, *, may_be_public: bool) -> None:
        self._cache = cache
        self._kind = kind = str(address.service)
        found = endpoints(address)
        self._server, self._options, self.channel = found.server, found.options, found.channel
        if kind == "anaconda" and not may_be_public:
            raise InputError(
                f"everyone could download what is sent to {self.channel}",
                "rattler-build marks each package there as public, also one that was private.",
                "Pass --public to accept that, or publish to a folder and send its packages with "
                "`anaconda upload --private`.",
            )
        self._sign_in = f"Set {_TOKENS[kind]}, or sign in with `rattler-build auth login`."
        self._reader = self._open_reader()

    def _open_reader(self) -> WebChannel:
        """Read with the credentials that the uploader will use."""
        token = os.environ.get(_TOKENS[self._kind], "")
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError(
                f"{_TOKENS[self._kind]} holds a space or a special character", "Copy it again."
            )
        headers, secret_address = {}, None
        sign_in = [os.environ.get(f"ARTIFACTORY_{key}", "") for key in ("USERNAME", "PASSWORD")]
        if token and self._kind == "anaconda":
            scheme, _, host, path = self.channel.split("/", 3)
            secret_address = f"{scheme}//{host}/t/{quote(token, safe='')}/{path}"
        elif token and self._kind == "quetz":
            headers = {"X-API-Key": token}
        elif token:
            headers = {"Authorization": f"Bearer {token}"}
        elif self._kind == "artifactory" and all(sign_in):
            # rattler-build takes the password as a token, and Artifactory takes either form.
            pair = base64.b64encode(":".join(sign_in).encode()).decode()
            headers = {"Authorization": f"Basic {pair}"}
        return WebChannel(
            self.channel, headers=headers, secret_address=secret_address, sign_in=self._sign_in
        )

    def send(self, artifacts: Sequence[Artifact], *, dry_run: bool) -> dict[str, bool]:
        """Return for each package whether it was sent, or would be."""
        with progress.step(f"compare with {self.channel}"):
            listed = self._reader.entries({artifact.subdir for artifact in artifacts})
            missing = [
                a for a in artifacts if not self._holds(a, listed.get(a.name, {}).get("sha256"))
            ]
        for artifact in () if dry_run else missing:
            with progress.step(f"upload {artifact.name}"):
                self._upload(artifact)
        return {artifact.name: artifact in missing for artifact in artifacts}

    def _holds(self, artifact: Artifact, digest: str | None = None) -> bool:
        # A service indexes a while after an upload, and Artifactory replaces a file unasked.
        digest = digest or self._reader.sha256(artifact.name, self._cache)
        if digest not in (None, artifact.sha256):
            raise artifact.conflict(self.channel)
        return digest is not None

    def _upload(self, artifact: Artifact) -> None:
        uploader = tools.provision("rattler-build", self._cache)
        command = [str(uploader), "upload", self._kind, f"--url={self._server}", *self._options]
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt)
            # Another publisher may have sent it since the comparison.
            if self._holds(artifact):
                return
            lines: list[str] = []
            status = process.stream(
                [*command, artifact.path.resolve()],
                lines.append,
                cwd=uploader.parent,
                env={**tools.BUILDER_ENVIRONMENT, "ANACONDA_FORCE": "false", "COLUMNS": "1000"},
            )
            # Another publisher may have sent it, or only the answer was lost.
            if status == 0 or self._holds(artifact):
                return
            # None of this is shown, since a server's answer can repeat the token.
            said = " ".join(" ".join(lines).replace("│", " ").split())
            code = status_in(said)
            if code in (401, 403) or (not code and _NO_CREDENTIALS.search(said)):
                cause = f"refused the credentials ({code})" if code else "needs credentials"
                raise MpiforgeError(f"{self._server} {cause}", self._sign_in)
            if code == 409 or "already exists" in said:
                raise MpiforgeError(
                    f"{self.channel} has a {artifact.name} that cannot be read for comparison",
                    f"Publish again once the service has indexed it. {self._sign_in}",
                )
            if code and code < 500:
                break
        raise MpiforgeError(
            f"{self._server} did not take {artifact.name}" + (f" ({code})" if code else ""),
            "Check that the channel exists and the server is up, then run the same command.",
        )
