"""Turns the arguments of `flex_attention` into the masks that the attention kernel takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.strides import without_repeats
from imbrex._flex_attention.score_mod import TensorIndices


def _indices(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32)


def _vectorised(function: Callable[..., Tensor], axes: Sequence[str]) -> Callable[..., Tensor]:
    """Maps a function over `axes`, from the outermost. Each has an "x" for every argument that varies along it."""
    for axis in reversed(axes):
        function = torch.vmap(function, tuple(0 if mark == "x" else None for mark in axis))
    return function


def modified_scores(score_mod: Callable[..., Tensor], scores: Tensor | None, shape: Sequence[int]) -> Tensor:
    """Applies `score_mod` to all the scores.

    If `scores` is None they are zero, and the result has size one along the axes that `score_mod` ignores.
    """
    mark = "." if scores is None else "x"
    vectorised = _vectorised(score_mod, [mark + axis for axis in ("x...", ".x..", "..x.", "...x")])
    with TensorIndices():
        result = vectorised(torch.zeros(()) if scores is None else scores, *map(_indices, shape))
    return without_repeats(result) if scores is None else result


def _listed_blocks(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Returns a flag for each block, which is set for the first `counts` of each row's `indices`."""
    is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
    flags = torch.zeros(*indices.shape[:-1], columns + 1, dtype=torch.bool)
    return flags.scatter_(-1, indices.long().where(is_listed, columns), True)[..., :columns]


def dense_mask(block_mask: Any, shape: Sequence[int]) -> Tensor:
    """Expands a block mask to a flag for each score. `mask_mod` is asked only about partly visible blocks."""
    batch, heads, queries, keys = shape
    if tuple(block_mask.shape[-2:]) != (queries, keys):
        raise ValueError(
            f"flex_attention: block_mask is for {block_mask.shape[-2]} queries and {block_mask.shape[-1]} keys,"
            f" but there are {queries} and {keys}"
        )
    height, width = min(block_mask.BLOCK_SIZE[0], queries), min(block_mask.BLOCK_SIZE[1], keys)
    columns = -(-keys // width)
    partial = _listed_blocks(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None:
        full = _listed_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    partial, full = (flags[(None,) * (4 - flags.dim())] for flags in (partial, full))
    if any(own not in (1, size) for own, size in zip(full.shape, (batch, heads), strict=False)):
        raise ValueError(
            f"flex_attention: block_mask is for {full.shape[0]} batch entries and {full.shape[1]} heads,"
            f" but there are {batch} and {heads}"
        )

    row, column = partial.flatten(0, 1).any(0).nonzero().int().unbind(1)
    flags = full[:, :, row, column, None, None]
    if len(row) > 0:
        query = (row[:, None] * height + _indices(height)).clamp(max=queries - 1)
        key = (column[:, None] * width + _indices(width)).clamp(max=keys - 1)
        mask_mod = _vectorised(block_mask.mask_mod, ["x...", ".x..", "..xx", "..x.", "...x"])
        with TensorIndices():
            visible = without_repeats(mask_mod(_indices(batch), _indices(heads), query, key))
        flags = flags | (partial[:, :, row, column, None, None] & visible)

    mask = torch.empty(*flags.shape[:2], full.shape[2], height, columns, width, dtype=torch.bool)
    mask.copy_(full.repeat_interleave(width, -1).view(*full.shape[:3], 1, columns, width))
    mask.transpose(3, 4)[:, :, row, column] = flags
    return mask.flatten(4).flatten(2, 3)[..., :queries, :keys]
