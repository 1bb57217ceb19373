"""Second derivatives, transforms and tracing."""

import imbrex
import imbrex._padding.analysis  # which registers the fused operators, and those that pack rows
import imbrex._padding.rows
import pytest
import torch
import torch.nn.functional as F
from imbrex._ops.frozen_layers import Layer, flattened
from imbrex._ops.quantized_format import to_blocks
from paths import TUTORIALS
from reference import ATTENTION, assert_same_function
from torch import randn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

TARGET = torch.tensor([1, 0, -100, 3])
SEED = torch.tensor(3)
DROPOUT = imbrex.jit(TUTORIALS / "dropout.h")
MODIFIER = imbrex.jit(TUTORIALS / "attention.h")._key, "heads window", [2, 4]

CALLS = {
    "linear": (lambda ops, x, w, b: ops("linear")(x, w, b), [(2, 4, 5), (3, 5), (3,)]),
    "matmul": (lambda ops, a, b: ops("matmul")(a, b), [(2, 4, 5), (1, 5, 3)]),
    "add": (lambda ops, a, b: ops("add")(a, b, alpha=2), [(4, 5), (5,)]),
    "mul": (lambda ops, a, b: ops("mul")(a, b), [(4, 5), (4, 1)]),
    "sum": (lambda ops, x: ops("sum")(x, 1), [(4, 5)]),
    "layer_norm": (lambda ops, x, w, b: ops("layer_norm")(x, (5,), w, b), [(4, 5), (5,), (5,)]),
    "rms_norm": (lambda ops, x, w: ops("rms_norm")(x, (5,), w, 1e-6), [(4, 5), (5,)]),
    "silu": (lambda ops, x: ops("silu")(x), [(4, 5)]),
    "embedding": (lambda ops, w: ops("embedding")(TARGET.abs() % 4, w, 1), [(4, 5)]),
    "linear_cross_entropy": (lambda ops, x, w: ops("linear_cross_entropy")(x, w, TARGET), [(4, 5), (6, 5)]),
    "softmax": (lambda ops, x: ops("softmax")(x, dim=0), [(4, 5)]),
    "gelu": (lambda ops, x: ops("gelu")(x), [(4, 5)]),
    "gelu tanh": (lambda ops, x: ops("gelu")(x, approximate="tanh"), [(4, 5)]),
    "cross_entropy": (lambda ops, x: ops("cross_entropy")(x, TARGET, label_smoothing=0.1), [(4, 5)]),
    "attention": (lambda ops, q, k, v, bias: ops(ATTENTION)(q, k, v, bias), [(2, 4, 5)] * 3 + [(4, 4)]),
    "self-attention": (lambda ops, x: ops(ATTENTION)(x, x, x, is_causal=True), [(2, 4, 5)]),
    "grouped attention": (lambda ops, q, k: ops(ATTENTION)(q, k, k, enable_gqa=True), [(4, 3, 5), (2, 3, 5)]),
}


@pytest.fixture(params=CALLS)
def call(request):
    """Our function, stock's, and arguments for them."""
    function, shapes = CALLS[request.param]

    def stock(name):
        if name == "linear_cross_entropy":
            return lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target)
        return getattr(F, name, None) or getattr(torch, name)

    with sdpa_kernel(SDPBackend.MATH):
        yield (
            lambda *args: function(lambda name: getattr(imbrex.functional, name), *args),
            lambda *args: function(stock, *args),
            [randn(shape) for shape in shapes],
        )


def penalty(function):
    def of_arguments(*args):
        gradients = torch.autograd.grad(function(*args).sin().sum(), args, create_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    return of_arguments


def test_second_derivatives(call):
    ours, stock, args = call
    assert_same_function(penalty(ours), penalty(stock), args)


def dual_tangent(function, args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*(forward_ad.make_dual(a, a.cos()) for a in args))).tangent


def vmap_over_backward(function, args):
    args = [arg.clone().requires_grad_() for arg in args]
    result = function(*args)
    upstream = torch.stack([result.detach(), result.detach().cos()])
    return torch.vmap(lambda dy: torch.autograd.grad(result, args, dy, retain_graph=True))(upstream)


