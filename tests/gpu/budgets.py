"""Holds the compiled kernels to their budgets. Each figure is a count, from the SASS or the GEMM's plan, not a timing.

python tests/gpu/budgets.py BUILD_FOLDER VOLTA_BUILD_FOLDER CUDA_12_BIN_FOLDER
"""

import operator
import re
import subprocess
import sys
from pathlib import Path

from sass import count, kernels

TOKENS = 12608  # of ViT-base on 64 images. Llama has 8,192.
SHAPES = {
    "ViT-base's 768 x 3072 layer": [(TOKENS, 3072, 768), (TOKENS, 768, 3072)],
    "ViT-base's 3072 x 768 weight gradient": [(3072, 768, TOKENS), (768, 3072, TOKENS)],
    "ViT-base's 768 x 768 weight gradient": [(768, 768, TOKENS)],
    "Llama's 4096 x 14336 layer": [(8192, 14336, 4096), (8192, 4096, 14336), (14336, 4096, 8192)],
    "Llama's 4096 x 1024 layer": [(8192, 1024, 4096), (8192, 4096, 1024), (1024, 4096, 8192)],
}
NARROW_ACCESS = r"(LDG|STG|LD|ST)(?![\w.]*\.128)\b"


def named(found, pattern):
    chosen = [kernel for kernel in found if re.match(pattern, kernel.name) and kernel.main_loops()]
    assert chosen, f"no kernel is named {pattern}"
    return chosen


def loops_of(found, pattern):
    return [kernel.part(loop) for kernel in named(found, pattern) for loop in kernel.main_loops()]


