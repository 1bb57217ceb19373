"""Finds the padding of a block's input in the mask that the block is called with.

A checkpoint calls the block again with the same arguments, and so finds the same padding.
"""

import inspect
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.options import Options, options_of
from imbrex._ops.eligibility import unsupported_reason
from imbrex._ops.packing import Padding
from imbrex._runtime.native import is_forced
from imbrex._runtime.structure import repeated_blocks
from imbrex._runtime.target import is_gpu

# Whether True marks the padding, in the masks that go with a module's first input.
_MASKS = {"attention_mask": False, "src_key_padding_mask": True, "tgt_key_padding_mask": True}
_HIDDEN = -1e4  # the highest number that models add to hide a key
_LEAST_SHARE = 0.08  # of padding, below which packing costs more than it saves
_MIXING = (
    *(nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.AvgPool1d, nn.MaxPool1d, nn.RNNBase),
    *(nn.BatchNorm1d, nn.SyncBatchNorm, nn.GroupNorm, nn.InstanceNorm1d),
)


class PaddingState:
    """What a model's blocks and the modules above them share."""

    def __init__(self, new_compiler: Callable[[], Callable[..., Any]]) -> None:
        self.keys: deque[int] = deque(maxlen=1024)  # of recent batches' padding, to know a mask by another name
        self.recognised = 0  # calls of blocks
        self.new_compiler = new_compiler
        # For the kinds of block with a checkpoint inside them. Only a graph is computed again with the same packing.
        self.compilers: dict[type, Callable[..., Any]] = {}


def _key(is_real: Tensor) -> int:
    return hash((is_real.shape, *is_real.flatten().tolist()))


@cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _tensor_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    names = (*_parameters(type(module).forward), *map(str, range(len(args))))
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return {name: value for name, value in arguments.items() if type(value) is Tensor}


def _takes_mask(module: nn.Module) -> bool:
    return not _MASKS.keys().isdisjoint(_parameters(type(module).forward))


def _mixes_tokens(module: nn.Module) -> bool:
    """Padded tokens can also use up an expert's capacity, and no gradient would show that."""
    return isinstance(module, _MIXING) or any("capacity" in name for name in vars(module))


def mark_padded_blocks(model: nn.Module, new_compiler: Callable[[], Callable[..., Any]]) -> str:
    """Returns the reason, if there are none."""
    blocks = set(repeated_blocks(model)) or ({model} if _takes_mask(model) else set())
    if not blocks:
        return "the model has no ModuleList or Sequential of repeated blocks"
    mixing = {block for block in blocks if any(map(_mixes_tokens, block.modules()))}
    for parent in model.modules():
        if not mixing.isdisjoint(parent.children()):
            blocks -= set(parent.children())
    if not (blocks := blocks - mixing):
        return "padding can reach real tokens through its convolutions, experts of limited capacity or the like"
    state = PaddingState(new_compiler)
    for module in model.modules():
        is_above = (module is model or _takes_mask(module)) and not blocks.isdisjoint(module.modules())
        if (module in blocks or is_above) and (options := options_of(module)) is not None:
            options.padding_state, options.skips_padding = state, module in blocks
    return ""


def _real_tokens(mask: Tensor, true_hides: bool) -> tuple[Tensor, Tensor] | None:
    """The keys that any query sees, and the queries that see any key, if the mask is one of self-attention."""
    if not mask.is_cpu or not 2 <= mask.dim() <= 4 or mask.numel() == 0 or mask.requires_grad:
        return None
    if mask.is_floating_point() and (true_hides or mask.dim() > 2 or mask.min() < 0 or mask.max() != 1):
        visible = mask > _HIDDEN
    else:
        visible = ~mask.bool() if true_hides else mask.bool()
    visible = visible.view(torch.uint8)[(slice(None), *[None] * (4 - mask.dim()))].amax(1)
    is_real = visible.amax(1)
    if visible.shape[1] > 1 and not (visible.shape[1] == visible.shape[2] and visible.diagonal(0, 1, 2).equal(is_real)):
        return None
    return (is_real.bool(), visible.amax(2).bool()) if is_real.amax(1).all() else None


