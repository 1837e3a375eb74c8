"""What workers accept from their launcher's store, which anyone on the network can write."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.agent import daemon, machine, monitor, probes
from pytorch_mpi.agent.files import inventory
from pytorch_mpi.cluster import protocol
from pytorch_mpi.cluster.records import Endpoint, Interface, Plan
from pytorch_mpi.mpirun import Mpirun
from pytorch_mpi.version import AGENT_PROTOCOL
from pytorch_mpi.workers import agreement, daemons
from pytorch_mpi.workers.rendezvous import MalformedError, Rendezvous

DAEMON = {
    "daemon": "prted",
    "ess_base_vpid": "1",
    "ess_base_num_procs": "2",
    "ess_base_nspace": "prterun-node1-82@0",
    "prte_hnp_uri": "prterun-node1-82@0.0;tcp://10.77.0.1:42219:24",
}
PLAN = Plan(["10.77.0.1", "10.77.0.2", "10.77.0.2"], "tcp", [], ["10.77.0.2"])
LAN = Interface("lan", "10.77.0.2", "10.77.0.0/24")
PORT = Endpoint("127.0.0.1", 1, "key")
UNSAFE = st.tuples(st.text(max_size=3), st.sampled_from(" \n\0$`'\"/|"), st.text(max_size=3))
SPOILT = st.one_of(st.none(), st.integers(), st.just("--help"), UNSAFE.map("".join))
quickly = settings(derandomize=True, deadline=None, database=None)


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)


def meeting(store, rank, size=3, seconds=20):
    return Rendezvous(store, rank, size, time.monotonic() + seconds)


@pytest.fixture(scope="module")
def mpirun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "prted").touch(0o755)
    return Mpirun(str(folder / "mpirun"), "5.0.11")


def test_a_daemon_gets_our_own_program_and_only_the_known_settings(mpirun):
    command = daemons.daemon_command(mpirun, DAEMON | {"plm_ssh_agent": "/tmp/other"}, LAN)
    assert command[0] == mpirun.path.replace("mpirun", "prted")
    words = [word for word in command[1:] if not word.startswith("--")]
    expected = {**DAEMON, "ess": "env", "prte_if_include": "lan", "oob_tcp_addresses": LAN.address}
    assert dict(zip(words[::2], words[1::2], strict=True)) | {"daemon": "prted"} == expected


@quickly
@given(st.sampled_from(list(DAEMON)), SPOILT, st.booleans())
def test_a_spoilt_setting_reaches_no_command_line(mpirun, name, value, is_appended):
    spoilt = DAEMON[name] + value if is_appended and isinstance(value, str) else value
    with pytest.raises(RuntimeError):
        daemons.daemon_command(mpirun, DAEMON | {name: spoilt}, LAN)


def test_a_plan_gives_the_workers_of_a_machine_one_folder():
    assert [str(agreement.checked_plan(PLAN, 3).folder("job", rank)) for rank in range(3)] == [
        "/tmp/pytorch-mpi-job-0",
        *["/dev/shm/pytorch-mpi-job-1"] * 2,
    ]


@quickly
@given(st.sampled_from(["addresses", "transport", "links"]), SPOILT, st.booleans())
def test_a_spoilt_plan_is_refused(name, value, in_a_list):
    with pytest.raises(MalformedError):
        agreement.checked_plan(replace(PLAN, **{name: [value] * 3 if in_a_list else value}), 3)


@pytest.mark.parametrize(
    "asked",
    [
        machine.describe("/", "etc/passwd"),
        inventory.digest(["/etc/passwd"]),
        probes.try_ports([PORT] * 1001),
        probes.try_ports([replace(PORT, address="localhost")]),
        probes.listen([""], 1),
        probes.measure(PORT, 1e9),
        monitor.watch("job", ["another"], []),
        daemon.run_daemon(["true"], {}, []),
    ],
)
def test_a_leader_answers_only_what_the_survey_asks(asked):
    assert agreement.checked_call(probes.measure(PORT, 0.05))
    with pytest.raises(MalformedError):
        agreement.checked_call(asked)


@pytest.mark.parametrize(
    "text",
    [
        "",
        json.dumps({"name": "0" * 16}),
        "@pytorch-mpi " + "[" * 100_000,
        protocol.encode([AGENT_PROTOCOL, "../x"]).decode(),
        protocol.encode([AGENT_PROTOCOL + 1, "0" * 16]).decode(),
    ],
    ids=["empty", "earlier release", "deep", "path", "later release"],
)
def test_a_foreign_message_is_named(text):
    store = Store()
    store.set("pytorch-mpi/1/job", text)
    with pytest.raises(MalformedError, match="a MASTER_PORT of its own"):
        meeting(store, 1).gather("here")


@pytest.mark.parametrize("late", range(3))
def test_the_keys_of_an_earlier_attempt_mislead_nobody(late):
    store = Store()

    def work(rank, attempt):
        time.sleep(0.05 * (rank == late))
        here = meeting(store, rank)
        greetings = here.gather(f"attempt {attempt}")
        for peer in range(1, len(greetings)):
            here.send(peer, greetings)
        return here, here.receive(0) if rank else None

    for attempt in range(2):
        with ThreadPoolExecutor(3) as pool:
            (first, _), *others = pool.map(work, range(3), [attempt] * 3)
        assert [message for _, message in others] == [[f"attempt {attempt}"] * 3] * 2
        with pytest.raises(RuntimeError), first.sharing_failures():
            raise RuntimeError("it was killed")
        with pytest.raises(RuntimeError, match=r"Rank 0, on .*: it was killed"):
            others[0][0].receive(0)
