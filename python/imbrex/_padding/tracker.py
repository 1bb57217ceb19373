"""Follows skipped rows through one call of a model, and gives stock's values to whatever reads them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._compile.block_call import BlockCall, BlockGraph
from imbrex._eager.lazy_logits import LazyLogits
from imbrex._eager.module_call import call_as
from imbrex._eager.quantized_weight import QuantizedWeight
from imbrex._eager.replay import call_unsaved, is_recomputed_alike
from imbrex._eager.scope import is_in_function
from imbrex._padding.flow import Flow
from imbrex._padding.marks import DIFFERS, Read, has
from imbrex._padding.rows import Padding, guard_gradient
from imbrex._padding.rules import RULES
from imbrex._padding.sentinel import Sentinel
from imbrex._padding.skipping import Verdict, Verdicts
from imbrex._padding.tape import Tape
from imbrex._runtime.calls import DESCRIBING, tensors_in, written_by
from imbrex._runtime.modes import Observer, below_observer
from imbrex._runtime.native import native

_HARMLESS = {*DESCRIBING, Tensor.stride, Tensor.is_contiguous, Tensor.element_size, compat.VERSION_GETTER}
_FREEING = "untyped_storage", "_typed_storage"  # FSDP frees a weight through its storage.
_KNOWN_TYPES = Tensor, nn.Parameter, LazyLogits, QuantizedWeight
_WIDE = (
    128  # A returned row this long, or as long as the hidden state, is taken for hidden states or vocabulary logits.
)

Finish = Callable[[Any], None]


class Skipped:
    """Says how a block's call skipped rows. A checkpoint keeps this for its recomputation."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict, self.was_read = verdict, False

    def run(self, graph: BlockGraph, inputs: Sequence[Any]) -> Any:
        assert self.verdict.run_packed is not None
        generator = torch.get_rng_state() if self.was_read else None
        outputs = self.verdict.run_packed(*inputs)
        if generator is not None:  # The packed run has saved what the forward pass did, and what follows needs more.
            torch.set_rng_state(generator)
            return call_unsaved(partial(graph.run, *inputs))
        with compat.without_overrides():
            for output, marks in zip(outputs, self.verdict.marks, strict=True):
                if isinstance(output, Tensor) and output.dim() and (differs := has(marks, DIFFERS)).any():
                    guard_gradient(output, differs, self._is_diverted)
        return outputs

    def _is_diverted(self) -> bool:
        """Says whether a replay's graph will take the gradients that reach skipped rows."""
        return self.was_read and bool(compat.is_whole_backward_pass())


