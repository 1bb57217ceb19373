"""The operators against float64, forward and backward."""

from contextlib import contextmanager
from functools import partial

import imbrex
import torch
from imbrex import functional
from imbrex._gpu_self_test import cases as small
from imbrex._gpu_self_test.cases import Case
from imbrex._runtime.gpu.self_test import architecture
from imbrex._runtime.linear_precision import has_fp8
from imbrex._runtime.precision import matmul_precision

ATTENTION = "scaled_dot_product_attention"
TYPES = {"fp32": torch.float32, "high": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PADDING = torch.arange(75) < torch.tensor([75, 9])[:, None, None, None]
SPARSE = (torch.arange(200)[:, None] * 3 + torch.arange(140)) % 7 < 4

MORE_CASES = {
    "vector": [
        Case("mul", [[3, 5, 40], [40]]),
        Case("silu", [[1031]]),
        Case("sum", [[300, 24], 0]),
        Case("rms_norm", [[3, 7, 2056], (2056,), [2056]], {"eps": 1e-6}),
        Case("layer_norm", [[2, 13000], (13000,), [13000], [13000]]),
        Case("softmax", [[6, 1024], -1]),
        Case("layer_norm", [[11, 1029], (1029,), [1029], [1029]]),
        Case("cross_entropy", [[3, 30522], torch.tensor([0, 30521, 7])]),
    ],
    "gemm": [
        Case("linear", [[1100, 24], [40, 24], [40]]),
        Case("linear", [[130, 72], [136, 72]]),
        Case("matmul", [[2, 1, 3, 20, 40], [2, 1, 40, 24]]),
    ],
    "fp8": [Case("linear", [[130, 150], [140, 150]], fp8="e4m3")],
    "attention": [
        Case(ATTENTION, [[2, 2, 30, 64], [2, 1, 75, 64], [2, 1, 75, 40], PADDING], {"enable_gqa": True}),
        Case(ATTENTION, [[1, 70, 256], [1, 70, 256], [1, 70, 256]], {"is_causal": True}),
        Case(ATTENTION, [[2, 21, 7], [2, 35, 7], [2, 35, 136], [21, 35]]),
        Case(ATTENTION, [[2, 2, 30, 64], [2, 1, 75, 64], [2, 1, 75, 64], PADDING], {"enable_gqa": True}),
        Case(ATTENTION, [[1, 20, 128], [1, 270, 128], [1, 270, 128], [20, 270]]),
        Case(ATTENTION, [[3, 130, 64], [3, 270, 64], [3, 270, 64]]),
        Case(ATTENTION, [[1, 200, 128], [1, 140, 128], [1, 140, 128], SPARSE]),
    ],
}

# With enough tiles for each block of a real GPU to take several, in each of the GEMM's plans.
LARGE_CASES = {
    "gemm": [
        Case("linear", [[6000, 1096], [4104, 1096], [4104]]),
        Case("linear", [[12608, 768], [3072, 768], [3072]]),
        Case("matmul", [[300, 100, 64], [300, 64, 120]]),
    ],
    "attention": [Case(ATTENTION, [[2, 8, 1100, 128]] * 3, {"is_causal": True}), Case(ATTENTION, [[40, 600, 64]] * 3)],
}


@contextmanager
def no_fallbacks():
    with imbrex.profile() as profile:
        yield
    assert profile.native, profile
    assert not profile.fallback, profile


def agrees(case, kind, device):
    with matmul_precision("high" if kind == "high" else "highest"), no_fallbacks():
        error = small.error(case, device, TYPES[kind])
        assert error <= small.tolerance(device, TYPES[kind], case.fp8), error


def dropout_draws_one_mask_both_ways(device):
    x = torch.ones(64, 520, device=device, requires_grad=True)
    with no_fallbacks():
        y, other = functional.dropout(x, 0.25), functional.dropout(x, 0.25)
    assert abs((y == 0).float().mean().item() - 0.25) < 0.01
    assert not torch.equal(y, other)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def attention_drops_one_mask_both_ways(device):
    """With the identity for values, the result is the weights that were left."""
    query, key = torch.randn(2, 2, 64, 64, device=device, dtype=torch.float16)
    inputs = [x.requires_grad_() for x in (query, key, torch.eye(64).to(key).repeat(2, 1, 1))]
    with no_fallbacks():
        out = functional.scaled_dot_product_attention(*inputs, dropout_p=0.25)
    assert abs((out == 0).float().mean().item() - 0.25) < 0.03
    exact, dout = [x.detach().double().requires_grad_() for x in inputs], torch.randn_like(out)
    expected = ((exact[0] @ exact[1].mT / 8).softmax(-1) * (out != 0) / 0.75) @ exact[2]
    pairs = zip(
        torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, exact, dout.double()), strict=True
    )
    assert all((got - want).norm() < 4e-3 * want.norm() for got, want in pairs)


def attention_repeats_if_asked(device):
    heads = [torch.randn(2, 270, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    out = functional.scaled_dot_product_attention(*heads)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(out, heads, out.detach(), retain_graph=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


def adamw_agrees(dtype, device):
    """On more tensors than one launch takes, of which one is not flat."""
    shapes = [(9000,), (7, 5), (0,), *((size,) for size in range(1, 64))]
    ours = [*(torch.randn(shape, device=device).to(dtype) for shape in shapes), torch.randn(4, 3).to(device, dtype).t()]
    exact = [parameter.float().clone() for parameter in ours]
    optimizers = imbrex.optim.AdamW(ours, 1e-2, amsgrad=True), torch.optim.AdamW(exact, 1e-2, amsgrad=True)
    for _ in range(2):
        for narrow, wide in zip(ours, exact, strict=True):
            narrow.grad = torch.randn_like(narrow)
            wide.grad = narrow.grad.float()
        with no_fallbacks():
            optimizers[0].step()
        optimizers[1].step()
    totals = [parameter.float() + optimizers[0].state[parameter].get("compensation", 0) for parameter in ours]
    torch.testing.assert_close(totals, exact, rtol=0, atol=1e-6 if dtype == torch.float32 else 3e-4)


def cases(family, device, more=True):
    kinds = [kind for kind in TYPES if (kind != "high" or family == "gemm") and (more or kind != "fp16")]
    if architecture(device) < 80 and family != "vector":
        kinds = ["fp16"] * (family == "gemm")
    if not kinds or (family == "fp8" and not has_fp8(device)):
        return
    for number, case in enumerate(small.cases(family) + MORE_CASES[family] * more):
        yield from ((f"{case.operator} {number} {kind}", partial(agrees, case, kind, device)) for kind in kinds)
    if more and family == "vector":
        yield "dropout", partial(dropout_draws_one_mask_both_ways, device)
        yield from ((f"adamw {kind}", partial(adamw_agrees, TYPES[kind], device)) for kind in ("fp32", "bf16"))
    if more and family == "attention":
        yield "dropout", partial(attention_drops_one_mask_both_ways, device)
        yield "determinism", partial(attention_repeats_if_asked, device)
    for number, case in enumerate(LARGE_CASES.get(family, []) * (more and device.type == "cuda")):
        yield f"large {number}", partial(agrees, case, kinds[-1], device)


def few_cases(device):
    """Enough for compute-sanitizer."""
    for family in MORE_CASES:
        yield from ((f"{family} {name}", case) for name, case in cases(family, device, more=False))
