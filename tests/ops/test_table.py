"""The native table takes each operator's arguments by name, and knows which of them are written."""

import imbrex
import models
import pytest
import torch
from imbrex._dispatch.by_name import by_name
from imbrex._dispatch.run import Run
from imbrex._ops.linear import linear
from imbrex._runtime.native import native
from imbrex._runtime.target import host_traits
from torch import empty, randn

run = Run(torch.float32)
X, OUT = torch.ones(3), torch.zeros(3)


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("subtract", {}, "there is no operator subtract"),
        ("copy", {"input": X, "out": OUT, "alpha": 1}, "copy: there is no parameter alpha"),
        ("copy", {"out": OUT}, "copy: input is missing"),
        ("copy", {"input": None, "out": OUT}, "copy: input is missing"),
        ("copy", {"input": 1.0, "out": OUT}, "copy: input must be a tensor, but got a float"),
        ("copy", {"input": {}, "out": OUT}, "copy: input cannot be a dict"),
        ("copy", {"input": X.to("meta"), "out": OUT}, "copy: input must be a dense tensor with memory"),
        ("copy", {"input": X, "out": OUT.long()}, "copy: (input|out) must be"),
        ("add", {"input": X, "other": X, "alpha": "1", "out": OUT}, "add: alpha must be a number, but got a string"),
        ("softmax", {"input": X, "axis": 0.0, "out": OUT}, "softmax: axis must be an integer, but got a float"),
        ("activate", {"function": "relu", "input": X, "out": OUT}, "activate: function must be one of gelu, "),
        ("projections", {"input": X, "weights": [X], "biases": [], "outs": [OUT]}, "projections: biases must be as"),
    ],
)
def test_a_wrong_argument_is_named(operator, arguments, message):
    with pytest.raises(RuntimeError, match=f"^{message}"):
        run(operator, **arguments)
    assert not OUT.any()


def test_an_unknown_precision_is_refused():
    with pytest.raises(RuntimeError, match="precision must be highest, high, int8, e4m3 or e5m2, but is low"):
        run.at("low")("copy", input=X, out=OUT)
    assert run.precision == "highest"


def test_an_integer_serves_as_a_float():
    run("add", input=X, other=X, alpha=2, out=(out := empty(3)))
    assert out.tolist() == [3, 3, 3]


@pytest.mark.skipif(host_traits().has_device_memory, reason="the host must not read a device's memory")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[:, :1], lambda x: x[..., :1], lambda x: x[0], lambda x: x[0, 0, 0], lambda x: x.mT],
)
def test_copy_takes_other_types_than_floats(dtype, view):
    input = view(torch.randint(-3, 3, (2, 4, 4)).to(dtype))
    for out in empty(2, 4, 4, dtype=dtype), empty(4, 2, 8, dtype=dtype).transpose(0, 1)[..., ::2]:
        run("copy", input=input, out=out)
        assert torch.equal(out, input.expand(out.shape))


@pytest.mark.parametrize("precision", ["highest", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapters_hidden_values_have_the_same_bits_without_the_result(precision, dtype):
    x, down = randn(70, 96).to(dtype), randn(4, 96)
    layer = {"input": x, "weights": [randn(80, 96)], "downs": [down], "ups": [randn(80, 4)], "scales": [0.5]}
    alone, beside = empty(2, 70, 4)
    run.at(precision)("frozen_layers", **layer, hiddens=[alone])
    run.at(precision)("frozen_layers", **layer, hiddens=[beside], outs=[empty(70, 80, dtype=dtype)])
    assert torch.equal(alone, beside)
    torch.testing.assert_close(alone, 0.5 * x.float() @ down.T, rtol=0, atol=1e-4)


@pytest.mark.parametrize("build", [models.llama, models.bert, models.vit])
def test_a_training_step_writes_only_what_the_table_says(monkeypatch, build):
    call, called = native.call, set()

    def checked(operator, arguments, *context):
        written = native.written_parameters(operator)
        read = {name: x for name, x in arguments.items() if torch.is_tensor(x) and name not in written}
        before = {name: x.clone() for name, x in read.items()}
        result = call(operator, arguments, *context)
        torch.testing.assert_close(read, before, rtol=0, atol=0, equal_nan=True)
        called.add(operator)
        return result

    monkeypatch.setattr(native, "call", checked)
    model, batch = build()
    imbrex.optimize(model, compile=False)(**batch).loss.backward()
    imbrex.optim.AdamW(model.parameters()).step()
    assert {"linear", "linear_backward", "attention", "attention_backward", "adamw"} <= called


def test_a_callback_gets_the_arguments_that_it_names():
    assert by_name(lambda c, a: c - a, "abc")(1, 2, 4) == 3
    assert by_name(lambda b, **others: (b, others), "abc")(1, 2, 4) == (2, {"a": 1, "c": 4})
    with pytest.raises(TypeError, match="asks for d, which is none of a, b, c"):
        by_name(lambda d: d, "abc")


def test_an_operator_takes_arguments_by_name():
    x, weight = randn(3, 4), randn(5, 4)
    assert torch.equal(linear(x, precision="", bias=None, weight=weight), linear(x, weight, None, ""))
    with pytest.raises(TypeError, match="unexpected arguments scale"):
        linear(x, weight, None, precision="", scale=2)
