"""The operators on a GPU, or on CPU tensors under a simulator. It needs only PyTorch, and prints a JSON report."""

import argparse
import copy
import json
import os
import sys
import traceback
from contextlib import contextmanager
from functools import partial, reduce

import imbrex
import torch
from imbrex import functional
from imbrex._runtime import self_test_cases as cases
from imbrex._runtime.precision import matmul_precision
from imbrex._runtime.self_test import architecture, has_fp8
from imbrex._runtime.self_test_cases import Case
from torch import nn

ATTENTION = "scaled_dot_product_attention"
TYPES = {"fp32": torch.float32, "high": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PADDING = torch.arange(75) < torch.tensor([75, 9])[:, None, None, None]

MORE_CASES = {
    "vector": [
        Case("mul", [[3, 5, 40], [40]]),
        Case("silu", [[1031]]),
        Case("sum", [[300, 24], 0]),
        Case("rms_norm", [[3, 7, 2056], (2056,), [2056]], {"eps": 1e-6}),
        Case("layer_norm", [[2, 13000], (13000,), [13000], [13000]]),
        Case("softmax", [[6, 1024], -1]),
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
    ],
}


@contextmanager
def no_fallbacks():
    with imbrex.profile() as profile:
        yield
    assert profile.native, profile
    assert not profile.fallback, profile


def agrees(case, kind, device):
    with matmul_precision("high" if kind == "high" else "highest"), no_fallbacks():
        error = cases.error(case, device, TYPES[kind])
        assert error <= cases.tolerance(device, TYPES[kind], case.fp8), error


def large_products_agree(device):
    """Enough tiles for each block of a real GPU to take several."""
    agrees(Case("linear", [[6000, 1096], [4104, 1096], [4104]]), "bf16", device)
    agrees(Case(ATTENTION, [[2, 8, 1100, 128]] * 3, {"is_causal": True}), "bf16", device)


def dropout_draws_one_mask_both_ways(device):
    x = torch.ones(64, 520, device=device, requires_grad=True)
    with no_fallbacks():
        y, other = functional.dropout(x, 0.25), functional.dropout(x, 0.25)
    assert abs((y == 0).float().mean().item() - 0.25) < 0.01
    assert not torch.equal(y, other)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def compile_forward(model):
    layers = list(model)
    model.forward = torch.compile(lambda x: reduce(lambda y, layer: layer(y), layers, x), backend="imbrex")


def a_model_trains_as_stock_does(prepare, device):
    layers = (
        nn.Embedding(50, 64),
        nn.Linear(64, 128),
        nn.GELU(),
        nn.Linear(128, 64),
        nn.LayerNorm(64),
        nn.Linear(64, 50),
    )
    stock, ids = nn.Sequential(*layers).to(device), torch.randint(50, (70,), device=device)
    ours = copy.deepcopy(stock)
    prepare(ours)

    def losses(model, adamw):
        optimizer = adamw(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids), ids)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with no_fallbacks():
        curve = list(losses(ours, imbrex.optim.AdamW))
    torch.testing.assert_close(curve, list(losses(stock, torch.optim.AdamW)), rtol=1e-4, atol=0)


def _step(x, weight, ids, p):
    hidden = functional.layer_norm(x + functional.embedding(ids, weight), x.shape[-1:])
    hidden = functional.dropout(functional.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=p), p)
    return torch.autograd.grad(functional.linear_cross_entropy(hidden, weight, ids), weight)[0]


def _step_inputs(device):
    weight = torch.randn(50, 64, device=device, requires_grad=True)
    return torch.randn(70, 64, device=device), weight, torch.randint(50, (70,), device=device)


def results_repeat(device):
    inputs = _step_inputs(device)
    with no_fallbacks():
        assert torch.equal(_step(*inputs, 0), _step(*inputs, 0))


def it_follows_the_stream_and_never_waits(device):
    x, weight, ids = _step_inputs(device)
    expected, late, stream = _step(x, weight, ids, 0), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        got = _step(late.copy_(x), weight.detach().requires_grad_(), ids, 0)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(got, expected)


def a_cuda_graph_draws_new_masks(device):
    x, weight, ids = _step_inputs(device)
    expected, graph = _step(2 * x, weight, ids, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, dropped = (_step(x, weight.detach().requires_grad_(), ids, p) for p in (0, 0.5))
    x *= 2
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert torch.equal(plain, expected)
    assert not torch.equal(first, dropped)


def checks(device, few):
    has_all = architecture(device) >= 80
    for family, more in MORE_CASES.items():
        kinds = [kind for kind in TYPES if (kind != "high" or family == "gemm") and not (few and kind == "fp16")]
        if family == "fp8" and not has_fp8(device):
            continue
        if not has_all and family != "vector":
            kinds = ["fp16"] * (family == "gemm")
        for number, case in enumerate(cases.cases(family) + ([] if few else more)):
            yield from ((f"{case.operator} {number} {kind}", partial(agrees, case, kind)) for kind in kinds)
    yield "dropout", dropout_draws_one_mask_both_ways
    if has_all and not few:
        yield "optimize", partial(a_model_trains_as_stock_does, imbrex.optimize)
        yield "compile", partial(a_model_trains_as_stock_does, compile_forward)
        yield "repeats", results_repeat
        if device.type == "cuda":
            yield "large", large_products_agree
            yield "stream", it_follows_the_stream_and_never_waits
            yield "graph", a_cuda_graph_draws_new_masks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--few", action="store_true", help="enough for compute-sanitizer")
    args = parser.parse_args()
    os.environ["IMBREX_FORCE"] = "1"
    if isinstance(reason := architecture(args.device), str):
        sys.exit(reason)
    report = {}
    for name, check in checks(args.device, args.few):
        torch.manual_seed(0)
        try:
            check(args.device)
            report[name] = "passed"
        except (AssertionError, RuntimeError):
            report[name] = traceback.format_exc(limit=-2)
    print(json.dumps(report, indent=2))
    sys.exit(any(outcome != "passed" for outcome in report.values()))


if __name__ == "__main__":
    main()
