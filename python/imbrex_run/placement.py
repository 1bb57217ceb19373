"""Chooses how many ranks a machine gets, and the cores and the memory of each."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from imbrex_run.machine import Machine

_MOST_CORES = 16  # A node with more is divided, which leaves at least 8 in each group.

_Item = TypeVar("_Item")
_Group = list[tuple[int, tuple[int, ...]]]  # It holds a rank's cores, each with its node.


class Place(NamedTuple):
    cpus: list[int]
    nodes: list[int]  # The rank takes its memory from these. If there are none, Linux chooses the nearest.
    threads: int


def _divide(items: Sequence[_Item], count: int) -> list[list[_Item]]:
    return [[*items[len(items) * part // count : len(items) * (part + 1) // count]] for part in range(count)]


def _best_groups(nodes: list[_Group], quota: float) -> list[_Group]:
    groups = [group for node in nodes for group in _divide(node, math.ceil(len(node) / _MOST_CORES))]
    # Every rank waits for the slowest, so a node of which the process may use only a few cores can be a loss.
    least = max(sorted(set(map(len, groups))), key=lambda size: size * sum(len(group) >= size for group in groups))
    groups = [group for group in groups if len(group) >= least]
    return groups[: math.ceil(min(len(groups), quota / least))]


def _groups_for(nodes: list[_Group], count: int) -> list[_Group]:
    if count < len(nodes):
        return [[core for node in some for core in node] for some in _divide(nodes, count)]
    ranks = Counter[int]()
    for _ in range(count):  # The next rank goes to the node that then has the most cores for each.
        ranks[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (ranks[node] + 1))] += 1
    return [group for number, node in enumerate(nodes) for group in _divide(node, ranks[number])]


def choose(machine: Machine, count: int | None) -> list[Place]:
    """Returns the places of `count` ranks. Without a count, each node or group of 8 to 16 cores gets one."""
    nodes = [[(number, core) for core in cores] for number, cores in machine.nodes.items()]
    if count is not None and count > sum(map(len, nodes)):  # Only then do ranks share a core's hardware threads.
        nodes = [[(number, (cpu,)) for number, core in node for cpu in core] for node in nodes]
        if count > (cpus := sum(map(len, nodes))):
            raise ValueError(f"--processes {count} needs a CPU for each rank, but this process may use only {cpus}")
    groups = _best_groups(nodes, machine.quota) if count is None else _groups_for(nodes, count)
    return [
        Place(
            cpus=sorted(cpu for _, core in group for cpu in core),
            nodes=sorted({node for node, _ in group} & machine.memory),
            threads=max(1, int(min(len(group), machine.quota / len(groups)))),
        )
        for group in groups
    ]
