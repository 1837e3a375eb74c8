"""What `pytorch-mpi run` gives its ranks. Most of these ranks import no torch, to be quick."""

import json
import os
import re
import shlex

import pytest
from testbed import finish, succeeded, wait_until
from watching import Log

RANK_VARIABLES = ["LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
AWKWARD = ["two words", "it's", '"so"', "$HOME", "`id`", ";", "*", "\\", "", "a\nb", "naïve"]
AWKWARD += [":", "--", "--mca", "pml", "none", "-n", "--help", "--prefix", "+", "&"]


def shown(done):
    ranks = [json.loads(line) for line in succeeded(done).stdout.splitlines() if line[0] == "{"]
    return sorted(ranks, key=lambda facts: int(facts["RANK"]))


def column(ranks, name):
    return [facts[name] for facts in ranks]


def test_ranks_get_torchruns_variables_in_the_order_of_the_file(cluster, node1):
    hosts = cluster.write("mixed", "\ufeffnode3:2\r\nNODE1\r\ntrainer@10.77.0.2 slots=1\r\n")
    names = [*RANK_VARIABLES, "MASTER_PORT", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    ranks = shown(node1.pytorch_mpi("run", "--hostfile", hosts, "show.py", *names))
    assert [[facts[name] for name in ("host", "RANK", *RANK_VARIABLES)] for facts in ranks] == [
        ["node3", "0", "0", "4", "2", "0", "10.77.0.3"],
        ["node3", "1", "1", "4", "2", "0", "10.77.0.3"],
        ["node1", "2", "0", "4", "1", "1", "10.77.0.3"],
        ["node2", "3", "0", "4", "1", "2", "10.77.0.3"],
    ]
    assert len(set(map(int, column(ranks, "MASTER_PORT")))) == 1
    assert column(ranks, "GLOO_SOCKET_IFNAME") == ["lan3", "lan3", "lan1", "lan2"]
    assert column(ranks, "NCCL_SOCKET_IFNAME") == ["=lan3", "=lan3", "=lan1", "=lan2"]


@pytest.mark.parametrize("listed", ["w.{}.site.example", "10.77.0.{}"])
def test_hosts_whose_names_differ_only_after_a_dot_get_their_own_ranks(cluster, node1, listed):
    hosts = cluster.write("dotted", "\n".join(listed.format(number) for number in (1, 2, 3)))
    with cluster.changing_all(lambda host: host.renamed("w.{}.site.example")):
        done = node1.pytorch_mpi("run", "--hostfile", hosts, "show.py")
        assert column(shown(done), "host") == [f"w.{number}.site.example" for number in (1, 2, 3)]
        done = succeeded(node1.pytorch_mpi("run", "--hostfile", hosts, "all_reduce.py"))
        assert done.stdout.count("of 3: [3.0, 3.0, 3.0, 3.0]") == 3


def test_a_rank_that_mpirun_puts_on_another_host_ends_the_job(cluster, node1):
    hosts = cluster.write("dotted", "w.1.site.example\nw.2.site.example\n")
    env = {"PRTE_MCA_prte_keep_fqdn_hostnames": "0"}
    with cluster.changing_all(lambda host: host.renamed("w.{}.site.example")):
        done = node1.pytorch_mpi("run", "--hostfile", hosts, "show.py", env=env)
    assert done.returncode == 1
    assert "started rank 1 on w.1.site.example, and not on 10.77.0.2" in done.stderr


def test_variables_that_lead_to_another_mpi_are_left_out_or_named(cluster, node1):
    env = dict.fromkeys(("OPAL_PREFIX", "PMIX_PREFIX"), "/opt/hpcx/ompi")
    python, mpirun = (cluster.prefix / "bin" / name for name in ("python", "mpirun"))
    named = "OPAL_PREFIX is /opt/hpcx/ompi, which belongs to another MPI. Run `unset OPAL_PREFIX`"
    with cluster.hosts[1].with_bashrc("export OPAL_PREFIX=/opt/hpcx/ompi"):
        done = node1.pytorch_mpi("run", "--hostfile", "hosts", "all_reduce.py", env=env)
        assert succeeded(done).stdout.count("of 3: [3.0, 3.0, 3.0, 3.0]") == 3
        assert "OPAL_PREFIX" not in done.stderr
        assert named in node1.run(mpirun, "--host", "node2", python, "all_reduce.py").stderr

    line = succeeded(node1.pytorch_mpi("run", "--dry-run", "show.py", *env, env=env)).stdout
    assert column(shown(node1.run("bash", "-c", line, env=env)), "OPAL_PREFIX") == [None]
    plain = node1.run(mpirun, "true", env={"OPAL_PREFIX": "/opt/hpcx/ompi"})
    assert (plain.returncode, named in plain.stderr) == (1, True)


def test_arguments_reach_remote_ranks_unchanged(node1):
    ranks = shown(node1.pytorch_mpi("run", "--hostfile", "hosts", "show.py", *AWKWARD))
    assert column(ranks, "host") == ["node1", "node2", "node3"]
    assert column(ranks, "argv") == [AWKWARD] * 3


@pytest.mark.parametrize("words", [["python", "show.py"], ["-m", "show"], ["--", "show.py"]])
def test_the_environment_is_found_without_shell_set_up(cluster, node1, words):
    hosts = cluster.write("others", "node2 port=2222\nnode3 port=2222\n")
    ranks = shown(node1.pytorch_mpi("run", "--hostfile", hosts, *words, "PATH", "CONDA_PREFIX"))
    assert column(ranks, "host") == ["node2", "node3"]
    assert column(ranks, "CONDA_PREFIX") == [str(cluster.prefix)] * 2
    assert all(path.startswith(f"{cluster.prefix}/bin:") for path in column(ranks, "PATH"))


def test_exported_variables_reach_every_rank_but_secrets_and_the_hosts_own(cluster, node1):
    sent = {"LR": "0.1", "MAX_TOKENS": "9", "EMPTY": "", "LONG": "long" * 30_000}
    sent |= {"AWKWARD": " ".join(AWKWARD), "BYTES": os.fsdecode(b"\xff\xe9\n"), "HF_TOKEN": "$x'"}
    kept = {"WANDB_API_KEY": "1", "DB": "sql://me:pw@db", "CUDA_VISIBLE_DEVICES": "", "LD_A": "1"}
    kept |= {"DS_API_KEY": "1", "OMPI_MCA_site_token": "1"}
    words = ["--hostfile=hosts", "-x", "HF_*", "--env", "MODE=a=b", "--max-restarts=1", "sh", "-c"]
    words += ['[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec python show.py "$@" >runs', "sh"]
    with cluster.hosts[1].with_bashrc("export LR=stale LD_A=its"):
        done = node1.pytorch_mpi("run", *words, *sent, *kept, "MODE", env=sent | kept)
    succeeded(done)
    nothing = dict.fromkeys(kept)
    for host, own in zip(cluster.hosts, (kept, nothing | {"LD_A": "its"}, nothing), strict=True):
        facts, expected = json.loads(host.path("runs").read_text()), sent | own | {"MODE": "a=b"}
        assert {name: facts[name] for name in expected} == expected
    assert re.findall(r"(?m)^warning: .*\n(?!  )", done.stderr) == [
        "warning: node1: the other hosts do not get these secrets unless -x names them: "
        "DB, DS_API_KEY, OMPI_MCA_site_token, WANDB_API_KEY\n"
    ]


def test_no_value_is_on_a_command_line_or_passes_through_mpirun(cluster, node1):
    env = {"LR": "hidden1", "HF_TOKEN": "hidden2", "TORCH_LOGS": "hidden3"}
    # Into a file, since a long output arrives in pieces, between which another rank's can land.
    script = "exec >runs; ps -eww -o args; [ $RANK = 0 ] || ps eww -C prted; echo $LR | tr a-z A-Z"
    options = ["--hostfile=hosts", "-x", "HF_TOKEN", "sh", "-c", script]
    succeeded(node1.pytorch_mpi("run", *options, env=env))
    listing = "".join(host.path("runs").read_text() for host in cluster.hosts)
    assert ("prted" in listing, listing.count("HIDDEN1"), "hidden" in listing) == (True, 3, False)
    assert "-x LR" not in listing


def test_bench_and_the_doctors_trial_get_exported_variables(cluster, node1):
    """Each imports this module in place of PyTorch, and waits until all have noted the value."""
    for host in cluster.hosts:
        succeeded(host.run("mkdir", "runs"))
        host.path("runs/torch.py").write_text(
            "import os, time\nopen('runs/seen', 'w').write(os.environ['LR'])\ntime.sleep(600)"
        )
    for command in ("bench", "doctor"):
        env = {"LR": command, "PYTHONPATH": "/home/trainer/runs"}
        # The tests may run under nohup.
        words = ["env", "--default-signal=HUP", node1.prefix / "bin/pytorch-mpi", command]
        job = node1.start(*words, "--hostfile=hosts", env=env)
        for seen in (host.path("runs/seen") for host in cluster.hosts):
            wait_until(lambda: seen.exists() and seen.read_text() == command, 120)  # noqa: B023
        [launcher] = (n for n, line in node1.processes().items() if "bin/pytorch-mpi" in line)
        node1.as_root(f"kill -HUP {launcher}")
        finish(job)


@pytest.mark.parametrize("edit", ["rm -r agent", "echo AGENT_PROTOCOL += 1 >>version.py"])
def test_a_host_with_an_agent_of_another_release_is_refused(cluster, node1, edit):
    with cluster.hosts[2].edited_environment(
        f"cd lib/python3.??/site-packages/pytorch_mpi; {edit}"
    ):
        done = node1.pytorch_mpi("run", "--hostfile=hosts", "show.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: node3: it has another release of pytorch-mpi")


def test_packages_that_differ_draw_one_short_warning(cluster, node1):
    site = "cd lib/python3.??/site-packages; mv sympy-*.dist-info sympy-0.1.dist-info"
    edit = f"touch conda-meta/lib{{1..300}}-1-a.json; {site}"
    with cluster.hosts[1].edited_environment(edit):
        done = succeeded(node1.pytorch_mpi("run", "--hostfile=hosts", "true"))
        # The wrong MASTER_ADDR spares the trial job.
        report = node1.pytorch_mpi("doctor", "--hostfile=hosts", env={"MASTER_ADDR": "node3"})
    warning = r"its packages differ from node1's: sympy is 0\.1, not .{,150}; and 297 more\n"
    assert re.match(f"warning: node2: {warning}  Run .*\n(?!warning)", done.stderr)
    assert re.search(warning, report.stdout)


def test_a_users_random_py_does_not_break_the_launcher(cluster, node1):
    file = "/home/trainer/random.py"
    with cluster.changing_all(lambda host: host.changed(f"echo 'exit(9)' >{file}", f"rm {file}")):
        assert len(shown(node1.pytorch_mpi("run", "--hostfile", "hosts", "show.py"))) == 3


def test_the_line_that_dry_run_prints_runs_and_shows_no_value(node1):
    env = {
        "LR": "hidden\n'1",
        "HF_TOKEN": "hidden2",
        "A_KEY": "hidden3",
        "BASH_FUNC_f%%": "() { :\n}",
    }
    options = ["--hostfile=hosts", "-x", "HF_TOKEN", "-x", "MODE=hidden4", "--dry-run"]
    done = succeeded(node1.pytorch_mpi("run", *options, "show.py", *AWKWARD, *env, env=env))
    assert shlex.split(done.stdout)[0] == str(node1.prefix / "bin/mpirun")
    assert "hidden" not in done.stdout + done.stderr
    assert "unless -x names them: A_KEY\n" in done.stderr
    assert "the value that -x has given to MODE\n  Export" in done.stderr
    ranks = shown(node1.run("bash", "-c", done.stdout, env=env | {"MODE": "1"}))
    assert column(ranks, "argv") == [[*AWKWARD, *env]] * 3
    assert [ranks[2][name] for name in env] == [env["LR"], "hidden2", None, None]


def test_each_rank_gets_its_share_of_cores(node1):
    def shares(ranks, **env):
        found = shown(node1.pytorch_mpi("run", "-n", ranks, "show.py", "OMP_NUM_THREADS", env=env))
        return column(found, "cpus"), column(found, "OMP_NUM_THREADS")

    cpus = sorted(os.sched_getaffinity(0))
    listing = node1.as_root("lscpu --parse=CPU,CORE | grep -v '^#'").split()
    cores = len({line.split(",")[1] for line in listing if int(line.split(",")[0]) in cpus})
    assert shares("1") == ([cpus], [str(cores)])
    own, threads = shares(str(cores))
    assert (sorted(cpu for each in own for cpu in each), threads) == (cpus, ["1"] * cores)
    assert shares(str(cores + 1)) == ([cpus] * (cores + 1), ["1"] * (cores + 1))
    assert shares("2", OMP_NUM_THREADS="5") == ([cpus] * 2, ["5"] * 2)


@pytest.mark.parametrize(("code", "status"), [("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_jobs_exit_status_is_returned(node1, code, status):
    script = f"if [ $RANK = 2 ]; then {code}; fi; sleep 600"
    assert node1.pytorch_mpi("run", "--hostfile", "hosts", "sh", "-c", script).returncode == status


def test_an_active_roce_port_is_preferred_and_brings_ucx(cluster, node1):
    """The ports exist only in /sys, so the ranks do not start MPI."""
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    cluster.add_network("cx", "10.88.0")
    try:
        for number, host in enumerate(cluster.hosts, start=1):
            host.as_root(
                f"mount -t tmpfs tmpfs /sys/class; mkdir -p {port}/gid_attrs/ndevs; cd {port};"
                f"echo cx{number} >gid_attrs/ndevs/0; echo Ethernet >link_layer;"
                "echo '4: ACTIVE' >state"
            )
        words = ["run", "--hostfile", "hosts", "show.py", "UCX_NET_DEVICES", "OMPI_MCA_pml"]
        ranks = shown(node1.pytorch_mpi(*words))
        assert column(ranks, "UCX_NET_DEVICES") == ["mlx5_0:1"] * 3
        assert column(ranks, "OMPI_MCA_pml") == ["ucx"] * 3

        cluster.hosts[1].as_root(f"echo '1: DOWN' >{port}/state")
        ranks = shown(node1.pytorch_mpi(*words))
        assert column(ranks, "UCX_NET_DEVICES") == ["lan1", "lan2", "lan3"]
        assert column(ranks, "OMPI_MCA_pml") == ["ob1"] * 3
    finally:
        for host in cluster.hosts:
            host.as_root("umount /sys/class")
        cluster.remove_network("cx")


def test_a_network_that_does_not_connect_is_passed_over(cluster, node1):
    cluster.add_network("spare", "10.99.0")
    rule = "add rule inet t in iifname lan2 tcp dport != 22 ct state new reject"
    try:
        with cluster.hosts[1].firewall(rule):
            done = node1.pytorch_mpi("run", "--hostfile", "hosts", "show.py", "MASTER_ADDR")
    finally:
        cluster.remove_network("spare")
    assert column(shown(done), "MASTER_ADDR") == ["10.99.0.1"] * 3
    assert done.stderr.startswith("warning: node2: TCP port")


def test_four_ranks_run_in_a_bare_container(cluster, node1):
    """As root, with no ssh, no cross-memory attach, a small /dev/shm, and only loopback."""
    prefix = cluster.prefix
    script = f"""
        ip link set lo up; mount -t tmpfs -o size=8m tmpfs /dev/shm; cd /home/trainer
        exec env -i PATH=/nowhere {prefix}/bin/python deny_cross_memory_attach.py \\
          {prefix}/bin/pytorch-mpi run -n 4 large_all_reduce.py 2>&1
    """
    output = node1.as_root(f"unshare --net --mount bash -ec {shlex.quote(script)}")
    assert output.splitlines() == ["10.0"] * 4


def test_bench_runs_two_ranks_or_those_of_the_hosts(node1):
    options = ["--sizes", "4K", "--samples", "2", "--json"]
    for cluster_options, expected in ([], (2, 1)), (["--hostfile", "hosts"], (3, 3)):
        done = succeeded(node1.pytorch_mpi("bench", *cluster_options, *options))
        report = json.loads(done.stdout)
        assert (report["ranks"], report["hosts"]) == expected
        assert [(row["bytes"], row["correct"]) for row in report["results"]] == [(4096, True)]


@pytest.mark.parametrize(
    ("hosts", "words", "status", "message"),
    [
        ("-oBatchMode", ["show.py"], 2, "starts with '-'"),
        ("node1\nlocalhost", ["show.py"], 2, "node1 and localhost are the same machine"),
        ("node2\n10.77.0.2", ["show.py"], 2, "node2 and 10.77.0.2 are the same machine"),
        ("node1\n2001:db8::1", ["show.py"], 2, "jobs run over IPv4"),
        ("node2 port=2222\nnode3", ["show.py"], 2, "different ssh ports"),
        ("".join(f"n{n}\n" for n in range(257)), ["show.py"], 2, "handles 256"),
        ("node1", [], 2, "nothing to run"),
        ("node1", ["shwo.py"], 2, "'shwo.py' is neither a file nor a program"),
        ("node1", ["-x", "ABSENT", "show.py"], 2, "ABSENT, which is not set"),
        ("node1\nnode2", ["--network", "docker0", "show.py"], 1, "no IPv4 address of its own"),
        ("node1\nnode2", ["chosen"], 1, "node2: it has no chosen"),
        ("node1\nnode9", ["show.py"], 1, "node9: its name cannot be resolved"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_run_gets_one_message(cluster, node1, hosts, words, status, message):
    done = node1.pytorch_mpi("run", "--hostfile", cluster.write("chosen", hosts), *words)
    cause, remedy = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (status, "")
    assert message in cause
    assert remedy.endswith((".", "train.py"))


def test_code_and_stale_settings_that_differ_are_refused(cluster, node1):
    for host in cluster.hosts:
        host.path("runs/net").mkdir(parents=True)
        host.path("runs/main.py").write_text(f"from net import model  # {host.name == 'node2'}")
        host.path("runs/net/model.py").write_text("from . import layers")
        host.path("runs/net/layers.py").write_text(f"WIDTH = {host.name == 'node3'}")
        host.path("runs/unused.py").write_text(f"# {host.name}")
        host.path("runs/rate.yaml").write_text(f"rate: {host.name}")
    os.utime(cluster.hosts[2].path("runs/rate.yaml"), (1e9, 1e9))
    cluster.hosts[1].path("runs/net/model").mkdir()
    cluster.hosts[1].path("runs/net/model/__init__.py").touch()
    done = node1.pytorch_mpi("run", "--hostfile=hosts", "runs/main.py", "--config=runs/rate.yaml")
    assert done.returncode == 1
    assert re.findall(r"(?m)^\w.*", done.stderr) == [
        "error: node2: it does not have node1's version of runs/main.py",
        "error: node2: it has runs/net/model/__init__.py, which node1 does not",
        "warning: node2: it has its own version of runs/rate.yaml",
        "error: node3: it does not have node1's version of runs/net/layers.py",
        "error: node3: it does not have node1's version of runs/rate.yaml",
    ]


def test_settings_are_stale_as_sync_left_them_and_the_hosts_own_once_edited(cluster, node1):
    def in_runs(line):
        return node1.run(
            "sh", "-ec", f"PATH={node1.prefix}/bin:$PATH; mkdir -p runs; cd runs; {line}"
        )

    succeeded(in_runs("echo 1 >rate.yaml; pytorch-mpi sync --hostfile ~/hosts; echo 2 >rate.yaml"))
    succeeded(cluster.hosts[2].run("sh", "-c", "echo 3 >runs/rate.yaml"))
    done = in_runs("pytorch-mpi run --hostfile ~/hosts cat rate.yaml")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.findall(r"(?m)^\w.*", done.stderr) == [
        "error: node2: it does not have node1's version of rate.yaml",
        "warning: node3: it has its own version of rate.yaml",
    ]
    done = succeeded(in_runs("pytorch-mpi run --sync --hostfile ~/hosts cat rate.yaml"))
    assert sorted(re.findall(r"(?m)^\d$", done.stdout)) == ["2", "2", "3"]


def copy_by_hand(cluster, texts):
    """They keep an old time, as after `rsync -a`."""
    for host in cluster.hosts:
        succeeded(host.run("mkdir", "runs"))
        for name, text in texts.items():
            succeeded(host.run("sh", "-c", 'echo "$1" >$0; touch -d @1 $0', f"runs/{name}", text))


def test_a_restart_waits_for_edited_settings_but_not_for_the_jobs_output(cluster, node1):
    """Rank 0 also does the user's edit."""
    script = """read rate <runs/rate.yaml; echo "attempt $TORCHELASTIC_RESTART_COUNT has $rate"
    [ $RANK$TORCHELASTIC_RESTART_COUNT = 00 ] || exit 0
    for file in "$1" runs/rate.yaml; do echo 2 >$file; done; exit 1"""
    copy_by_hand(cluster, {"job.sh": script, "rate.yaml": "1", "loss.json": "1"})
    words = ["--hostfile=hosts", "--max-restarts=1", "sh", "runs/job.sh", "runs/loss.json"]
    log = Log(node1, "run", *words)
    log.await_line("waiting up to 10 minutes .* version of runs/rate.yaml$")
    assert "loss.json" not in str(log)
    for host in cluster.hosts[1:]:
        host.path("runs/rate.yaml").write_text("2\n")
    assert log.finish() == 0, log
    assert re.findall(r"(?m)^attempt 1 has (\d)", str(log)) == ["2"] * 3


def test_an_edit_on_a_launcher_without_ranks_does_not_hold_up_a_restart(cluster, node1):
    script = """echo "attempt $TORCHELASTIC_RESTART_COUNT is old"
    until [ -e runs/go ]; do sleep 0.1; done; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"""
    copy_by_hand(cluster, {"job.sh": script})
    hosts = cluster.write("chosen", "node2\nnode3\n")
    log = Log(node1, "run", "--hostfile", hosts, "--max-restarts=1", "sh", "runs/job.sh")
    log.await_line("attempt 0")
    node1.path("runs/job.sh").write_text("echo new")
    for host in cluster.hosts[1:]:
        host.path("runs/go").touch()
    log.await_line("node1: its files have changed, and the job keeps to node2's version")
    assert log.finish() == 0, log
    assert str(log).count("attempt 1 is old") == 2


def test_a_host_may_lack_settings_but_no_shell_script(cluster, node1):
    for host in cluster.hosts:
        host.path("runs").mkdir(exist_ok=True)
        host.path("runs/start.sh").write_text(". runs/rates.sh; echo runs/seen.json")
    for host in cluster.hosts[:2]:
        host.path("runs/rates.sh").write_text("RATE=1")
    node1.path("runs/seen.json").write_text("{}")
    done = node1.pytorch_mpi("run", "--hostfile=hosts", "bash", "runs/start.sh")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.findall(r"(?m)^\w.*", done.stderr) == [
        "error: node3: it does not have node1's version of runs/rates.sh"
    ]
