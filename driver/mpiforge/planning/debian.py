"""Source tarballs from the Debian mirror that this machine's apt already uses."""

import os
import platform
import pwd
import re
import shutil
from pathlib import Path

from mpiforge.base import process
from mpiforge.errors import UnreachableError

_HELPER = Path("/usr/lib/apt/apt-helper")


def _os_release() -> dict[str, str]:
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}


def is_available() -> bool:
    return (
        _os_release().get("ID") == "debian" and _HELPER.exists() and bool(shutil.which("apt-get"))
    )


def _without_sign_in(text: str) -> str:
    return re.sub(r"//[^/\s]*@", "//", text)


def public_address(file: str) -> str:
    return _without_sign_in(_address(file))


def _address(file: str) -> str:
    """Return the address of a file in the mirror's pool."""
    if not is_available():
        raise UnreachableError(
            "Debian's sources can be used on Debian only",
            "Pass --sources upstream, or --source NAME=FILE.",
        )
    fields = "$(IDENTIFIER) $(RELEASE) $(COMPONENT) $(REPO_URI)"
    listing = process.capture(["apt-get", "indextargets", "--no-release-info", "--format", fields])
    suites = (_os_release().get("VERSION_CODENAME"), "stable", "oldstable", "testing", "sid")
    for line in listing.stdout.splitlines():
        match line.split():
            case ["Packages" | "Sources", suite, "main", mirror] if suite in suites:
                return f"{mirror.rstrip('/')}/{file}"
    raise UnreachableError(
        "apt lists no Debian mirror", "Add Debian's main archive to apt's sources."
    )


def download(file: str, destination: Path) -> None:
    """Download through apt, for its proxy and sign-in settings. Its own state is not touched."""
    # apt's usual download user cannot write to our cache.
    user = pwd.getpwuid(0).pw_name if os.geteuid() == 0 else ""
    answer = process.capture(
        [_HELPER, "-o", f"APT::Sandbox::User={user}", "download-file", _address(file), destination],
        env={"LC_ALL": "C"},
    )
    if answer.returncode != 0:
        cause = next((ln for ln in answer.stderr.splitlines() if ln.startswith("E:")), "")
        raise UnreachableError(
            f"cannot download {Path(file).name} from the Debian mirror",
            _without_sign_in(cause.removeprefix("E: ")),
            "Check that `apt-get update` works, or pass --source NAME=FILE.",
        )
