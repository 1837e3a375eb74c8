"""The contenders, settings and cases, as the results name them."""

from typing import Any

OURS = "pytorch-mpi"
UNCOMPRESSED = "Without compression"
BUILTIN = "PyTorch's MPI"
GLOO = "Gloo"
FROM_C = "MPI from C"
IDLE = "A backend that does nothing"
PEERS = (BUILTIN, GLOO)
CONTENDERS = (OURS, *PEERS, FROM_C, UNCOMPRESSED)

ONE_MACHINE = "one-machine"
FOUR_RANKS = "four-ranks"
TCP = "tcp"
SHAPED = "tcp-1gbit"
THREE_HOSTS = "three-hosts"
FOUR_HOSTS = "four-hosts"
EIGHT_HOSTS = "eight-hosts"
TWO_HOSTS_OF_FOUR = "two-hosts-of-four"
FOUR_HOSTS_OF_TWO = "four-hosts-of-two"
RING_OF_FOUR = "ring-of-four"
RING_OF_SIX = "ring-of-six"
FOUR_LINKS = "four-links"
SETTINGS = {
    ONE_MACHINE: "Two ranks on one machine",
    FOUR_RANKS: "Four ranks on one machine",
    TCP: "Two hosts over TCP",
    SHAPED: "Two hosts over TCP at 1 Gbit/s",
    THREE_HOSTS: "Three hosts at 250 Mbit/s",
    FOUR_HOSTS: "Four hosts at 250 Mbit/s",
    EIGHT_HOSTS: "Eight hosts at 125 Mbit/s",
    TWO_HOSTS_OF_FOUR: "Two hosts of four ranks at 250 Mbit/s",
    FOUR_HOSTS_OF_TWO: "Four hosts of two ranks at 250 Mbit/s",
    RING_OF_FOUR: "A ring of four hosts at 200 Mbit/s",
    RING_OF_SIX: "A ring of six hosts at 200 Mbit/s",
    FOUR_LINKS: "Two hosts with four links of 200 Mbit/s",
}

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
DTYPES = ("float32", "float16", "bfloat16")
ALL_SIZES = tuple(4**power for power in range(1, 14))
SOME_SIZES = (4, 64 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
MODEL = "distilbert/distilgpt2"
IMAGE_MODEL = "timm/resnet18.a1_in1k"

# What passes between the programs, and what results.json holds.
Json = dict[str, Any]
