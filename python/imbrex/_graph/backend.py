"""The torch.compile back end "imbrex". What no rule matches runs as `optimize` would run it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from imbrex._graph.blocks import mark_blocks
from imbrex._graph.compile_graph import fuse, lower, runner
from imbrex._runtime.native import IS_OFF
from imbrex._torch_compat import traced_modules


def imbrex(module: GraphModule, example_inputs: Sequence[torch.Tensor], **ignored: Any) -> Callable[..., Any]:
    if IS_OFF:
        return module.forward
    for model in traced_modules():  # After a graph break, Dynamo does not look into a checkpoint.
        mark_blocks(model, is_implied=True)
    fuse(module)
    return runner(*lower(module))
