"""The packaged Open MPI as its users call it, without our launcher.

conda-forge's build stands for a stock Open MPI. Where it starts a job, ours must do the same.
"""

import hashlib
import json
import os
import random
import subprocess

import pytest
from testbed import finish, succeeded

from mpiforge.base import conda

SLOTS = "node1 slots=2\nnode2 slots=1\nnode3 slots=2\n"
FILE = "--hostfile slots"


def saying(text):
    """A stock mpirun too hangs now and then if a rank ends while others are being started."""
    return ["sh", "-c", f"echo @ $OMPI_COMM_WORLD_RANK {text}; sleep 1"]


WHERE = saying("$(hostname)")


@pytest.fixture(scope="module")
def stock(scratch):
    packages = conda.solve(["openmpi 5.0.11.*"], ["conda-forge"], conda.this_platform(), {})
    conda.install(packages, scratch / "stock", conda.this_platform())
    return scratch / "stock/bin/mpirun"


@pytest.fixture
def ours(cluster):
    cluster.write("slots", SLOTS)
    cluster.write("cores", "rank 0=node1 slot=1\n")
    return cluster.prefix / "bin/mpirun"


def marked(done):
    """Return what each rank printed after its number, in rank order."""
    lines = (line.split()[1:] for line in succeeded(done).stdout.splitlines() if line[:1] == "@")
    return [rest for _, *rest in sorted(lines, key=lambda words: int(words[0]))]


def hosts(done):
    """Return each rank's host, as in 11233."""
    return "".join(name.removeprefix("node") for (name,) in marked(done))


def test_the_example_runs_on_the_hosts_that_the_file_names(cluster, node1, ours):
    both = f"{WHERE[2]}; exec {cluster.prefix}/bin/python all_reduce.py"
    done = node1.run(ours, "--hostfile", "slots", "-np", "5", "sh", "-c", both)
    assert hosts(done) == "11233"
    sums = sorted(line for line in done.stdout.splitlines() if line.startswith("rank"))
    assert sums == [f"rank {rank} of 5: [10.0, 10.0, 10.0, 10.0]" for rank in range(5)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (FILE, "11233"),
        (f"{FILE} -np 2", "11"),
        (f"{FILE} -np 4", "1123"),
        (f"{FILE} -np 5", "11233"),
        (f"{FILE} -N 1", "123"),
        (f"{FILE} --map-by ppr:1:node", "123"),
        (f"{FILE} -np 5 --map-by slot", "11233"),
        (f"{FILE} -np 5 --map-by node", "12313"),
        (f"{FILE} -np 5 --map-by core", "11233"),
        (f"{FILE} -np 5 --map-by package", "11233"),
        (f"{FILE} -np 5 --bind-to core", "11233"),
        (f"{FILE} -np 3 --map-by :nolocal", "233"),
        (f"{FILE} --host node3:2 -np 2", "33"),
        ("--host node1,node2,node3", "123"),
        ("--host node1:2,node3:2 -np 3", "113"),
        ("--host node2,node2,node3", "223"),
    ],
)
def test_ranks_that_fit_are_placed_as_by_a_stock_open_mpi(node1, ours, stock, options, expected):
    placed = [hosts(node1.run(mpirun, *options.split(), *WHERE)) for mpirun in (ours, stock)]
    assert placed == [expected] * 2


@pytest.mark.parametrize(
    ("options", "per_host"),
    [
        (f"{FILE} -np 8", [3, 2, 3]),
        (f"{FILE} -np 8 --map-by slot", [3, 2, 3]),
        (f"{FILE} -np 8 --map-by core", [3, 2, 3]),
        (f"{FILE} -np 8 --map-by package", [3, 2, 3]),
        (f"{FILE} -np 8 --oversubscribe", [3, 2, 3]),
        (f"{FILE} -np 5 --oversubscribe", [2, 1, 2]),
        (f"{FILE} -N 2", [2, 2, 2]),
        ("--host node1,node2,node3 -np 6", [2, 2, 2]),
        ("-np 4", [4, 0, 0]),
    ],
)
def test_ranks_beyond_the_slots_are_dealt_out(node1, ours, options, per_host):
    placed = hosts(node1.run(ours, *options.split(), *WHERE))
    assert [placed.count(number) for number in "123"] == per_host


def test_limits_on_oversubscription_hold(cluster, node1, ours):
    refused = node1.run(ours, *FILE.split(), "-np", "6", "--map-by", ":nooversubscribe", *WHERE)
    assert (refused.returncode != 0, "@" in refused.stdout) == (True, False)
    limited = cluster.write("limited", "node1 slots=1 max_slots=1\nnode2 slots=1\n")
    assert hosts(node1.run(ours, "--hostfile", limited, "-np", "4", *WHERE)) == "1222"


@pytest.mark.parametrize(
    ("options", "env"),
    [
        ("-np 2 --bind-to core", {}),
        ("-np 2 --bind-to none", {}),
        ("-np 4 --map-by core:oversubscribe --bind-to core:overload-allowed", {}),
        ("-np 2", {"PRTE_MCA_hwloc_default_binding_policy": "core"}),
        ("-np 1 --map-by slot:PE=1", {}),
        ("-np 1 --map-by slot:PE=2", {}),
        ("-np 1 --map-by pe-list=1", {}),
        ("-np 1 --map-by rankfile:file=cores", {}),
    ],
)
def test_a_binding_that_is_asked_for_is_a_stock_open_mpis(node1, ours, stock, options, env):
    cpus = saying("$(grep allowed_list /proc/self/status)")
    bound = [
        marked(node1.run(mpirun, *options.split(), *cpus, env=env)) for mpirun in (ours, stock)
    ]
    assert bound[0] == bound[1]


