"""What `optimize` leaves on a module. It does not refer back to the module, and is pickled as a dict of plain data."""

import threading
import warnings
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from imbrex import _torch_compat as compat
from imbrex._runtime.native import native

KEY = "_imbrex_options"

is_tracing_forced = native.is_forced  # Under IMBREX_FORCE=1, no model waits.


class ModelState:
    """What the modules of one model have learned together. A copy of the model starts afresh."""

    def __init__(self) -> None:
        self.compilers: dict[object, Any] = {}  # There is one for each class of block.
        self.readiness: Any = None  # It counts the work that the blocks have done, until they are traced.
        self.ready: set[object] = set()  # These kinds of call have done enough of that work.
        self.mixes_precisions: dict[int, tuple[int, bool]] = {}  # Each block's answer goes with a count of `Changes`.
        self.habits: dict[object, Any] = {}  # They say what each kind of call does with its padding.
        self.may_skip_padding = False  # Some call has had padding that nothing read.
        self.hooks: dict[object, tuple[int, list[Any]]] = {}  # Each module's list goes with a count of `Changes`.
        self.draws_in_eval: bool | None = None
        self.multiplies_by_itself: dict[int, bool] = {}  # It says which modules have matmuls outside `nn.Linear`.
        self.decoder: Any = None  # It runs the blocks that read a KV cache, once one has been traced.
        self.shortcuts: Any = None  # They lead most layers of a small step of inference straight to their plans.
        self._warned: set[str] = set()
        weakref.finalize(self, native.drop_resident_weights)  # Other models' weights are simply packed again.

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # The copies of the modules share this dict, and `options_of` puts their new state into it.

    def is_ready(self, kind: object) -> bool:
        return kind in self.ready or is_tracing_forced()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"imbrex: {message}", stacklevel=2)


@dataclass
class Options:
    precision: str = ""
    is_root: bool = False  # `optimize` was called on it.
    defers_logits: bool = False  # It is the output layer under `fuse_loss`.
    fuses_loss: bool = False  # It is the root of such a model.
    is_traced: bool = False  # It is a block that runs as a graph.
    holds_traced: bool = False  # It is such a block, or has one inside it.
    block_count: int = 0  # It has so many such blocks inside it.
    may_be_whole: bool = False  # It may be traced whole in the place of the root, which is given no tensors.
    place: int = 0  # It is such a block, with so many others before it in its list.
    compile: bool | None = None  # This and the next are as `optimize` took them.
    skip_padding: bool | None = None
    is_automatic: bool = False  # `enable` set it, and the program did not.
    is_implied: bool = False  # The compile back end set it, for the calls that Dynamo leaves out.
    implied_at: tuple[int, int] | None = None  # The thread that did, and the number of its next autograd node.
    model: ModelState = field(default_factory=ModelState)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_automatic:  # Even `torch.load(weights_only=True)` takes this class.
            return OrderedDict, ()
        return dict, (vars(self) | {"implied_at": None},)

    def has_own_part(self) -> bool:
        """Says whether a call of the module needs more than what an outer module has set up."""
        return self.defers_logits or self.is_traced or (self.holds_traced and (self.is_root or self.may_be_whole))

    def traces_at_once(self) -> bool:
        return bool(self.compile or self.skip_padding)

    def may_be_tracing(self) -> bool:
        """Says whether a block in the module may run as a graph by now."""
        return self.holds_traced and (self.traces_at_once() or bool(self.model.ready) or is_tracing_forced())

    def came_after_forward_pass(self) -> bool:
        """Says whether a checkpoint is repeating a call that was made without these options."""
        if self.implied_at is None or (node := compat.running_node()) is None:
            return False
        return threading.get_ident() == self.implied_at[0] and compat.node_number(node) < self.implied_at[1]


def implied_options() -> Options:
    return Options(is_implied=True, implied_at=(threading.get_ident(), compat.next_node_number()))


class Changes:
    count = 0  # It grows whenever any module's options change.


def options_of(module: nn.Module) -> Options | None:
    options = vars(module).get(KEY)
    if isinstance(options, dict):  # The module was copied or unpickled.
        if not options:  # The options of `enable` do not travel.
            vars(module).pop(KEY, None)
            return None
        known = {each.name: options[each.name] for each in fields(Options) if each.name in options}
        state = options.get("model", {}).setdefault("state", ModelState())
        options = vars(module)[KEY] = Options(**known | {"model": state})
    return options


_automatic = weakref.WeakValueDictionary[int, nn.Module]()  # These modules have been given options by `enable`.


def mark(module: nn.Module, options: Options) -> None:
    if not type(module).__module__.startswith("torch.jit"):
        vars(module)[KEY] = options
        Changes.count += 1
        if options.is_automatic:
            _automatic[id(module)] = module


def release_automatic(sharing_with: nn.Module | None = None) -> None:
    """Takes away the options that `enable` gave: all, or those of the models that a module has a part of."""
    parts = [] if sharing_with is None else filter(None, map(options_of, sharing_with.modules()))
    models = {options.model for options in parts if options.is_automatic}
    for key, module in list(_automatic.items()) if models or sharing_with is None else ():
        options = options_of(module)
        if options is not None and options.is_automatic and (sharing_with is None or options.model in models):
            del vars(module)[KEY], _automatic[key]
            Changes.count += 1
