"""Liger's kernels, unchanged, against their formulas in float64."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from liger_kernel.transformers import functional as liger
from paths import ROOT
from torch import randn

pytestmark = pytest.mark.usefixtures("triton_on_imbrex")

TARGET = torch.arange(37) * 5
ANGLES = torch.linspace(0, 9, 9 * 16).view(1, 9, 16).repeat(1, 1, 2)
TEACHER = torch.linspace(-2, 2, 37 * 200).view(37, 200).sin().softmax(-1)


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def rotated(*heads):
    return [x * ANGLES.cos() + torch.cat([-x[..., 16:], x[..., :16]], -1) * ANGLES.sin() for x in heads]


def jsd(student, teacher):
    mean = ((student.exp() + teacher.exp()) / 2).log()
    return sum((each.exp() * (each - mean)).sum() for each in (student, teacher)) / 2 / len(student)


def sparsemax(x):
    ordered = x.sort(-1, descending=True).values
    return (x - ((ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)).amax(-1, keepdim=True)).relu()


def neighbourhood(q, k, v):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, distance.abs() <= 3)


def multi_token(scores, weight):
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = F.pad(scores.masked_fill(is_future, -torch.inf).softmax(-1), (1, 1, 2, 0))
    return F.conv2d(weights, weight).masked_fill(is_future, 0)


X, ROW, HEAD = (37, 200), (200,), (2, 2, 20, 16)
CASES = {
    "rms_norm": ([X, ROW], lambda f, x, w: f(x, w, 1e-6), lambda x, w: rms(x) * w),
    "fused_add_rms_norm": ([X, X, ROW], lambda f, *a: f(*a, 1e-6), lambda x, r, w: (rms(x + r) * w, x + r)),
    "modulated_rms_norm": ([X, ROW, X, X], None, lambda x, w, scale, shift: rms(x) * w * (1 + scale) + shift),
    "layer_norm": ([X, ROW, ROW], lambda f, *a: f(*a, 1e-5), lambda x, *a: F.layer_norm(x, ROW, *a)),
    "group_norm": ([(3, 6, 50), (6,), (6,)], lambda f, *a: f(*a, 6, 2, 1e-5), lambda x, *a: F.group_norm(x, 2, *a)),
    "poly_norm": ([X, (3,), ()], None, lambda x, w, b: sum(w[i] * rms(x ** (3 - i)) for i in range(3)) + b),
    "swiglu": ([X, X], None, lambda a, b: F.silu(a) * b),
    "geglu": ([X, X], None, lambda a, b: F.gelu(a, approximate="tanh") * b),
    "relu_squared": ([X], None, lambda x: x.relu().square()),
    "softmax": ([X], None, lambda x: x.softmax(-1)),
    "sparsemax": ([X], None, sparsemax),
    "rope": ([(2, 4, 9, 32), (2, 2, 9, 32)], lambda f, *a: f(*a, ANGLES.cos(), ANGLES.sin()), rotated),
    "qwen2vl_mrope": (
        [(1, 4, 9, 32), (1, 2, 9, 32)],
        lambda f, *a: f(*a, ANGLES.cos().repeat(3, 1, 1, 1), ANGLES.sin().repeat(3, 1, 1, 1), [4, 6, 6]),
        rotated,
    ),
    "cross_entropy": (
        [X],
        lambda f, x: f(x, TARGET, label_smoothing=0.1, softcap=3.0),
        lambda x: F.cross_entropy((x / 3).tanh() * 3, TARGET, label_smoothing=0.1),
    ),
    "fused_linear_cross_entropy": (
        [(37, 24), (200, 24)],
        lambda f, x, w: f(x, w, TARGET),
        lambda x, w: F.cross_entropy(x @ w.T, TARGET),
    ),
    "kl_div": (
        [X],
        lambda f, x: f(x, TEACHER, reduction="batchmean"),
        lambda x: F.kl_div(x, TEACHER.double(), reduction="batchmean"),
    ),
    "fused_linear_kl_div": (
        [(37, 24), (200, 24)],
        lambda f, x, w: f(x, w, TEACHER),
        lambda x, w: F.kl_div((x @ w.T).log_softmax(-1), TEACHER.double(), reduction="batchmean"),
    ),
    "jsd": ([X], lambda f, x: f(x.log_softmax(-1), TEACHER.log()), lambda x: jsd(x.log_softmax(-1), TEACHER.log())),
    "fused_linear_jsd": (
        [(37, 24), (200, 24)],
        lambda f, x, w: f(x, w, TEACHER.log(), torch.eye(200)),
        lambda x, w: jsd((x @ w.T).log_softmax(-1), TEACHER.log()),
    ),
    "tvd": ([X], lambda f, x: f(x, TEACHER, reduction="sum"), lambda x: (x - TEACHER).abs().sum() / 2),
    "multi_token_attention": ([(2, 2, 20, 20), (2, 2, 3, 3)], lambda f, *a: f(*a, padding=1), multi_token),
    "fused_neighborhood_attention": ([HEAD] * 3, None, neighbourhood),
    "attn_res": (
        [(4, 2, 9, 64), (64,), (64,)],
        None,
        lambda v, query, gain: ((rms(v) * gain * query).sum(-1, keepdim=True).softmax(0) * v).sum(0),
    ),
    "mhc_pre": ([(2, 5, 4, 64), (2, 5, 4)], None, lambda x, h: (x * h[..., None]).sum(-2)),
    "mhc_post_res": (
        [(2, 5, 4, 64), (2, 5, 64), (2, 5, 4), (2, 5, 4, 4)],
        None,
        lambda x, out, post, mix: mix @ x + post[..., None] * out[..., None, :],
    ),
}


def outputs_and_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = function(*(x * 1 for x in inputs))  # some write in place
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    kept = [y.detach().double().clone() for y in outputs]
    total = sum((y * torch.arange(1, y.numel() + 1).view(y.shape).sin()).sum() for y in outputs)
    return *kept, *(gradient.double() for gradient in torch.autograd.grad(total, inputs))


@pytest.mark.parametrize("name", CASES)
def test_an_operator(name, triton_on_imbrex):
    (shapes, call, formula), operator = CASES[name], getattr(liger, f"liger_{name}")
    inputs = [randn(shape) for shape in shapes]
    found = outputs_and_gradients((lambda *args: call(operator, *args)) if call else operator, inputs)
    assert triton_on_imbrex.native["triton"] > 0
    expected = outputs_and_gradients(formula, [x.double() for x in inputs])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_manual_lists_the_operators_that_are_tested():
    text = (ROOT / "docs/reference/triton.md").read_text()
    assert re.findall(r"\w+", " ".join(re.findall(r"^> (.*)", text, re.M))) == sorted(CASES)


def test_a_softmax_in_bfloat16_sums_a_long_row_fully():
    x = randn(2, 16384).bfloat16()
    found = outputs_and_gradients(lambda x: liger.liger_softmax(x).sum(-1), [x])
    torch.testing.assert_close(found[0], torch.ones(2).double(), rtol=0, atol=1e-2)
    assert found[1].abs().sum(-1).max() < 1e-2  # The sum is constant, so a gradient is all error.


def test_a_patched_llama_has_stocks_loss_curve(triton_on_imbrex, monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    stock = modeling.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, **sizes))
    patched, ids = copy.deepcopy(stock), torch.randint(300, (4, 24))

    def curve(model):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(12):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            yield loss.item()

    expected = list(curve(stock))
    for name in "apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP":  # so that Liger's patches of these are undone
        monkeypatch.setattr(modeling, name, getattr(modeling, name))
    _apply_liger_kernel_to_instance(patched)
    assert list(curve(patched)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < 0.8 * expected[0]
    assert triton_on_imbrex.native["triton"] >= 12 * 10
