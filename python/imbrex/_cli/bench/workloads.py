"""Says what a workload is, and defines the operators of training, which are timed forward and backward."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import imbrex
from imbrex._cli.bench.timing import Step
from imbrex._runtime.matrix_units import stock_has_unit
from imbrex._torch_compat import int8_product

ATTENTION = "scaled_dot_product_attention"
QUANTIZED_BITS = {"8-bit": 8, "4-bit": 4}
INT8_TYPES = "int8", *QUANTIZED_BITS  # These run under precision="int8".
DTYPES = dict.fromkeys(("fp32", "high", *INT8_TYPES), torch.float32) | {"bf16": torch.bfloat16, "fp16": torch.float16}
AUTOCAST, ONEDNN_INT8 = "stock-autocast", "onednn-int8"
BACKENDS = {"stock-compile": "inductor", "triton": "inductor", "zentorch": "zentorch"}
_TRITON_PRODUCTS: dict[str, Any] = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[str, str], Step]  # It makes the step of one implementation, in one of the types.
    flops: float  # It is the textbook count, or 0 where memory sets the pace.
    elements: float  # It counts each element that is read or written once, and is 0 for most models.
    types: tuple[str, ...]
    quick: bool = False
    on_gpu: bool = False
    rivals: tuple[str, ...] = ("stock", "stock-compile")
    description: str = ""  # Only a model's job has one.
    is_model: bool = False
    is_inference: bool = False  # It has no backward pass.
    warm_up_steps: int = 1
    output: tuple[int, str] = (1, "steps")  # A step gets through so many of these, such as tokens.

    def bytes_moved(self, kind: str) -> float:
        """Counts a training step's operands as they are given, and the weights of inference as they are kept."""
        return self.elements * (element_bytes(kind) if self.is_inference else DTYPES[kind].itemsize)


def element_bytes(kind: str) -> float:
    """Returns the size of one weight in memory. A quantised one also has half a bit of its block's scale."""
    if kind in QUANTIZED_BITS:
        return (QUANTIZED_BITS[kind] + 0.5) / 8
    return 1 if kind == "int8" else DTYPES[kind].itemsize


def under_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.autocast("cpu", torch.bfloat16)(function)  # type: ignore[no-any-return]


def _operator_step(
    name: str, arguments: Callable[..., list[Any]], options: dict[str, Any], implementation: str, kind: str
) -> Step:
    stock = getattr(F, name, None) or getattr(torch, name)
    function = getattr(imbrex.functional, name) if implementation == "imbrex" else stock
    if implementation in BACKENDS:
        settings = _TRITON_PRODUCTS if implementation == "triton" else None
        function = torch.compile(lambda *a, **k: stock(*a, **k), backend=BACKENDS[implementation], options=settings)
    if implementation == AUTOCAST:
        function = under_autocast(function)
    args = arguments(lambda *shape: torch.randn(shape).to(DTYPES[kind]).requires_grad_())
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    upstream = torch.randn_like(function(*args, **options))
    return lambda: torch.autograd.grad(function(*args, **options), inputs, upstream)


def _linear_step(m: int, n: int, k: int, implementation: str, kind: str) -> Step:
    if implementation != ONEDNN_INT8:
        return _operator_step("linear", lambda new: [new(m, k), new(n, k), new(n)], {}, implementation, kind)
    # This rival runs the layer's three matmuls alone, on operands that are int8 already and laid out as oneDNN likes.
    new = partial(torch.randint, -127, 128, dtype=torch.int8)
    pairs = [(new((rows, inner)), new((inner, columns))) for rows, columns, inner in ((m, n, k), (m, k, n), (n, k, m))]
    assert int8_product is not None  # Without it, this rival is not entered.
    return lambda: [int8_product(a, b) for a, b in pairs]


def _types_with_unit() -> list[str]:
    """Returns the 16-bit types for which stock has a matrix unit. Without one, it can crawl."""
    return [kind for kind in ("bf16", "fp16") if stock_has_unit(DTYPES[kind])]


