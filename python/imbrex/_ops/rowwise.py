"""The stock calls that compute each token's row from that row alone, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

PRODUCTS = {"linear", "addmm"}
NORMS = {"layer_norm", "rms_norm"}
ACTIVATIONS = {"gelu", "silu", "relu", "leaky_relu", "mish", "softplus", "tanh", "sigmoid"}
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "erf", "abs", "clamp"}
COPIES = {"to", "float", "type_as", "contiguous", "clone", "dropout"}
# These two only if the result still has a row for each token.
ALONG_ROWS = {"mean", "sum", "var", "chunk", "split"}
RESHAPES = {"view", "reshape", "flatten"}

ELEMENTWISE = ACTIVATIONS | ARITHMETIC | COPIES
NAMES = PRODUCTS | NORMS | ELEMENTWISE | ALONG_ROWS | RESHAPES


def row_arguments(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> list[int]:
    """The places of the arguments that have a row for each of the result's. Empty if the call is of another kind."""
    if name not in NAMES or not args or "out" in options:
        return []
    if name in ELEMENTWISE:
        if any(isinstance(value, Tensor) for value in options.values()):
            return []
        return [place for place, arg in enumerate(args) if isinstance(arg, Tensor) and arg.dim() > 1]
    if name == "addmm":
        return [1] if len(args) == 3 and args[0].dim() <= 1 else []
    if name == "linear":
        return [0] if len(args) > 1 and args[1].dim() == 2 else []
    if name in NORMS:
        shape = args[1] if len(args) > 1 else options.get("normalized_shape")
        return [0] if isinstance(shape, tuple | list) and len(shape) == 1 else []
    return [0] if isinstance(args[0], Tensor) else []
