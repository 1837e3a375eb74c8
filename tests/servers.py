"""Real servers from conda-forge, on loopback and with passwords, for the tests of publishing."""

import base64
import hashlib
import os
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from mpiforge.base import tools
from mpiforge.settings import default_cache

USER = "tester"
PASSWORD = "hunter2-4c1f9e7b"
_PINS = ("actionlint ==1.7.12", "minio-server ==2025.01.20.14.49.07", "nginx 1.31.*")


def user_cache():
    return Path(os.environ.get("MPIFORGE_CACHE") or default_cache())


def program(name):
    return tools.environment("test-servers", _PINS, user_cache()) / name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def without_credentials(env):
    """Keep the user's own accounts, and a cloud machine's metadata service, out of a test."""
    ours = ("AWS_", "ARTIFACTORY_", "QUETZ_", "PREFIX_", "ANACONDA_", "RATTLER_AUTH", "GITHUB_")
    return {name: value for name, value in env.items() if not name.startswith(ours)} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def _running(command, is_ready, env=None):
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert server.poll() is None, f"{command[0]} stopped"
                assert time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


class S3:
    def __init__(self, port):
        self.port = port
        self.endpoint = f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=USER,
            aws_secret_access_key=PASSWORD,
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    def is_ready(self):
        try:
            return bool(self.client.list_buckets())
        except (BotoCoreError, ClientError):
            return False

    def new_bucket(self):
        name = f"team-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return name

    def objects(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return {entry["Key"]: entry for page in pages for entry in page.get("Contents", ())}

    def read(self, bucket, key):
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()


@contextmanager
def minio(folder):
    s3 = S3(free_port())
    env = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    address = f"--address=127.0.0.1:{s3.port}"
    with _running([program("bin/minio"), "server", address, folder / "data"], s3.is_ready, env):
        yield s3


@contextmanager
def nginx(served, folder):
    """Serve a folder to those who know the password, and yield its address."""
    port = free_port()
    folder.mkdir()
    digest = base64.b64encode(hashlib.sha1(PASSWORD.encode()).digest()).decode()
    (folder / "passwords").write_text(f"{USER}:{{SHA}}{digest}\n")
    # As root it would look for the group `nobody`, which Debian lacks.
    user = "user root root;" if os.geteuid() == 0 else ""
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    (folder / "nginx.conf").write_text(
        f"""
        {user} daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
          access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
          server {{
            listen 127.0.0.1:{port};
            location /team/ {{
              alias "{served}/"; auth_basic team; auth_basic_user_file "{folder}/passwords";
            }}
          }}
        }}"""
    )

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [program("sbin/nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with _running(command, is_listening):
        yield f"http://127.0.0.1:{port}/team"


def write_netrc(home, password=PASSWORD):
    (home / ".netrc").write_text(f"machine 127.0.0.1 login {USER} password {password}\n")
    (home / ".netrc").chmod(0o600)
