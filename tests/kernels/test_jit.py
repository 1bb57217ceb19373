import copy
import pickle
import re
import sys

import imbrex
import pytest
import torch
import torch.nn.functional as F
from imbrex._jit import diagnostics, tuning
from marks import slow
from paths import TUTORIALS
from torch.testing import assert_close

SCALE = imbrex.jit("""
struct Scale : Map<In<float>, Out<float>> {
  float factor = 2;
  int times = 1;
  void operator()(auto x, auto& y) const { y = x * factor * static_cast<float>(times); }
};""")

FILL = """
template <int N>
struct Fill : Grid<InOut<float>, Tile<1, N>> {
  Tiles tiles(auto x) const { return {ceil_div(x.columns(), N)}; }
  void operator()(Tiles at, auto x, auto tile) const {
    load(tile, x.at(0, at.x * N).masked());
    store(tile += N);
    store(x.at(0, at.x * N).masked(), tile);
  }
};"""


@pytest.fixture(scope="module")
def layer_norm():
    kernels = (imbrex.jit(TUTORIALS / "layer_norm.h", name) for name in ("LayerNorm", "LayerNormBackward"))
    return imbrex.differentiable(*kernels, saved=lambda x, gain, bias, y, mean, rstd: (x, gain, mean, rstd))


def test_members_outputs_and_copies():
    x, out = torch.randn(4, 5), torch.empty(5, 4).t()
    assert torch.equal(SCALE(x), 2 * x)
    assert SCALE(x, out=out, factor=4, times=-1) is out
    assert torch.equal(out, -4 * x)
    assert out._version > 0
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(SCALE)))(x.half()), 2 * x.half())
    with imbrex.profile() as profile:
        SCALE(x[:0])
    assert profile.native == {"Scale": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: SCALE(), "needs its input tensors"),
        (lambda x: SCALE(x, x), "Scale takes 1 tensors, but got 2"),
        (lambda x: SCALE(x, 3.0), r"argument 1 must be a tensor, but is float \(members go by keyword\)"),
        (lambda x: SCALE([1.0]), "argument 0 must be a tensor, but is list"),
        (lambda x: SCALE(x.double()), "operand 0 must be float32, bfloat16 or float16, but is float64"),
        (lambda x: SCALE(x.to_sparse()), "must be a dense tensor"),
        (lambda x: SCALE(x.to("meta")), "cannot run on the device meta"),
        (lambda x: SCALE(x, out=torch.empty(3)), r"operand 0 must broadcast to shape \[3\]"),
        (lambda x: SCALE(x, out=torch.empty(1).expand(4, 5)), "several of its elements share their memory"),
        (lambda x: SCALE(x, out=[x, x]), "has 1 outputs, but out has 2"),
        (lambda x: SCALE(x, factor="2", times=1), "factor must be a number, but is str"),
        (lambda x: SCALE(x, factor=1, times=0.5), "times must be a whole number"),
        (lambda x: SCALE(x, fatcor=1), "Scale has no member named fatcor"),
        (lambda x: SCALE(x, **{"a; b": 1}), "keywords must be the names of its members"),
        (lambda x: imbrex.jit(TUTORIALS / "layer_norm.h"), "name one: LayerNorm, LayerNormBackward"),
        (lambda x: imbrex.jit("int f() {}"), "no struct that derives from"),
        (lambda x: imbrex.jit(FILL, "Fill; int x"), "must be that of a C.. struct"),
        (lambda x: imbrex.jit(FILL, sizes=["1>"]), "tuples of whole numbers"),
        (lambda x: imbrex.jit("nowhere.h"), "nowhere.h"),
    ],
)
def test_a_wrong_argument(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, FileNotFoundError), match=message):
        call(torch.randn(4, 5))


