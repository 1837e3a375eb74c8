"""Places that hold a published channel: a folder, a bucket, a web server."""

from collections.abc import Iterable

from mpiforge.errors import InputError
from mpiforge.remote.address import SERVICES, Address
from mpiforge.remote.folder import FolderStore
from mpiforge.remote.store import ReadableChannel, Store
from mpiforge.remote.web import WebChannel


def open_store(address: Address) -> Store:
    if address.scheme == "file":
        return FolderStore(address.folder)
    if address.scheme == "s3":
        # boto3 takes longer to import than most commands take to run.
        from mpiforge.remote.s3 import S3Store

        return S3Store(address)
    raise InputError(
        f"cannot publish to {address}, since a plain web server takes no uploads",
        "Publish to the folder that it serves, and pass this address as --url. For a hosted "
        f"service, start the address with {':// or '.join(SERVICES)}://.",
    )


def open_channel(address: Address, subdirs: Iterable[str]) -> ReadableChannel:
    """Open a channel for reading. A web server shows only these subdirs."""
    if address.service:
        raise InputError(
            f"cannot reuse packages from {address}, since that service keeps no records",
            "Publish to a folder or a bucket as well, and pass that to --reuse.",
        )
    if address.scheme in ("http", "https"):
        return WebChannel(str(address), subdirs)
    if address.scheme == "file" and not address.folder.is_dir():
        raise InputError(f"{address} is not a folder", "Pass --reuse a published channel.")
    return open_store(address)
