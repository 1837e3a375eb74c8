"""Types the tutorial's own commands on two bare test hosts."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from testbed import HOME, finish, succeeded, wait_until
from working_tree import REPOSITORY, clone

# The lines that are left out, by a part of their text.
CANNOT_RUN = {
    "sudo apt": "install.sh has installed these programs, for all hosts at once",
    "sudo hostnamectl": "the hosts have no systemd, and get their names from the test bed",
    "sudo nmcli": "the hosts have no NetworkManager, and get their addresses from the test bed",
    "sudo tee -a /etc/hosts": "their /etc is read-only, and lists the hosts already",
    "git clone": "there is no forge, so the working tree is copied there",
}
# Two cores would take an hour.
SHORTER = ("--steps 2000", "--steps 30")
# The hosts' network leads nowhere, so these use this machine's to reach its package registries.
DOWNLOADS = "./pixiw "
FOR_DOWNLOADS = (
    r"MPIFORGE_SOURCES|SSL_CERT_FILE|HF_(ENDPOINT|HUB_\w+_(TIMEOUT|XET))|(?i:(https?|no)_proxy)"
)

# Python loads this at its start, so that each rank of the training leaves a line on its own host.
WITNESS = """\
import os, sys
if sys.argv[0].endswith("finetune_lora.py"):
    with open(os.path.expanduser("~/ranks"), "a") as file:
        print(os.environ["RANK"], sys.prefix, file=file)
"""


def tutorial_lines():
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text())
    return "".join(blocks).splitlines()


class Terminal:
    """Runs each line in a new shell, which repeats the earlier `cd` and `export` lines first."""

    def __init__(self, host, user, key, env):
        self._host, self._user, self._key, self._env = host, user, key, env
        self._state = []

    def type(self, line):
        script = "\n".join([*self._state, line])
        if line.startswith(("cd ", "export ")):
            self._state.append(line)
        if line == "exit":
            self._state.clear()
        if "--model" in line:
            # First for node1 alone, since that network does not lead to node2.
            succeeded(self._run_with_downloads(f"{script} --hostfile <(echo node1)"))
        if line.startswith(DOWNLOADS):
            return succeeded(self._run_with_downloads(script))
        if line.startswith("ssh-copy-id "):
            # The test bed's key stands in for the password, for this line alone.
            script = f"ssh-agent bash -ec {shlex.quote(f'ssh-add {self._key}; {script}')}"
        env = self._env | {"HF_ENDPOINT": "http://node1:9"}
        return succeeded(self._host.run("bash", "-ec", script, env=env))

    def _run_with_downloads(self, script):
        enter = ["nsenter", f"--target={self._host.pid}", "--mount", "--uts", "--ipc", "--pid"]
        enter += [f"--setuid={self._user}", f"--setgid={self._user}", f"--wdns={HOME}"]
        env = {name: text for name, text in os.environ.items() if re.fullmatch(FOR_DOWNLOADS, name)}
        env |= {"PATH": "/usr/bin:/bin", "HOME": HOME, **self._env}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return finish(
            subprocess.Popen([*enter, "bash", "-ec", script], env=env, text=True, **pipes)
        )


@pytest.fixture
def folder(cluster):
    """Holds the hosts' new homes, which are on disk since each gets a whole environment."""
    made = cluster.scratch / "tutorial"
    made.mkdir()
    yield made
    shutil.rmtree(made)


@pytest.fixture
def terminal(cluster, folder):
    """At node1. No host has an environment, and node1 has no key yet."""
    subprocess.run([sys.executable, "-m", "mpiforge", "build"], check=True)
    shutil.copytree(os.environ.get("MPIFORGE_CHANNEL", "channel"), folder / "channel")
    ssh = cluster.scratch / "home/.ssh"
    for host in cluster.hosts:
        no_keys = shutil.ignore_patterns("id_*")
        shutil.copytree(ssh, folder / host.name / ".ssh", ignore=no_keys)
    shutil.copy(ssh / "id_ed25519", folder / "password")
    clone(folder / "node1/mpiforge")
    (folder / "sitecustomize.py").write_text(WITNESS)
    subprocess.run(["chown", "-R", f"{cluster.user}:{cluster.user}", folder], check=True)
    # Downloads look names up as this machine does.
    lookups = ("nsswitch.conf", "resolv.conf")
    for name in lookups:
        shutil.copy(Path("/etc", name), folder)

    def make_bare(host):
        mounts = {HOME: host.name} | {f"/etc/{name}": name for name in lookups}
        do = (f"mount --bind {folder / name} {place}" for place, name in mounts.items())
        return host.changed("; ".join(do), f"umount --lazy {' '.join(mounts)}")

    env = {"MPIFORGE_CHANNEL": str(folder / "channel"), "PYTHONPATH": str(folder)}
    env["PYTORCH_MPI_LOG"] = "1"
    with cluster.changing_all(make_bare):
        yield Terminal(cluster.hosts[0], cluster.user, folder / "password", env)


@pytest.mark.full
def test_the_tutorial_leads_from_bare_hosts_to_a_fine_tuned_model(cluster, terminal, folder):
    lines = tutorial_lines()
    assert [part for part in CANNOT_RUN if not any(part in line for line in lines)] == []
    packages = set(folder.glob("channel/*/*.conda"))
    typed = [line for line in lines if not any(part in line for part in CANNOT_RUN)]
    results = []
    for line in typed:
        if line == "pytorch-mpi jobs lora":
            wait_until(lambda: "'loss'" in terminal.type("sleep 2; pytorch-mpi logs lora").stdout)
        results.append((line, terminal.type(line.replace(*SHORTER))))

    def of(part):
        return [done for line, done in results if part in line]

    assert set(folder.glob("channel/*/*.conda")) == packages, "it compiled them again"
    assert [done.stdout for done in of("ssh node2 hostname")] == ["node2\n"]
    (doctor,) = of("pytorch-mpi doctor")
    assert re.findall(r"(?m)^node\d$", doctor.stdout) == ["node1", "node2"]
    assert doctor.stdout.endswith("No faults found.\n")

    assert re.search(r"lora +running .* node1,node2\n", of("jobs lora")[0].stdout)
    saved = re.search(r"saved after step (\d+)", terminal.type("pytorch-mpi logs 1").stdout)[1]
    first, resumed = (done.stdout for done in of("pytorch-mpi logs"))
    assert "[0] 2 ranks, starting after step 0\n" in first
    assert f"[0] 2 ranks, starting after step {saved}\n" in resumed
    assert 10 <= int(saved) < 30 and "[0] saved after step 30\n" in resumed
    losses = [float(each) for each in re.findall(r"'loss': '?([\d.]+)", first + resumed)]
    assert losses[-1] < losses[0]
    for rank, host in enumerate(cluster.hosts[:2]):
        assert host.path("ranks").read_text() == f"{rank} {HOME}/train\n" * 2
    # Only our backend prints this, once on each rank.
    assert first.count("all_reduce on cpu: host memory") == 2
    assert "'generated_text': " in of("pipeline")[0].stdout
    assert (folder / "node1/examples/runs/lora/adapter/adapter_model.safetensors").is_file()
    assert list((folder / "node2/examples/runs").iterdir()) == []
