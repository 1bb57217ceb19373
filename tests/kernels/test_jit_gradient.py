"""A user's kernel has the right gradient, or raises. targets/suites/language checks each function's derivative."""

import math

import imbrex
import pytest
import torch
from marks import slow
from paths import TUTORIALS
from torch.autograd import forward_ad
from torch.testing import assert_close

BLEND = imbrex.jit("""
struct Blend final : Map<In<float>, In<float>, Out<float>, Out<float>> {
  float scale = 2;
  void operator()(auto x, auto bias, auto& y, auto& root) const {
    y = (x * x + bias) * scale;
    root = sqrt(x);
  }
};""")
DECAY = imbrex.jit("""
struct Decay : Map<In<float>, InOut<float>> { void operator()(auto rate, auto& x) const { x *= rate; } };""")
SOFTMAX = imbrex.jit(TUTORIALS / "softmax.h")


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_infinities_beside_the_path_leave_the_gradient_finite():
    x, bias = torch.tensor([-1.0, 0, 3], requires_grad=True), torch.tensor([0, 0, -math.inf], requires_grad=True)
    BLEND(x, bias)[0].backward(torch.ones(3))
    assert (x.grad.tolist(), bias.grad.tolist()) == ([-4, 0, 12], [2, 2, 2])


@pytest.mark.parametrize("shapes", [[(), (3, 4)], [(3, 1), (4,)], [(0, 4), (4,)], [(), ()]])
def test_broadcasting_after_calls_that_needed_no_gradient(shapes):
    x, bias = leaves(*shapes)
    for _ in range(2):
        assert not BLEND(x.detach(), bias.detach())[0].requires_grad
    found, known = BLEND(x, bias)[0].mul_(3), (x.double() ** 2 + bias) * 6
    assert_close(*(torch.autograd.grad(y.sum(), [x, bias]) for y in (found, known)))


@pytest.mark.slow
def test_a_map_with_all_the_operands_that_it_may_have():
    names = [f"x{number}" for number in range(11)]
    product = imbrex.jit(f"""struct Product : Map<{"In<float>, " * 11} Out<float>> {{
      void operator()(auto {", auto ".join(names)}, auto& y) const {{ y = {" * ".join(names)}; }} }};""")
    inputs, dout = [*torch.randn(10, 7), *leaves(7)], torch.randn(7)
    expected = dout * torch.stack(inputs[:10]).double().prod(0)
    assert_close(torch.autograd.grad(product(*inputs), inputs[10], dout)[0], expected.float())


@pytest.mark.slow
def test_a_body_that_cannot_take_dual_numbers():
    size = imbrex.jit("""struct Size : Map<In<float>, Out<float>> {
      void operator()(auto x, auto& y) const { y = from_bits(to_bits(x) & 0x7fffffffU); } };""")
    (x,) = leaves(5)
    y = size(x)
    assert torch.equal(y, x.abs())
    with pytest.raises(imbrex.CompileError, match=r"(?s)Size has no gradient.*:2: error: .*bits of a float have no"):
        (x + y).sum().backward()


@pytest.mark.slow
def test_a_source_that_changes_before_the_backward_pass(tmp_path):
    text = "struct K : Map<In<float>, Out<float>> { void operator()(auto x, auto& y) const { y = x * 2.F; } };"
    (tmp_path / "k.h").write_text(text)
    y = imbrex.jit(tmp_path / "k.h")(*leaves(3))
    (tmp_path / "k.h").write_text(text.replace("2.F", "3.F"))
    with pytest.raises(RuntimeError, match=r"k\.h has changed"):
        y.sum().backward()


def updated(x, rate):
    DECAY(rate, x[1])
    return x


def overwritten(x):
    BLEND(x.detach(), x.detach(), out=[x, torch.empty_like(x)])
    return x


def slope(function, x):
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


PAIR = imbrex.differentiable(SOFTMAX, lambda dy, x: dy * x, saved=lambda x, y: x + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (SOFTMAX, "Softmax has no gradient since it is not a Map"),
        (lambda x: updated(x * 1, torch.ones(4)), "Decay has no gradient since it has an InOut"),
        (lambda x: updated(torch.ones(3, 4), x[0]), "Decay has no gradient since it has an InOut"),
        (lambda x: BLEND(x, x, out=[torch.empty(3, 4), (3, 4)])[0], "given as out="),
        (lambda x: BLEND(x, x, out=[torch.empty(3, 4), (3, 4)])[1], "given as out="),
        (lambda x: overwritten(x * 1), "given as out="),
        (lambda x: BLEND(x.detach(), x.detach(), scale=x[0, 0])[0], "no gradient for a member"),
        (lambda x: slope(lambda x: BLEND(x, x)[0], x), "Blend has no second derivative"),
        (lambda x: slope(PAIR, x), "Softmax has no second derivative"),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_missing_gradient_raises_when_backward_reaches_it(call, message):
    (x,) = leaves((3, 4))
    y = call(x)
    (x * y.detach()).sum().backward()
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad((x + y).sum(), x)


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        BLEND(forward_ad.make_dual(torch.ones(3), torch.ones(3)), torch.ones(3))


def test_a_parameter_can_be_updated_in_place():
    parameter = torch.nn.Parameter(torch.ones(2, 4))
    DECAY(torch.tensor(4.0), parameter)
    DECAY(torch.tensor(9.0), parameter[1])
    BLEND(parameter, torch.zeros(()), scale=1, out=[moment := torch.empty(2, 4), parameter])
    assert not moment.requires_grad
    parameter.square().sum().backward()
    assert parameter.grad[:, 0].tolist() == [4, 12]


@pytest.mark.parametrize(("backend", "dynamic"), [("imbrex", False), slow("aot_eager", True), slow("inductor", False)])
def test_torch_compile(backend, dynamic):
    def model(x, bias):
        y = BLEND(x.sin(), bias, scale=0.5)[0]
        return y.cos(), SOFTMAX(y)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for length in (7, 9)[: 1 + dynamic]:
        x, bias = leaves((length, 4), 4)
        results = compiled(x, bias)[0], ((x.double().sin() ** 2 + bias) * 0.5).cos()
        assert_close(*(torch.autograd.grad(result.sum(), [x, bias]) for result in results))
    with pytest.raises(RuntimeError, match="Softmax has no gradient"):
        sum(compiled(x, bias)).sum().backward()
    torch.compiler.reset()


def test_torch_compile_with_a_kernel_that_updates_in_place():
    (x,) = leaves((3, 4))
    y = torch.compile(lambda x: updated(x.sin(), torch.ones(4)).cos(), backend="aot_eager")(x)
    with pytest.raises(RuntimeError, match="Decay has no gradient"):
        y.sum().backward()
    torch.compiler.reset()
