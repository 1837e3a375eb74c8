"""Hosts on this machine. Each has its own name, network, processes, disks and sshd.

Their network leads nowhere else. Commands run as an ordinary user, with no shell set-up.
"""

import os
import pwd
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
# Generous: a loaded two-core machine must pass too.
PATIENCE = 600
HOME = "/home/trainer"
SUBNET = "10.77.0"
_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_SSHD_CONFIG = """\
HostKey {scratch}/host_key
Port 22
Port 2222
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM no
"""


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {patience} s"
        time.sleep(0.1)
    return result


def finish(process, patience=PATIENCE):
    try:
        stdout, stderr = process.communicate(timeout=patience)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def succeeded(done):
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done


class Host:
    def __init__(self, number, scratch, prefix, user):
        self.name, self.address = f"node{number}", f"{SUBNET}.{number}"
        # Boards name their interfaces differently.
        self.interface = f"lan{number}"
        self.prefix, self._user = prefix, user
        spaces = ["--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._process = subprocess.Popen(
            ["unshare", *spaces, "bash", HERE / "host.sh", self.name, scratch],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._process.stdout.readline() == "ready\n"
        children = subprocess.check_output(["pgrep", "-P", str(self._process.pid)])
        self.pid = int(children)
        self._enter = ["nsenter", f"--target={self.pid}", "--all"]

    def close(self):
        self._process.communicate("\n")

    def path(self, name):
        """Where this machine sees a file of the host. Relative names count from its home."""
        return Path(f"/proc/{self.pid}/root", Path(HOME, name).relative_to("/"))

    def as_root(self, script):
        command = [*self._enter, "bash", "-ec", script]
        options = {"env": {"PATH": _PATH}, "capture_output": True, "text": True}
        return succeeded(subprocess.run(command, timeout=PATIENCE, **options)).stdout

    @contextmanager
    def changed(self, do, undo):
        self.as_root(do)
        try:
            yield
        finally:
            self.as_root(undo)

    def moved(self, path):
        return self.changed(f"mv {path} {path}.kept", f"mv {path}.kept {path}")

    def edited_environment(self, script):
        """Change the environment as this host alone sees it."""
        layers = f"lowerdir={self.prefix},upperdir=/run/upper,workdir=/run/work"
        mount = f"mkdir /run/upper /run/work; mount -t overlay -o {layers} overlay {self.prefix}"
        unmount = f"umount --lazy {self.prefix}; rm -r /run/upper /run/work"
        return self.changed(f"{mount}; cd {self.prefix}; {script}", unmount)

    def with_bashrc(self, line):
        add = f"cd {HOME}; cp -p .bashrc kept; echo {shlex.quote(line)} >>.bashrc"
        return self.changed(add, f"cd {HOME}; mv kept .bashrc")

    def with_login_shell(self, shell):
        write = f"sed '/^trainer:/s|/bin/bash|{shell}|' /etc/passwd >/run/passwd"
        return self.changed(f"{write}; mount --bind /run/passwd /etc/passwd", "umount /etc/passwd")

    def naming_itself_on_loopback(self):
        """As Ubuntu's installer leaves /etc/hosts."""
        write = f"(echo 127.0.1.1 {self.name}; grep -vw {self.name} /etc/hosts) >/run/hosts"
        return self.changed(f"{write}; mount --bind /run/hosts /etc/hosts", "umount /etc/hosts")

    def renamed(self, pattern):
        """Every host is known by the pattern, filled in with its number."""
        lines = "".join(f"{SUBNET}.{number} {pattern.format(number)}\\n" for number in (1, 2, 3))
        write = (
            f"(cat /etc/hosts; printf '{lines}') >/run/hosts; mount --bind /run/hosts /etc/hosts"
        )
        own = pattern.format(self.name.removeprefix("node"))
        return self.changed(f"{write}; hostname {own}", f"umount /etc/hosts; hostname {self.name}")

    def firewall(self, rule):
        chain = "add chain inet t in { type filter hook input priority 0; }"
        return self.changed(f"nft 'add table inet t; {chain}; {rule}'", "nft delete table inet t")

    def start(self, *command, env=None, **streams):
        user = [f"--setuid={self._user}", f"--setgid={self._user}", f"--wdns={HOME}"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        variables = {"PATH": _PATH, "HOME": HOME, "USER": "trainer"} | (env or {})
        # A process that crashes may print anything.
        options = pipes | streams | {"errors": "surrogateescape"}
        return subprocess.Popen([*self._enter, *user, *command], env=variables, **options)

    def run(self, *command, env=None):
        return finish(self.start(*command, env=env))

    def pytorch_mpi(self, *arguments, env=None):
        return self.run(self.prefix / "bin/pytorch-mpi", *arguments, env=env)

    def processes(self):
        """Return the user's processes by id, with their commands."""
        listing = self.as_root(f"ps -o pid=,stat=,args= -ww -u {self._user} || true")
        rows = (line.split(maxsplit=2) for line in listing.splitlines())
        return {int(pid): command for pid, state, command in rows if not state.startswith("Z")}

    def reset(self):
        """End what a failed test has left, so that the next starts clean."""
        if left := self.processes():
            self.as_root(f"kill -KILL {' '.join(map(str, left))} || true")
        for place in self.mounts():
            self.as_root(f"umount --lazy {shlex.quote(place)} || true")
        self.as_root(f"rm -rf {HOME}/runs")

    def mounts(self):
        """Return where it has shared folders."""
        lines = Path(f"/proc/{self.pid}/mounts").read_text().splitlines()
        return [line.split()[1].replace(r"\040", " ") for line in lines if "fuse.sshfs" in line]

    def with_memory(self, gigabytes):
        """So much is free, of twice as much, as far as /proc/meminfo tells."""
        sizes = {"MemTotal": 2 * gigabytes, "MemFree": gigabytes, "MemAvailable": gigabytes}
        edits = "; ".join(
            f"s/^{n}:.*/{n}: {size * 1e9 / 1024:.0f} kB/" for n, size in sizes.items()
        )
        mount = (
            f"sed '{edits}' /proc/meminfo >/run/meminfo; mount --bind /run/meminfo /proc/meminfo"
        )
        return self.changed(mount, "umount --lazy /proc/meminfo")

    def small_disk(self, path, size):
        mount = f"mkdir -p {path}; mount -t tmpfs -o size={size},uid={self._user} tmpfs {path}"
        return self.changed(mount, f"umount --lazy {path}")


class Testbed:
    __test__ = False

    def __init__(self, scratch, prefix, count=3):
        self.scratch, self.prefix, self._numbers = scratch, prefix, range(1, count + 1)
        taken = {entry.pw_uid for entry in pwd.getpwall()}
        self.user = next(number for number in range(4200, 5000) if number not in taken)
        self._write_files()
        self.hosts = [Host(number, scratch, prefix, self.user) for number in self._numbers]
        self._switch = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._switch.stdout.readline()
        self.add_network("lan", SUBNET)

    def close(self):
        for host in self.hosts:
            host.close()
        self._switch.communicate(b"\n")

    def add_network(self, name, subnet):
        self.on_switch(f"ip link add {name} type bridge; ip link set {name} up")
        for number, host in enumerate(self.hosts, start=1):
            link = f"{name}{number}"
            self.on_switch(
                f"ip link add {link} type veth peer name {link} netns {host.pid};"
                f"ip link set {link} master {name} up"
            )
            host.as_root(f"ip address add {subnet}.{number}/24 dev {link}; ip link set {link} up")
        for number, host in enumerate(self.hosts, start=1):
            wait_until(lambda: "state UP" in host.as_root(f"ip link show {name}{number}"))  # noqa: B023

    @contextmanager
    def delayed_network(self, subnet, microseconds, rate):
        """A further switch, through which a packet takes so long from host to host."""
        program, source = self.scratch / "delay_line", HERE.parent / "backend/delay_line.cpp"
        subprocess.run(["c++", "-std=c++17", "-O2", "-o", program, source], check=True)
        taps = [f"{end}{number}" for number in self._numbers for end in ("port", "far")]
        enter = ["nsenter", f"--target={self._switch.pid}", "--net"]
        line = subprocess.Popen([*enter, program, str(microseconds // 2), *taps])
        shaper = f"root tbf rate {rate} burst 70kb limit"
        try:
            wait_until(lambda: taps[-1] in self.on_switch("ip link"))
            self.on_switch("ip link add far up type bridge")
            for number, host in enumerate(self.hosts, start=1):
                self.on_switch(
                    f"ip link set port{number} master far up; ip link set far{number} netns "
                    f"{host.pid}; tc qdisc add dev port{number} {shaper} 128kb"
                )
                host.as_root(
                    f"ip address add {subnet}.{number}/24 dev far{number};"
                    f"ip link set far{number} up; tc qdisc add dev far{number} {shaper} 4mb"
                )
            yield
        finally:
            line.terminate()
            line.wait()
            self.on_switch("ip link delete far")

    def remove_network(self, name):
        self.on_switch(f"for link in {name}{{1,2,3,}}; do ip link delete $link; done")

    def on_switch(self, script):
        command = ["nsenter", f"--target={self._switch.pid}", "--net", "bash", "-ec", script]
        return subprocess.check_output(command, env={"PATH": _PATH}, text=True)

    @contextmanager
    def limited_to(self, rate):
        """Each port of the switch gets that rate, and a desktop switch's queue."""
        ports = " ".join(host.interface for host in self.hosts)
        shape = f"tc qdisc add dev $port root tbf rate {rate} burst 32kb limit 128kb"
        self.on_switch(f"for port in {ports}; do {shape}; done")
        try:
            yield
        finally:
            self.on_switch(f"for port in {ports}; do tc qdisc delete dev $port root; done")

    @contextmanager
    def cut_off(self, host):
        """Packets vanish, and neither end is told: the host keeps its carrier."""
        self.on_switch(f"ip link set {host.interface} nomaster")
        try:
            yield
        finally:
            self.on_switch(f"ip link set {host.interface} master lan")
            for each in self.hosts:
                each.as_root("ip neighbour flush all")

    @contextmanager
    def changing_all(self, change):
        with ExitStack() as changes:
            for host in self.hosts:
                changes.enter_context(change(host))
            yield

    def write(self, name, text):
        """Put a file in the first host's home."""
        self.hosts[0].path(name).write_text(text)
        return name

    def processes(self):
        return {host.name: found for host in self.hosts if (found := host.processes())}

    def _write_files(self):
        scratch, etc, home = self.scratch, self.scratch / "etc", self.scratch / "home"
        names = "".join(f"{SUBNET}.{number} node{number}\n" for number in self._numbers)
        accounts = {
            "passwd": f"trainer:*:{self.user}:{self.user}::{HOME}:/bin/bash\n",
            "group": f"trainer:x:{self.user}:\n",
        }
        etc.mkdir()
        for name, line in accounts.items():
            (etc / name).write_text(Path("/etc", name).read_text() + line)
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (scratch / "sshd_config").write_text(_SSHD_CONFIG.format(scratch=scratch))

        shutil.copytree(EXAMPLES, home)
        shutil.copytree(HERE / "programs", home, dirs_exist_ok=True)
        (home / "hosts").write_text("".join(f"node{number}\n" for number in self._numbers))
        (home / ".bashrc").write_text("echo 'Many shells greet their users.'\n")
        (home / ".ssh").mkdir(mode=0o700)
        for key in (scratch / "host_key", home / ".ssh/id_ed25519"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(home / ".ssh/id_ed25519.pub", home / ".ssh/authorized_keys")
        host_key = (scratch / "host_key.pub").read_text()
        (home / ".ssh/known_hosts").write_text(f"*node*,*.example,{SUBNET}.* {host_key}")
        for path in (home, *home.rglob("*")):
            os.chown(path, self.user, self.user)
