"""Runs `imbrex bench` on the simulated Sunway chip. Every figure comes from its cycle model."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

import imbrex
from imbrex import functional
from imbrex._cli import files
from imbrex._cli.errors import UsageError
from imbrex._runtime.native import native

GROUPS = 6
# These are one core group's FLOP/s, and its bytes read and written in a second.
PEAK, READ_RATE, WRITE_RATE = 2304e9, 47.8e9, 36e9


@dataclass(frozen=True)
class Operator:
    """Describes one forward pass. `read` and `written` count floats, each once."""

    name: str
    function: Callable[..., object]
    shapes: Sequence[tuple[int, ...]]
    flops: int
    read: int
    written: int
    is_headline: bool = False

    def seconds(self, groups: int = 1, double_buffers: bool = True, doubled: Sequence[str] = ()) -> float:
        arguments = [torch.ones(shape) for shape in self.shapes]
        native.set_model(groups, double_buffers, list(doubled))
        try:
            start = native.modelled_seconds()
            self.function(*arguments)
            return float(native.modelled_seconds() - start)
        finally:
            native.set_model(GROUPS, True, [])

    def shares(self, seconds: float) -> dict[str, float]:
        moving = 4 * (self.read / READ_RATE + self.written / WRITE_RATE)
        return {"of_peak": self.flops / PEAK / seconds, "of_bandwidth": moving / seconds}

    def share(self, **settings: Any) -> float:
        return self.shares(self.seconds(**settings))["of_peak" if self.flops else "of_bandwidth"]


def operators(side: int) -> list[Operator]:
    rows, columns = 4 * side, 1024
    size, square, heads = rows * columns, side * side, (side // 32, 6, 256, 64)
    per_head = heads[0] * heads[1] * heads[2]

    def passing(
        name: str, function: Callable[..., object], reads: int = 1, writes: int = 1, weights: int = 0
    ) -> Operator:
        is_headline = name in ("add", "layer_norm", "softmax")
        return Operator(
            f"{name} {rows}x{columns}",
            function,
            [(rows, columns)] * reads + [(columns,)] * weights,
            0,
            reads * size,
            writes * size,
            is_headline,
        )

    return [
        Operator(
            f"matmul {side}x{side}x{side}", functional.matmul, [(side, side)] * 2, 2 * side**3, 2 * square, square, True
        ),
        Operator(
            f"linear {side}x768x768",
            functional.linear,
            [(side, 768), (768, 768), (768,)],
            2 * side * 768**2,
            (side + 768) * 768,
            side * 768,
        ),
        Operator(
            f"attention {'x'.join(map(str, heads))}",
            functional.scaled_dot_product_attention,
            [heads] * 3,
            4 * per_head * 256 * 64,
            3 * per_head * 64,
            per_head * 64,
        ),
        passing("add", functional.add, reads=2),
        passing("layer_norm", lambda x, *weights: functional.layer_norm(x, (columns,), *weights), weights=2),
        passing("softmax", partial(functional.softmax, dim=1)),
        passing("rms_norm", lambda x, weight: functional.rms_norm(x, (columns,), weight), weights=1),
        passing("gelu", functional.gelu),
        passing("dropout", functional.dropout),
        passing("sum", partial(functional.sum, dim=0), writes=0),
        passing(
            "cross_entropy", partial(functional.cross_entropy, target=torch.zeros(rows, dtype=torch.int64)), writes=0
        ),
    ]


class _Block(nn.Module):
    """Runs a block of ViT-tiny. It calls `functional`, since which calls pay on this host says nothing of the chip."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in [(192, 192)] * 4 + [(192, 768), (768, 192)])
        self.gains = nn.ParameterList(torch.ones(192) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *projections, out, up, down = (
            partial(functional.linear, weight=layer.get_parameter("weight"), bias=layer.get_parameter("bias"))
            for layer in self.layers
        )
        normal = functional.layer_norm(x, (192,), self.gains[0])
        heads = (project(normal).unflatten(2, (3, 64)).transpose(1, 2) for project in projections)
        x = functional.add(x, out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return functional.add(x, down(functional.gelu(up(functional.layer_norm(x, (192,), self.gains[1])))))


def vit_step(images: int) -> dict[str, float]:
    """Returns each kernel's seconds in a step of one block. A whole ViT-tiny has twelve."""
    block, x = _Block(), torch.randn(images, 197, 192, requires_grad=True)
    with imbrex.profile() as profile:
        block(x).backward(torch.randn_like(x))
        imbrex.optim.AdamW(block.parameters()).step()
    return dict(sorted(profile._seconds_by_kernel.items(), key=lambda item: -item[1]))


def run(args: argparse.Namespace) -> int:
    if args.plot:
        raise UsageError("--plot draws measurements, and this target has only a model")
    if args.json:
        files.check_writable(args.json)
    known = operators(512 if args.quick else 2048)
    chosen = [operator for operator in known if any(text in operator.name for text in args.only or [""])]
    if not chosen:
        raise UsageError(f"no workload's name holds that. They are: {'; '.join(operator.name for operator in known)}")
    report: dict[str, Any] = {"target": imbrex.target(), "modelled": True, "results": {}, "variants": {}}
    counts = [1, GROUPS] if args.quick else range(1, GROUPS + 1)

    print("target sim-sunway: every figure is modelled, and nothing ran on the chip\n")
    print(f"{'forward, on one group':28}{'ms':>9}{'of peak':>9}{'of bandwidth':>14}   speed-up by groups")
    for operator in chosen:
        seconds = {groups: operator.seconds(groups) for groups in counts}
        shares, scaling = operator.shares(seconds[1]), {groups: seconds[1] / time for groups, time in seconds.items()}
        report["results"][operator.name] = {"seconds": seconds[1], **shares, "scaling": scaling}
        peak = f"{shares['of_peak']:.1%}" if operator.flops else ""
        speedups = "  ".join(f"{groups}: {speedup:.2f}x" for groups, speedup in scaling.items())
        print(
            f"{operator.name:28}{seconds[1] * 1e3:9.3f}{peak:>9}{shares['of_bandwidth']:14.1%}   {speedups}", flush=True
        )

    headline = [operator for operator in chosen if operator.is_headline]
    variants: dict[str, dict[str, Any]] = {"as it is": {}, "no double buffering": {"double_buffers": False}}
    variants |= {} if args.quick else {f"twice the {name}": {"doubled": [name]} for name in native.assumed_costs()}
    variants["every assumed cost doubled"] = {"doubled": native.assumed_costs()}
    if headline:
        print(f"\n{'of peak or bandwidth':32}" + "".join(f"{operator.name.split()[0]:>12}" for operator in headline))
        for name, settings in variants.items():
            found = report["variants"][name] = {operator.name: operator.share(**settings) for operator in headline}
            print(f"{name:32}" + "".join(f"{share:12.1%}" for share in found.values()), flush=True)

    if not args.only:
        images = 2 if args.quick else 32
        step = report["vit_block_seconds"] = vit_step(images)
        print(f"\na step of one ViT-tiny block, on {images} images and six groups")
        for name, time in step.items():
            print(f"{name:42}{time * 1e3:9.3f} ms{time / sum(step.values()):7.0%}")
    if args.json:
        files.write_json(args.json, report)
    return 0
