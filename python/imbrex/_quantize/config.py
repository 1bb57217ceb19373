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
    quant_method: str = field(default=METHOD, init=False, repr=False)

    def __post_init__(self) -> None:
        check_bits("QuantizationConfig", self.bits)

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> "QuantizationConfig":
        return cls(bits=options.get("bits", 4))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def check_bits(caller: str, bits: Any) -> None:
    if type(bits) is not int or bits not in BLOCK_BYTES:
        raise ValueError(f"{caller}: bits must be 4 or 8, but is {bits!r}")


def check_target(caller: str) -> None:
    if not has_cpu_kernels(CPU):
        raise RuntimeError(f"{caller}: the target {target()} has no kernel for it. Leave IMBREX_TARGET out")
