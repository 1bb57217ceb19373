"""The ranks that `imbrex run --processes` chooses for real machines. The limits that are put on them are made up."""

import configparser
from pathlib import Path

import pytest
from hypothesis import given, strategies
from imbrex_run import machine, placement
from imbrex_run.machine import numbers_in

MACHINES = configparser.ConfigParser()
MACHINES.read(Path(__file__).with_name("machines.ini"))


def read(name, root, allowed=None, files=None):
    """Writes a machine's part of /sys, and reads it back."""
    facts = MACHINES[name]
    nodes = dict(node.split(":") for node in facts["nodes"].split())
    system = {f"node/node{number}/cpulist": cpus for number, cpus in nodes.items()}
    for key, file in ("cores", "topology/thread_siblings_list"), ("caches", "cache/index3/shared_cpu_list"):
        system |= {f"cpu/cpu{cpu}/{file}": cpus for cpus in facts[key].split() for cpu in numbers_in(cpus)}
    tree = {f"sys/devices/system/{path}": text for path, text in system.items()}
    tree |= {"proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{','.join(nodes)}"}
    for path, text in (tree | (files or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return machine.read(numbers_in(allowed or facts["online"]), root)


def place(cpus, nodes, threads):
    return placement.Place(sorted(numbers_in(cpus)), sorted(numbers_in(nodes)), threads)


@pytest.mark.parametrize(
    ("name", "count", "ranks", "last"),
    [
        ("laptop", None, 1, place("0-19", "0", 14)),
        ("two_xeons", None, 2, place("8-15,24-31", "1", 8)),
        ("two_xeons", 1, 1, place("0-31", "0-1", 16)),
        ("two_xeons", 4, 4, place("12-15,28-31", "1", 4)),
        ("two_xeons", 32, 32, place("31", "1", 1)),
        ("four_xeons", None, 4, place("3,7,11,15,19,23,27,31,35,39", "3", 10)),
        ("epyc", None, 8, place("42-47,90-95", "7", 6)),
        ("epyc", 2, 2, place("24-47,72-95", "4-7", 24)),
        ("epyc", 16, 16, place("45-47,93-95", "7", 3)),
        ("arm", None, 8, place("112-127", "3", 16)),
        ("power9_with_gpus", None, 2, place("88-103", "8", 4)),
        ("sparse_nodes", None, 8, place("42-47", "73", 6)),
        ("offline_node", None, 2, place("5,7,9,11,13,15,17,19", "1", 8)),
        ("overlapping_nodes", None, 1, place("0-7", "0", 8)),
    ],
)
def test_whole_machines(name, count, ranks, last, tmp_path):
    places = placement.choose(read(name, tmp_path), count)
    assert (len(places), places[-1]) == (ranks, last)


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ("4-7", [place("4-7", "0", 4)]),
        ("0-16", [place("0-7", "0", 8), place("8-16", "0", 9)]),
        ("16-33", [place("16-31", "0", 16)]),
        ("22-41", [place("22-31", "0", 10), place("32-41", "1", 10)]),
    ],
)
def test_an_affinity(allowed, expected, tmp_path):
    assert placement.choose(read("arm", tmp_path, allowed), None) == expected


def test_a_node_whose_memory_may_not_be_used_is_not_bound_to(tmp_path):
    found = read("two_xeons", tmp_path, files={"proc/self/status": "Mems_allowed_list:\t0"})
    assert [each.nodes for each in placement.choose(found, None)] == [[0], []]


def version_2(**limits):
    folders = {"root": "", "parent": "jobs/", "own": "jobs/mine/"}
    files = {f"sys/fs/cgroup/{folders[name]}cpu.max": text for name, text in limits.items()}
    return files | {"proc/self/cgroup": "0::/jobs/mine"}


def version_1(quota):
    files = {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}
    return files | {"proc/self/cgroup": "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/"}


@pytest.mark.parametrize(
    ("files", "count", "threads"),
    [
        (version_2(own="max 100000"), None, [16] * 8),
        (version_2(own="2400000 100000"), None, [12, 12]),
        (version_2(own="6400000 100000", parent="200000 50000"), None, [4]),
        (version_2(root="50000 100000"), None, [1]),
        (version_2(root="800000 100000"), 4, [2] * 4),
        (version_1(-1), None, [16] * 8),
        (version_1(3200000), None, [16, 16]),
    ],
)
def test_a_quota(files, count, threads, tmp_path):
    assert [each.threads for each in placement.choose(read("arm", tmp_path, files=files), count)] == threads


def test_a_system_that_describes_nothing(tmp_path):
    assert placement.choose(machine.read({0, 1, 2}, tmp_path), 2) == [place("0", "", 1), place("1-2", "", 2)]


def test_more_ranks_than_cpus_are_refused(tmp_path):
    with pytest.raises(ValueError, match="may use only 20"):
        placement.choose(read("laptop", tmp_path), 21)


@pytest.mark.parametrize("name", ["laptop", "epyc", "power9_with_gpus"])
def test_ranks_keep_to_their_own_cores(name, tmp_path):
    online = sorted(numbers_in(MACHINES[name]["online"]))
    read(name, tmp_path)

    @given(strategies.sets(strategies.sampled_from(online), min_size=1), strategies.data())
    def check(allowed, data):
        found = machine.read(allowed, tmp_path)
        cores = [set(core) for node in found.nodes.values() for core in node]
        count = data.draw(strategies.none() | strategies.integers(1, len(allowed)))
        places = placement.choose(found, count)
        taken = [cpu for each in places for cpu in each.cpus]
        assert len(places) == (count or len(places))
        assert len(taken) == len(set(taken) & allowed)
        assert all(1 <= each.threads <= len(each.cpus) for each in places)
        if len(places) <= len(cores):
            assert all(sum(not core.isdisjoint(each.cpus) for each in places) <= 1 for core in cores)

    check()
