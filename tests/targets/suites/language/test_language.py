"""The language against float64 PyTorch, on the target in use. tests/targets/test_other_targets.py runs it on each."""

import math
from functools import cache
from pathlib import Path

import imbrex
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

IS_SIMULATED = imbrex.target().startswith("sim-")
TYPES = [torch.float32] if imbrex.target() == "sim-sunway" else [torch.float32, torch.bfloat16]


@cache
def kernel(name):
    return imbrex.jit(Path(__file__).with_name("kernels.h"), name)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


FUNCTIONS = {
    "log": lambda x, _: x.log(),
    "tanh": lambda x, _: x.tanh(),
    "erf": lambda x, _: x.erf(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "rsqrt": lambda x, _: x.rsqrt(),
    "floor": lambda x, _: x.floor(),
    "sin": lambda x, _: x.sin(),
    "cos": lambda x, _: x.cos(),
    "pow": lambda x, other: x.abs() ** other,
    "clamp": lambda x, other: x.clamp(min=-1).minimum(other),
    "bfloat16": lambda x, _: x.float().bfloat16(),
    "float16": lambda x, _: x.float().half(),
    "integer": lambda x, _: x.abs().floor(),
    "conditions": lambda x, other: ((x <= other) & (x != 0)) | ~(x >= -3),
    "log1p": lambda x, _: x.log1p(),
    "expm1": lambda x, _: x.expm1(),
    "compound": lambda x, other: (x + other) * 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    edges = {"sin": [], "cos": [], "integer": [4e9, 2.0**24 + 2], "pow": [0.0]}
    special = edges.get(name, [0.0, 1e-40, 3e9, -1e30, math.inf, -math.inf, math.nan])
    x = torch.cat([torch.randn(1000) * 10 ** torch.linspace(-5, 3.3, 1000), torch.tensor([1.0, -0.5, *special])])
    other = torch.rand_like(x) + 0.5
    actual = kernel("Functions")(x, other, which=list(FUNCTIONS).index(name))
    expected = FUNCTIONS[name](x.double(), other.double()).float()
    near_zeros = 2e-7 if name in ("sin", "cos") else 1e-37
    assert_close(actual, expected, rtol=4e-6 if name == "pow" else 1e-6, atol=near_zeros, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("integer", "conditions")])
def test_derivatives(name):
    x = torch.cat([torch.randn(500) * 10 ** torch.linspace(-5, 0.7, 500), torch.tensor([0.0, 1, -0.5])])
    x = {"log": x.abs() + 1e-6, "rsqrt": x.abs() + 1e-6, "log1p": x.abs() - 0.9}.get(name, x)
    inputs = [tensor.requires_grad_() for tensor in (x, torch.rand_like(x) + 1.1)]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found = torch.autograd.grad(kernel("Functions")(*inputs, which=list(FUNCTIONS).index(name)).sum(), inputs)
    known = torch.autograd.grad(FUNCTIONS[name](*exact).sum(), exact, materialize_grads=True)
    assert_close(found, known, rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_maps_gradient_broadcasts_and_redraws(dtype):
    x, gate = torch.randn(5, 70, 9).to(dtype).transpose(1, 2), torch.randn(9, 1).to(dtype)
    x[0] = 0  # where max and abs have their kinks
    inputs, douts = [x.requires_grad_(), gate.requires_grad_()], torch.randn(2, 5, 9, 70).to(dtype)
    torch.manual_seed(1)
    found = torch.autograd.grad(kernel("NoisyGate")(x, gate, spread=3), inputs, list(douts))
    torch.manual_seed(1)
    noise = kernel("Noise")(out=[x.shape] * 2)[0].double()
    x, gate = (tensor.detach().double().requires_grad_() for tensor in inputs)
    known = torch.autograd.grad([x * gate.sigmoid() * noise * 3, F.softplus(x)], [x, gate], list(douts.double()))
    assert_close(found, [gradient.to(dtype) for gradient in known])


@pytest.mark.parametrize("dtype", TYPES)
def test_a_map_broadcasts_and_updates_in_place(dtype):
    x = torch.randn(5, 70, 9).to(dtype).transpose(1, 2)
    kernel("Decay").check(lambda rate, x: [x.mul_(rate)][:0], torch.rand(9, 1).to(dtype), x)


def test_random_numbers():
    uniform, normal = kernel("Noise")(out=[(200, 100)] * 2, seed=torch.tensor(1))
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert_close(uniform.flatten().sort().values, torch.linspace(0, 1, 20000), rtol=0, atol=0.015)
    assert_close(torch.special.ndtr(normal).flatten().sort().values, torch.linspace(0, 1, 20000), rtol=0, atol=0.015)
    assert torch.equal(kernel("Noise")(out=[(300,)] * 2, seed=torch.tensor(1))[0], uniform.flatten()[:300])
    assert not torch.equal(*(kernel("Noise")(out=[(9,)] * 2)[0] for _ in range(2)))


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 9, 64), (40, 200), (2, 1100), (2, 9001), (0, 5)])
def test_rows(shape):
    def formula(x, order):
        mixed = torch.where((torch.arange(shape[-1]) % 2 == 0) & (x > 0), x.log(), -x.tanh() / 3)
        totals = x.abs().flatten(0, -2).sum(0)
        return (2 * x).cumsum(-1), x.gather(-1, order.long()), mixed, x.argmax(-1), x.amin(-1), totals

    x = (torch.randn(shape) * 4).round() / 4  # with ties
    kernel("RowTour").check(formula, x, torch.randint(shape[-1], shape).float())


