"""Follows skipped rows through one call of a model, and gives stock's values to whatever reads them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._eager.formulas.deferred import Deferred
from imbrex._eager.module_call import call_as
from imbrex._eager.replay import is_recomputed_alike
from imbrex._eager.scope import is_in_function
from imbrex._fused_loss.lazy_logits import LazyLogits
from imbrex._graph.block_call import BlockCall, BlockGraph
from imbrex._padding import survivors
from imbrex._padding.current import COMPILED_CODE, of_thread
from imbrex._padding.flow import HIDING, HIDING_IF_PROMISED, Flow
from imbrex._padding.guard import Guards
from imbrex._padding.marks import Read, Shadow, storage_of
from imbrex._padding.rows import Padding
from imbrex._padding.rules import RULES
from imbrex._padding.sentinel import Sentinel
from imbrex._padding.skipping import Skipped, Verdict, Verdicts
from imbrex._padding.tape import UNSEEN_VIEW, Entry, Repeatable, Tape
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime.calls import DESCRIBING, only_waits, tensors_in, written_by
from imbrex._runtime.modes import Observer, below_observer
from imbrex._runtime.native import native
from imbrex._runtime.open_functions import open_functions

_HARMLESS = {*DESCRIBING, Tensor.stride, Tensor.is_contiguous, Tensor.element_size, compat.VERSION_GETTER}
_FREEING = "untyped_storage", "_typed_storage"  # FSDP frees a block's weights through these.
_LENDING = *_FREEING, "numpy", "__array__"  # They hand a tensor's memory out, and so count as writes.
_KNOWN_TYPES = {Tensor, nn.Parameter, Deferred, LazyLogits, QuantizedWeight}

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

    One that `only_looks` is not put on the stack of modes. It finds out whether there is padding, and follows nothing.
    """

    def __init__(self, may_skip: bool, is_promised: bool, is_learned: bool, only_looks: bool, caller: CodeType) -> None:
        super().__init__()
        self._may_skip, self._is_promised, self._is_learned = may_skip, is_promised, is_learned
        self.only_looks = only_looks
        self._flow = Flow(HIDING_IF_PROMISED if is_promised else HIDING)
        self._verdicts, self._guards = Verdicts(self._flow.hiding), Guards()
        self._tape: Tape | None = Tape(self._flow)
        self._has_gradients = torch.is_grad_enabled()
        self._runs: dict[Verdict, tuple[Repeatable, Skipped]] = {}  # The layers that share a verdict share these.
        self._has_skipped = False
        self._paddings: list[tuple[Padding, int]] = []  # Each has the width of its tokens.
        self._block_nodes: list[Any] = []  # These are the autograd nodes of the blocks' results.
        self._first_node = 0  # The first block with marks made no node with a lower number.
        self._promised = WeakIdKeyDictionary()
        self._is_following = False  # Some block has marked rows, and nothing has read them yet.
        self._is_over = False  # All values are stock's again, and stay so.
        self._has_ended = False  # The model has returned or raised.
        self.reader = ""
        self.has_replayed = False
        self.sentinel = Sentinel(self, watches_calls=not (is_promised and is_learned), caller=caller)

    @property
    def found_padding(self) -> bool:
        return bool(self._paddings)

    @property
    def has_watched_padding(self) -> bool:
        """Says whether any read of the padding would have been noticed. The promise covers what a profiler hides."""
        return self.found_padding and not self.only_looks and (self._is_promised or not self.sentinel.was_blind)

    @property
    def why_not_skipped(self) -> str:
        return self.reader or ("" if self._paddings else self._verdicts.why_rejected)

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            _stop_for_compiled_code()
            assert not self._is_following  # Dynamo guards on this, so it comes here again for the next tracker that is.
            return func(*args, **kwargs)
        if not (self._is_following or self._is_over) or only_waits(func, args):
            return func(*args, **kwargs)
        steps = [self.sentinel.away] * self.sentinel.is_on_top()
        if not self._is_following:
            return native.call_between(steps, func, args, kwargs)
        return native.call_between(steps, self._follow_call, (func, args, kwargs), {})

    def _follow_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        finishes = self._guarded(self._before_call, func, args, kwargs)
        results = func(*args, **kwargs)
        if finishes:
            self._finish(finishes, results)
        return results

    def hear_of(self, reader: str, values: Any) -> None:
        def look() -> None:
            if values is None or self._flow.any_differs(values):
                raise Read(reader)

        if self._is_following:
            self._guarded(look)

    def _guarded(self, look: Callable[..., Any], *args: Any) -> Any:
        """Returns what `look` does, unless that finds a read."""
        try:
            with compat.without_overrides():
                return look(*args)
        except Read as read:
            reader = str(read)
        self._stop(reader)
        return None

    def _finish(self, finishes: Sequence[Finish], results: Any) -> None:
        self._guarded(lambda: [finish(results) for finish in finishes])

    def _stop(self, reader: str) -> None:
        """Makes everything stock's, and stops following. With no `reader`, the rows may well be unread."""
        self.sentinel.stop_watching_calls()
        self._guarded(self._guards.settle, self._flow.shadows)
        tape, skipped, self._has_skipped = self._tape, self._has_skipped, False
        self.reader, self._is_following, self._is_over = reader, False, True
        self._flow, self._tape = Flow(self._flow.hiding), None
        if skipped and tape is None:
            raise RuntimeError(
                "Padded positions that imbrex.optimize(skip_padding=True) did not compute are needed, because of"
                f" {reader}. No earlier call needed them. Mask the padding, or leave skip_padding out."
            )
        if skipped and tape is not None:
            self.has_replayed = True
            for _, each in self._runs.values():
                each.was_read = True
            native.call_between(below_observer()[0], tape.replay, (self._has_ended,), {})

    def _give_up_tape(self, cause: str) -> None:
        if not self._is_promised or any(map(compat.is_reentrant_checkpoint, open_functions())):
            raise Read(cause)
        if self._has_skipped and not self._is_learned:
            raise Read("")  # The next call only watches, to see where the rows go from here.
        self._tape = None

    def _before_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Finish]:
        if compat.is_functorch_active():
            raise Read("a torch.func transform")
        name, tensors, flow = getattr(func, "__name__", ""), tensors_in((args, kwargs)), self._flow
        written = tensors[:1] if name in _LENDING else written_by(func, args, kwargs) if tensors else []
        if not (is_marked := any(map(flow.shadows.find, tensors))) and not written:
            return []
        if written:
            self._verdicts.forget()
        if self._guards.waiting:
            self._guards.settle(flow.shadows)
        flow.shadows.sweep()
        rule = RULES.get(func) if _KNOWN_TYPES.issuperset(map(type, tensors)) else None
        finishes = [flow.plan(rule, func, args, kwargs)] if is_marked else []
        if (tape := self._tape) is None:
            return finishes
        differs = is_marked and flow.any_differs(tensors)
        is_foreign_write = any(rule is None or not tape.follows(tensor) for tensor in written)
        spoils_tape = is_foreign_write and (differs or any(map(flow.shadows.find, written)))
        is_unrecorded = self._has_gradients and is_in_function()
        if is_in_function() and (spoils_tape or (is_unrecorded and differs)):
            self._give_up_tape("an autograd.Function")
        elif name in _FREEING and any(map(tape.depends_on, written)):
            self._give_up_tape("weights that are freed, as by FSDP")
        elif spoils_tape or any(map(tape.depends_on, written)):
            raise Read(f"`{name}`, which writes in place")
        elif rule and not (is_foreign_write or is_unrecorded) and (differs or any(map(tape.follows, tensors))):
            finishes.append(tape.record(Repeatable(func, torch.is_grad_enabled()), args, kwargs, written))
        return finishes

    def run_block(self, call: BlockCall, graph: BlockGraph, inputs: Sequence[Any], is_allowed: bool) -> Any:
        """Runs a block's graph, which this mode does not see into. It skips rows only if that `is_allowed`."""
        before = None if self._is_over else self._guarded(self._before_block, call, graph, inputs)
        if before is None:
            return graph.run(*inputs)
        verdict, storages, entry = before
        skipped = None
        if verdict.run_packed is not None and self._may_skip and is_allowed:
            skipped = call.notes["skipped"] = self._runs[verdict][1]
            self._has_skipped = True
        outputs = graph.run(*inputs) if skipped is None else verdict.run_packed(*inputs)
        if not self.sentinel.has_begun:  # A block that has to run again untraced tells no one that it returns.
            call.on_return.append(lambda results: self.sentinel.begin())
        self._is_following = True
        self._mark_outputs(outputs, verdict, storages, entry, skipped)
        return outputs

    def _before_block(self, call: BlockCall, graph: BlockGraph, inputs: Sequence[Any]) -> Any:
        """Returns the verdict, the storages of the inputs and the entry on the tape, unless nothing will be marked."""
        shadows, tape = self._flow.shadows, self._tape
        verdict, marked, storages = self._verdicts.on(graph, inputs, shadows)
        if verdict is None:
            return None
        if verdict not in self._runs:
            self._add_verdict(graph, inputs, verdict)
        if self.only_looks:
            self._is_over = True
            return None
        if not is_recomputed_alike():
            raise Read("another library's hooks on saved tensors")
        if not self.sentinel.has_begun and (reader := self.sentinel.reader_on_stack()):
            raise Read(reader)
        if self._guards.waiting and self._guards.next_node != compat.next_node_number():
            self._guards.settle(shadows)
        if not self._block_nodes or self._block_nodes[-1] is None:  # Otherwise autograd keeps the results anyway.
            shadows.sweep()
        is_checkpointed = self._has_gradients and call.is_in_function
        if is_checkpointed and not self._is_learned and not self._has_skipped:
            self._may_skip = False  # After a replay, a reentrant checkpoint would give DDP each gradient twice.
        if tape is not None and is_checkpointed:  # This graph was traced without gradients.
            if self._flow.any_differs([inputs[place] for place in marked if not tape.follows(inputs[place])]):
                raise Read(UNSEEN_VIEW)
            note = tape.record(Repeatable(partial(_call_again, call.block), True), call.args, call.kwargs, written=[])
            call.on_return.append(partial(self._finish, [note]))
        elif tape is not None:
            return verdict, storages, tape.record_graph(self._runs[verdict][0], inputs, marked)
        return verdict, storages, None

    def _add_verdict(self, graph: BlockGraph, inputs: Sequence[Any], verdict: Verdict) -> None:
        if not self._runs:
            self._first_node = compat.next_node_number()
        self._runs[verdict] = Repeatable(graph.run, torch.is_grad_enabled()), Skipped(graph, verdict, self._flow.hiding)
        if verdict.padding is not None and all(verdict.padding is not each for each, _ in self._paddings):
            widths = [t.shape[-1] for t in tensors_in(inputs) if t.shape[:-1] == verdict.padding.is_skipped.shape]
            self._paddings.append((verdict.padding, max(widths)))

    def _mark_outputs(
        self, outputs: Any, verdict: Verdict, storages: list[Any], entry: Entry | None, skipped: Skipped | None
    ) -> None:
        """Gives a graph's outputs their marks, and their places on the tape and among those that may need a guard."""
        shadows, tape, place = self._flow.shadows, self._tape, -1
        for output, marks in zip(outputs, verdict.marks, strict=True):
            if not isinstance(output, Tensor):
                continue
            place, node = place + 1, output.grad_fn
            self._block_nodes += [node]
            storage = output.untyped_storage() if marks is not None else storage_of(output)
            is_view = storage in storages  # A view of an input has its marks already.
            is_new = not is_view and storage not in shadows.of_storage
            if is_new and marks is not None and storage is not None:
                shadows.of_storage[storage] = Shadow(output, storage, marks)
                shadow: Shadow | None = shadows.of_storage[storage]
            else:
                shadows.note(output) if marks is None or is_view else shadows.write(output, marks)
                shadow = shadows.find(output)
            if marks is not None and skipped is not None and node is not None:
                self._guards.waiting += [(weakref.ref(output), node, output.output_nr, marks, skipped.is_diverted)]
            if tape and entry and shadow and (is_new or not tape.follows(output)):
                tape.add_result(entry, place, output, shadow, is_view)
            if tape and entry and marks is None and output.requires_grad:
                tape.add_end(entry)
        self._guards.next_node = compat.next_node_number()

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
            self._guarded(self._check_survivors, outputs)
        self._is_following, self._tape = False, None

    def abandon(self) -> None:
        """Ends a call that raised an exception. A hook may have kept a result, and raised that to stop the model."""
        self._has_ended = True
        if self._is_following and self._tape is not None:
            self._stop("an exception")
        self._guarded(self._guards.settle, self._flow.shadows)

    def _check_survivors(self, outputs: Any) -> None:
        self._guards.settle(self._flow.shadows)
        if self._flow.any_differs([tensor for tensor in survivors.returned(outputs) if tensor not in self._promised]):
            raise Read("the results that the model returns")
        if self._flow.any_differs([tensor for tensor in self._flow.shadows.kept() if tensor not in self._promised]):
            raise Read("a result that something keeps, as a hook may")
        edges = set(survivors.inputs_of_functions(survivors.returned(outputs), self._block_nodes, self._first_node))
        if edges and self._tape is not None and not edges.isdisjoint(self._tape.marked_edges()):
            raise Read("an autograd.Function")


def _call_again(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a block without its hooks, which have run already."""
    return call_as(block, lambda *args, **kwargs: block.forward(*args, **kwargs), args, kwargs)
