"""native.Plan on PyTorch's tensors. tests/cpp/ops/plan_test.cpp has what does not depend on Python."""

import gc
import math
import weakref

import imbrex
import pytest
import torch
from imbrex._runtime.native import native


def poisoned(sizes, strides, dtype, is_gradient=False):
    tensor = torch.empty_strided(sizes, strides, dtype=dtype)
    tensor.untyped_storage().fill_(255)
    return tensor


def arena(size):
    return poisoned([size], [1], torch.uint8)


def run(plan, *inputs, report=None):
    return plan.run(plan.match(inputs), inputs, arena, poisoned, poisoned, 1 << 10, None, report)


class Builder:
    """Declares contiguous tensors, whose sizes may be ints."""

    def __init__(self):
        self.plan = native.Plan()

    def size(self, size):
        return self.plan.constant(size) if isinstance(size, int) else size

    def _view(self, declare, sizes, dtype):
        sizes = [self.size(size) for size in sizes]
        strides = [self.size(1)]
        for size in reversed(sizes):
            strides.insert(0, self.plan.combine("*", strides[0], size))
        elements, *strides = strides
        return self.plan.view(declare(sizes, strides, elements), dtype, self.size(0), sizes, strides)

    def input(self, *sizes, dtype="float32"):
        return self._view(lambda sizes, strides, _: self.plan.input_tensor(dtype, sizes, strides), sizes, dtype)

    def output(self, *sizes, dtype="float32", is_gradient=False):
        return self._view(lambda sizes, strides, _: self.plan.output(dtype, sizes, strides, is_gradient), sizes, dtype)

    def temporary(self, *sizes):
        def declare(sizes, strides, elements):
            return self.plan.temporary(self.plan.combine("*", elements, self.size(4)))

        return self._view(declare, sizes, "float32")


def layer_plan(precision="highest"):
    build = Builder()
    plan, rows = build.plan, build.plan.variable()
    x, weight, hidden = build.input(rows, 64), build.input(96, 64), build.temporary(rows, 96)
    plan.step("linear", precision, {"input": x, "weight": weight, "bias": None, "out": hidden})
    plan.step("activate", precision, {"function": "silu", "input": hidden, "out": build.output(rows, 96)})
    return plan


def test_a_plan_gives_the_bits_of_eager_calls_at_each_size():
    plan, weight = layer_plan(), torch.nn.Parameter(torch.randn(96, 64))
    for rows in 5, 1, 0, 70:
        x = torch.randn(rows, 64)
        layout = plan.match((x, weight))
        assert (layout.variables, layout.arena_bytes) == ((rows,), rows * 96 * 4)
        assert torch.equal(run(plan, x, weight)[0], imbrex.functional.silu(imbrex.functional.linear(x, weight)))
    assert plan.step_count == 2
    assert "step 1: activate(function=silu, input=t0:float32[s0, 96]) -> out=out0:float32[s0, 96]" in str(plan)


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4).as_subclass(Subclass),
        lambda: torch.ones(4, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(4, dtype=torch.complex64).conj(),
        lambda: torch.ones(4).to_sparse(),
        lambda: torch.ones(4, device="meta"),
        lambda: torch.ones([1] * 9),
        freed,
        lambda: None,
        lambda: 4,
    ],
)
def test_what_cannot_be_read_as_it_lies_matches_only_an_ignored_input(make):
    plan = native.Plan()
    plan.input_as_given()
    plan.input_ignored()
    as_given, ignored = plan.match((make(), None)), plan.match((torch.ones(4), make()))
    assert as_given is None
    assert ignored is not None


def test_a_number_is_an_int_that_meets_the_requirements():
    plan = native.Plan()
    n = plan.variable()
    plan.input_number(n)
    plan.require(n, "<", plan.constant(5))
    assert plan.match((-7,)).value(plan.combine("//", n, plan.constant(2))) == -4
    assert [plan.match(inputs) for inputs in [(5,), (True,), (1.0,), (-(1 << 70),), (), (1, 1)]] == [None] * 6


@pytest.mark.parametrize("name", ["float64", "bfloat16", "int32", "bool", "complex64", "uint8", "float8_e4m3fn"])
def test_a_type_goes_by_pytorchs_name(name):
    build = Builder()
    build.plan.foreign_step("copy", torch.Tensor.copy_, [build.output(3, dtype=name), build.input(3, dtype=name)])
    x = torch.tensor([0, 1, 2]).to(getattr(torch, name))
    (out,) = run(build.plan, x)
    assert (out.dtype, out.tolist()) == (x.dtype, x.tolist())


