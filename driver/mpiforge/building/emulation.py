"""Runs Arm programs on x86 through qemu, in a namespace that nothing else on the machine sees."""

import shlex
from pathlib import Path

from mpiforge.base import process
from mpiforge.base.process import Command
from mpiforge.config import Target
from mpiforge.errors import InputError, MpiforgeError

_NAMESPACE = ("unshare", "--user", "--map-root-user", "--mount", "/bin/sh", "-ec")
_MOUNT = "mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc"
# The first 20 bytes of a 64-bit little-endian ELF program for AArch64, and which bits count.
_MAGIC = r"\x7fELF\x02\x01\x01" + r"\x00" * 9 + r"\x02\x00\xb7\x00"
_MASK = r"\xff" * 7 + r"\x00" + r"\xff" * 8 + r"\xfe\xff\xff\xff"


def check_possible(target: Target, builder: str) -> None:
    if target.platform != "linux-aarch64":
        raise InputError(
            f"{target.id} cannot be built on this machine",
            f"Only Arm targets can be cross-built. Build it on a {target.platform} machine.",
        )
    if builder != "rattler-build":
        raise InputError(f"{builder} cannot cross-build {target.id}", "Leave out --builder.")
    answer = process.capture([*_NAMESPACE, _MOUNT])
    if answer.returncode != 0:
        raise MpiforgeError(
            f"cannot emulate Arm for {target.id}",
            answer.stderr.strip(),
            "Cross-building needs Linux 6.7 or later, with user namespaces allowed "
            "(Ubuntu: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0).",
            "Or build on the board itself.",
        )


def wrap(command: Command, target: Target, qemu: Path, scratch: Path) -> Command:
    """Return a command within which Arm programs start like any other."""
    sysroot = qemu.parent.parent / "aarch64-conda-linux-gnu/sysroot"
    settings = target.variant.get("emulator_environment", "").split()
    emulator = [str(qemu), "-L", str(sysroot), *(word for s in settings for word in ("-E", s))]
    # A script carries these options, because builders clear the environment.
    interpreter = scratch / "run-aarch64"
    interpreter.write_text(
        "#!/bin/sh\nprogram=$1 name=$2\nshift 2\n"
        f'exec {shlex.join(emulator)} -0 "$name" "$program" "$@"\n'
    )
    interpreter.chmod(0o755)
    rule = shlex.quote(f":aarch64:M::{_MAGIC}:{_MASK}:{interpreter}:P")
    register = f"printf %s {rule} >/proc/sys/fs/binfmt_misc/register"
    return [*_NAMESPACE, f'{_MOUNT}; {register}; exec "$@"', "sh", *command]
