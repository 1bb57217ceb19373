"""Unusual but valid PyTorch behaves as it does without imbrex, at default routing."""

import copy
import gc
import inspect
import signal
import weakref

import imbrex
import pytest
import torch
import torch.nn.functional as F
from models import Formula
from reference import ATTENTION, native
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("default_routing")
WIDTH = 256


def layer():
    return nn.Linear(WIDTH, WIDTH)


def rows():
    return randn(300, WIDTH, requires_grad=True)


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="imbrex")
    return model


def both(model):
    return compiled(imbrex.optimize(model))


def assert_like_stock(build, observe, prepare=imbrex.optimize):
    torch.manual_seed(0)
    expected = observe(build())
    torch.manual_seed(0)
    torch.testing.assert_close(observe(prepare(build())), expected, rtol=2e-4, atol=2e-4)


def all_gradients(model):
    x = rows()
    model(x).sin().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


# A module stays a module.


def test_forward_is_the_classs_own_method():
    model = imbrex.optimize(layer())
    model(rows())
    assert inspect.ismethod(model.forward)
    assert model.forward.__func__ is nn.Linear.forward


@pytest.mark.parametrize("replicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_replica_runs_itself(replicate):
    replica = replicate(imbrex.optimize(layer()))
    replica._parameters = {"weight": torch.eye(WIDTH), "bias": None}
    with native("linear"):
        assert torch.equal(replica(x := rows()), x)


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"precision": "int8"}])
def test_a_model_is_freed_without_the_garbage_collector(options):
    gc.disable()
    try:
        model = imbrex.optimize(nn.Sequential(*(nn.Sequential(layer()) for _ in range(2))), **options)
        alive = [weakref.ref(module) for module in model.modules()]
        del model
        assert not any(reference() for reference in alive)
    finally:
        gc.enable()


def test_a_submodule_that_comes_later_is_covered():
    model = imbrex.optimize(nn.Sequential(layer()))
    model.append(nn.Sequential(layer()))
    with native("linear"):
        model[1][0](rows())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_stocks_fused_inference_path_is_kept():
    def observe(model):
        with torch.no_grad():
            return model.eval()(randn(2, 64, 128), src_key_padding_mask=torch.arange(64) >= torch.tensor([[64], [7]]))

    block = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    with imbrex.profile() as profile:
        assert_like_stock(lambda: nn.TransformerEncoder(block, 2), observe)
    assert "fused inference path" in str(profile)


def test_a_step_of_decoding_runs_without_the_mode():
    modes = []
    model = imbrex.optimize(Formula(lambda ids: modes.append(torch._C._len_torch_function_stack()))).eval()
    with torch.no_grad():
        for length in 1, 1, 100:  # The first step learns that the model draws no random numbers.
            model(torch.zeros(8, length, dtype=torch.long))
    assert modes == [1, 0, 1]


def test_an_interrupt_at_any_moment_leaves_no_mode_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = imbrex.optimize(nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity()))), randn(2)
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + delay * 1e-7)
                for _ in range(1000):
                    model(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            assert torch._C._len_torch_function_stack() == 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


# A recomputation draws the mask that the first run drew.


def as_function(reentrant):
    return lambda inner: lambda x: checkpoint(inner, x, use_reentrant=reentrant)


def as_module(inner):
    return Formula(lambda *args: inner(args[-1]), *[inner] * isinstance(inner, nn.Module))


def with_its_own_backward(inner):
    def run(x):
        y = inner(x)
        y.sum().backward()
        return y.detach()

    return run


NESTINGS = {"reentrant": as_function(True), "non-reentrant": as_function(False), "module": as_module}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("inner", NESTINGS)
@pytest.mark.parametrize("middle", NESTINGS)
@pytest.mark.parametrize("outer", NESTINGS)
def test_dropout_under_nested_checkpoints(outer, middle, inner, backward_inside):
    function, parts = F.dropout, []
    for name in inner, middle, outer:
        function = NESTINGS[name](function)
        parts += [function] * isinstance(function, nn.Module)
    function = with_its_own_backward(function) if backward_inside else function
    model = imbrex.optimize(Formula(lambda *args: function(args[-1]), *parts))
    x = torch.ones(300, WIDTH, requires_grad=True)
    y = model(x)
    if not backward_inside:
        y.sum().backward()
    assert torch.equal(x.grad, y)


# Operators keep stock's contract.

CALLS = {
    "linear": lambda x: F.linear(x, x[0, 0].detach().repeat(2, 1)),
    "matmul": lambda x: x @ x.mT,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "gelu": F.gelu,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "add": lambda x: x + x,
    "mul": lambda x: x * 3,
    ATTENTION: lambda x: F.scaled_dot_product_attention(x, x, x),
    f"{ATTENTION} with dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=1e-12),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.long), reduction="none"),
}
ORDERS = [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (0, 2, 3, 1)]


def in_order(order):
    return torch.empty_permuted((2, 8, 128, 128), order).normal_(std=0.3).requires_grad_()


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_results_lie_as_stocks_do(name, order):
    x = in_order(order)
    with native(name.split()[0]):
        assert imbrex.optimize(Formula(CALLS[name]))(x).stride() == CALLS[name](x).stride()


@pytest.mark.parametrize("edited", ["input", "result"])
@pytest.mark.parametrize("name", CALLS)
def test_an_edit_in_place_is_allowed_where_stock_allows_it(name, edited):
    def gradient(function):
        x = leaf * 1
        y = function(x)
        (x if edited == "input" else y).mul_(2)
        try:
            return torch.autograd.grad(y.sin().sum(), leaf)[0]
        except RuntimeError:
            return None

    leaf = in_order(ORDERS[0])
    expected, got = gradient(CALLS[name]), gradient(imbrex.optimize(Formula(CALLS[name])))
    if expected is not None:
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    else:
        assert got is None or name == "rms_norm"  # stock saves its result, and we do not


def test_a_boolean_mask_may_change_after_the_call():
    def observe(model):
        x, mask = in_order(ORDERS[0]), torch.rand(128, 128) < 0.7
        y = model(x, mask)
        mask.numpy().fill(True)
        return torch.autograd.grad(y.sin().sum(), x)

    assert_like_stock(lambda: Formula(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)), observe)


