"""Writes a random Triton kernel for a seed, and runs it. As a program, it saves what several seeds give.

Conditions depend on integers alone, and floats stay bounded, so that rounding never changes a result by much.
"""

import importlib.util
import random
import sys
from pathlib import Path

import torch

SIDE = 40  # of the tensors, which is more than a block's and no power of two

FLOATS = [
    "{f} + {f}",
    "{f} * {f} * 0.25 - {f}",
    "-{f} / (tl.abs({f}) + 1)",
    "tl.exp(-tl.abs({f}))",
    "tl.log(tl.abs({f}) + 1.5) * tl.sigmoid({f})",
    "tl.erf({f}) + tl.sin({f}) - tl.exp2(tl.cos({f}))",
    "tl.sqrt({f} * {f} * 0 + 2) * tl.maximum({f}, {f})",
    "tl.where({test}, {f}, {f})",
    "tl.clamp({f}, -0.5, 1.0) + ({i} % 7).to(tl.float32)",
    "{f} - tl.{fold}({f}, {axis}, keep_dims=True) / 16",
    "{f} + tl.{fold}({f}) / 256",
    "tl.cumsum({f}, {axis}, reverse={flag}) / 8",
    "tl.reshape(tl.trans({f}), (R, C))",
    "tl.trans(tl.reshape({f}, (C, R)))",
    "tl.reshape(tl.permute(tl.reshape({f}, (R, 2, C // 2)), (1, 0, 2)), (R, C))",
    "tl.join(tl.split({f}.reshape(R, C // 2, 2))[1], tl.max({f}.reshape(R, 2, C // 2), 1)).reshape(R, C)",
    "tl.flip({f}, {axis})",
    "tl.gather({f}, {i} & (C - 1), 1)",
    "tl.dot(tl.dot({f}, tl.trans({f}), input_precision='ieee') / 64, {f}, {f}, input_precision='ieee') / 4",
    "tl.load(x + {address}, {mask}, {other})",
    "tl.load(x + {address}, {mask}, {other})",
    "tl.load(inout + {place}, {mask}, 0.5)",
]
INTEGERS = [
    "{i} * 1664525 + {i}",
    "{i} ^ ({i} >> 3)",
    "{i} // (({i} & 15) + 1) - {i} % 5",
    "({i}.to(tl.int8) * {i}.to(tl.int8)).to(tl.int32)",
    "({i}.to(tl.uint32) // 3).to(tl.int32) << ({i} & 7)",
    "({i}.to(tl.int64) * {i} >> 20).to(tl.int32)",
    "tl.where({test}, {i}, rows - columns)",
    "{i} + tl.{fold}({i} & 1023, {axis}, keep_dims=True)",
    "{i} + tl.argmax({i}, {axis}, keep_dims=True)",
    "tl.cumsum({i} & 255, {axis})",
    "{i} + 3",
    "tl.load(k + {address}, {mask}, -1)",
]
TESTS = ["{i} > {i}", "({i} & 1) == 0", "rows >= columns", "({i} < 0) | (columns < m)"]
PLACES = ["rows * side + columns", "columns * side + rows", "(rows + 1) * side + columns + 3"]
PLACES += ["rows * side + (side - 1 - columns)", "rows + columns * side + 1", "columns + rows * C"]
ADDRESSES = [*PLACES, "(rows % m) * side + (columns + 5) % n", "({i} & 1023)", "rows * 0 + columns * 2"]
ADDRESSES += ["rows * side + columns // 2", "tl.max({i} & 31, 1, keep_dims=True) * side + columns"]
MASKS = ["(rows < m) & (columns < n)", "columns <= rows", "(columns > 2) & (n - columns >= rows)", "{test}"]
MASKS += ["(rows + columns < n) & ({test})", "2 * columns < n", "rows.to(tl.int64) + 3 > columns", "rows < 0"]


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.choices = {
            "f": ["f0", "f1", "f2"],
            "i": ["i0", "i1"],
            "test": TESTS,
            "place": PLACES,
            "address": ADDRESSES,
            "mask": MASKS,
            "other": ["0.0", "-1.5", "{f}"],
            "fold": ["sum", "max", "min"],
            "axis": ["0", "1"],
            "flag": ["False", "True"],
        }

    def fill(self, text):
        while "{" in text:
            before, _, rest = text.partition("{")
            kind, _, after = rest.partition("}")
            text = before + self.random.choice(self.choices[kind]) + after
        return text

    def line(self, depth, text):
        self.lines.append("    " * depth + self.fill(text))

    def statements(self, depth, count):
        for _ in range(count):
            kind = self.random.random()
            if kind < 0.5:
                self.line(depth, f"{{f}} = tl.clamp({self.random.choice(FLOATS)}, -4.0, 4.0)")
            elif kind < 0.65:
                self.line(depth, f"{{i}} = {self.random.choice(INTEGERS)}")
            elif kind < 0.72:
                self.line(depth, self.random.choice(["f0, f1 = f1, f0", "f2, f0, f1 = f0, f1, f2", "i0, i1 = i1, i0"]))
            elif kind < 0.79:
                self.line(depth, "tl.store(inout + {place} + tl.zeros((R, C), tl.int32), {f}, {mask})")
                self.line(depth, "tl.debug_barrier()")
            elif kind < 0.85:
                self.line(depth, "{f} += tl.load(moving, columns < n, 0.0)")
                self.line(depth, self.random.choice(["moving += 1", "moving += m", "moving += i0 & 1"]))
            elif depth < 3:
                self.compound(depth)
        self.line(depth, "pass")

    def compound(self, depth):
        kind = self.random.choice(["for", "for", "while", "if"])
        if kind == "while":
            self.line(depth, f"left{len(self.lines)} = m % 3 + 1")
            name = f"left{len(self.lines) - 1}"
            self.line(depth, f"while {name} > 0:")
            self.line(depth + 1, f"{name} -= 1")
        else:
            self.line(depth, "if tl.sum({i} & 1) % 2 == 0:" if kind == "if" else "for _ in range(n % 4):")
        self.statements(depth + 1, 4)
        if kind == "if":
            self.line(depth, "else:")
            self.statements(depth + 1, 2)


