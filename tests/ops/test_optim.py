from types import SimpleNamespace

import imbrex
import pytest
import torch
from imbrex import _torch_compat as compat
from reference import native
from torch import nn, randn


def train(*optimizer_types, dtypes=(torch.float32,) * 4, **options):
    """Each optimiser takes over the state of the one before."""
    torch.manual_seed(0)
    values = randn(70, 700), randn(9, 5).T, randn(8, 6)[:, ::2], randn(())
    parameters, state = [nn.Parameter(value.to(dtype)) for value, dtype in zip(values, dtypes, strict=True)], None
    for optimizer_type in optimizer_types:
        optimizer = optimizer_type(
            [{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0.3}], **options
        )
        if state:
            optimizer.load_state_dict(state)
        for step in range(4):
            for index, parameter in enumerate(parameters):
                parameter.grad = None if index == step else randn(parameter.shape, dtype=parameter.dtype)
            optimizer.step()
        state = optimizer.state_dict()
    return parameters, state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True},
        {"maximize": True},
        {"fused": True},
        {"foreach": True},
        {"lr": torch.tensor(0.1)},
        {"betas": (0.0, 0.5)},
    ],
    ids=str,
)
def test_it_steps_as_stock_does_and_shares_its_state(options):
    stock, ours = torch.optim.AdamW, imbrex.optim.AdamW
    options = {"lr": 0.05} | options
    with native("adamw"):
        parameters, state = train(ours, stock, ours, **options)
    expected_parameters, expected_state = train(stock, stock, stock, **options)
    if not options.get("fused"):  # stock's fused step misreads a gradient that lies otherwise than its parameter
        torch.testing.assert_close((parameters, state["state"]), (expected_parameters, expected_state["state"]))
    torch.testing.assert_close(parameters[0], expected_parameters[0])
    assert state["param_groups"] == expected_state["param_groups"]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_step_for_many_parameters_has_the_bits_of_a_step_for_each(dtype):
    """The first parameter is listed twice, and the last is a view of it."""

    def trained(are_apart):
        torch.manual_seed(0)
        torch.set_num_threads(3)
        parameters = [nn.Parameter(randn(size).to(dtype)) for size in (50_001, 1, 17, 8192, *range(900, 940))]
        parameters += [parameters[0], nn.Parameter(parameters[0].detach()[100:30_000])]
        optimizer = imbrex.optim.AdamW(parameters, lr=0.1)
        optimizer.param_groups = [
            optimizer.param_groups[0] | {"params": group}
            for group in ([[parameter] for parameter in parameters] if are_apart else [parameters])
        ]
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        assert optimizer.state[parameters[0]]["step"] == 6
        return parameters, [optimizer.state[parameter] for parameter in parameters]

    torch.testing.assert_close(trained(are_apart=False), trained(are_apart=True), rtol=0, atol=0)


def test_other_types_go_to_stock():
    dtypes = torch.float32, torch.float64, torch.complex64, torch.float32
    with imbrex.profile() as profile:
        got, _ = train(imbrex.optim.AdamW, dtypes=dtypes, amsgrad=True)
    torch.testing.assert_close(got, train(torch.optim.AdamW, dtypes=dtypes, amsgrad=True)[0])
    assert profile.native["adamw"]
    assert profile.fallback["adamw"]


def test_closures_hooks_and_schedulers():
    parameter, hooks = nn.Parameter(torch.ones(3)), []
    optimizer = imbrex.optim.AdamW([parameter], lr=0.5, weight_decay=0)
    optimizer.register_step_post_hook(lambda *_: hooks.append(1))
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)

    def closure():
        (loss := parameter.sum()).backward()
        return loss

    assert optimizer.step(closure) == 3
    assert hooks == [1]
    torch.testing.assert_close(parameter.data, torch.full((3,), 0.75))