def test_a_mask_with_is_causal_is_stocks_to_judge():
    model = imbrex.optimize(Formula(lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0] > 0, 0.1, True)))
    with pytest.raises(RuntimeError, match="is_causal"):
        model(in_order(ORDERS[0]))


@pytest.mark.parametrize("prepare", [imbrex.optimize, compiled])
def test_a_gradient_that_is_none_stays_none(prepare):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dout: None)

    def observe(model):
        total, normed = model(rows())
        (total.sum() + Stop.apply(normed).sum()).backward()
        return [parameter.grad is None for parameter in model.parameters()]

    def formula(first, norm, last, x):
        total = first(x) + x
        return total, last(norm(total))

    assert_like_stock(lambda: Formula(formula, layer(), nn.LayerNorm(WIDTH), layer()), observe, prepare)


def test_a_gradients_storage_can_be_resized():
    model = imbrex.optimize(nn.Sequential(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH)))
    for _ in range(2):
        model.zero_grad()
        all_gradients(model)
    other = model[2].weight.grad.clone()
    assert model[0].weight.grad.untyped_storage().resize_(0).nbytes() == 0
    assert torch.equal(model[2].weight.grad, other)


def test_flops_are_counted():
    def observe(model):
        with FlopCounterMode(display=False) as counter:
            all_gradients(model)
        return counter.get_total_flops()

    assert_like_stock(layer, observe)


def test_products_in_someone_elses_backward_pass_are_ours():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, dout):
            x, weight = ctx.saved_tensors
            return dout @ weight, torch.zeros_like(weight).addmm_(dout.T, x)

    with imbrex.profile() as profile:
        assert_like_stock(
            lambda: Formula(lambda part, x: Product.apply(x.repeat(2, 1), part.weight), layer()), all_gradients
        )
    assert profile._efforts["matmul (backward)"].calls == 2


# Compilers.


@pytest.mark.parametrize("prepare", [compiled, both])
def test_a_graph_break(prepare):
    def formula(first, second, x):
        hidden = F.gelu(first(x))
        return second(hidden if hidden.sum().item() > 0 else -hidden)

    with native("linear"):
        assert_like_stock(lambda: Formula(formula, layer(), layer()), all_gradients, prepare)


def test_another_back_end_sees_stocks_element_wise_calls():
    graphs = []

    def backend(module, inputs):
        graphs.append(module.code)
        return module.forward

    torch.compiler.reset()
    model = imbrex.optimize(Formula(lambda part, x: F.gelu(part(x)) * x + x, layer()))
    torch.compile(model, backend=backend)(rows().repeat(8, 1))
    code = "".join(graphs)
    assert "imbrex.linear" in code
    assert code.count("ops.imbrex") == 1


def test_fused_heads_can_be_differentiated_one_by_one():
    def observe(model):
        return [torch.autograd.grad(head.sin().sum(), part.weight) for head, part in zip(model(rows()), model.parts)]  # noqa: B905

    assert_like_stock(lambda: Formula(lambda a, b, x: (a(x), b(x)), layer(), layer()), observe, compiled)


# The fused loss.


def with_head():
    def formula(head, x):
        logits = head(x)
        return logits, F.cross_entropy(logits, torch.arange(len(x)) % WIDTH)

    model = Formula(formula, layer())
    return imbrex.optimize(model, fuse_loss=model.parts[0])


@pytest.mark.parametrize(
    "ask",
    [
        lambda logits, loss: logits.retain_grad(),
        lambda logits, loss: logits.register_hook(print),
        lambda logits, loss: torch.autograd.grad(loss, logits),
    ],
)
def test_the_gradient_of_logits_that_were_never_computed_is_refused(ask):
    with pytest.raises(RuntimeError, match="fuse_loss"):
        ask(*with_head()(rows()))


def test_fuse_loss_says_once_why_it_saved_nothing():
    model = with_head()
    with pytest.warns(UserWarning, match="fuse_loss.*cos") as caught:
        [model(rows())[0].cos() for _ in range(3)]
    assert len(caught) == 1


def test_only_its_own_optimiser_outdates_the_logits():
    model = with_head()
    kept, outdated = (model(rows())[0] for _ in range(2))
    torch.optim.SGD(layer().parameters()).step()
    with pytest.warns(UserWarning, match="fuse_loss"):
        assert kept.isfinite().all()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="may have changed"):
        outdated.isfinite()


def test_a_new_output_layer_keeps_the_loss_fused():
    model = with_head()
    model.parts[0] = nn.Linear(WIDTH, 400)
    with native("linear_cross_entropy"):
        model(rows())