def source_of(seed):
    writer = Writer(seed)
    writer.statements(1, 14)
    start = f"""import triton
import triton.language as tl

@triton.jit
def kernel(x, k, inout, floats, integers, m, n, side):
    R: tl.constexpr = {writer.random.choice([2, 8, 16, 32])}
    C: tl.constexpr = {writer.random.choice([4, 16, 32])}
    rows, columns = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    at = rows * C + columns
    f0, f1, f2 = tl.load(x + at), tl.load(x + at + 100), tl.load(x + at + 200)
    i0, i1 = tl.load(k + at), rows * 3 + columns
    moving = x + at
"""
    ends = [f"tl.store(floats + {i * 1024} + at, f{i})" for i in range(3)]
    ends += [f"tl.store(integers + {i * 1024} + at, i{i})" for i in range(2)]
    return start + "\n".join([*writer.lines, *(f"    {end}" for end in ends)]) + "\n"


def results_of(seed, folder):
    path = Path(folder) / f"kernel_{seed}.py"
    path.write_text(source_of(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    torch.manual_seed(seed)
    x, k = torch.randn(4 * SIDE * SIDE), torch.randint(-(2**31), 2**31, (SIDE * SIDE,), dtype=torch.int32)
    results = torch.randn(SIDE * SIDE), torch.zeros(3 * 1024), torch.zeros(2 * 1024, dtype=torch.int32)
    module.kernel[(1,)](x, k, *results, *torch.randint(2, 30, (2,)).tolist(), SIDE)
    return results


if __name__ == "__main__":
    folder, *seeds = sys.argv[1:]
    torch.save({int(seed): results_of(int(seed), folder) for seed in seeds}, Path(folder) / "results.pt")