def tensor_cycles(code):
    """A warp's Tensor Core does 512 multiply-adds in a cycle, and so 16 x N x 16 in N / 2."""
    return sum(int(n) // 2 for i in code for n in re.findall(r"^HGMMA\.64x(\d+)x16", i.text))


def ceiling(loop):
    """In per cent of the peak. A scheduler issues one instruction in a cycle, and an exponential in eight.

    Every instruction of the loop counts, also those that most steps branch over.
    """
    return 100 * tensor_cycles(loop) // max(tensor_cycles(loop), len(loop), 8 * count(loop, "MUFU"))


def overlapped_exponentials(loop):
    """In per cent: those between the first two waits for products."""
    first, second, *_ = (at for at, i in enumerate(loop) if i.opcode.startswith("WARPGROUP.DEPBAR"))
    return 100 * count(loop[first:second], "MUFU.EX2") // count(loop, "MUFU.EX2")


def bias_epilogue(kernel):
    """The longest way from the last product to the last store of a bf16 tile with a bias, and the bias's loads."""
    start = max(at for at, i in enumerate(kernel.code) if i.opcode.startswith("WARPGROUP.DEPBAR"))
    stores = [at for at, i in enumerate(kernel.code) if i.opcode == "UTMACMDFLUSH"]
    paths = [kernel.longest_path(start, end, r"F2FP\.F16|STS\b") for end in stores]
    loads = [at for at, i in enumerate(kernel.code[:start]) if i.opcode.startswith("LDG")]
    return (
        max(len(path) for path in paths if count(path, "STSM") == 16 and count(path, "SHFL")) + loads[-1] - loads[0] + 1
    )


def attention(found):
    for name, way, products in (
        ("HopperAttentionKernel", "forward", 1024),
        ("HopperAttentionBackwardKernel", "backward", 1280),
    ):
        for size, least, least_masked in (128, 100, 60), (64, 70, 30):
            plain, masked = (loops_of(found, rf"{name}<\w+<\w+, {size}u, {flag}") for flag in ("true", "false"))
            title = f"attention {way}, head {size}"
            cycles = products * size // 128 if way == "forward" else products
            yield f"{title}: Tensor Core cycles in a step", max(map(tensor_cycles, plain)), "==", cycles
            yield f"{title}: instructions in a step", max(map(len, plain)), "<=", cycles * 100 // least
            yield f"{title}: ceiling, %", min(map(ceiling, plain)), ">=", least
            yield f"{title}: with a mask and dropout, %", min(map(ceiling, masked)), ">=", least_masked
            yield f"{title}: exponentials beside a product, %", min(map(overlapped_exponentials, plain)), "==", 100
            yield (
                f"{title}: narrow accesses in a step",
                sum(count(loop, NARROW_ACCESS) for loop in plain + masked),
                "==",
                0,
            )


def hopper_gemm(found):
    for columns in 256, 128:
        (kernel,), title = named(found, f"HopperGemmKernel<HalfProduct<{columns}u"), f"GEMM, {columns} columns"
        yield f"{title}: instructions in a step", max(map(len, kernel.main_loops())), "<=", 90
        yield f"{title}: instructions in the bias epilogue", bias_epilogue(kernel), "<=", 699
        yield f"{title}: multicast loads", count(kernel.code, r"UTMALDG[\w.]*MULTICAST"), ">=", 1


def registers(found):
    specialised = named(found, "Hopper")
    yield "Hopper's kernels: registers at launch", min(kernel.registers for kernel in specialised), "==", 168
    yield "Hopper's kernels: setmaxnreg", min(count(kernel.code, "USETMAXREG") for kernel in specialised), "==", 2
    yield "Hopper's kernels: bytes of stack", max(kernel.stack_bytes for kernel in specialised), "==", 0
    yield "Hopper's kernels: local accesses", sum(count(kernel.code, "LDL|STL") for kernel in specialised), "==", 0


def widths(found):
    for name in "MapKernel", "MapListKernel", "RowsKernel<.*RaggedWalk", "RowsKernel<.*RowWalk<8":
        wide = [count(kernel.code, r"LDG?\.E\.128") for kernel in found if re.match(name, kernel.name)]
        yield f"{name.replace('<.*', ', ')}: the fewest 16-byte loads", min(wide), ">=", 1


def older_gemm(library, architecture, atom, most, *tools):
    loops = loops_of(kernels(library, architecture, f"GemmKernel<{atom}", *tools), "")
    yield f"GEMM on {architecture}: instructions in the main loop", max(map(len, loops)), "<=", most
    yield f"GEMM on {architecture}: local accesses there", sum(count(loop, "LDL|STL") for loop in loops), "==", 0


def multiprocessors(program):
    for name, shapes in SHAPES.items():
        sizes = " ".join(str(size) for shape in shapes for size in shape)
        shares = subprocess.run([program], input=sizes, capture_output=True, text=True, check=True).stdout.split()
        yield f"{name}: busy multiprocessors, %", int(100 * min(map(float, shares))), ">=", 90


def main():
    build, volta_build, volta_tools = map(Path, sys.argv[1:])
    library = build / "lib/imbrex-cuda.so"
    hopper = kernels(
        library,
        "sm_90a",
        "HopperGemmKernel<Half|HopperAttention.*BFloat16|(Map|MapList|Rows)Kernel<(AdamW|Softmax|CrossEntropy)<",
    )
    rows = [row for budgets in (attention, hopper_gemm, registers, widths) for row in budgets(hopper)]
    rows += [*older_gemm(library, "sm_80", "HalfAtom<BFloat16", 700), *older_gemm(library, "sm_75", "TuringAtom", 1500)]
    rows += older_gemm(volta_build / "lib/imbrex-cuda.so", "sm_70", "VoltaAtom", 260, volta_tools)
    rows += multiprocessors(build / "tests/gpu/occupancy")
    holds = [{"==": operator.eq, "<=": operator.le, ">=": operator.ge}[how](a, b) for _, a, how, b in rows]
    for (name, found, how, budget), is_held in zip(rows, holds, strict=True):
        print(f"{name:68}{found:6} {how} {budget}{'' if is_held else '   BROKEN'}")
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
