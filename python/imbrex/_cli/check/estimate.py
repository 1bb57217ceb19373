"""Writes the estimate of an epoch's time and of the peak memory, and says what makes the job fit or go faster."""

import math
from dataclasses import dataclass

from imbrex._cli.check.advice import LEAST_GAIN
from imbrex._cli.check.costs import Cost, Costs
from imbrex._cli.check.units import duration, gigabytes
from imbrex._runtime.native import RESIDENT_SHARE

_MARGIN = 1.1  # A job is said to fit only if it would with so much more than its estimate.


@dataclass(frozen=True)
class Estimate:
    samples: int
    batch: int
    free_bytes: int  # A job could have so many, within the limits of its control groups.
    base_bytes: int  # Python and its libraries take so many.
    checkpointing: bool
    setting: str  # A trainer's configuration has this name for checkpointing.
    trains_all: bool
    stock: Cost
    full_width: Costs
    four_bits: Costs | None = None

    def _needed(self, cost: Cost) -> float:
        return self.base_bytes + cost.memory.needed

    def _fits(self, cost: Cost | None) -> bool:
        return cost is not None and self._needed(cost) * _MARGIN <= self.free_bytes

    def has_room_for(self, costs: Costs) -> bool:
        """Says whether the job fits with checkpointing or without."""
        return self._fits(costs.advised) or self._fits(costs.switched)

    def _row(self, name: str, cost: Cost, packs: bool) -> str:
        """`packs` adds the packed weights that there is room for. Of 4-bit weights, next to none are kept."""
        needed = self._needed(cost)
        peak = needed + packs * min(cost.memory.packed, RESIDENT_SHARE * max(0, self.free_bytes - needed))
        verdict = "" if self._fits(cost) else "too tight" if needed <= self.free_bytes else "does not fit"
        epoch = duration(cost.seconds * math.ceil(self.samples / self.batch))
        return f"{name:28}{cost.seconds:9,.2f} s{epoch:>12}{gigabytes(peak):>14}  {verdict}".rstrip()

    def _rows(self, name: str, costs: Costs, packs: bool) -> list[str]:
        switch = f"  {'without' if self.checkpointing else 'with'} checkpointing"
        named = {name: costs.advised, '  with precision="int8"': costs.int8, switch: costs.switched}
        return [self._row(name, cost, packs) for name, cost in named.items() if cost is not None]

    def _on_checkpointing(self, costs: Costs) -> list[str]:
        if costs.switched is None:
            return []
        on, off = (costs.advised, costs.switched) if self.checkpointing else (costs.switched, costs.advised)
        if not self._fits(off):
            verb = "Keep" if self.checkpointing else "Turn"
            return [f"{verb} checkpointing on, since the job needs {gigabytes(self._needed(off))} without it."]
        if (gain := on.seconds / off.seconds) < LEAST_GAIN:
            return ["Turning checkpointing off would fit, but gains nothing."]
        return [
            f"Turning checkpointing off would fit, and gains {gain:.2f}x.",
            f"TRL turns it on by default, so pass {self.setting}=False, or --{self.setting} false.",
        ]

    def _verdict(self) -> list[str]:
        if self.has_room_for(self.full_width):
            return self._on_checkpointing(self.full_width)
        if self.four_bits is not None and self.has_room_for(self.four_bits):
            return [
                "Loading in 4 bits is what makes it fit. Leave dtype out of from_pretrained, and pass:",
                "    quantization_config=imbrex.QuantizationConfig(bits=4)",
                *self._on_checkpointing(self.four_bits),
            ]
        lora = "--lora, which can also train on 4-bit weights, or " * self.trains_all
        return [f"The job does not fit. Try {lora}a smaller --batch or --length."]

    def __str__(self) -> str:
        return "\n".join([
            f"This is an estimate for {self.samples:,} samples in batches of {self.batch}, "
            f"with {gigabytes(self.free_bytes)} of memory free.",
            "",
            f"{'':28}{'step':>11}{'epoch':>12}{'peak memory':>14}",
            self._row("stock", self.stock, packs=False),
            *self._rows("imbrex", self.full_width, packs=True),
            *(self._rows("imbrex on 4-bit weights", self.four_bits, packs=False) if self.four_bits else []),
            *(["", *verdict] if (verdict := self._verdict()) else []),
        ])  # fmt: skip
