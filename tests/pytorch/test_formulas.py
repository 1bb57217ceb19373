"""Under `fuse_loss`, large element-wise calls in another library's autograd.Function are fused, and filled in time."""

import copy
import cProfile
import ctypes
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imbrex
import markupsafe
import models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imbrex._eager.formulas import deferred
from imbrex._eager.formulas.deferred import Deferred
from imbrex._ops.formula import OPERATIONS, formula_into, values_of
from reference import assert_near, gradients, native
from torch import randn
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import add_fused_lm_head

inside_a_function = partial(models.inside_a_function, fuse_loss=True)


@pytest.fixture(autouse=True, scope="module")
def _at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred, "LEAST_ELEMENTS", 1)
        patch.setattr(deferred, "FEWEST_COLUMNS", 1)
        yield


def after_a_product(body, x):
    """Gives `body` the values of `x` as the result of a product, which is where deferring starts."""

    def both(x):
        product = torch.ones(*x.shape[:-1], 1, dtype=x.dtype) @ torch.ones(1, x.shape[-1], dtype=x.dtype)
        return body(product.copy_(x))

    return inside_a_function(both, x)


def columns_of(x):
    return torch.arange(x.shape[-1])


def in_place(x):
    total = torch.zeros_like(x)
    total += x.exp()
    total -= 3
    return total.mul_(x).div_(2).neg_().masked_fill_(x > 1, 7)


def long_chain(x):
    for _ in range(40):
        x = x * 0.5 + x.tanh()
    return x


BODIES = [
    lambda x: (x - x.amax(-1, keepdim=True)).exp().neg() / 3.0,
    lambda x: (1 - x * x[..., :1]).sum(dim=-1),
    lambda x: torch.where(x > 0, x, -x.tanh()).masked_fill(x[0] > 1, -torch.inf),
    lambda x: (x * 2).masked_fill(~(columns_of(x) < x.argmax(-1, keepdim=True)), -torch.inf).amax(-1),
    lambda x: (x >= 0).float() * ((x <= 1) & (x != 0.5)) + x * (x == x[..., :1]),
    lambda x: (x / 3).exp().gather(-1, x.argsort(-1)[..., :2]),
    lambda x: (x + 1) > 0,
    lambda x: (x * 3).sum(0),
    lambda x: (x * 3).mT.exp(),
    lambda x: x.mT.exp(),
    lambda x: (x + 1).sub(x, alpha=2) - x.double(),
    lambda x: ~(x + 0).long(),
    lambda x: (x + 0) * (columns_of(x) + (1 << 30) == 1 << 30),
    in_place,
    long_chain,
]


@pytest.mark.parametrize("shape", [(5, 1100), (2, 3, 37)])
@pytest.mark.parametrize("run", [inside_a_function, after_a_product])
@pytest.mark.parametrize("body", BODIES)
def test_the_results_are_stocks(body, run, shape):
    x = randn(shape)
    got, stock = run(body, x), body(x)
    assert (type(got), got.stride()) == (torch.Tensor, stock.stride())
    assert_near(got, stock, body(x.double()))