def test_memory_comes_from_the_allocator_for_its_size():
    build, calls = Builder(), []
    build.output(3, 4)
    build.plan.step("copy", "highest", {"input": build.input(1), "out": build.temporary(32)})
    build.output(16, is_gradient=True)

    def small(sizes, strides, dtype):
        calls.append((sizes, strides, dtype))
        return poisoned(sizes, strides, dtype)

    def large(*arguments):
        calls.append(arguments)
        return poisoned(*arguments)

    inputs = (torch.ones(1),)
    build.plan.run(
        build.plan.match(inputs), inputs, lambda size: calls.append(size) or arena(size), small, large, 64, None, None
    )
    assert calls == [
        ((3, 4), (4, 1), torch.float32),
        ((16,), (1,), torch.float32, True),
        128,
    ]


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_foreign_step_works_in_the_plans_memory_and_may_keep_it(rows, is_inference):
    build, kept = Builder(), []
    plan, n = build.plan, build.plan.variable()
    x, sines = build.input(n, 2), build.temporary(n, 2)

    def sine(x, count, out):
        kept.extend([count, torch.sin(x, out=out)])

    plan.foreign_step("sin", sine, [x, n, sines])
    plan.step("add", "highest", {"input": sines, "other": x, "alpha": 2, "out": build.output(n, 2)})
    values, report = torch.randn(rows, 2), []
    with torch.inference_mode(is_inference):
        (out,) = run(plan, values, report=report)
    assert torch.equal(out, values.sin() + 2 * values)
    assert (kept[0], kept[1].is_inference(), len(report)) == (rows, is_inference, 2)


def test_a_lent_tensor_keeps_its_memorys_owner_alive_until_it_goes():
    build, kept = Builder(), []
    build.plan.foreign_step("keep", kept.append, [build.input(4)])
    x = torch.arange(4.0)
    owner = weakref.ref(x)
    run(build.plan, x)
    del x
    assert kept[0].data_ptr() == owner().data_ptr()
    kept.clear()
    assert owner() is None


def test_a_foreign_steps_exception_passes_through():
    plan = native.Plan()
    plan.foreign_step("root", math.sqrt, [plan.constant(-1)])
    with pytest.raises(ValueError, match=r"domain|negative"):
        run(plan)


def test_a_plan_that_its_own_step_refers_to_is_collected():
    class Recorder:
        def __init__(self):
            self.plan = native.Plan()
            self.plan.foreign_step("own", self.__repr__, [])

    recorder = weakref.ref(Recorder())
    gc.collect()
    assert recorder() is None


@pytest.mark.parametrize("precision", ["highest", "int8"])
def test_a_kept_input_serves_the_backward_plan(precision):
    x, weight, dout = torch.randn(256, 128), torch.randn(64, 128, requires_grad=True), torch.randn(256, 64)
    forward, backward, report = native.Plan(), Builder(), []
    forward.keep_input(forward.input_as_given(), [forward.input_as_given()], precision)
    arguments = {"input": backward.plan.input_as_given(), "dout": backward.input(256, 64)}
    backward.plan.step("linear_backward", precision, {**arguments, "dweight": backward.output(64, 128)})
    (kept,) = run(forward, x, weight)
    (dweight,) = run(backward.plan, kept, dout, report=report)

    layer = imbrex.optimize(torch.nn.Linear(128, 64, bias=False), precision=precision)
    layer(x).backward(dout)
    assert torch.equal(dweight, layer.weight.grad)
    ((seconds, _, _, in_int8),) = report
    assert seconds > 0
    assert in_int8 == (256 * 128 * 64 if kept.dtype == torch.uint8 else 0)


def test_the_thread_model_sees_the_steps():
    native.model_threads(4)
    try:
        run(layer_plan(), torch.randn(70, 64), torch.randn(96, 64))
        work, _ = native.modelled_times()
    finally:
        native.model_threads(0)
    assert work > 0


def test_wrong_use_raises():
    plan, inputs = layer_plan(), (torch.randn(5, 64), torch.randn(96, 64))
    with pytest.raises(ValueError, match="no type named 'float'"):
        plan.input_tensor("float", [], [])
    with pytest.raises(ValueError, match="'-' is none of"):
        plan.combine("-", plan.constant(1), plan.constant(1))
    with pytest.raises(TypeError, match="cannot take tensor"):
        plan.step("copy", "highest", {"input": inputs[0]})
    with pytest.raises(RuntimeError, match="precision must be"):
        plan.step("copy", "low", {})
    layout = plan.match(inputs)
    with pytest.raises(RuntimeError, match="of another plan"):
        layer_plan().run(layout, inputs, arena, poisoned, poisoned, 0, None, None)
    with pytest.raises(RuntimeError, match="do not fit"):
        plan.run(layout, (inputs[0][:4], inputs[1]), arena, poisoned, poisoned, 0, None, None)
    with pytest.raises(RuntimeError, match="was not allocated"):
        plan.run(layout, inputs, arena, poisoned, lambda *_: torch.empty(1), 0, None, None)
    with pytest.raises(RuntimeError, match="an allocator's result"):
        plan.run(layout, inputs, arena, poisoned, lambda *_: None, 0, None, None)
