"""Holds the options of quantisation in the form that Transformers takes. This file does not import Transformers."""

from dataclasses import asdict, dataclass, field
from typing import Any

from imbrex._ops.quantized_format import BLOCK_BYTES
from imbrex._runtime.target import CPU, has_cpu_kernels, target

METHOD = "imbrex"


@dataclass
class QuantizationConfig:
    """Makes `from_pretrained(..., quantization_config=...)` quantise each weight as it loads, as `quantize` would."""

    bits: int = 4
    embeddings: bool = False
    output_layer: bool = False
    quant_method: str = field(default=METHOD, init=False, repr=False)

    def __post_init__(self) -> None:
        check_options("QuantizationConfig", self.bits, embeddings=self.embeddings, output_layer=self.output_layer)

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> "QuantizationConfig":
        return cls(**{name: options[name] for name in ("bits", "embeddings", "output_layer") if name in options})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def check_options(caller: str, bits: Any, **switches: Any) -> None:
    if type(bits) is not int or bits not in BLOCK_BYTES:
        raise ValueError(f"{caller}: bits must be 4 or 8, but is {bits!r}")
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{caller}: {name} must be True or False, but is {value!r}")


def check_target(caller: str) -> None:
    if not has_cpu_kernels(CPU):
        raise RuntimeError(f"{caller}: the target {target()} has no kernel for it. Leave IMBREX_TARGET out")
