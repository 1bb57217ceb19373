"""Decides which calls of a model's repeated blocks run as graphs. One graph serves every layer of a class."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _dynamo_compat as dynamo_compat
from imbrex import _torch_compat as compat
from imbrex._eager.module_call import Call, with_forward
from imbrex._eager.options import KEY, Changes, ModelState, Options, implied_options, mark, options_of
from imbrex._eager.replay import is_recomputed_alike, notes_on_call
from imbrex._eager.scope import of_thread
from imbrex._eager.small_inference import call_with_mode_if_needed
from imbrex._graph import readiness
from imbrex._graph.block_call import BlockCall
from imbrex._graph.compiler import ONLY_WHEN_ASKED, BlockCompiler, Untraced, is_on_usual_cpu
from imbrex._graph.decoding.decoder import Decoder
from imbrex._graph.kv_cache import find_filling
from imbrex._graph.structure import places_in_lists, repeated_blocks
from imbrex._runtime import counters
from imbrex._runtime.calls import tensors_in
from imbrex._runtime.modes import has_callers_mode
from imbrex._runtime.native import native

_WAITING = "the model has not yet done enough work to pay for tracing"
_WATCHED = "a transform, a tracer or a mode is active"
_OBJECTIONS = compat.is_functorch_active, compat.has_dual_level, compat.is_jit_tracing, compat.has_global_hooks


def mark_blocks(model: nn.Module, is_implied: bool = False, or_itself: bool = False) -> bool:
    """Marks the blocks to be traced, and returns whether there were any."""
    blocks, shared = set(repeated_blocks(model)) or ({model} if or_itself else set()), ModelState()
    places = places_in_lists(model)
    for block in blocks:
        options = options_of(block) or replace(implied_options() if is_implied else Options(), model=shared)
        if not options.is_traced or (is_implied and not options.compile):
            compile, place = is_implied or options.compile, places.get(block, 0)
            mark(block, replace(options, is_traced=True, holds_traced=True, place=place, compile=compile))
    for module in () if is_implied else model.modules():
        if (above := options_of(module)) is not None and (inside := blocks.intersection(module.modules())):
            mark(module, replace(above, holds_traced=True, block_count=len(inside)))
    return bool(blocks)


def tracing(module: nn.Module, options: Options, call: Call, is_compiling: bool) -> Call:
    """Returns the call of a module. That of a block, or of a small model, now runs its graph, between its hooks."""
    if not options.holds_traced or (is_compiling and not options.traces_at_once()):
        return call
    is_bare = call == compat.call_module(module) and not (compat.has_hooks(module) or is_compiling)
    if options.is_traced:
        return partial(run_block, module) if is_bare else partial(_call_with_hooks, module, call)
    may_be_whole = (options.is_root or options.may_be_whole) and is_bare and not options.traces_at_once()
    return partial(_run_whole, module, options) if may_be_whole else call


@compat.never_compiled(nor_callees=False)
def _call_with_hooks(block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    forward = _run_block_outside_dynamo if compat.dynamo_callback() else run_block
    return with_forward(block, partial(forward, block), call, args, kwargs)


def run_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Does what the block's `forward` does. A recomputation takes the path of its forward pass."""
    options, notes = block.__dict__[KEY], notes_on_call(block)
    if "why_untraced" not in notes:
        notes["why_untraced"] = _why_not_yet(block, options, args, kwargs) or _why_not_now(block, options.model)
    return _run(BlockCall(block, args, kwargs, notes), options, is_whole=False)


_run_block_outside_dynamo = compat.outside_dynamo(run_block)