ROWS = "struct K : Rows<In<float>, Out<float>> {\n  void operator()(auto x, auto y) const {\n    %s;\n  }\n};"
GRID = """struct K : Grid<Out<float>, Tile<4, 8>, Tile<4, 6>> { Tiles tiles(auto y) const { return {}; }
  void operator()(Tiles, auto y, auto a, auto b) const {
    %s;
  }
};"""


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        slow(ROWS % "store(y = z)", 3, "'z'"),
        (ROWS % "store(y = softplus(x))", 3, "the tile language has no function softplus. Its mathematics: abs,"),
        slow(ROWS % "store(y = exp(atan(x)))", 3, "the tile language has no function atan."),
        slow(ROWS % "store(y = std::exp(x))", 3, "std::exp takes only single numbers: write exp"),
        slow(ROWS % "store(y = x + columns_of(x))", 3, "mixes floats, integers and conditions"),
        slow(ROWS % "store(y = x > 0.F)", 3, "only floats can be stored"),
        (GRID % "dot(a, a, b)", 3, "a must have as many columns as b has rows"),
        slow(GRID % "store(a = a + b)", 3, "these tiles differ in their number of columns"),
        slow(
            "\nstruct K : Map<In<float>, Out<float>> { void operator()(auto x, auto y) const {} };", 2, "by reference"
        ),
        slow(
            "struct K : Map<In<float>, Out<float>> { void operator()(auto& y) const {} };", 1, "one parameter for each"
        ),
    ],
    ids=["name", "function", "function of C", "std", "types", "stored type", "dot", "shapes", "by value", "parameters"],
)
def test_a_compile_error_is_short_and_at_the_authors_line(source, line, message):
    with pytest.raises(imbrex.CompileError) as error:
        imbrex.jit(source).compile()
    lines = str(error.value).splitlines()
    assert lines[1].startswith(f"<source>:{line}: error: ")
    assert message in lines[1]
    assert len(lines) == 3


def test_an_error_lists_every_function():
    header = (TUTORIALS.parents[1] / "include/imbrex/tile/expression.h").read_text()
    assert re.findall(r"\nIMBREX_LAZY_FUNCTION\(\w+, (\w+)\)", header) == diagnostics.FUNCTIONS


def test_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(imbrex.CompileError, match="CXX is 'no-such-compiler', which is no program"):
        imbrex.jit(FILL).compile()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(imbrex.CompileError, match=r"needs a C\+\+20 compiler, but found none. pip install 'imbrex"):
        imbrex.jit(FILL).compile()


def test_tuning_is_by_class_of_shape_and_is_remembered(monkeypatch):
    def added(length):
        x = torch.zeros(length)
        kernel(x)
        return x.unique().item()  # of one run, since trials are on copies

    timed, seconds = [], tuning._seconds

    def made_up(run, build, device):
        seconds(run, build, device)
        timed.append(build)
        return 1.0 if build is kernel._builds[(device,)][fastest] else 2.0

    monkeypatch.setattr(tuning, "_seconds", made_up)
    kernel, fastest = imbrex.jit(FILL, sizes=[(16,), (32,)]), 1
    assert added(100) == 32
    fastest = 0
    assert added(1000) == 16
    kernel = imbrex.jit(FILL, sizes=[(16,), (32,)])
    timed.clear()
    assert (added(120), added(600), timed) == (32, 16, [])


def test_check_finds_a_wrong_result_and_a_wrong_gradient():
    x = torch.randn(9)
    with pytest.raises(AssertionError, match=r"result 0 3\.3e-01"):
        SCALE.check(lambda x: 3 * x, x)
    with pytest.raises(AssertionError, match=r"result 0 0\.0e\+00, gradient 0 5\.0e-01"):
        imbrex.differentiable(SCALE, lambda dy, x: dy).check(lambda x: 2 * x, x)


@pytest.mark.parametrize(("backend", "dynamic"), [("imbrex", False), slow("aot_eager", True), slow("inductor", False)])
def test_torch_compile_traces_kernels(layer_norm, backend, dynamic):
    kernel = imbrex.jit(TUTORIALS / "dropout.h")
    dropout, attention = imbrex.differentiable(kernel, kernel, lambda x, y: ()), imbrex.jit(TUTORIALS / "attention.h")

    def model(x, gain, bias):
        y = dropout(layer_norm(x.sin(), gain, bias, epsilon=1e-3), p=0.25, seed=seed)
        return attention(y, y, y, is_causal=True, heads=2, window=4) + SCALE(x.detach())

    seed, compiled = torch.tensor(3), torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for length in (7, 9)[: 1 + dynamic]:
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, length, 24), 24, 24]]
        results = [function(*inputs) for function in (compiled, model)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results), rtol=1e-4, atol=1e-4)
    torch.compiler.reset()


def test_a_pair_repeats_on_any_number_of_threads(layer_norm):
    inputs, found = [torch.randn(shape, requires_grad=True) for shape in [(3000, 96), 96, 96]], []
    for threads in 1, 5:
        torch.set_num_threads(threads)
        found.append(torch.autograd.grad(layer_norm(*inputs, epsilon=1e-3), inputs, inputs[0]))
    assert_close(*found, rtol=0, atol=0)
    layer_norm.check(lambda x, *rest: F.layer_norm(x, [96], *rest, 1e-3), *(t.bfloat16() for t in inputs), epsilon=1e-3)