def test_a_graph_from_before_a_step_is_refused():
    parameter = nn.Parameter(randn(3))
    parameter.grad, loss = randn(3), parameter.square().sum()
    imbrex.optim.AdamW([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_of_another_shape_is_named():
    parameter = nn.Parameter(randn(3))
    parameter.grad, optimizer = randn(3), imbrex.optim.AdamW([parameter])
    optimizer.step()
    optimizer.state[parameter]["exp_avg"] = randn(2)
    with pytest.raises(RuntimeError, match=r"exp_avg must have shape \[3\]"):
        optimizer.step()


def test_a_step_is_refused_while_a_graph_is_captured(monkeypatch):
    """A replay would repeat the captured step's bias correction. The accelerator here is a mock."""
    parameter = nn.Parameter(torch.ones(3))
    parameter.grad, optimizer = randn(3), imbrex.optim.AdamW([parameter])
    stream = SimpleNamespace(is_capturing=lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    for name in "is_available", "is_current_stream_capturing":  # PyTorch 2.11 asks these.
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(RuntimeError, match="graph capture of step"):
        optimizer.step(lambda: pytest.fail("the closure ran"))
    assert (parameter == 1).all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("AdamW", name) for name in ("check_graph_capture", "adamw_operands")]
    + [("Muon", name) for name in ("muon_operands", "stock_muon", "muon_rate")],
)
def test_stock_takes_the_step_if_a_private_name_is_missing(kind, name, monkeypatch):
    def step(optimizers):
        parameter, hooks = nn.Parameter(start.clone()), []
        optimizer = getattr(optimizers, kind)([parameter], lr=0.1)
        optimizer.register_step_post_hook(lambda *_: hooks.append(1))
        assert optimizer.step(lambda: parameter.sin().sum().backward() or "loss") == "loss"
        assert hooks == [1]
        return parameter

    start = randn(8, 12)
    monkeypatch.setattr(compat, name, None)
    expected = step(torch.optim)
    with imbrex.profile() as profile:
        assert torch.equal(step(imbrex.optim), expected)
    assert (profile.native[kind.lower()], profile.fallback[kind.lower()]) == (0, 1)


def trained_in_16_bits(dtype, **options):
    """Returns a parameter whose compensation is not zero, and its optimiser, which now has a rate of zero."""
    parameter = nn.Parameter((randn(1003) * torch.logspace(-3, 1, 1003)).to(dtype))
    optimizer = imbrex.optim.AdamW([parameter], lr=1e-3, **options)
    for _ in range(5):
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    assert optimizer.state[parameter]["compensation"].count_nonzero() > 800
    optimizer.param_groups[0]["lr"] = 0.0
    return parameter, optimizer


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "reset",
    [
        nn.init.zeros_,
        nn.init.ones_,
        lambda parameter: nn.init.normal_(parameter, std=1e-3),
        lambda parameter: parameter.data.mul_(torch.rand(parameter.shape) < 0.5),
        lambda parameter: setattr(parameter, "data", parameter.data.flip(0)),
    ],
    ids=["zeros", "ones", "small values", "pruned", "replaced"],
)
def test_a_16_bit_parameter_that_was_reset_stays_so(reset, dtype, amsgrad):
    parameter, optimizer = trained_in_16_bits(dtype, amsgrad=amsgrad)
    reset(parameter)
    expected = parameter.detach().clone()
    with native("adamw"):
        optimizer.step()
        optimizer.step()
    assert torch.equal(parameter == 0, expected == 0)
    # A compensation of half the gap between two values is a tie, which may go to the neighbour.
    assert (parameter != expected).sum() < 25
    assert torch.equal(parameter, torch.nextafter(expected, parameter.detach()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_parameter_that_was_not_reset_keeps_its_compensation(dtype):
    parameter, optimizer = trained_in_16_bits(dtype)
    compensation = optimizer.state[parameter]["compensation"]
    expected = parameter.float() + compensation
    optimizer.step()
    assert torch.equal(parameter.float() + compensation, expected)


def muon_change(kinds, shape, dtype=torch.float32, **options):
    """Each optimiser takes over the state of the one before."""
    torch.manual_seed(0)
    parameter, state = nn.Parameter(torch.zeros(shape, dtype=dtype)), None
    for kind in kinds:
        optimizer = kind([parameter], **{"lr": 0.02} | options)
        if state:
            optimizer.load_state_dict(state)
        for _ in range(2):
            parameter.grad = randn(shape, dtype=dtype)
            optimizer.step()
        state = optimizer.state_dict()
    return parameter.detach().float()


@pytest.fixture
def no_bfloat16_unit(monkeypatch):
    monkeypatch.setattr(imbrex.optim, "stock_has_unit", lambda dtype: False)


@pytest.mark.usefixtures("no_bfloat16_unit")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 50), {}),
        ((24, 130), {"nesterov": False, "weight_decay": 2.0}),
        ((130, 24), {"adjust_lr_fn": "match_rms_adamw", "lr": torch.tensor(0.1)}),
        ((1, 9), {"ns_steps": 2}),
        ((24, 60), {"dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_muon_steps_as_stock_does_and_shares_its_state(shape, options):
    stock, ours = torch.optim.Muon, imbrex.optim.Muon
    with native("muon"):
        got = muon_change([ours, stock, ours], shape, **options)
    expected = muon_change([stock] * 3, shape, **options)
    assert (got - expected).norm() < 0.03 * expected.norm()  # stock iterates in bfloat16


def muon_error(kind, shape, decades):
    """Compares a step with the exact iteration, on a gradient whose singular values span so many decades."""
    left, _, right = torch.linalg.svd(randn(shape).double(), full_matrices=False)
    values = torch.logspace(0, -decades, min(shape)).double()
    parameter = nn.Parameter(torch.zeros(shape))
    parameter.grad = ((left * values) @ right).float()
    kind([parameter], lr=1, momentum=0).step()
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    exact = -(left * values) @ right * max(1, shape[0] / shape[1]) ** 0.5
    return (parameter - exact).norm() / exact.norm()


@pytest.mark.usefixtures("no_bfloat16_unit")
@pytest.mark.parametrize("shape", [(64, 64), (48, 300), (300, 48)])
@pytest.mark.parametrize("decades", [0, 6])
def test_muon_orthogonalises_as_float64_does(shape, decades):
    assert muon_error(imbrex.optim.Muon, shape, decades) < 1e-4


@pytest.mark.usefixtures("no_bfloat16_unit")
@pytest.mark.parametrize("shape", [(203, 203), (190, 400), (400, 190)])
@pytest.mark.parametrize("decades", [0, 3, 100])
def test_muon_in_narrow_products_errs_less_than_stock(shape, decades):
    assert muon_error(imbrex.optim.Muon, shape, decades) < muon_error(torch.optim.Muon, shape, decades) / 2


@pytest.mark.usefixtures("no_bfloat16_unit")
@pytest.mark.parametrize("shape", [(300, 300), (192, 384), (600, 300)])
def test_muon_is_accurate_when_all_rows_are_alike(shape):
    """The mean of a layer's outputs has such a gradient. Its one singular value is 1 once it is normalised."""
    parameter, value = nn.Parameter(torch.zeros(shape)), 1.0
    parameter.grad = (randn(1, shape[1]) if shape[0] <= shape[1] else randn(shape[0], 1)) * torch.ones(shape)
    exact = -parameter.grad / parameter.grad.double().norm() * max(1, shape[0] / shape[1]) ** 0.5
    imbrex.optim.Muon([parameter], lr=1, momentum=0).step()
    for _ in range(5):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    assert (parameter - exact * value).norm() < 1e-3 * (exact * value).norm()


@pytest.mark.usefixtures("no_bfloat16_unit")
def test_muon_gives_the_same_bits_alone_and_in_a_batch_on_any_threads():
    def stepped(gradients, threads):
        torch.set_num_threads(threads)
        parameters = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        imbrex.optim.Muon(parameters).step()
        return parameters

    gradients = [randn(shape) for shape in [(300, 190), (7, 33), (5, 1)] * 3] + [randn(190, 300).T]
    expected = [stepped([gradient], 1)[0] for gradient in gradients]
    torch.testing.assert_close(stepped(gradients, 3), expected, rtol=0, atol=0)


def test_muon_hands_float64_to_stock():
    with imbrex.profile() as profile:
        got = muon_change([imbrex.optim.Muon], (8, 12), torch.float64)
    assert (profile.native["muon"], profile.fallback["muon"]) == (0, 2)
    assert torch.equal(got, muon_change([torch.optim.Muon], (8, 12), torch.float64))