def _run_whole(model: nn.Module, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    notes = notes_on_call(model)
    if "why_untraced" not in notes:
        is_time = _is_time_for_whole(model, options, args, kwargs) and is_recomputed_alike()
        notes["why_untraced"] = _why_not_now(model, options.model) if is_time else _WAITING
    if notes["why_untraced"]:
        return model.forward(*args, **kwargs)
    return _run(BlockCall(model, args, kwargs, notes), options, is_whole=True)


def _is_time_for_whole(model: nn.Module, options: Options, args: Any, kwargs: dict[str, Any]) -> bool:
    """Counts the call. A root that gets its tensors inside an object leaves its turn to an inner module."""
    known, kind = _readiness_of(options.model), (model.training, torch.is_grad_enabled())
    if not known.may_be_whole(kind, blocks=options.block_count):
        return False
    tensors = tensors_in((args, kwargs))
    if known.is_first_call(model):
        for inner in map(options_of, model.modules()):
            if inner and inner is not options and inner.block_count == options.block_count and not inner.is_traced:
                inner.may_be_whole = not tensors
    if not tensors:
        return False
    with compat.without_overrides():
        elements = max(map(Tensor.numel, tensors))
    return known.count_whole(model, kind, elements, may_skip_padding=options.model.may_skip_padding)


def _run(call: BlockCall, options: Options, is_whole: bool) -> Any:
    block, on_success = call.block, None
    if not (reason := call.notes["why_untraced"]):
        model, is_asked = options.model, bool(options.compile or options.skip_padding)
        try:
            if isinstance(filling := find_filling(block, call.args, call.kwargs), str):
                if is_whole or torch.is_grad_enabled():
                    raise Untraced(filling)
                return _decoder_of(model).run(call, is_asked)
            if (compiler := model.compilers.get(key := (type(block), is_whole))) is None:
                compiler = model.compilers[key] = BlockCompiler(type(block).__name__, model, is_whole)
            call.may_be_repeated = not (torch.is_grad_enabled() or is_whole or call.is_in_function)
            call.keeps_every_row = call.may_be_repeated and of_thread.is_small
            return compiler.run(call, filling, partial(_changing_axes, call, model, is_whole), is_asked)
        except Untraced as untraced:
            reason = call.notes["why_untraced"] = untraced.reason
            on_success = untraced.on_success
    if counters.active:
        what = "is not traced yet" if reason is _WAITING else "was not traced whole" if is_whole else "was not compiled"
        counters.record_note(f"{type(block).__name__} {what}: {reason}")
    if of_thread.is_small and not is_whole:
        outputs = call_with_mode_if_needed(block, options, block.forward, *call.args, **call.kwargs)
    else:
        outputs = block.forward(*call.args, **call.kwargs)
    if on_success is not None:
        on_success()
    return outputs


def _decoder_of(model: ModelState) -> Decoder:
    if model.decoder is None:
        model.decoder = Decoder(model)
    return model.decoder  # type: ignore[no-any-return]


def _readiness_of(model: ModelState) -> readiness.Readiness:
    if model.readiness is None:
        model.readiness = readiness.Readiness()
    return model.readiness  # type: ignore[no-any-return]


def _why_not_yet(block: nn.Module, options: Options, args: Any, kwargs: dict[str, Any]) -> str:
    """Counts the call, if the block has to earn its graph."""
    if options.compile or options.skip_padding:
        return ""
    if not is_recomputed_alike():  # Another library's checkpoint could repeat an untraced call as a traced one.
        return "only compile=True traces it under another library's hooks on saved tensors"
    model, kind = options.model, (block.training, torch.is_grad_enabled())
    if model.is_ready(kind):
        return ""
    with compat.without_overrides():
        if not is_on_usual_cpu(args, kwargs):
            return ONLY_WHEN_ASKED
        if _readiness_of(model).count(block, kind, args, kwargs):
            model.ready.add(kind)
    return _WAITING


def _why_not_now(block: nn.Module, model: ModelState) -> str:
    if not dynamo_compat.can_trace():
        return "this release of PyTorch lacks a part of Dynamo that tracing needs"
    if not native.are_plain_unless(_OBJECTIONS, ()) or has_callers_mode():
        return "there are global hooks on modules" if compat.has_global_hooks() else _WATCHED
    count, is_mixed = model.mixes_precisions.get(id(block), (-1, False))
    if count != Changes.count:
        is_mixed = len({options.precision for options in map(options_of, block.modules()) if options}) > 1
        model.mixes_precisions[id(block)] = Changes.count, is_mixed
    return "its submodules have precisions of their own" if is_mixed else ""


def _changing_axes(call: BlockCall, model: ModelState, is_whole: bool) -> Sequence[tuple[Tensor, int]]:
    """Guesses the axes of the batch and of the length, so that one trace serves where Dynamo alone would make three.

    A trace for fixed sizes is the faster one. It is made if the sizes have stayed the same so far. With no history, it
    is made if the block is given nothing but its tokens, since texts come with masks or positions.
    """
    known, tensors = _readiness_of(model), [each for each in tensors_in((call.args, call.kwargs)) if each.dim()]
    if is_whole:
        is_fixed, tokens = known.have_all_kept_their_shapes(), [each for each in tensors if each.dim() == 2]
        sizes = {*(size for each in tokens for size in each.shape), *(len(each) for each in tensors)}
    else:
        known.observe(call.block, call.args, call.kwargs)
        has_kept, tokens = known.has_kept_its_shape(call.block), [each for each in tensors if each.dim() == 3]
        is_fixed = len(tensors) == 1 if has_kept is None else has_kept
        sizes = {size for each in tokens for size in each.shape[:2]}
    return [
        (tensor, axis)
        for tensor in ([] if is_fixed else tensors)
        for axis, size in enumerate(tensor.shape[:2] if tensor.dim() == 3 else tensor.shape)
        if size in sizes and size > 1 and type(tensor) is Tensor
    ]
