"""All that the launcher, the agents and the ranks say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")

SHARED_MEMORY = "/dev/shm"


class Record:
    """Each direct subclass can travel, with plain values and other records in its fields."""


@dataclass(frozen=True)
class Call(Record, Generic[T]):
    """Of one of the agent's functions, which returns a T."""

    name: str
    arguments: Sequence[Any]


@dataclass(frozen=True)
class Answer(Record):
    name: str
    value: Any


@dataclass(frozen=True)
class Event(Record):
    """Of a connection, an agent or a rank. Every release must understand the first two."""

    kind: Literal[
        "login", "hello", "working", "mounted", "joined", "ready", "ended", "stopped", "closed"
    ]
    # An exit status, with "hello" the agent's protocol, or with "joined" the rank.
    number: int | None = None


@dataclass(frozen=True)
class Interface(Record):
    name: str
    address: str
    subnet: str
    # In Mb/s, or 0 where the driver does not say.
    speed: int = 0
    is_wireless: bool = False
    # An active port as UCX names it, such as rocep1s0f0:1.
    roce_port: str | None = None
    # Of its device's addresses. A stock Open MPI, Gloo and UCX know only that one.
    is_first: bool = True


LOOPBACK = Interface("lo", "127.0.0.1", "127.0.0.0/8")


@dataclass(frozen=True)
class Machine(Record):
    hostname: str
    # The same for two names of one machine.
    identity: str
    interfaces: list[Interface]
    infiniband_ports: list[str]
    # The launcher's address and this machine's, if ssh has started its agent.
    ssh_addresses: list[str]
    # It is free, and becomes MASTER_PORT if rank 0 runs here.
    master_port: int
    master_addr: str | None
    is_jetson: bool
    gpus: int
    builds: dict[str, str]
    temporary_folder: str
    free_bytes: dict[str, int]
    allows_cross_memory_attach: bool
    has_folder: bool
    has_script: bool


@dataclass(frozen=True)
class Endpoint(Record):
    """An agent's port, which serves only a caller that has the key."""

    address: str
    port: int
    key: str


@dataclass(frozen=True)
class Plan(Record):
    """What rank 0 tells the other workers of a launcher such as torchrun."""

    # For each rank, the address of its machine on the job's network.
    addresses: list[str]
    transport: str
    # As in protocol.LINKS_VARIABLE.
    links: list[str]
    # The addresses of the machines with room in shared memory.
    in_memory: list[str]

    def folder(self, job: str, rank: int) -> Path:
        """It holds all of MPI's files on that rank's machine."""
        above = SHARED_MEMORY if self.addresses[rank] in self.in_memory else "/tmp"
        return Path(above, f"pytorch-mpi-{job}-{self.addresses.index(self.addresses[rank])}")


@dataclass(frozen=True, order=True)
class OwnFile(Record):
    digest: str
    kind: Literal["code", "compiled", "settings"]
    # Otherwise only a string leads to it, which may mean something else.
    is_certain: bool


@dataclass(frozen=True)
class Health(Record):
    """None stands for what the board does not tell."""

    power_mode: str | None = None
    highest_celsius: float | None = None
    throttled_seconds: float | None = None
    # Each time, a Jetson's hardware has cut the clocks.
    overcurrent_events: int | None = None
    # Of the hottest zone, now.
    celsius: float | None = None


@dataclass(frozen=True)
class Memory(Record):
    rank: int
    bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class Pool(Record):
    """A host's main memory or a GPU's, in bytes."""

    free: int
    total: int


@dataclass(frozen=True)
class Exit(Record):
    """Of a rank's program. Its wrapper may stay while the others save."""

    rank: int
    # As a shell reports it.
    status: int
    peak_bytes: int
    # The agent adds this.
    is_for_memory: bool = False


@dataclass(frozen=True)
class Output(Record):
    rank: int
    # 1 for stdout, 2 for stderr.
    stream: int
    # Each character stands for one byte.
    text: str


@dataclass(frozen=True)
class MountPoint(Record):
    """What a host has at the path of a shared folder."""

    # Why nothing can be mounted there, and the remedy.
    fault: Sequence[str] = ()
    is_the_launchers: bool = False
    # Those that are not as sync or collect left them.
    own_files: Sequence[str] = ()


@dataclass(frozen=True)
class Usage(Record):
    """Of the backend by one rank, so far. Times are in seconds."""

    rank: int
    seconds: float
    waiting: float
    transferring: float
    bytes: int
    compressed_bytes: int
    # Between machines, in bytes a second and in seconds. Both are zero on one machine.
    link_rate: float = 0
    link_delay: float = 0


@dataclass(frozen=True)
class Bucket(Record):
    """Gradients that travel together."""

    # For how long the backward pass goes on once they are ready.
    lead: float
    bytes: int
    # What `--gradients compressed` makes of them, and the time that it computes for.
    factored_bytes: int
    compressing: float


@dataclass(frozen=True)
class Step(Record):
    """A rank's median training step, of `count` so far. The next five fields are as in Usage."""

    rank: int
    count: int
    seconds: float
    waiting: float
    transferring: float
    bytes: int
    compressed_bytes: int
    # Without the wait for the gradients at the end of each backward pass, and the next field.
    computing: float
    # The time in calls outside the backward passes, such as a broadcast of buffers.
    other_calls: float
    # One for each pass whose gradients travel, or would on more boards. FSDP's are not among them.
    exchanges: Sequence[Sequence[Bucket]]
    is_compressed: bool
    # What the lossless codec leaves of exact gradients, and its bytes a second.
    lossless_share: float
    codec_rate: float
