"""Fuses up to three frozen linear layers on one input with their low-rank adapters, for traced graphs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, Gradients, operator, stock_gradients
from imbrex._dispatch.run import Run
from imbrex._ops import activation
from imbrex._ops.linear import empty_result
from imbrex._ops.linear_gradients import input_gradient, save_layers, saved_layers
from imbrex._ops.quantized_format import stock_dequantize

MOST_LAYERS = 3


class Layer(NamedTuple):
    """Computes `linear(input, weight, bias) + scale * linear(linear(dropped or input, down), up)`."""

    weight: Any  # It is a tensor, and may be quantised. In a graph, these fields are nodes.
    bias: Any = None
    down: Any = None  # It is None if there is no adapter.
    up: Any = None
    scale: Any = 1.0
    dropped: Any = None  # It is the adapter's input, if that is not the layer's.
    block_scales: Any = None  # A quantised weight in another library's format has this and the next.
    format: Any = ""

    @property
    def is_quantized(self) -> bool:
        return self.weight.dtype is torch.uint8

    @property
    def requires_grad(self) -> bool:
        return any(tensor is not None and tensor.requires_grad for tensor in (self.down, self.up, self.dropped))


# Autograd differentiates no tensor in a list, so each layer has parameters of its own: weight0, bias0 and so on.
_SLOTS = range(MOST_LAYERS)
# The result of `flattened` has the adapters' own inputs at these places.
DROPPED_PLACES = [slot * len(Layer._fields) + Layer._fields.index("dropped") for slot in _SLOTS]
_TYPES = dict.fromkeys(Layer._fields, "Tensor?") | {"scale": "float", "format": "str"}
_LAYERS = ", ".join(f"{type} {field}{slot}" for slot in _SLOTS for field, type in _TYPES.items())


def _padded(values: Sequence[Any], filler: Any = None) -> tuple[Any, ...]:
    return *values, *[filler] * (MOST_LAYERS - len(values))


def flattened(layers: Sequence[Layer]) -> list[Any]:
    """Returns the fields of `MOST_LAYERS` layers, one after another. A layer that is left out has no weight."""
    return [field for layer in _padded(layers, Layer(None)) for field in layer]


def layers_in(fields: Sequence[Any]) -> list[Layer]:
    size = len(Layer._fields)
    return [Layer(*fields[first : first + size]) for first in range(0, len(fields), size) if fields[first] is not None]


def _named_layers(named: dict[str, Any]) -> list[Layer]:
    return layers_in([named[f"{field}{slot}"] for slot in _SLOTS for field in Layer._fields])


def _native_lists(layers: Sequence[Layer]) -> dict[str, Any]:
    weights, _, downs, ups, scales, dropped, block_scales, formats = zip(*layers, strict=True)
    lists = {"weights": weights, "downs": downs, "ups": ups, "scales": scales, "dropped": dropped}
    return lists | {"block_scales": block_scales, "formats": formats} if any(formats) else lists


def _names(**named: Any) -> list[str]:
    layers = _named_layers(named)
    return ["linear"] * len(layers) + ["lora" for layer in layers if layer.down is not None]


def _flops(input: Tensor, **named: Any) -> int:
    features = input.shape[-1]
    each_row = 0
    for layer in _named_layers(named):
        each_row += layer.weight.shape[0] * features + (
            0 if layer.down is None else layer.down.numel() + layer.up.numel()
        )
    return 2 * (input.numel() // max(1, features)) * each_row


@operator(
    f"frozen_layers(Tensor input, Tensor? preactivation, Tensor? gain, str function, ScalarType dtype, {_LAYERS},"
    f" {PRECISION}) -> ({', '.join(['Tensor?'] * 2 * MOST_LAYERS)})",
    _names,
    flops=_flops,
    skippable=("outs",),
)
def frozen_layers(
    run: Run,
    input: Tensor,
    preactivation: Tensor | None,
    gain: Tensor | None,
    function: str,
    dtype: torch.dtype,
    *fields: Any,
) -> tuple[Tensor | None, ...]:
    """Returns each layer's result in `dtype`, and then each adapter's hidden values, which include its scale.

    If there is a `function`, `input` is `activate(preactivation, gain, function)`, detached. It is then not saved: the
    backward pass computes it again while it differentiates the activation.
    """
    layers = layers_in(fields)
    outs = [empty_result(run, input, layer.weight, dtype) for layer in layers]
    hiddens = [None if layer.down is None else empty_result(run, input, layer.down, torch.float32) for layer in layers]
    biases = [layer.bias for layer in layers]
    run("frozen_layers", input=input, **_native_lists(layers), biases=biases, hiddens=hiddens, outs=outs)
    return *_padded(outs), *_padded(hiddens)


def _stock_gradients_of(
    layer: Layer, dout: Tensor, input: Tensor, gain: Tensor | None, function: str
) -> tuple[Tensor | None, ...]:
    if layer.is_quantized:
        weight = stock_dequantize(layer.weight, input.shape[-1], layer.block_scales, layer.format)
    else:
        weight = layer.weight.float()

    def forward(input: Tensor, gain: Any, dropped: Any, down: Any, up: Any) -> Tensor:
        value = (activation.stock_activate(input, gain, function) if function else input).float()
        out = F.linear(value, weight)
        if down is not None:
            hidden = F.linear(value if dropped is None else dropped.float(), down.float())
            out = out + layer.scale * F.linear(hidden, up.float())
        return out.to(dout.dtype)

    return stock_gradients(forward, [input, gain, layer.dropped, layer.down, layer.up], dout)


def _stock_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    douts, (input, gain, function, features, dtype, *fields) = arguments[:MOST_LAYERS], arguments[2 * MOST_LAYERS :]
    if input is None:  # The layers are linear in it, so any value serves.
        input = torch.zeros((*douts[0].shape[:-1], features), dtype=dtype, device=douts[0].device)
    layers = zip(layers_in(fields), douts, strict=False)
    each = [_stock_gradients_of(layer, dout, input, gain, function) for layer, dout in layers]
    dinputs, dgains, ddropped, ddowns, dups = zip(*each, strict=True)
    dinput, dgain = (
        None if dtype is None or terms[0] is None else sum(terms[1:], terms[0]) for terms in (dinputs, dgains)
    )
    return dinput, dgain, *_padded(() if dtype is None else ddropped), *_padded(ddowns), *_padded(dups)


def _backward_names(gain: Tensor | None, function: str, **named: Any) -> list[str]:
    return _names(**named) + (list(activation.names(gain, function)) if function else [])


def _backward_flops(dout0: Tensor, features: int, dtype: torch.dtype | None, **named: Any) -> int:
    """Counts the gradients of `hidden`, `up` and `down`, and then the input's through `down` and the weight."""
    each_row = 0
    for layer in _named_layers(named):
        down, up = (0, 0) if layer.down is None else (layer.down.numel(), layer.up.numel())
        each_row += 2 * up + down + (0 if dtype is None else down + layer.weight.shape[0] * features)
    return 2 * (dout0.numel() // max(1, dout0.shape[-1])) * each_row


@operator(
    "frozen_layers_backward(Tensor dout0, Tensor? dout1, Tensor? dout2,"
    " Tensor? hidden0, Tensor? hidden1, Tensor? hidden2,"
    f" Tensor? input, Tensor? gain, str function, SymInt features, ScalarType? dtype, {_LAYERS}, {PRECISION})"
    f" -> ({', '.join(['Tensor?'] * (2 + 3 * MOST_LAYERS))})",
    _backward_names,
    flops=_backward_flops,
    stock=_stock_backward,
)
def frozen_layers_backward(run: Run, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the input and the gain, and then those of each `dropped`, each `down` and each `up`.

    `input` is what came before the activation, if there is one. `dtype` is its type, or None if neither it nor any
    `dropped` wants a gradient.
    """
    douts, hiddens = arguments[:MOST_LAYERS], arguments[MOST_LAYERS : 2 * MOST_LAYERS]
    input, gain, function, features, dtype, *fields = arguments[2 * MOST_LAYERS :]
    layers = layers_in(fields)

    def gradient_of(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else run.empty(tensor.shape, dtype=tensor.dtype)

    dinput = None if dtype is None else run.empty((*douts[0].shape[:-1], features), dtype=dtype)
    dgain = gradient_of(gain)
    ddropped = [None if dtype is None else gradient_of(layer.dropped) for layer in layers]
    ddowns, dups = [gradient_of(layer.down) for layer in layers], [gradient_of(layer.up) for layer in layers]
    run(
        "frozen_layers_backward",
        douts=douts[: len(layers)],
        input=input,
        function=function or None,
        gain=gain,
        **_native_lists(layers),
        hiddens=hiddens[: len(layers)],
        dinput=dinput,
        dgain=dgain,
        ddropped=ddropped,
        ddowns=ddowns,
        dups=dups,
    )
    return dinput, dgain, *_padded(ddropped), *_padded(ddowns), *_padded(dups)


def _save(
    ctx: Any,
    outputs: tuple[Tensor | None, ...],
    input: Tensor,
    preactivation: Tensor | None,
    gain: Tensor | None,
    function: str,
    **named: Any,
) -> None:
    layers, needs = _named_layers(named), ctx.needs._asdict()
    if any(needs[f"weight{slot}"] or needs[f"bias{slot}"] for slot in _SLOTS):
        raise RuntimeError("frozen_layers: weights and biases must not require a gradient")
    ctx.function, ctx.constants = function, [(layer.scale, layer.format) for layer in layers]
    ctx.wants_input = any(needs[name] for name in ("input", "preactivation", "gain", *(f"dropped{i}" for i in _SLOTS)))
    source = input if preactivation is None else preactivation
    # The layers are linear in their input, so only an activation and the adapters read it.
    is_read = function or any(layer.down is not None and layer.dropped is None for layer in layers)
    others = [source if is_read else None, gain]
    for layer, hidden in zip(layers, outputs[MOST_LAYERS:], strict=False):
        others += layer.down, layer.up, layer.dropped, layer.block_scales, hidden
    save_layers(ctx, source, [layer.weight for layer in layers], reads_weights=True, others=others)


@frozen_layers.gradient(_save, outputs=MOST_LAYERS)
def _(ctx: Any, *douts: Tensor | None) -> Gradients:
    _, weights, (input, gain, *of_layers) = saved_layers(ctx)
    dtype = ctx.input_type if ctx.wants_input or ctx.function else None
    slots, layers, hiddens = [], [], []
    for slot, (weight, (scale, format)) in enumerate(zip(weights, ctx.constants, strict=True)):
        down, up, dropped, block_scales, hidden = of_layers[5 * slot : 5 * slot + 5]
        if douts[slot] is not None and (dtype is not None or down is not None):
            slots.append(slot)
            layers.append(Layer(weight, None, down, up, scale, dropped, block_scales, format))
            hiddens.append(hidden)
    if not slots:
        return {}
    dinput, dgain, *of_adapters = frozen_layers_backward(
        *_padded([douts[slot] for slot in slots]),
        *_padded(hiddens),
        *(input, gain, ctx.function, ctx.features, dtype),
        *flattened(layers),
        ctx.precision,
    )
    gradients = {"preactivation" if ctx.function else "input": input_gradient(ctx, dinput), "gain": dgain}
    for number, field in enumerate(("dropped", "down", "up")):
        gradients |= {f"{field}{slot}": of_adapters[number * MOST_LAYERS + i] for i, slot in enumerate(slots)}
    return gradients