def products(m: int, n: int, k: int, quick: bool) -> Iterator[Workload]:
    flops, elements = 6 * m * n * k, 2 * m * n + 3 * (m + n) * k
    with_unit = _types_with_unit()
    types = ("fp32", "high", "int8", *(("bf16", "fp16") if flops < 1e9 else with_unit))
    yield Workload(f"linear {m}x{n}x{k}", partial(_linear_step, m, n, k), flops, elements, types, quick)
    if m == n == k:
        build = partial(_operator_step, "matmul", lambda new: [new(m, k), new(k, n)], {})
        yield Workload(f"matmul {m}x{n}x{k}", build, flops, elements, ("fp32", "high", *with_unit))


def attention(shape: tuple[int, int, int, int], label: str, quick: bool, **options: Any) -> Workload:
    flops = (6 if options else 12) * math.prod(shape) * shape[2]
    build = partial(_operator_step, ATTENTION, lambda new: [new(*shape) for _ in range(3)], options)
    name = f"{label} {'x'.join(map(str, shape))}"
    types = dict.fromkeys(["fp32", *["bf16"] * (not quick), *_types_with_unit()])
    return Workload(name, build, flops, 12 * math.prod(shape), tuple(types), quick)


def passes_over(rows: int, columns: int, quick: bool) -> Iterator[Workload]:
    def ids() -> Tensor:
        return torch.randint(columns, (rows,))

    cases: dict[str, tuple[int, Callable[..., list[Any]]]] = {
        "add": (3, lambda new: [new(rows, columns), new(rows, columns)]),
        "mul": (8, lambda new: [new(rows, columns), new(rows, columns)]),
        "sum": (1, lambda new: [new(rows, columns), 0]),
        "gelu": (5, lambda new: [new(rows, columns)]),
        "silu": (5, lambda new: [new(rows, columns)]),
        "dropout": (4, lambda new: [new(rows, columns), 0.1]),
        "softmax": (5, lambda new: [new(rows, columns), 1]),
        "layer_norm": (5, lambda new: [new(rows, columns), (columns,), new(columns), new(columns)]),
        "rms_norm": (5, lambda new: [new(rows, columns), (columns,), new(columns)]),
        "cross_entropy": (3, lambda new: [new(rows, columns), ids()]),
        "embedding": (2, lambda new: [ids(), new(columns, columns)]),
    }
    for name, (passes, arguments) in cases.items():
        build, is_quick = partial(_operator_step, name, arguments, {}), quick and name in ("add", "gelu", "layer_norm")
        yield Workload(f"{name} {rows}x{columns}", build, 0, passes * rows * columns, ("fp32", "bf16"), is_quick)


def _adamw_step(shapes: list[tuple[int, ...]], implementation: str, kind: str) -> Step:
    parameters = [torch.nn.Parameter(torch.randn(shape).to(DTYPES[kind])) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    is_ours = implementation == "imbrex"
    return (imbrex.optim.AdamW(parameters) if is_ours else torch.optim.AdamW(parameters, fused=True)).step


def adamw(layers: int, width: int) -> Workload:
    """Returns a workload that updates the parameters of so many Transformer layers, against stock's fused step."""
    layer: list[tuple[int, ...]] = [(width, width)] * 4 + [(4 * width, width)] * 2 + [(width,)] * 10
    elements = 7 * layers * sum(map(math.prod, layer))
    return Workload(f"adamw {layers}x{width}", partial(_adamw_step, layer * layers), 0, elements, ("fp32",))


OPERATORS = [
    *products(384, 384, 384, quick=False),
    *products(2048, 2048, 2048, quick=False),
    *products(1576, 3072, 768, quick=True),
    *products(3152, 768, 192, quick=True),
    *products(1024, 8, 768, quick=False),
    attention((8, 12, 197, 64), "attention", quick=True),
    attention((2, 12, 1024, 64), "attention-causal", quick=False, is_causal=True),
    attention((2, 12, 1024, 64), "attention-dropout", quick=False, is_causal=True, dropout_p=0.1),
    *passes_over(1024, 768, quick=False),
    *passes_over(16384, 1024, quick=True),
]
