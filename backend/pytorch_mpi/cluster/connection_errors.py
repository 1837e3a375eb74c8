"""Explains why a node's agent did not answer."""

import re
import sys

from pytorch_mpi.cluster import connection
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.findings import Finding, sanitize

_INSTALL = "Install the same environment at {prefix} on every host."
_START_UP = (
    "Make `{ssh} echo ok` print ok at once. Without a terminal, a start-up file such as ~/.bashrc "
    "must not read input, exit or start another shell."
)
# What ssh prints, the cause, and the remedy. The first that matches decides.
_SSH_FAULTS = (
    (
        "IDENTIFICATION HAS CHANGED",
        "its ssh host key has changed",
        "If the host was reinstalled, run `ssh-keygen -R {name}`, and then `{ssh} true`.",
    ),
    (
        "Host key verification failed",
        "its ssh host key is not known yet",
        "Run `{ssh} true` once, and accept the key.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "ssh refused your key",
        "Run `ssh-copy-id {target}`. If the key has a passphrase, load it with `ssh-add`.",
    ),
    (
        "Could not resolve hostname",
        "its name cannot be resolved",
        "Correct the name, add it to /etc/hosts, or list the host by its address.",
    ),
    (
        "Connection refused",
        "nothing listens on its ssh port",
        "Start sshd there, as with `sudo systemctl enable --now ssh`.",
    ),
    (
        "No route to host|timed out|Network is unreachable",
        "it is down or unreachable",
        "Check its power, cable and address, and that no firewall blocks ssh.",
    ),
)


def other_release(host: Host) -> Finding:
    return Finding(
        host.name,
        "builds",
        "it has another release of pytorch-mpi, which cannot run this one's jobs",
        f"Run `pytorch-mpi sync --environment`, or install this release in {sys.prefix} there.",
    )


def explain(host: Host, status: int | None, output: list[str], has_logged_in: bool) -> Finding:
    """`status` is that of ssh, srun or the agent, or None if it is still running."""
    target = f"-p {host.port} {host.login}" if host.port else host.login
    words = {"name": host.name, "target": target, "ssh": f"ssh {target}", "prefix": sys.prefix}
    said = "\n".join(output)
    last_line = sanitize(next((line for line in reversed(output) if line), "no message"))

    def finding(check: str, cause: str, remedy: str) -> Finding:
        return Finding(host.name, check, cause, remedy.format(**words))

    if not (has_logged_in or status == connection.SSH_FAILED or connection.is_in_slurm_job()):
        what = "is stuck or slow" if status is None else f"has exited ({last_line})"
        return finding("ssh", f"its login shell {what}, and has not run our command", _START_UP)
    if status is None:
        return finding(
            "ssh",
            "it did not answer in time",
            "Check that none of its disks hangs, and that the hosts and the switch have one MTU.",
        )
    if status == connection.SSH_FAILED:
        for pattern, cause, remedy in _SSH_FAULTS:
            if re.search(pattern, said):
                return finding("ssh", f"{cause} ({last_line})", remedy)
        return finding("ssh", f"ssh failed ({last_line})", "Make `{ssh} true` work.")
    if "No module named 'pytorch_mpi.agent'" in said:
        return other_release(host)
    if re.search(r"No module named '?pytorch_mpi", said):
        return finding("environment", "its environment lacks this pytorch-mpi", _INSTALL)
    if sys.executable in said and re.search("(?i)no such file|not found", said):
        return finding(
            "environment", f"the environment is missing: it has no {sys.executable}", _INSTALL
        )
    return finding("environment", f"{sys.executable} failed there ({last_line})", _INSTALL)
