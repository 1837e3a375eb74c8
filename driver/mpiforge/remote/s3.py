"""A channel in S3-compatible storage. Conditional writes let publishers work at once."""

import base64
import io
import json
import mimetypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config

from mpiforge.base import files
from mpiforge.channel import Entry
from mpiforge.errors import InputError, MpiforgeError
from mpiforge.progress import ShowLine, megabytes
from mpiforge.remote.address import Address
from mpiforge.remote.store import Document, Store

_ATTEMPTS = 4
_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
    # Many servers know Content-MD5, and not AWS's newer checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_BROKEN_OFF = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class _WatchedFile(io.FileIO):
    def __init__(self, path: Path, show: ShowLine) -> None:
        super().__init__(path)
        self._show = show

    def read(self, size: int | None = -1, /) -> bytes:
        self._show(megabytes(self.tell()))
        return super().read(size)


class S3Store(Store):
    def __init__(self, address: Address) -> None:
        self.address = str(address)
        self._bucket = address.host
        self._prefix = f"{address.path}/".lstrip("/")
        try:
            self._client = boto3.client("s3", config=_CONFIG)
        # Their texts can quote a line of a credentials file, or an address with its password.
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InputError(
                f"cannot use the AWS settings ({type(error).__name__})",
                "Check AWS_PROFILE, AWS_ENDPOINT_URL, the region, and the files in ~/.aws. "
                "A key's id needs its secret.",
            ) from None
        self._endpoint = re.sub(r"//.*@", "//", self._client.meta.endpoint_url).rstrip("/")

    def names(self) -> set[str]:
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            )
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
        names = (key.removeprefix(self._prefix) for key in keys)
        return {name for name in names if name.count("/") <= 1}

    def upload(self, name: str, original: Path, show: ShowLine, *, overwrite: bool) -> bool:
        md5 = base64.b64encode(bytes.fromhex(files.file_digest(original, "md5"))).decode()
        condition = {} if overwrite else {"IfNoneMatch": "*"}
        for _ in range(_ATTEMPTS):
            with _WatchedFile(original, show) as file:
                if self._put(name, Body=file, ContentMD5=md5, **condition):
                    return True
            # AWS also refuses a write that overlaps another, which may then fail too.
            if self._listing(name):
                return False
        raise MpiforgeError(
            f"each of {_ATTEMPTS} uploads of {self.address}/{name} clashed with another",
            "Publish again when the other publishers have finished.",
        )

    def is_intact(self, name: str, entry: Entry, scratch: Path) -> bool:
        # An ETag is the object's MD5, unless it is encrypted or was uploaded in parts.
        tag = self._listing(name).get("ETag", "").strip('"')
        return tag == entry.get("md5") or super().is_intact(name, entry, scratch)

    def _listing(self, name: str) -> dict[str, Any]:
        """Return what the bucket says of an object, or nothing if there is none."""
        key = self._prefix + name
        with self._explained():
            found = self._client.list_objects_v2(Bucket=self._bucket, Prefix=key, MaxKeys=1)
        return next((entry for entry in found.get("Contents", ()) if entry["Key"] == key), {})

    def swap(self, name: str, data: bytes, old: Document | None) -> bool:
        condition = {"IfMatch": old.version} if old else {"IfNoneMatch": "*"}
        return self._put(name, Body=data, CacheControl="no-cache", **condition)

    def delete(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def pixi_setup(self) -> list[list[str]]:
        if self._endpoint.endswith(".amazonaws.com"):
            return []
        region = self._client.meta.region_name
        options = {"endpoint-url": self._endpoint, "region": region, "force-path-style": True}
        key = f"s3-options.{self._bucket}"
        return [["pixi", "config", "set", "--local", key, json.dumps(options)]]

    def _copy(self, name: str, file: io.BufferedIOBase, show: ShowLine) -> str | None:
        with self._explained():
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
                except self._client.exceptions.NoSuchKey:
                    return None
                file.seek(0)
                file.truncate()
                try:
                    for block in answer["Body"].iter_chunks(1 << 20):
                        file.write(block)
                        show(megabytes(file.tell()))
                    break
                # boto3 retries a request, and not a body that breaks off.
                except _BROKEN_OFF:
                    if attempt == _ATTEMPTS:
                        raise
        return str(answer["ETag"])

    def _put(self, name: str, **request: Any) -> bool:
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        with self._explained():
            try:
                self._client.put_object(
                    Bucket=self._bucket, Key=self._prefix + name, ContentType=kind, **request
                )
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") in _LOST_RACE:
                    return False
                raise
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error.response) from None
        except exceptions.NoCredentialsError:
            raise MpiforgeError(
                f"there are no credentials for {self.address}", f"Set {_CREDENTIALS}."
            ) from None
        except exceptions.ParamValidationError:
            raise InputError(f"{self._bucket} cannot name a bucket", "Check the address.") from None
        except _BROKEN_OFF as error:
            raise MpiforgeError(
                f"cannot reach {self._endpoint} ({type(error).__name__}), in {_ATTEMPTS} tries",
                "Check the server, the network and AWS_ENDPOINT_URL, then run the same command.",
            ) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise MpiforgeError(
                f"cannot sign in to {self.address} ({type(error).__name__})",
                f"Check {_CREDENTIALS}.",
            ) from None

    def _refusal(self, response: Any) -> MpiforgeError:
        # Only the code is shown, since a server's message can repeat the request's token.
        code = response["Error"].get("Code")
        if code == "NoSuchBucket":
            return MpiforgeError(
                f"{self._endpoint} has no bucket {self._bucket}", "Create it, or check its name."
            )
        if response["ResponseMetadata"].get("HTTPStatusCode") in (401, 403):
            remedy = f"Check {_CREDENTIALS}, and their rights to {self.address}."
            return MpiforgeError(f"{self._endpoint} refused the credentials ({code})", remedy)
        return MpiforgeError(
            f"{self._endpoint} answered {code} for {self.address}",
            "Check the region, and that the server is healthy and has conditional writes. "
            "Then run the same command.",
        )