class Tracker(Observer):
    """Unless it `may_skip`, it only learns whether the rows would have been read.

    Some calls can be followed but not replayed: writes into other tensors, and whatever an autograd.Function does. Rows
    are skipped ahead of those only if the caller has made the promise, and an earlier call has shown that they stay
    unread. `is_promised` and `is_learned` say so.
    """

    def __init__(self, may_skip: bool, is_promised: bool, is_learned: bool) -> None:
        super().__init__()
        self._may_skip, self._is_promised, self._is_learned = may_skip, is_promised, is_learned
        self._flow, self._verdicts = Flow(lambda tensor: tensor), Verdicts()
        self._tape: Tape | None = Tape()
        self._has_gradients = torch.is_grad_enabled()
        self._skipped: list[Skipped] = []
        self._paddings: list[tuple[Padding, int]] = []  # Each has the width of its tokens.
        self._promised = WeakIdKeyDictionary()
        self._is_following = self._is_over = self._saw_compiled_code = False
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
        if not (self._is_following or self._is_over) or func in _HARMLESS:
            return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            if self._skipped:
                self._stop_outside_dynamo()
            self._saw_compiled_code = True  # Dynamo sets this again each time that its graph runs.
            return func(*args, **kwargs)
        steps = [self.sentinel.away] * self.sentinel.is_on_top()
        return native.call_between(steps, self._follow_call, (func, args, kwargs), {})

    def _follow_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        finishes = self._guarded(partial(self._before_call, func, args, kwargs)) if self._is_following else None
        results = func(*args, **kwargs)
        self._finish(finishes, results)
        return results

    @compat.outside_dynamo
    def _stop_outside_dynamo(self) -> None:
        self._stop("compiled code")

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
        tape, skipped, flow = self._tape, self._skipped, self._flow
        self.reader, self._is_following, self._is_over, self._skipped = reader, False, True, []
        self._flow, self._tape = Flow(lambda tensor: tensor), None
        if skipped and tape is None:
            raise RuntimeError(
                f"{reader} reads padded positions that imbrex.optimize(skip_padding=True) did not compute. Earlier"
                " calls did not read them, and it is too late now. Mask the padding, or leave skip_padding out."
            )
        if skipped and tape is not None:
            self.has_replayed = True
            for each in skipped:
                each.was_read = True
            native.call_between(below_observer()[0], tape.replay, (flow.differs,), {})

    def _lose_tape(self, cause: str) -> None:
        if not self._is_promised:
            raise Read(cause)
        if self._skipped and not self._is_learned:
            raise Read("")
        self._tape = None

    def _before_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Finish]:
        if compat.is_functorch_active():
            raise Read("a torch.func transform")
        name, tensors = getattr(func, "__name__", ""), tensors_in((args, kwargs))
        rule = (
            RULES.get(func)
            if all(isinstance(t, _KNOWN_TYPES[2:]) or type(t) in _KNOWN_TYPES for t in tensors)
            else None
        )
        written = tensors[:1] if name in _FREEING else written_by(func, args, kwargs)
        if written:
            self._verdicts.forget()
        is_marked = any(map(self._flow.shadows.covers, tensors))
        finishes = [self._flow.plan(rule, func, args, kwargs)] if is_marked else []
        if (tape := self._tape) is None:
            return finishes
        differs = is_marked and self._flow.any_differs(tensors)
        is_foreign_write = any(not tape.follows(tensor) for tensor in written)
        if any(map(tape.depends_on, written)) or (differs and is_foreign_write):
            self._lose_tape(f"`{name}`")
        elif differs and self._has_gradients and is_in_function():
            self._lose_tape("an autograd.Function")
        elif rule is not None and not is_foreign_write and (differs or any(map(tape.follows, tensors))):
            self._check_followed(tensors)
            finishes.append(tape.record(func, args, kwargs, torch.is_grad_enabled()))
        else:
            for tensor in filter(tape.follows, written or tensors):
                tape.drop(tensor, with_views=bool(written))
        return finishes

    def _check_followed(self, tensors: Sequence[Tensor]) -> None:
        if self._tape is not None and self._flow.any_differs([t for t in tensors if not self._tape.follows(t)]):
            raise Read("a view that was made out of PyTorch's sight")

    def run_block(self, call: BlockCall, graph: BlockGraph, inputs: Sequence[Any], is_allowed: bool) -> Any:
        """Runs a block's graph, which this mode does not see into. It skips rows only if that `is_allowed`."""
        before = None if self._is_over else self._guarded(partial(self._before_block, call, graph, inputs))
        if before is None:
            return graph.run(*inputs)
        verdict, finishes = before
        if verdict.padding is not None and self._may_skip and is_allowed:
            skipped = call.notes["skipped"] = Skipped(verdict)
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
        if self._saw_compiled_code:
            raise Read("compiled code")
        if (verdict := self._verdicts.on(graph, inputs, self._flow)) is None:
            return None
        if not is_recomputed_alike():
            raise Read("another library's hooks on saved tensors")
        tensors, is_checkpointed = tensors_in(inputs), self._has_gradients and call.is_in_function
        self._check_followed(tensors)
        if verdict.padding is not None and all(verdict.padding is not each for each, _ in self._paddings):
            rows = verdict.padding.is_skipped.shape
            self._paddings.append(
                (verdict.padding, max(t.shape[2] for t in tensors if t.dim() == 3 and t.shape[:2] == rows))
            )
        finishes: list[Finish] = [partial(self._flow.write_results, tensors, verdict.marks)]
        if self._tape is not None and is_checkpointed:  # This graph was traced without gradients.
            note = self._tape.record(partial(_call_again, call.block), call.args, call.kwargs, has_gradients=True)
            call.on_return.append(lambda results: self._finish([note], results))
        elif self._tape is not None:
            finishes.append(self._tape.record(graph.run, inputs, {}, torch.is_grad_enabled()))
        return verdict, finishes

    def accept_promise(self, outputs: Any) -> None:
        """Lets the hidden states and vocabulary logits among a model's results outlive the call."""
        if self._is_following:
            covered = self._guarded(lambda: [t for t in _returned(outputs) if self._is_covered_by_promise(t)])
            self._promised.update(dict.fromkeys(covered or ()))

    def end(self, outputs: Any) -> None:
        """Treats what outlives the call as read, unless a promise covers it."""
        if self._is_promised:
            self.accept_promise(outputs)
        if self._is_following:
            self._guarded(partial(self._check_survivors, outputs))
        self._is_following, self._tape = False, None

    def _check_survivors(self, outputs: Any) -> None:
        if self._saw_compiled_code:
            raise Read("compiled code")
        if self._flow.any_differs([tensor for tensor in _returned(outputs) if tensor not in self._promised]):
            raise Read("the results that the model returns")
        if self._flow.any_differs([tensor for tensor in self._flow.shadows.kept() if tensor not in self._promised]):
            raise Read("a result that something keeps, as a hook may")

    def _is_covered_by_promise(self, tensor: Tensor) -> bool:
        rows = self._flow.differs(tensor).any(-1) if tensor.dim() else None
        return rows is not None and any(
            tensor.shape[:-1] in (padding.is_skipped.shape, (padding.is_skipped.numel(),))
            and tensor.shape[-1] >= min(width, _WIDE)
            and not (rows & ~padding.is_skipped.view(tensor.shape[:-1])).any()
            for padding, width in self._paddings
        )


def _call_again(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a block without its hooks, which have run already."""
    return call_as(block, lambda *args, **kwargs: block.forward(*args, **kwargs), args, kwargs)


def _returned(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping) or is_dataclass(value):
        value = list(value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _returned(part)]
    return [value] if isinstance(value, Tensor) else []
