"""A minimal Debian 12 in a folder, which stands in for a container."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from servers import user_cache

from mpiforge.base import files
from mpiforge.planning import debian

_ENTER = """
root=$1; shift
mount --rbind /dev "$root/dev" && mount --rbind /sys "$root/sys" && mount -t proc proc "$root/proc"
exec chroot "$root" env -i "$@"
"""


def _archive():
    """Run debootstrap once, from the mirror that apt uses, without installing it."""
    archive = user_cache() / "tools/bookworm.tar"
    if archive.exists():
        return archive
    with tempfile.TemporaryDirectory() as scratch, files.replacing(archive) as partial:
        script = """
            apt-get -qq -o APT::Sandbox::User=root download debootstrap
            dpkg-deb --extract debootstrap_*.deb tool
            DEBOOTSTRAP_DIR=$PWD/tool/usr/share/debootstrap \
              tool/usr/sbin/debootstrap --variant=minbase bookworm root "$1" >/dev/null
            rm root/var/cache/apt/archives/*.deb
            tar -cf "$2" --one-file-system -C root .
        """
        mirror = debian.public_address("")
        # Its mounts end with the namespace, even if it fails.
        command = ["unshare", "--mount", "sh", "-ec", script, "-", mirror, partial]
        subprocess.run(command, cwd=scratch, check=True)
    return archive


class Root:
    def __init__(self, path):
        self.path = path
        self.env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"}
        path.mkdir()
        subprocess.run(["tar", "-xf", _archive(), "-C", path], check=True)
        # Docker provides these too.
        for name in ("etc/hosts", "etc/resolv.conf"):
            shutil.copyfile(Path("/", name), path / name)

    def command(self, *words):
        variables = (f"{name}={value}" for name, value in self.env.items())
        return ["unshare", "--mount", "sh", "-ec", _ENTER, "-", self.path, *variables, *words]

    def install(self, package):
        script = 'apt-get -qq update; apt-get -qq install --no-install-recommends "$0"'
        command = self.command("DEBIAN_FRONTEND=noninteractive", "sh", "-ec", script, package)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
