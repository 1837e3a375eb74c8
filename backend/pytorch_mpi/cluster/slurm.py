"""Expands Slurm's compressed lists, such as node[01-03,07] and 2(x3),1.

`scontrol show hostnames` would do the first, but a container in a Slurm job often lacks it.
"""

import itertools
import re
from collections.abc import Iterator

from pytorch_mpi.cluster.host import Host, check_host_count, checked_name, checked_number
from pytorch_mpi.errors import InputError, excerpt

_EXAMPLE = "Write a list such as node[01-03,07], or unset the variable."


def parse(node_list: str, tasks_per_node: str | None = None) -> list[Host]:
    try:
        names = _expand(node_list)
    except InputError as error:
        raise InputError(f"SLURM_JOB_NODELIST: {error.cause}", error.remedy) from None
    if not tasks_per_node:
        return [Host(name) for name in names]
    try:
        return list(map(Host, names, _task_counts(tasks_per_node, len(names))))
    except InputError as error:
        raise InputError(f"SLURM_TASKS_PER_NODE: {error.cause}", error.remedy) from None


def _expand(node_list: str) -> list[str]:
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", node_list)):
        raise InputError(f"the brackets in {excerpt(node_list)} do not pair up", _EXAMPLE)
    names: list[str] = []
    for pattern in re.findall(r"(?:\[.*?\]|[^,\s])+", node_list):
        names += map(checked_name, _names(pattern))
        check_host_count(len(names))
    if not names:
        raise InputError("it lists no hosts", _EXAMPLE)
    if len(set(names)) < len(names):
        raise InputError(f"{excerpt(node_list)} lists a host twice", _EXAMPLE)
    return names


def _names(pattern: str) -> Iterator[str]:
    choices, count = [], 1
    for index, piece in enumerate(re.split(r"[\[\]]", pattern)):
        choices.append(_numbers(piece) if index % 2 else [piece])
        check_host_count(count := count * len(choices[-1]))
    return map("".join, itertools.product(*choices))


def _numbers(bracket: str) -> list[str]:
    numbers: list[str] = []
    for text in bracket.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
        if not match:
            raise InputError(f"{excerpt(text)} is not a number or a range", _EXAMPLE)
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"the range runs backwards in [{text}]", "Put the lower number first.")
        check_host_count(len(numbers) + last - first + 1)
        # Slurm pads every number to the width of the first.
        numbers += (f"{number:0{len(match[1])}}" for number in range(first, last + 1))
    return numbers


def _task_counts(text: str, hosts: int) -> list[int]:
    runs = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:\(x([0-9]{1,18})\))?", part.strip())
        if not match:
            raise InputError(f"{excerpt(part)} is not a count", "Write counts such as 2(x3),1.")
        runs.append((checked_number(match[1], "task count"), int(match[2] or 1)))
    if (counted := sum(repeats for _, repeats in runs)) != hosts:
        raise InputError(
            f"it has counts for {counted} hosts, but the list has {hosts}",
            "Give one count for each host, or unset the variable.",
        )
    return [tasks for tasks, repeats in runs for _ in range(repeats)]