def test_ranks_are_not_bound_unasked(cluster, node1, ours):
    done = succeeded(node1.run(ours, "-np", "2", cluster.prefix / "bin/python", "show.py"))
    cpus = [json.loads(line)["cpus"] for line in done.stdout.splitlines()]
    assert cpus == [sorted(os.sched_getaffinity(0))] * 2


def test_only_variables_that_are_named_reach_other_hosts(node1, ours, stock):
    options = ["--host", "node2", "-x", "NAMED", "-x", "GIVEN=a=b,c"]
    show = saying("$NAMED $GIVEN ${OTHER:-unset}")
    for mpirun in (ours, stock):
        done = node1.run(mpirun, *options, *show, env={"NAMED": "x", "OTHER": "y"})
        assert marked(done) == [["x", "a=b,c", "unset"]]


@pytest.mark.parametrize("size", [1, 4097, 3_000_000])
@pytest.mark.parametrize("first", ["node1", "node2"])
@pytest.mark.parametrize("launcher", ["mpirun", "pytorch-mpi run"])
def test_standard_input_reaches_rank_0_whole(cluster, node1, launcher, first, size):
    data = random.Random(size).randbytes(size)
    node1.path("input").write_bytes(data)
    file = cluster.write("first", f"{first} slots=1\n")
    # A reader that starts late and takes little at a time, so that the pipes fill.
    reader = "sleep 0.5; echo @ 0 $(dd bs=1000 status=none | sha256sum)"
    line = f"cat input | {cluster.prefix}/bin/{launcher} --hostfile {file} sh -c '{reader}'"
    done = finish(node1.start("sh", "-c", line), patience=60)
    assert marked(done) == [[hashlib.sha256(data).hexdigest(), "-"]]


def test_mpicc_builds_a_program_that_runs_on_three_hosts(cluster, node1, ours):
    program = cluster.scratch / "where"
    source = node1.path("where.c")
    command = [cluster.prefix / "bin/mpicc", source, "-o", program]
    subprocess.run(command, env={"PATH": "/usr/bin"}, check=True)
    for options in ([], ["--mca", "pml", "ucx", "-x", "UCX_TLS=sm,self", "--host", "node3:2"]):
        done = node1.run(ours, "--hostfile", "slots", *options, program)
        size = 2 if options else 5
        names = ["node3"] * 2 if options else [f"node{number}" for number in "11233"]
        assert marked(done) == [[name, str(sum(range(size)))] for name in names]
        assert "WARNING" not in done.stderr


def test_ucx_is_not_chosen_unasked_on_plain_ethernet(cluster, node1, ours):
    start = "from mpi4py import MPI"
    options = ["-np", "2", "--mca", "pml_base_verbose", "10"]
    done = succeeded(node1.run(ours, *options, cluster.prefix / "bin/python", "-c", start))
    assert "component ob1 selected" in done.stdout + done.stderr


def test_a_job_that_fits_may_still_spawn_more_ranks_than_slots(cluster, node1, ours):
    child = "from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect()"
    parent = (
        "import sys; from mpi4py import MPI;"
        f"children = MPI.COMM_SELF.Spawn(sys.executable, ['-c', {child!r}], 3);"
        "print('@ 0', children.remote_size); children.Disconnect()"
    )
    done = node1.run(
        ours, "--host", "node1:2", "-np", "1", cluster.prefix / "bin/python", "-c", parent
    )
    assert marked(done) == [["3"]]


def dotted(*numbers):
    return [f"w.{number}.site.example" for number in numbers]


def test_hosts_whose_names_differ_only_after_a_dot_are_refused_or_kept_apart(cluster, node1, ours):
    all_three = cluster.write("dotted", "\n".join(dotted(1, 2, 3)))
    ranks = cluster.write("ranks", f"rank 0={dotted(2)[0]} slot=0\n")
    whole = ["--prtemca", "prte_keep_fqdn_hostnames", "1"]
    with cluster.changing_all(lambda host: host.renamed("w.{}.site.example")):
        for options, numbers in [
            (["--hostfile", all_three, "-N", "1"], (1, 2, 3)),
            (["--host", ",".join(dotted(2, 3))], (2, 3)),
            (["-np", "1", "--map-by", f"rankfile:file={ranks}"], None),
        ]:
            refused = node1.run(ours, *options, *WHERE)
            assert (refused.returncode != 0, "@ " in refused.stdout) == (True, False)
            assert "take {} and {} for one host".format(*dotted(1, 2)) in refused.stderr
            assert " ".join(whole) in refused.stderr
            if numbers:
                placed = marked(node1.run(ours, *whole, *options, *WHERE))
                assert [name for (name,) in placed] == dotted(*numbers)


def test_a_host_may_be_listed_with_or_without_its_domain(cluster, node1, ours):
    with cluster.changing_all(lambda host: host.renamed("node{}.site.example")):
        for listed in ("node1,node2", "node1.site.example,node2.site.example"):
            placed = marked(node1.run(ours, "--host", listed, *WHERE))
            assert placed == [["node1.site.example"], ["node2.site.example"]]


def test_mpirun_fails_when_it_loses_a_daemon(node1, ours):
    # The rank's parent is its host's daemon.
    done = node1.run(ours, "--host", "node2", "sh", "-c", "sleep 1; kill -KILL $PPID")
    assert "lost communication with a remote daemon" in done.stdout + done.stderr
    assert done.returncode != 0