@pytest.mark.parametrize("dtype", TYPES)
def test_a_table(dtype):
    indices, table = torch.randint(9, (3, 4)), torch.randn(9, 40).to(dtype)
    assert torch.equal(kernel("Lookup")(indices, table, out=(3, 4, 40)), table[indices])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shapes", [[(3, 40), (40, 50)], [(2, 70, 33), (33, 140)], [(20, 1100), (1100, 24)]])
def test_an_epilogue(shapes, dtype):
    a, b = (torch.randn(shape).to(dtype) for shape in shapes)
    seed = torch.tensor(5)
    noise = kernel("Noise")(out=[(a @ b).shape] * 2, seed=seed)[0]
    kernel("NoisyProduct").check(lambda a, b: (noise, a @ b + 3), a, b, offset=3, seed=seed)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("causal", "masked", "size"), [(False, False, 24), (True, False, 64), (False, True, 16)])
def test_a_score_modifier(causal, masked, size, dtype):
    queries, keys = (37, 70) if IS_SIMULATED else (70, 300)
    mask = torch.rand(queries, keys) < 0.8 if masked else torch.ones(queries, keys, dtype=torch.bool)

    def formula(query, key, value):
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        distance = (torch.arange(queries)[:, None] - torch.arange(keys)).abs().sqrt()
        scores = (query @ key.mT * 0.5 / 2).tanh() * 2 + distance * 0.1 * torch.arange(4)[:, None, None]
        return scores.masked_fill(~(mask.tril() if causal else mask), -math.inf).softmax(-1) @ value

    inputs = [torch.randn(2, heads, n, size).to(dtype) for heads, n in [(4, queries), (2, keys), (2, keys)]]
    options = {"attn_mask": mask if masked else None, "is_causal": causal, "scale": 0.5, "enable_gqa": True}
    kernel("SoftCap").check(formula, *inputs, **options, cap=2)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_program(dtype):
    query, key, value = (torch.randn(length, 2, 19).to(dtype).transpose(0, 1) for length in (35, 50, 50))
    kernel("Flash").check(lambda *t: F.scaled_dot_product_attention(*t, scale=1), query, key, value, out=query.shape)
    with pytest.raises(RuntimeError, match="Flash: the heads are too wide"):
        kernel("Flash")(*torch.randn(3, 1, 4, 21), out=(1, 4, 21))


@pytest.mark.parametrize("strides", [(37, 1), (1, 5), (0, 1)])
def test_tiles(strides):
    x = torch.randn(5 * 37).as_strided((5, 37), strides)

    def formula(x):
        centred = x - x.mean(-1, keepdim=True)
        reversed_ = x.flip(-1) + torch.arange(5)[:, None] + x[1, 2]
        return torch.stack([x.cumsum(-1), reversed_, centred.sum(0) + x.argmax(-1, keepdim=True)])

    assert_close(kernel("TileTour")(x, out=(3, 5, 37)), formula(x.double()).float())
