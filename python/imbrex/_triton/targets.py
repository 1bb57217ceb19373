"""Lists what the compiler has to know about each target."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str = "a CPU"
    header: str = "targets/triton_cpu.h"  # It defines the target's Program.
    has_caches: bool = True  # Such a target prefetches, and may read a line where it lies.
    packs_factors: bool = True  # Others widen the narrow factors of a dot to floats.
    checks_accesses: bool = False
    is_modelled: bool = False
    has_atomics: bool = True
    smallest_element: int = 1  # It cannot load or store fewer bytes.


_OTHERS = {
    "checked": Target(
        "checked", "targets/triton_checked.h", has_caches=False, packs_factors=False, checks_accesses=True
    ),
    "sim-sunway": Target(
        "Sunway",
        "targets/sunway/triton.h",
        has_caches=False,
        packs_factors=False,
        is_modelled=True,
        has_atomics=False,
        smallest_element=4,
    ),
}


def target_named(name: str) -> Target:
    return _OTHERS.get(name, Target())