def _find_mask(
    block: nn.Module, arguments: dict[str, Tensor], tokens: Tensor, state: PaddingState
) -> tuple[Tensor, Tensor, Tensor] | None:
    """With what `_real_tokens` gives."""
    others = [value for value in arguments.values() if value is not tokens]
    has_second_sequence = any(
        t.dim() == 3 and t.is_floating_point() and t.shape[:2] == tokens.shape[:2] for t in others
    )
    if has_second_sequence and sum("mask" in name for name in _parameters(type(block).forward)) < 2:
        return None  # the one mask might be that sequence's
    for name, true_hides in _MASKS.items():
        if name in arguments:
            found = _real_tokens(arguments[name], true_hides)
            return found and (arguments[name], *found)
    if _takes_mask(block) or has_second_sequence:
        return None
    for mask in others:
        for true_hides in False, True:
            if (found := _real_tokens(mask, true_hides)) and _key(found[0]) in state.keys:
                return mask, *found
    return None


def _is_batch_first(block: nn.Module, tokens: Tensor, arguments: dict[str, Tensor], shape: torch.Size) -> bool | None:
    if shape[0] != shape[1]:
        return {shape: True, shape[::-1]: False}.get(tokens.shape[:2])
    orders = {part.batch_first for part in block.modules() if isinstance(part, nn.MultiheadAttention)}
    orders = orders or ({True} if "attention_mask" in arguments else set())
    return orders.pop() if len(orders) == 1 and tokens.shape[:2] == shape else None


def padding_of(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Padding | None:
    """None if there is too little, or any doubt."""
    options = options_of(block)
    if options is None or not options.skips_padding or options.padding_state is None:
        return None
    with compat.without_overrides():
        arguments = _tensor_arguments(block, args, kwargs)
        tokens = next(
            (t for name in (*_parameters(type(block).forward)[:1], "0") if (t := arguments.get(name)) is not None), None
        )
        if tokens is None or tokens.dim() != 3 or is_gpu(tokens.device) or unsupported_reason(tokens):
            return None
        if (found := _find_mask(block, arguments, tokens, options.padding_state)) is None:
            return None
        mask, is_real, sees_any = found
        if (is_batch_first := _is_batch_first(block, tokens, arguments, is_real.shape)) is None:
            return None
        options.padding_state.recognised += 1
        is_live = is_real.clone()
        is_live[:, :-1] |= is_real[:, 1:]  # the last of the left padding predicts the first real token
        if mask.is_floating_point():  # and if it sees no key, a finite mask lets it attend to all
            is_live |= (is_live & ~sees_any).any(1, keepdim=True)
        skipped = is_live.numel() - int(is_live.count_nonzero())
        if skipped <= (0 if is_forced() else _LEAST_SHARE * is_live.numel()):
            return None
        return Padding.of(tokens, mask, is_live if is_batch_first else is_live.T)


def call_noting_masks(
    module: nn.Module, options: Options, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For a module above the blocks."""
    state, is_padded = options.padding_state, False
    assert state is not None
    with compat.without_overrides():
        for name, mask in _tensor_arguments(module, args, kwargs).items():
            if name in _MASKS and mask.dim() == 2 and not (compat.is_transforming() or compat.is_jit_tracing()):
                if is_gpu(mask.device):
                    options.warn_once("skip_padding has no effect on a GPU, where reading the mask would mean waiting")
                elif (found := _real_tokens(mask, _MASKS[name])) and not found[0].all():
                    state.keys.append(_key(found[0]))
                    is_padded = True
    before = state.recognised
    outputs = call(*args, **kwargs)
    if is_padded and module.training and state.recognised == before:
        options.warn_once("skip_padding has no effect: no block gets its tokens with a mask that shows their padding")
    return outputs
