"""Follows skipped rows through one call of a model, and gives stock's values to whatever reads them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import call_as
from imbrex._eager.replay import is_recomputed_alike
from imbrex._eager.scope import is_in_function
from imbrex._fused_loss.lazy_logits import LazyLogits
from imbrex._graph.block_call import BlockCall, BlockGraph
from imbrex._padding import survivors
from imbrex._padding.current import COMPILED_CODE, of_thread
from imbrex._padding.flow import Flow
from imbrex._padding.marks import Read
from imbrex._padding.rows import Padding
from imbrex._padding.rules import RULES
from imbrex._padding.sentinel import Sentinel
from imbrex._padding.skipping import Skipped, Verdict, Verdicts
from imbrex._padding.tape import Tape
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime.calls import DESCRIBING, only_waits, tensors_in, written_by
from imbrex._runtime.modes import Observer, below_observer
from imbrex._runtime.native import native
from imbrex._runtime.open_functions import open_functions

_HARMLESS = {*DESCRIBING, Tensor.stride, Tensor.is_contiguous, Tensor.element_size, compat.VERSION_GETTER}
_FREEING = "untyped_storage", "_typed_storage"  # FSDP frees a block's weights through these.
_LENDING = *_FREEING, "numpy", "__array__"  # They hand a tensor's memory out, and so count as writes.
_KNOWN_TYPES = Tensor, nn.Parameter, LazyLogits, QuantizedWeight

Finish = Callable[[Any], None]


@compat.constant_when_traced
def _stop_for_compiled_code() -> None:
    """Dynamo really runs this as it traces, which is before the compiled code can read anything."""
    if of_thread.tracker is not None:
        of_thread.tracker.hear_of(COMPILED_CODE, None)


class Tracker(Observer):
    """Watches one call of a model. Unless it `may_skip`, it only learns whether the rows would have been read.

    No replay is possible once another library's autograd.Function has used the rows, as a chunked loss does, or once
    FSDP has freed a block's weights. Rows are skipped ahead of that only if the caller has made the promise, and an
    earlier call has shown that they stay unread. `is_promised` and `is_learned` say so.
    """

    def __init__(self, may_skip: bool, is_promised: bool, is_learned: bool) -> None:
        super().__init__()
        self._may_skip, self._is_promised, self._is_learned = may_skip, is_promised, is_learned
        self._flow, self._verdicts = Flow(lambda tensor: tensor), Verdicts()
        self._tape: Tape | None = Tape(self._flow)
        self._has_gradients = torch.is_grad_enabled()
        self._skipped: list[Skipped] = []
        self._paddings: list[tuple[Padding, int]] = []  # Each has the width of its tokens.
        self._last_nodes: dict[Any, int] = {}  # The autograd nodes of the blocks' results have these numbers.
        self._promised = WeakIdKeyDictionary()
        self._is_following = False  # Some block has marked rows, and nothing has read them yet.
        self._is_over = False  # All values are stock's again, and stay so.
        self._has_ended = False  # The model has returned or raised.
        self.reader = ""
        self.has_replayed = False
        self.sentinel = Sentinel(self)

    @property
    def found_padding(self) -> bool:
        return bool(self._paddings)

    @property
    def why_not_skipped(self) -> str:
        return self.reader or ("" if self._paddings else self._verdicts.why_rejected)

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            _stop_for_compiled_code()
            assert not self._is_following  # Dynamo guards on this, so it comes here again for the next tracker that is.
            return func(*args, **kwargs)
        if not (self._is_following or self._is_over) or func in _HARMLESS or only_waits(func, args):
            return func(*args, **kwargs)
        steps = [self.sentinel.away] * self.sentinel.is_on_top()
        return native.call_between(steps, self._follow_call, (func, args, kwargs), {})

    def _follow_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        finishes = self._guarded(partial(self._before_call, func, args, kwargs)) if self._is_following else None
        results = func(*args, **kwargs)
        self._finish(finishes, results)
        return results

    def hear_of(self, reader: str, values: Any) -> None:
        def look() -> None:
            if values is None or self._flow.any_differs(values):
                raise Read(reader)

        if self._is_following:
            self._guarded(look)

    def _guarded(self, look: Callable[[], Any]) -> Any:
        """Returns what `look` does, unless that finds a read."""
        try:
            with compat.without_overrides():
                return look()
        except Read as read:
            reader = str(read)
        self._stop(reader)
        return None

    def _finish(self, finishes: Sequence[Finish] | None, results: Any) -> None:
        if finishes:
            self._guarded(lambda: [finish(results) for finish in finishes])

    def _stop(self, reader: str) -> None:
        """Makes everything stock's, and stops following. With no `reader`, the rows may well be unread."""
        tape, skipped = self._tape, self._skipped
        self.reader, self._is_following, self._is_over, self._skipped = reader, False, True, []
        self._flow, self._tape = Flow(lambda tensor: tensor), None
        if skipped and tape is None:
            raise RuntimeError(
                "Padded positions that imbrex.optimize(skip_padding=True) did not compute are needed, because of"
                f" {reader}. No earlier call needed them. Mask the padding, or leave skip_padding out."
            )
        if skipped and tape is not None:
            self.has_replayed = True
            for each in skipped:
                each.was_read = True
            native.call_between(below_observer()[0], tape.replay, (self._has_ended,), {})

    def _give_up_tape(self, cause: str) -> None:
        if not self._is_promised or any(map(compat.is_reentrant_checkpoint, open_functions())):
            raise Read(cause)
        if self._skipped and not self._is_learned:
            raise Read("")  # The next call only watches, to see where the rows go from here.
        self._tape = None

    def _before_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Finish]:
        if compat.is_functorch_active():
            raise Read("a torch.func transform")
        name, tensors, flow = getattr(func, "__name__", ""), tensors_in((args, kwargs)), self._flow
        rule = RULES.get(func) if all(type(tensor) in _KNOWN_TYPES for tensor in tensors) else None
        written = tensors[:1] if name in _LENDING else written_by(func, args, kwargs)
        if written:
            self._verdicts.forget()
        flow.shadows.sweep()
        is_marked = any(map(flow.shadows.covers, tensors))
        finishes = [flow.plan(rule, func, args, kwargs)] if is_marked else []
        if (tape := self._tape) is None:
            return finishes
        differs = is_marked and flow.any_differs(tensors)
        is_foreign_write = any(rule is None or not tape.follows(tensor) for tensor in written)
        spoils_tape = is_foreign_write and (differs or any(map(flow.shadows.covers, written)))
        is_unrecorded = self._has_gradients and is_in_function()
        if is_in_function() and (spoils_tape or (is_unrecorded and differs)):
            self._give_up_tape("an autograd.Function")
        elif name in _FREEING and any(map(tape.depends_on, written)):
            self._give_up_tape("weights that are freed, as by FSDP")
        elif spoils_tape or any(map(tape.depends_on, written)):
            raise Read(f"`{name}`, which writes in place")
        elif is_marked and rule is not None and not is_foreign_write and not is_unrecorded:
            self._check_followed(tensors)
            if written or any(map(tape.follows, tensors)):
                finishes.append(tape.record(func, args, kwargs, written=written, has_gradients=torch.is_grad_enabled()))
        return finishes

    def _check_followed(self, tensors: Sequence[Tensor]) -> None:
        marked = filter(self._flow.shadows.covers, tensors)
        if self._tape is not None and self._flow.any_differs([t for t in marked if not self._tape.follows(t)]):
            raise Read("a view that was made out of PyTorch's sight")

    def run_block(self, call: BlockCall, graph: BlockGraph, inputs: Sequence[Any], is_allowed: bool) -> Any:
        """Runs a block's graph, which this mode does not see into. It skips rows only if that `is_allowed`."""
        before = None if self._is_over else self._guarded(partial(self._before_block, call, graph, inputs))
        if before is None:
            return graph.run(*inputs)
        verdict, finishes = before
        if verdict.padding is not None and self._may_skip and is_allowed:
            skipped = call.notes["skipped"] = Skipped(graph, verdict)
            self._skipped.append(skipped)
            outputs = skipped.run(graph, inputs)
        else:
            outputs = graph.run(*inputs)
        if not self._is_following:
            call.on_return.append(lambda results: self.sentinel.begin())
        self._is_following = True
        self._finish(finishes, outputs)
        return outputs

    def _before_block(
        self, call: BlockCall, graph: BlockGraph, inputs: Sequence[Any]
    ) -> tuple[Verdict, list[Finish]] | None:
        self._flow.shadows.sweep()
        if (verdict := self._verdicts.on(graph, inputs, self._flow)) is None:
            return None
        if not is_recomputed_alike():
            raise Read("another library's hooks on saved tensors")
        tensors, is_checkpointed = tensors_in(inputs), self._has_gradients and call.is_in_function
        self._check_followed(tensors)
        if is_checkpointed and not self._is_learned and not self._skipped:
            self._may_skip = False  # After a replay, a reentrant checkpoint would give DDP each gradient twice.
        if verdict.padding is not None and all(verdict.padding is not each for each, _ in self._paddings):
            widths = [t.shape[-1] for t in tensors if t.shape[:-1] == verdict.padding.is_skipped.shape]
            self._paddings.append((verdict.padding, max(widths)))
        finishes: list[Finish] = [partial(self._flow.write_results, tensors, verdict.marks), self._note_nodes]
        if self._tape is not None and is_checkpointed:  # This graph was traced without gradients.
            note = self._tape.record(
                partial(_call_again, call.block), call.args, call.kwargs, written=[], has_gradients=True
            )
            call.on_return.append(lambda results: self._finish([note], results))
        elif self._tape is not None:
            finishes.append(self._tape.record(graph.run, inputs, {}, written=[], has_gradients=torch.is_grad_enabled()))
        return verdict, finishes

    def _note_nodes(self, outputs: Any) -> None:
        nodes = [output.grad_fn for output in tensors_in(outputs) if output.grad_fn is not None]
        self._last_nodes.update({node: compat.node_number(node) for node in nodes})

    def accept_promise(self, outputs: Any) -> None:
        """Lets the hidden states and vocabulary logits among a model's results outlive the call."""

        def look() -> None:
            for tensor in survivors.returned(outputs):
                differs = self._flow.differs(tensor)
                if any(survivors.is_covered_by_promise(tensor, differs, *each) for each in self._paddings):
                    self._promised.update(dict.fromkeys(survivors.with_parents(tensor)))

        if self._is_following:
            self._guarded(look)

    def end(self, outputs: Any) -> None:
        """Treats what outlives the call as read, unless a promise covers it."""
        self._has_ended = True
        if self._is_promised:
            self.accept_promise(outputs)
        if self._is_following:
            self._guarded(partial(self._check_survivors, outputs))
        self._is_following, self._tape = False, None

    def abandon(self) -> None:
        """Ends a call that raised an exception. A hook may have kept a result, and raised that to stop the model."""
        self._has_ended = True
        if self._is_following and self._tape is not None:
            self._stop("an exception")

    def _check_survivors(self, outputs: Any) -> None:
        if self._flow.any_differs([tensor for tensor in survivors.returned(outputs) if tensor not in self._promised]):
            raise Read("the results that the model returns")
        if self._flow.any_differs([tensor for tensor in self._flow.shadows.kept() if tensor not in self._promised]):
            raise Read("a result that something keeps, as a hook may")
        edges = set(survivors.inputs_of_functions(survivors.returned(outputs), self._last_nodes))
        if edges and self._tape is not None and not edges.isdisjoint(self._tape.marked_edges()):
            raise Read("an autograd.Function")


def _call_again(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a block without its hooks, which have run already."""
    return call_as(block, lambda *args, **kwargs: block.forward(*args, **kwargs), args, kwargs)
