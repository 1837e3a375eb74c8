import http.server
import shutil
import threading

import pytest
import servers
from forge import Forge
from hypothesis import settings

from mpiforge.base import tools

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_cache():
    """The user's cache, from which every test borrows the installed builders."""
    cache = servers.user_cache()
    tools.provision("rattler-build", cache)
    return cache


@pytest.fixture(scope="session")
def conda(shared_cache):
    return tools.provision("conda-build", shared_cache).with_name("conda")


@pytest.fixture
def forge(tmp_path, shared_cache):
    return Forge(tmp_path, shared_cache)


@pytest.fixture
def chain(forge):
    """Three tiny recipes, each needing the one before, in folders that sort the other way."""
    forge.chain()
    return forge


@pytest.fixture(scope="session")
def _chain_channel(tmp_path_factory, shared_cache):
    first = Forge(tmp_path_factory.mktemp("chain"), shared_cache)
    first.chain()
    first.run("build")
    return first.channel


@pytest.fixture
def built(chain, _chain_channel):
    """The chain with its channel filled, and with nobody's credentials."""
    shutil.copytree(_chain_channel, chain.channel)
    chain.env = servers.without_credentials(chain.env) | {"HOME": str(chain.root)}
    return chain


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def bucket(built, s3):
    """A new bucket, to which `built` is signed in."""
    built.env |= s3.env
    return s3.new_bucket()


class Server(http.server.ThreadingHTTPServer):
    """Serves `files` on loopback, cutting the first `cut` answers short."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.cut = 0
        self.absent = 404


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        if (body := self.server.files.get(path)) is None:
            return self.send_error(self.server.absent)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.cut -= 1
        self.wfile.write(body[:10] if self.server.cut >= 0 else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
