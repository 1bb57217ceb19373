"""Reads compiled kernels with cuobjdump: their registers, their instructions, and the loops and paths among those."""

import importlib.util
import os
import re
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

TRITONS_TOOLS = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([^;]*);")
INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    text: str
    is_predicated: bool

    @property
    def opcode(self):
        return self.text.split()[0]

    @property
    def target(self):
        """The number of the instruction that it branches to, if any."""
        return int(self.text.split()[-1], 16) // INSTRUCTION_BYTES if self.opcode.startswith("BRA") else None

    @property
    def falls_through(self):
        return self.is_predicated or not re.fullmatch(r"BRA 0x\w+|EXIT", self.text.strip())


class Kernel(NamedTuple):
    name: str
    registers: int  # at its launch
    stack_bytes: int
    code: list[Instruction]

    def main_loops(self):
        """The innermost loops with a matrix instruction."""
        loops = [range(i.target, at + 1) for at, i in enumerate(self.code) if i.target is not None and i.target <= at]
        # A wait for a barrier spins at the kernel's end, and its way back is no loop.
        loops = [
            loop
            for loop in loops
            if count(self.part(loop), r"\w*MMA") and "TRYWAIT" not in self.code[loop.stop - 3].text
        ]
        return [a for a in loops if not any(a != b and a.start <= b.start and b.stop <= a.stop for b in loops)]

    def part(self, numbers):
        return [self.code[number] for number in numbers]

    def longest_path(self, start, end, avoided):
        """The most instructions between two, going forwards through none that matches `avoided`. Or none."""
        paths = {start: []}
        for at in range(start, end):
            if at not in paths or re.match(avoided, (instruction := self.code[at]).text):
                continue
            path = [*paths.pop(at), instruction]
            for following in (at + 1 if instruction.falls_through else None), instruction.target:
                if following is not None and at < following and len(path) > len(paths.get(following, [])):
                    paths[following] = path
        return paths.get(end, [])


def count(code, pattern):
    return sum(bool(re.match(pattern, instruction.text)) for instruction in code)


def _output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def _short_names(mangled):
    names = re.sub(r"imbrex::|tile::|cuda::|kernels::", "", _output("c++filt", *mangled))
    return [re.sub(r"^void run<|>\(.*", "", name).strip() for name in names.splitlines()]


def kernels(library, architecture, pattern, tools=TRITONS_TOOLS):
    """Those whose names match. To disassemble the others would take a minute."""
    settings = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}  # where it finds nvdisasm
    dump = partial(_output, tools / "cuobjdump", "-arch", architecture, library, env=settings)
    usage = {name: rest for name, *rest in re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", dump("-res-usage"))}
    names = {mangled: name for mangled, name in zip(usage, _short_names(usage), strict=True) if re.match(pattern, name)}
    found = []
    for section in dump("-sass", "-fun", ",".join(names)).split("Function : ")[1:]:
        mangled = section.split()[0]
        code = [Instruction(text, bool(predicate)) for _, predicate, text in INSTRUCTION.findall(section)]
        found.append(Kernel(names[mangled], *map(int, usage[mangled]), code))
    return found
