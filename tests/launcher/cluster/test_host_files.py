"""Host lists are only parsed here. No host is contacted."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cli import main
from pytorch_mpi.cluster import hostfile, slurm
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import InputError

BACKEND = Path(__file__).parents[3] / "backend"

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

FILES = {
    "comments and bare hosts": (
        "# lab\n\na.example.org\nb.example.org slots=2  # two GPUs\n\t192.0.2.3\tslots=4",
        [("a.example.org", None), ("b.example.org", 2), ("192.0.2.3", 4)],
    ),
    "C comments": ("/* old\nc slots=9 */\na // spare\nb slots = 3\n", [("a", None), ("b", 3)]),
    "max_slots": (
        "a slots=2 max_slots=20\nb slots=2 max-slots=4\nc max_slots=8\n",
        [("a", 2), ("b", 2), ("c", 8)],
    ),
    "repeated lines": ("a\nb\nA\nb\nc\n", [("a", 2), ("b", 2), ("c", None)]),
    "IPv6": ("2001:db8::1 slots=2\n2001:db8::2:4\n", [("2001:db8::1", 2), ("2001:db8::2:4", None)]),
    "MPICH": (
        "a:2  # first\n192.0.2.2:512\nc:4 user=me ifhn=c-ib\nd\na:1\n",
        [("a", 3), ("192.0.2.2", 512), ("c", 4), ("d", None)],
    ),
    "DeepSpeed": ("worker-0 slots=16\nworker-1 SLOTS=16\n", [("worker-0", 16), ("worker-1", 16)]),
    "users and ports": ("me@a slots=0 port=2222\nb cpu=2\n", [("a", 0), ("b", 2)]),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "CRLF and BOM": lambda text: f"{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "Latin-1": lambda text: f"# Büro\n{text}".encode("latin-1"),
    "pasted": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").replace("\n", " \n").encode(),
}
MISTAKES = [
    ("a slots=2\na slots=2", "2: slot count given more than once for a"),
    ("a\n\nb slot=4", "3: unknown keyword slot"),
    ("a 4", "1: a bare number after the host is ambiguous"),
    ("a:2222 slots=4", "1: the number after the colon could be a port or a second slot count"),
    ("/* one\ntwo */\n-oProxyCommand", "3: the host name '-oProxyCommand' starts with '-'"),
    ("me@-a", "1: the host name '-a' starts with '-'"),
    ("-me@a", "1: the user name '-me' starts with '-'"),
    ("a;b", "1: 'a;b' is not a host name"),
    ("a,b", "1: 'a,b' is not a host name"),
    ("a b", "1: unexpected 'b' after the host"),
    ("a\n/* b", "2: '/*' is not a host name"),
    ("a slots=two", "1: 'two' is not a slot count"),
    ("a slots=-1", "1: '-1' is not a slot count"),
    ("a slots=4 max_slots=2", "1: a has 4 slots but max_slots=2"),
    ("a port=70000", "1: '70000' is not a port"),
    ("me@a\nyou@a", "2: a is listed again with another user or port"),
    ("# nothing\n", " lists no hosts"),
]


@pytest.fixture(autouse=True)
def outside_any_allocation(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def hosts(capsys):
    """Run the command. Return its pairs, or the message with which it refused."""

    def run(*arguments):
        status = main(["hosts", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        if status == 0:
            return [(each["host"], each["slots"]) for each in json.loads(out)]
        assert (status, out, len(err.splitlines())) == (2, "", 2)
        return err

    return run


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FILES)
def test_each_form_is_understood_however_it_was_saved(hosts, tmp_path, form, saved):
    text, expected = FILES[form]
    (tmp_path / "hosts").write_bytes(SAVED[saved](text))
    assert hosts(tmp_path / "hosts") == expected


@pytest.mark.parametrize("saved", ["plain", "CRLF and BOM", "UTF-16"])
@pytest.mark.parametrize(("text", "message"), MISTAKES)
def test_a_mistake_is_named_with_its_line(hosts, tmp_path, text, message, saved):
    (tmp_path / "hosts").write_bytes(SAVED[saved](text))
    assert message in hosts(tmp_path / "hosts").partition(f"error: {tmp_path}/hosts")[2]


def test_each_line_of_a_pbs_file_is_a_slot(hosts, tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text("a\na\nb\n")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    assert hosts() == hosts(tmp_path / "nodes") == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("nodes", "tasks", "expected"),
    [
        ("n[01-03,07]", "2(x3),1", [("n01", 2), ("n02", 2), ("n03", 2), ("n07", 1)]),
        ("a[9-10],b[099-100],c[1-2]-ib", "", "a9 a10 b099 b100 c1-ib c2-ib"),
        ("r[1-2]n[1,3],login", "", "r1n1 r1n3 r2n1 r2n3 login"),
    ],
)
def test_slurms_lists_are_expanded(hosts, monkeypatch, nodes, tasks, expected):
    monkeypatch.setenv("SLURM_JOB_NODELIST", nodes)
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", tasks)
    assert hosts() == (expected if tasks else [(name, None) for name in expected.split()])


@pytest.mark.parametrize(
    ("nodes", "tasks", "message"),
    [
        ("n[05-03]", "", "SLURM_JOB_NODELIST: the range runs backwards"),
        ("n[1-2", "", "do not pair up"),
        ("n[a-c]", "", "'a-c' is not a number or a range"),
        ("-n[1-2]", "", "starts with '-'"),
        ("n[1,1]", "", "lists a host twice"),
        ("n[1-3]", "2(x2)", "SLURM_TASKS_PER_NODE: it has counts for 2 hosts, but the list has 3"),
        ("n1", "1(x999999999999)", "counts for 999999999999 hosts"),
        ("n[0-65536]", "", "more than 65,536 hosts"),
        ("n[0-999999999999999999]", "", "more than 65,536 hosts"),
        ("r[1-9999]c[1-9999]n[1-9999]", "", "more than 65,536 hosts"),
    ],
)
def test_a_bad_slurm_list_is_refused_at_once(hosts, monkeypatch, nodes, tasks, message):
    monkeypatch.setenv("SLURM_JOB_NODELIST", nodes)
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", tasks)
    started = time.process_time()
    assert message in hosts()
    assert time.process_time() - started < 0.5


def test_the_limit_is_65536_hosts(hosts, tmp_path):
    assert len(slurm.parse("n[1-65536]")) == 65_536
    (tmp_path / "hosts").write_text("".join(f"n{number}\n" for number in range(70_000)))
    assert "hosts:65537: the list has more than 65,536 hosts" in hosts(tmp_path / "hosts")


def test_what_is_no_host_file_is_refused(hosts, tmp_path):
    assert "No such file" in hosts(tmp_path / "absent")
    assert "Is a directory" in hosts(tmp_path)
    assert "over 8 MiB" in hosts("/dev/zero")
    assert "no Slurm or PBS job" in hosts()


def test_the_plain_listing_is_a_host_file_itself(tmp_path, capsys):
    (tmp_path / "hosts").write_text("a:2 user=me\r\nb port=2222\r\nc max-slots=3")
    assert main(["hosts", str(tmp_path / "hosts")]) == 0
    assert capsys.readouterr().out == "me@a slots=2\nb port=2222\nc slots=3 max_slots=3\n"


def test_the_command_needs_only_the_standard_library(tmp_path):
    (tmp_path / "hosts").write_text("a\n")
    command = [sys.executable, "-SB", "-m", "pytorch_mpi", "hosts", tmp_path / "hosts"]
    assert subprocess.check_output(command, cwd=BACKEND) == b"a\n"


@seeded
@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z0-9.-]{0,9}", fullmatch=True),
        st.tuples(st.integers(2, 9), st.sampled_from(["slots", "colon", "lines"])),
        min_size=1,
    )
)
def test_the_three_ways_to_give_a_count_agree(counts):
    spellings = {
        "slots": lambda name, count: f"{name} slots={count}\n",
        "colon": lambda name, count: f"{name}:{count}\n",
        "lines": lambda name, count: f"{name}\n" * count,
    }
    text = "".join(spellings[way](name, count) for name, (count, way) in counts.items())
    assert hostfile.parse(text, "file") == [Host(name, n) for name, (n, _) in counts.items()]


@seeded
@given(st.integers(0, 1200), st.integers(0, 30), st.integers(1, 5))
def test_a_slurm_range_is_padded_like_its_first_number(first, more, width):
    names = [f"n{str(number).zfill(width)}" for number in range(first, first + more + 1)]
    assert slurm.parse(f"n[{names[0][1:]}-{names[-1][1:]}]") == list(map(Host, names))


@seeded
@given(st.lists(st.sampled_from([*"a1-:@=[],#/* \n\r\0$²é", "slots", "user", "(x", ")"])))
def test_any_text_gives_safe_names_or_a_clear_error(pieces):
    text = "".join(pieces)
    for parse in (lambda: hostfile.parse(text, "file"), lambda: slurm.parse(text)):
        with suppress(InputError):
            for host in parse():
                assert not host.login.startswith("-")
                assert all(c.isascii() and (c.isalnum() or c in "._-:@") for c in host.login)
    with suppress(InputError):
        assert len(slurm.parse("a,b", text)) == 2
