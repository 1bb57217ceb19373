"""Reads from Linux which cores and which memory this process may use."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


class Machine(NamedTuple):
    nodes: dict[int, list[tuple[int, ...]]]  # Each NUMA node has cores, and each core has its hardware threads.
    memory: frozenset[int]  # These nodes have memory that the process may use.
    quota: float = math.inf  # Its cgroup allows it the time of so many cores.


def _text(path: Path) -> str:
    """Returns what a file holds, or "". Kernels, containers and architectures each leave some of these files out."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def numbers_in(text: str) -> set[int]:
    """Reads a list such as "0-3,8"."""
    ranges = (part.strip().split("-") for part in text.split(",") if part.strip())
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _cores_by_node(root: Path, allowed: Collection[int]) -> dict[int, list[tuple[int, ...]]]:
    """Returns each node's cores. Those that share an L3 cache stand together, so that they go to the same rank."""
    system, node_of = root / "sys/devices/system", dict[int, int]()
    for node in sorted(int(folder.name.removeprefix("node")) for folder in system.glob("node/node[0-9]*")):
        node_of = dict.fromkeys(numbers_in(_text(system / f"node/node{node}/cpulist")), node) | node_of
    cores: dict[tuple[int, int, int], list[int]] = {}
    for cpu in sorted(allowed):
        cache = min(numbers_in(_text(system / f"cpu/cpu{cpu}/cache/index3/shared_cpu_list")), default=0)
        core = min(numbers_in(_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")), default=cpu)
        cores.setdefault((node_of.get(cpu, -1), cache, core), []).append(cpu)
    nodes: dict[int, list[tuple[int, ...]]] = {}
    for (node, *_), threads in sorted(cores.items()):
        nodes.setdefault(node, []).append(tuple(threads))
    return nodes


def _nodes_with_memory(root: Path) -> frozenset[int]:
    """Linux lists only the nodes that have memory, and that the cgroup's cpuset allows."""
    status = dict(line.partition(":")[::2] for line in _text(root / "proc/self/status").splitlines())
    return frozenset(numbers_in(status.get("Mems_allowed_list", "")))


def _quota(root: Path) -> float:
    """Returns the least quota of this process's cgroup and of those above it, in either version of cgroups."""
    least = math.inf
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(name.lstrip("/"))
        for folder in group, *group.parents:  # A container sees its own group at the top of the mount.
            words = " ".join(_text(mount / folder / file) for file in files).split()
            if len(words) == 2 and words[0].isdecimal():  # "max" and -1 mean no limit.
                least = min(least, int(words[0]) / int(words[1]))
    return least


def read(allowed: Collection[int], root: Path = Path("/")) -> Machine:
    """Describes the part of the machine that has the `allowed` CPUs. An affinity mask already heeds the cpuset."""
    return Machine(nodes=_cores_by_node(root, allowed), memory=_nodes_with_memory(root), quota=_quota(root))