@given(st.integers(1, 4), st.integers(1, 1100), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_a_chain_takes_one_pass_for_each_reduction_or_copy(rows, columns, dtype):
    def body(x):
        weights = (x.float() - randn(rows, 1, generator=torch.Generator().manual_seed(0))).exp()
        results = weights.amax(-1), (weights * x).sum(-1)
        return *results, x.copy_(weights * 2).clone()

    x = randn(rows, columns).to(dtype)
    with imbrex.profile() as profile:
        got = after_a_product(body, x)
    assert profile.native["formula"] == 3
    torch.testing.assert_close(got, body(x), rtol=2e-5 if dtype == torch.float32 else 8e-3, atol=1e-4)


def test_arithmetic_in_16_bits_keeps_stocks_roundings():
    def body(x):
        return (x * 3 - 1).masked_fill(x > 0, 1.0), (x.float() / 3).to(x.dtype), x.sum(-1)

    x = randn(5, 70).bfloat16()
    torch.testing.assert_close(after_a_product(body, x), body(x), rtol=0, atol=0)


def test_numbers_that_are_not_finite_give_stocks_results():
    def body(x):
        return (x * 2).amax(-1), (x * 2).exp().sum(-1), (x * 2).tanh(), (x * 2 != x).float(), (x * 2 <= 0).float()

    x = randn(4, 600)
    x[0, 3], x[1, 599], x[2, 17], x[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    torch.testing.assert_close(after_a_product(body, x), body(x), equal_nan=True)


def test_a_write_to_an_operand_does_not_change_an_earlier_result():
    def body(x):
        shift = torch.ones(5, 1)
        first = x - shift
        second = first * 2
        x.numpy()[:], shift.numpy()[:] = 0, 0
        first.view(-1).zero_()
        return first, second

    x = randn(5, 40)
    torch.testing.assert_close(after_a_product(body, x), (0 * x, (x - 1) * 2))


def by_a_thread(y):
    with ThreadPoolExecutor(4) as pool:
        return torch.stack([*pool.map(torch.cos, [y] * 4)]).mean(0)


def by_assigning(name, y):
    holder = torch.zeros(5, 40)
    setattr(holder, name, y)
    assert name == "data" or holder.grad is y
    return getattr(holder, name).cos()


def as_a_gradient(y):
    leaf = torch.zeros(5, 40, requires_grad=True)
    with torch.enable_grad():
        (leaf + 0).backward(y)
    return leaf.grad.cos()


def by_torchscript(y):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.CompilationUnit("def cosine(y):\n    return y.cos()\n").cosine(y)


def by_an_extension(y):
    """MarkupSafe's C function stands for one that reads a tensor's memory."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_float * y.numel()).from_address(y.data_ptr())
    markupsafe.escape("<")
    return torch.tensor(memory[:]).view(5, 40).cos()


@pytest.mark.parametrize(
    "cosine",
    [
        *(by_a_thread, by_torchscript, by_an_extension, as_a_gradient),
        *(partial(by_assigning, name) for name in ("data", "grad")),
        lambda y: torch.func.grad(lambda y: y.sin().sum())(y),
        lambda y: torch.func.grad(lambda z: (z * y.cos()).sum())(torch.zeros(5, 40)),
        lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)).cos(),
        lambda y: torch.tensor(y.numpy()).cos(),
        lambda y: torch.nn.Parameter(y.detach()).cos(),
        lambda y: torch.stack([y, y])[1].cos(),
        lambda y: torch.compile(torch.cos, backend="eager", fullgraph=True)(y),
        lambda y: torch.nn.functional.linear(y, torch.eye(40)).cos(),
    ],
)
def test_any_reader_gets_the_values(cosine):
    def body(x):
        y = x * 2
        assert type(y) is Deferred
        return cosine(y)

    x = randn(5, 40)
    torch.testing.assert_close(after_a_product(body, x), (x * 2).cos())


def test_what_a_function_returns_or_saves_is_plain_and_differentiable():
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            y = (x @ weight).exp()
            ctx.save_for_backward(y * 1.5, weight)
            return y

        @staticmethod
        def backward(ctx, dout):
            scaled, weight = ctx.saved_tensors
            return ((dout * scaled) @ weight.T) / 1.5, None

    x, weight = randn(5, 8, requires_grad=True), randn(8, 9) / 3
    got, stock = models.optimized_function(Exponential, fuse_loss=True)(x, weight), (x @ weight).exp()
    both = [(y, *torch.autograd.grad(y.sum(), x)) for y in (got, stock)]
    assert {type(tensor) for tensor in both[0]} == {torch.Tensor}
    torch.testing.assert_close(*both)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_computes_the_same_bits_again(use_reentrant):
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            seen.append(y.detach())
            return y

        @staticmethod
        def backward(ctx, dout):
            return dout * ctx.saved_tensors[0]

    block, head, seen = models.Formula(Exponential.apply), torch.nn.Linear(1, 1), []
    model = models.Formula(lambda block, _, x: checkpoint(block, x, use_reentrant=use_reentrant), block, head)
    imbrex.optimize(model, fuse_loss=head)(randn(5, 400, requires_grad=True)).sum().backward()
    assert len(seen) == 2
    assert torch.equal(*seen)


def test_an_operand_of_another_layout_gives_stocks_strides():
    def body(x):
        return x[..., 0].T.contiguous().T[..., None] - x

    x = randn(3, 4, 40)
    torch.testing.assert_close(after_a_product(body, x), body(x), check_stride=True)


def test_a_very_long_row_is_summed_accurately():
    x = torch.full((1, 1 << 23), 0.1)
    torch.testing.assert_close(inside_a_function(lambda x: x.sum(-1), x), x.double().sum(-1).float())


def test_a_sum_of_many_matrices_does_not_keep_them_all():
    def body(x):
        total = x * 2
        for _ in range(20):
            total += torch.ones(5, 40)
            assert getattr(total, "formula", None) is None or len(values_of(total.formula)) < 12
        return total

    x = randn(5, 40)
    torch.testing.assert_close(after_a_product(body, x), body(x))


def test_the_bits_are_the_same_when_a_profiler_prevents_deferring():
    x = randn(5, 1100)
    for body in BODIES[:4]:
        assert torch.equal(cProfile.Profile().runcall(after_a_product, body, x), after_a_product(body, x))


def halved(x):
    return x / 2


def sealed(x, sums, other):
    sums.add_(halved(x).exp().sum(-1))


def returning(x, sums, other):
    sums.add_(halved(x).exp().sum(-1))
    return halved(x) if other is None else None


def keeping(x, sums, other):
    sums.kept = halved(x)
    sums.add_(sums.kept.exp().sum(-1))


def naming_other_code(x, sums, other):
    sums.add_(copy.copy(halved(x)).exp().sum(-1))


@pytest.mark.parametrize(
    ("fold", "other", "passes"),
    [(sealed, None, 1), (sealed, print, 0), (returning, None, 0), (keeping, None, 0), (naming_other_code, None, 0)],
)
def test_without_fuse_loss_only_a_function_that_nothing_can_leave_is_fused(fold, other, passes):
    def body(x):
        fold(x @ torch.eye(40), sums := torch.zeros(5), other)
        return sums

    x = randn(5, 40)
    with imbrex.profile() as profile:
        torch.testing.assert_close(models.inside_a_function(body, x), (x.double() / 2).exp().sum(-1).float())
    assert profile.native["formula"] == passes


@pytest.mark.parametrize(("skip_padding", "fuse_loss"), [(None, True), (True, True), (None, False)])
def test_trls_loss_and_metrics_are_stocks(skip_padding, fuse_loss):
    def loss(model):
        output = model(**batch, fused_lm_head=True)
        seen.append([output[name] for name in names])
        return output.loss + output.entropy.mean()

    (stock, batch), seen = models.llama(), []
    names = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    ours = imbrex.optimize(copy.deepcopy(stock), skip_padding=skip_padding, fuse_loss=fuse_loss)
    for model in stock, ours:
        add_fused_lm_head(model, temperature=0.7, outputs=names)
    expected = gradients(stock, loss)
    for _ in range(3 if skip_padding else 1):
        with native("formula") as profile:
            torch.testing.assert_close(gradients(ours, loss), expected)
        torch.testing.assert_close(seen[-1], seen[0])
    assert bool(profile.native["skip_padding"]) == bool(skip_padding)
    assert profile.native["formula"] < 20  # Some thirty calls are not passes of their own.


@pytest.mark.parametrize("steps", [[0, 0, 1, 0], [-1, 0, 0, 0], [len(OPERATIONS), 0, 0, 0], [12, 0, 0, 0, 0, 1, 1, 1]])
def test_a_wrong_step_is_refused(steps):
    with pytest.raises(RuntimeError, match="formula: step 0 is not valid"):
        formula_into(randn(3, 4), [randn(3, 4)], steps, 4)
