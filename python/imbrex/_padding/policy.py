"""Starts a tracker for the outermost call of a model, and learns from each call how to treat the next of its kind."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import Call
from imbrex._eager.options import KEY, Changes, Options, options_of
from imbrex._eager.replay import is_recomputing
from imbrex._eager.scope import is_in_function
from imbrex._graph.block_call import BlockCall, BlockGraph
from imbrex._padding.current import COMPILED_CODE, of_thread
from imbrex._runtime import counters
from imbrex._runtime.modes import announce_read, callers_modes
from imbrex._runtime.native import native
from imbrex._runtime.steps import pushing, setting

if TYPE_CHECKING:
    from imbrex._padding.tracker import Tracker

_LONGEST_WAIT = 64  # It is counted in calls.
_UNPADDED_CALLS = 3  # After so many calls in a row with no padding, the next one only looks whether it has some.


class _Habit:
    """What the calls of one kind have done with their padding.

    A replay costs a forward pass, so each one makes it take longer to skip again. Following the rows costs a little
    too, so a kind that keeps reading them is followed less and less often.
    """

    def __init__(self, skips_at_once: bool) -> None:
        self.unread = 0  # So many calls in a row have left the rows unread.
        self.needed = 0 if skips_at_once else 1  # So many have to before they are skipped.
        self.rest = self._next_rest = 0  # So many are not followed at all.
        self.unpadded = 0  # So many in a row have had no padding.

    def learn(self, tracker: "Tracker") -> None:
        self.unpadded = 0 if tracker.found_padding else self.unpadded + 1
        if tracker.reader == COMPILED_CODE:  # To follow such a call again would compile that code again.
            self.rest = sys.maxsize
        elif tracker.why_not_skipped:
            self.unread, self.needed = 0, max(1, min(_LONGEST_WAIT, self.needed * (4 if tracker.has_replayed else 1)))
            self.rest, self._next_rest = self._next_rest, min(_LONGEST_WAIT, 8 * self._next_rest + 8)
        elif tracker.has_replayed:  # It met calls that cannot be replayed, and has yet to see where they lead.
            self.needed = 1
        elif tracker.has_watched_padding:
            self.unread, self._next_rest = self.unread + 1, 0


def tracking(module: nn.Module, options: Options, call: Call, is_compiling: bool) -> Call:
    """Returns the call of a module. If it is the outermost with traced blocks inside, their padding is now followed."""
    if is_compiling and _is_promised(options):
        options.model.warn_once("skip_padding has no effect under torch.compile. Use optimize(model, compile=True)")
    if is_compiling:
        announce_read(COMPILED_CODE, None)
    if is_compiling or not options.may_be_tracing():
        return call
    if of_thread.backward_pass != (backward_pass := compat.backward_pass_id()):
        is_block_in_backward = options.is_traced and backward_pass != -1
        return call if is_block_in_backward else partial(_call_outermost, module, options, call, is_recomputing())
    if of_thread.tracker is not None and _is_promised(options):  # A wrapper, such as a loss module, has called it.
        return partial(_call_promised, of_thread.tracker, call)
    return call


def _is_promised(options: Options) -> bool:
    return options.is_root and options.skip_padding is True


def _call_promised(tracker: "Tracker", call: Call, /, *args: Any, **kwargs: Any) -> Any:
    outputs = call(*args, **kwargs)
    tracker.accept_promise(outputs)
    return outputs


def _parts(module: nn.Module, enters_blocks: bool) -> Iterator[nn.Module]:
    yield module
    if enters_blocks or (options := options_of(module)) is None or not options.is_traced:
        for child in module.children():
            yield from _parts(child, enters_blocks)


def _count_hooks(module: nn.Module, options: Options, is_distributed: bool) -> int:
    """A hook often keeps what it is given, so a call with other hooks is of another kind.

    Most modules are inside the blocks, where a new hook only costs a replay. They count only if FSDP may prevent that.
    """
    changes, dicts = options.model.hooks.get((id(module), is_distributed), (-1, []))
    if changes != Changes.count:
        dicts = [each for part in _parts(module, enters_blocks=is_distributed) for each in compat.hooks_of(part)]
        options.model.hooks[id(module), is_distributed] = Changes.count, dicts
    return sum(map(len, dicts))


def _call_outermost(
    module: nn.Module, options: Options, call: Call, is_recomputation: bool, /, *args: Any, **kwargs: Any
) -> Any:
    steps = [setting(of_thread, "backward_pass", compat.backward_pass_id())]
    is_promised = _is_promised(options)
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()  # DDP counts gradients.
    hooks = _count_hooks(module, options, is_distributed)
    kind = id(module), is_promised, module.training, torch.is_grad_enabled(), len(args), given, hooks
    habit = options.model.habits.setdefault(kind, _Habit(skips_at_once=is_promised and not (hooks or is_distributed)))
    is_watched = callers_modes() or compat.dispatch_mode_count() or compat.is_transforming() or compat.is_jit_tracing()
    # A replay can send a parameter its gradient in two parts, and DDP raises an error at the second.
    needs_promise = is_distributed and not is_promised and (torch.is_grad_enabled() or is_in_function())
    is_off = options.skip_padding is False or needs_promise or not compat.CAN_REPLACE_TENSORS
    if is_recomputation or is_watched or is_off or habit.rest:
        habit.rest = max(0, habit.rest - (not is_recomputation))
        return native.call_between([*steps, setting(of_thread, "tracker", None)], call, args, kwargs)

    from imbrex._padding.tracker import Tracker  # It imports FX's shapes, which takes seconds.

    only_looks = habit.unpadded >= _UNPADDED_CALLS
    tracker = Tracker(
        may_skip=habit.unread >= habit.needed,
        is_promised=is_promised,
        is_learned=habit.unread > 0,
        only_looks=only_looks,
        caller=_call_outermost.__code__,
    )
    steps += [setting(of_thread, "tracker", tracker), *([] if only_looks else [pushing(tracker)])]
    try:
        outputs = native.call_between(steps, call, args, kwargs)
        tracker.sentinel.end()
        tracker.end(outputs)
    except BaseException as error:
        tracker.sentinel.end()
        if isinstance(error, Exception):
            tracker.abandon()
        if tracker.reader:
            habit.learn(tracker)
        raise
    habit.learn(tracker)
    options.model.may_skip_padding |= habit.unread > 0
    if reason := tracker.why_not_skipped:
        counters.record_note(note := f"The padding was computed, because of {reason}")
        if is_promised and module.training:
            options.model.warn_once(f"skip_padding=True has no effect in such a call. {note}")
    elif tracker.has_replayed:
        counters.record_note("The padding was computed, to learn whether calls of this kind read it")
    return outputs


def run_graph(call: BlockCall, graph: BlockGraph, inputs: Sequence[Any]) -> Any:
    """Runs a block's graph. A recomputation skips the rows that its forward pass did."""
    if "skipped" in call.notes:
        call.may_be_repeated = False
        return graph.run(*inputs) if (skipped := call.notes["skipped"]) is None else skipped.recompute(graph, inputs)
    call.notes["skipped"] = None
    tracker = of_thread.tracker if of_thread.backward_pass == compat.backward_pass_id() else None
    if tracker is None:
        return graph.run(*inputs)
    call.may_be_repeated = call.may_be_repeated and tracker.only_looks  # A look at the first layer is enough.
    options = call.block.__dict__.get(KEY)
    return tracker.run_block(call, graph, inputs, is_allowed=options is None or options.skip_padding is not False)