TRANSFORMS = {
    "grad": lambda f, args: torch.func.grad(lambda *a: f(*a).sin().sum())(*args),
    "vmap": lambda f, args: torch.vmap(f)(*(torch.stack([a, -a]) for a in args)),
    "jvp": lambda f, args: torch.func.jvp(f, tuple(args), tuple(args)),
    "hessian": lambda f, args: torch.func.hessian(lambda *a: f(*a).sin().sum())(*args),
    "dual": dual_tangent,
    "batched gradients": lambda f, args: torch.autograd.functional.jacobian(f, tuple(args), vectorize=True),
    "vmap over backward": vmap_over_backward,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(call, transform):
    ours, stock, args = call
    torch.testing.assert_close(transform(ours, args), transform(stock, args))


def test_tracing_with_changing_sizes(call):
    ours, stock, args = call
    torch.compiler.reset()
    with imbrex.profile() as profile:
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
        assert_same_function(lambda *a: compiled(*a) if a[0].dtype == torch.float32 else stock(*a), stock, args)
    assert profile.native
    assert not profile.fallback


def test_second_derivatives_use_the_forward_passes_dropout_masks():
    def gradient(create_graph):
        torch.manual_seed(1)
        y = imbrex.functional.scaled_dot_product_attention(x, x, imbrex.functional.dropout(x, 0.5), dropout_p=0.3)
        return torch.autograd.grad(y.square().sum(), x, create_graph=create_graph)

    x = randn(2, 2, 9, 4, requires_grad=True)
    torch.testing.assert_close(gradient(True), gradient(False), rtol=1e-4, atol=1e-4)


def test_a_saved_input_that_was_changed_is_noticed():
    x = randn(3, 4, requires_grad=True) * 1
    y = imbrex.functional.gelu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def trained(*shape):
    return randn(shape, requires_grad=True)


def transposed(*shape):
    return randn(shape).transpose(-1, -2).requires_grad_()


def rounded_input():
    with imbrex.precision("int8"):
        out = imbrex.functional.linear(randn(3, 4), trained(5, 4))
    return out.grad_fn.saved_tensors[0]


MEAN = "mean", torch.float32
ATTENTION_OPTIONS = None, 0.5, True, False, 0.1


def mxfp4_experts():
    blocks, scales = torch.randint(256, (2, 5, 1, 16)).byte(), torch.randint(122, 126, (2, 5, 1)).byte()
    return blocks, 32, torch.tensor([1, 4]).int(), scales, "mxfp4"


SAMPLES = {
    "contiguous": lambda: (transposed(3, 4),),
    "add": lambda: (transposed(3, 4), trained(3), 2.0),
    "mul": lambda: (trained(3, 4), trained(3, 1)),
    "sum": lambda: (trained(3, 4, 5), [0, 2], False),
    "matmul": lambda: (trained(2, 3, 4), transposed(1, 5, 4)),
    "matmul_into": lambda: (randn(3, 5), randn(3, 4), randn(4, 5)),
    "linear": lambda: (trained(2, 3, 4), transposed(4, 5), trained(5)),
    "patch_linear": lambda: (trained(3, 4), trained(5, 4), None),
    "linear_backward": lambda: (randn(3, 5), randn(3, 4), randn(5, 4), True, False, randn(3, 4), 4, torch.float32),
    "round_input": lambda: (randn(3, 4), randn(5, 4), rounded_input().numel(), "int8"),
    "linear_activate": lambda: (trained(3, 4), trained(5, 4), None, "silu"),
    "activated_linear": lambda: (randn(3, 4), trained(3, 4), trained(3, 4), "silu", trained(5, 4), trained(5)),
    "activated_linear_backward": lambda: (randn(3, 5), randn(3, 4), None, "gelu", randn(5, 4), [True, False]),
    "projections": lambda: (trained(3, 4), trained(5, 4), None, trained(2, 4), trained(2), trained(3, 4), None),
    "frozen_layers": lambda: (
        *(trained(3, 4), None, None, "", torch.float32),
        *flattened(
            [Layer(randn(5, 4), randn(5), trained(2, 4), trained(5, 2), 0.5, trained(3, 4)), Layer(randn(6, 4))]
        ),
    ),
    "frozen_layers_backward": lambda: (
        *(randn(3, 5), None, None, randn(3, 2), None, None, randn(3, 4), randn(3, 4), "silu", 4, torch.float32),
        *flattened([Layer(randn(5, 4), None, randn(2, 4), randn(5, 2), 0.5)]),
    ),
    "dequantize": lambda: (to_blocks(randn(5, 40), 4), 40, torch.bfloat16, None, ""),
    "nested_scales": lambda: (torch.arange(300).byte(), randn(256), randn(2), randn(())),
    "frozen_linear": lambda: (trained(3, 40), to_blocks(randn(5, 40), 4), trained(5), torch.float32, None, ""),
    "frozen_linear_backward": lambda: (randn(3, 5), to_blocks(randn(5, 40), 8), 40, torch.float32, None, ""),
    "quantized_embedding": lambda: (TARGET.abs() % 5, to_blocks(randn(5, 40), 4), 40, torch.float32, None, ""),
    "quantized_grouped_mm": lambda: (trained(4, 32), *mxfp4_experts()),
    "quantized_grouped_mm_backward": lambda: (randn(4, 5), *mxfp4_experts()),
    "gather_rows": lambda: (trained(2, 2, 3), *[torch.tensor([[0, 3]])] * 2, torch.tensor([[0, -1], [-1, 1]])),
    "nonzero_rows": lambda: (randn(2, 3, 4),),
    "depthwise_conv": lambda: (trained(2, 5, 3), trained(4, 3), trained(3), 3, 5),
    "depthwise_conv_backward": lambda: (randn(2, 5, 3), randn(2, 5, 3), 4, 3),
    "delta_rule": lambda: (*(trained(1, 3, 2, 4) for _ in range(3)), trained(1, 3, 2), trained(1, 3, 2), None),
    "delta_rule_backward": lambda: (randn(1, 3, 2, 4), None, *randn(4, 1, 3, 2, 4), *randn(2, 1, 3, 2), None),
    "activate": lambda: (transposed(3, 4), None, "gelu"),
    "activate_backward": lambda: (randn(3, 4), randn(3, 4), randn(3, 4), "gelu_tanh"),
    "dropout": lambda: (trained(3, 4), 0.5, SEED, torch.tensor([0, 2, 2])),
    "rotary": lambda: (trained(2, 3, 4), randn(3, 4), randn(3, 4), False),
    "embedding": lambda: (TARGET.abs() % 5, trained(5, 4), 0),
    "embedding_backward": lambda: (randn(4, 3), TARGET.abs() % 5, 5, -1),
    "norm": lambda: (trained(3, 4), [4], trained(4), None, 1e-5, True),
    "add_norm": lambda: (trained(3, 4), [4], trained(4), None, 1e-5, False, trained(3, 4), 0.5, SEED, None),
    "norm_backward": lambda: (
        *(randn(3, 4), None, randn(3, 4), None, 1e-5, True, randn(3), randn(3)),
        *(0.0, None, None, [True, False, False, True]),
    ),
    "linear_cross_entropy": lambda: (trained(5, 3), trained(5), trained(4, 3), TARGET, None, -100, 0.1, *MEAN, 2.0),
    "linear_cross_entropy_backward": lambda: (
        *(randn(()), randn(4, 3), [True, True, False]),
        *(randn(5, 3), None, randn(4, 3), TARGET, None, -100, 0.0, *MEAN, 0.0),
    ),
    "linear_cross_entropy_with_gradients": lambda: (*SAMPLES["linear_cross_entropy"](), [True] * 3),
    "softmax": lambda: (trained(3, 4), 0, torch.float32),
    "softmax_backward": lambda: (randn(3, 4), randn(3, 4), 1),
    "cross_entropy": lambda: (trained(4, 5), TARGET, None, -100, 0.1, *MEAN),
    "cross_entropy_backward": lambda: (randn(()), randn(4, 3), randn(4, 5), TARGET, None, -100, 0.0, *MEAN),
    "attention": lambda: (*(trained(2, 3, 4) for _ in range(3)), trained(3, 3), SEED, *ATTENTION_OPTIONS),
    "attention_with_sinks": lambda: (
        randn(2, 1, 4),
        *randn(2, 2, 3, 4),
        None,
        None,
        None,
        0.5,
        False,
        False,
        0.0,
        randn(2, 1, 1),
    ),
    "write_cache_": lambda: (randn(2, 3, 5, 4), randn(2, 3, 2, 4), 4),
    "attention_backward": lambda: (
        *(randn(2, 3, 4), randn(2, 3, 4), torch.rand(2, 2, 3), False),
        *(*randn(3, 2, 3, 4), None, SEED, *ATTENTION_OPTIONS),
    ),
    "modified_attention": lambda: (*(trained(2, 3, 4) for _ in range(3)), None, SEED, *ATTENTION_OPTIONS, *MODIFIER),
    "modified_attention_backward": lambda: (*SAMPLES["attention_backward"](), *MODIFIER),
    "flex_attention": lambda: (*SAMPLES["attention"](), "", "", []),
    "flex_attention_backward": lambda: SAMPLES["modified_attention_backward"](),
    "grouped_mm": lambda: (trained(7, 4), transposed(2, 5, 4), torch.tensor([2, 6], dtype=torch.int32)),
    "grouped_mm_backward": lambda: (randn(7, 5), *(t.detach() for t in SAMPLES["grouped_mm"]()), [True, True]),
    "orthogonalise_": lambda: (randn(2, 9, 4), [3.4, -4.8, 2.0], 5, 1e-7),
    "formula": lambda: (randn(3, 4), [randn(3, 4), randn(3, 1)], [1, 0, 1, 0], 4),
    "user_kernel": lambda: (DROPOUT._key, [randn(3, 4)], SEED, "p", [0.25], True, [], []),
    "user_kernel_backward": lambda: (DROPOUT._key, [randn(3, 4)], [randn(3, 4)], [0], SEED, "p", [0.25]),
    "user_operator": lambda: (
        imbrex.differentiable(DROPOUT, DROPOUT, lambda x, y: ())._key,
        [trained(3, 4)],
        SEED,
        "p",
        [0.25],
    ),
    "no_gradient": lambda: ("it has none", [torch.zeros(3)]),
    "adamw_": lambda: (
        *([torch.rand(5)] for _ in range(4)),
        [],
        [torch.tensor(1.0)],
        [],
        0.1,
        0.9,
        0.99,
        1e-8,
        0.1,
        False,
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(torch.ops.imbrex, name).default, SAMPLES[name]()).values()) == {"SUCCESS"}


def test_opcheck_with_a_rounded_input():
    arguments = randn(3, 5), rounded_input(), randn(5, 4), True, False, None, 4, torch.float32, "int8"
    assert set(torch.library.opcheck(torch.ops.imbrex.linear_backward.default, arguments).values()) == {"SUCCESS"}


def test_opcheck_covers_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("imbrex::")}
    assert registered == {f"imbrex::{name}" for name in SAMPLES}
