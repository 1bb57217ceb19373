"""Implements `enable`, under which each model is optimised at its first call.

A model is a module with parameters, and the outermost one counts. So the first call of a part also takes the module
whose method made that call, as `generate` does, and a later call of a wrapper takes in the model that it wraps.
A wrapper of PyTorch's own, such as DDP, is passed over for the model inside it. So is a module with a part that was
given to `optimize` or to `restore`, since those calls win.
"""

import sys
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import Automatic
from imbrex._eager.options import KEY, ModelState, Options, mark, options_of, release_automatic
from imbrex._eager.scope import is_in_checkpoint, of_thread
from imbrex._graph.blocks import mark_blocks
from imbrex._optimize import checked_options, is_suited, linear_layers_in, restored
from imbrex._runtime import counters
from imbrex._runtime.native import IS_OFF
from imbrex.optim import take_stock_adamw

_WALKING = frozenset(prefix + name for prefix in ("", "named_") for name in ("modules", "children", "parameters"))

_lock = threading.RLock()
_stock_getstate: Any = nn.Module.__getstate__


def _state_without_automatic(module: nn.Module) -> dict[str, Any]:
    """Returns what is pickled or copied. That is stock's, since the program itself has never heard of imbrex."""
    state: dict[str, Any] = _stock_getstate(module)
    if getattr(state.get(KEY), "is_automatic", False):
        del state[KEY]
    return state


def _self_of(frame: FrameType) -> Any:
    """Reads a frame's `self`, and leaves no copy of its variables behind.

    Before Python 3.13, the frame keeps the copy that `f_locals` makes. That would keep alive what the method deletes
    later, such as a whole model.
    """
    variables, code = frame.f_locals, frame.f_code
    owner = variables.get("self")
    is_ours_alone = sys.getrefcount(variables) == 3  # These are the frame's, this variable's and the argument's.
    if type(variables) is dict and is_ours_alone:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return owner


def _running_modules(method: str | None = None) -> Iterator[nn.Module]:
    """Gives the modules whose methods, or methods of this name, are running on this thread, from the innermost."""
    frame = sys._getframe()
    while (frame := frame.f_back) is not None:  # type: ignore[assignment]
        code = frame.f_code
        is_wanted = code.co_varnames[:1] == ("self",) and method in (None, code.co_name)
        owner: Any = _self_of(frame) if is_wanted and code.co_name != "__init__" else None
        if issubclass(type(owner), nn.Module) and compat.CHILDREN in vars(owner):
            yield owner


def _is_stock_wrapper(module: nn.Module) -> bool:
    is_compiled = type(module).__module__.startswith(compat.DYNAMO_PACKAGE)
    return is_compiled or isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)


def _is_chosen_by_program(module: nn.Module) -> bool:
    options = options_of(module)
    is_optimised = options is not None and not (options.is_automatic or options.is_implied)
    return is_optimised or (isinstance(module, Hashable) and module in restored)


def _can_be_walked(module: nn.Module) -> bool:
    """Stock can call a module that has no hash, or that uses a name such as `children` for something of its own."""
    kind = type(module)
    has_stock_methods = kind.modules is nn.Module.modules and kind.children is nn.Module.children
    return isinstance(module, Hashable) and has_stock_methods and _WALKING.isdisjoint(vars(module))


def _can_be_model(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or not all(map(_can_be_walked, parts := [*_parts(module)])):
        return False
    return not any(_is_stock_wrapper(part) or _is_chosen_by_program(part) for part in parts)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Does what `modules` does, also where a part cannot be walked."""
    waiting, seen = [module], {id(module), id(None)}
    for part in waiting:
        yield part
        children: dict[int, Any] = {id(child): child for child in compat.children_of(part).values()}
        waiting += [children[key] for key in children.keys() - seen]
        seen.update(children)


def _has_parameters(module: nn.Module) -> bool:
    return any(map(compat.parameters_of, _parts(module)))


def _wrapped_by(wrapper: nn.Module) -> nn.Module | None:
    """Returns the child that has all of a module's parameters and is no block, if there is one."""
    children = [*filter(_has_parameters, wrapper.children())]
    options = options_of(children[0]) if len(children) == 1 and not compat.parameters_of(wrapper) else None
    return children[0] if options is not None and not options.is_traced else None


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Asks every part, since the language model may be inside a wrapper."""
    layers = []
    for part in model.modules():
        if hasattr(type(part), "get_output_embeddings"):
            try:
                layers += linear_layers_in(part.get_output_embeddings())  # type: ignore[operator]
            except (AttributeError, NotImplementedError):  # A base class has the method, and this model no such layer.
                continue
    parts = set(model.modules())
    return [layer for layer in layers if layer in parts]


class _Taker:
    """Optimises the models that are called while one set of options is enabled."""

    def __init__(self, changes: dict[str, Any], fuses_loss: bool) -> None:
        self._changes, self._fuses_loss = changes, fuses_loss
        self._passed_over = weakref.WeakSet[nn.Module]()

    def take(self, module: nn.Module) -> Options | None:
        """Optimises the model of a module that has no options yet. Returns the module's options, if it gets some."""
        if not isinstance(module, Hashable):
            return None
        if module in self._passed_over or module in restored or not self._is_time(module):
            return None
        with _lock, compat.without_overrides():
            if options_of(module) is None:
                for model in self._models_for(module):
                    self._optimize(model)
                if options_of(module) is None:
                    self._passed_over.add(module)
        return options_of(module)

    def _is_time(self, module: nn.Module) -> bool:
        """A recomputation has to do what its forward pass did, and a tracer objects to a module that changes."""
        if compat.backward_pass_id() != -1 or torch.compiler.is_compiling() or torch.compiler.is_exporting():
            return False
        if _has_parameters(module):
            return True
        # A dropout in a checkpoint must not change hands between the passes, as it would once its model is found.
        return of_thread.scope is None and is_in_checkpoint() and not isinstance(module, torch.fx.GraphModule)

    def _models_for(self, module: nn.Module) -> list[nn.Module]:
        if _is_stock_wrapper(module):  # Dynamo may inline the model, whose call would then never come here.
            return [child for child in module.children() if options_of(child) is None and _can_be_model(child)]
        running = list(_running_modules())
        if any(map(_is_chosen_by_program, running)) or not _can_be_model(module):
            return []
        owners = (each for each in reversed(running) if _can_be_model(each) and module in set(each.modules()))
        return [next(owners, module)]

    def _optimize(self, model: nn.Module) -> None:
        """Keeps what its parts have learned, so that a wrapper that is made for each step costs no new tracing."""
        known = [each for each in map(options_of, model.modules()) if each is not None and each.is_automatic]
        state = max(known, key=lambda each: each.block_count).model if known else ModelState()
        fresh = Options(**self._changes, is_automatic=True, model=state)
        for part in model.modules():
            before = options_of(part)
            if before is None or before.is_implied:
                mark(part, replace(fresh))
            elif before.is_root or before.model is not state:
                mark(part, replace(before, is_root=False, model=state))
        layers = _output_layers(model) if self._fuses_loss else []
        for layer in layers:
            vars(layer)[KEY].defers_logits = True
        self._make_root(model)
        has_blocks = (fresh.compile is not False or bool(fresh.skip_padding)) and mark_blocks(model)
        if fresh.skip_padding and has_blocks and (inner := _wrapped_by(model)) is not None:
            self._make_root(inner)  # The promise also covers what it returns to a loss module, which may keep that.
        if self._fuses_loss and has_blocks and not layers:
            counters.record_note(f"fuse_loss has no effect on {type(model).__name__}: it names no output layer")
        if fresh.traces_at_once() and not has_blocks:
            counters.record_note(f"{type(model).__name__} is not traced, and skips no padding: it has no blocks")

    def _make_root(self, model: nn.Module) -> None:
        parts = filter(None, map(options_of, model.modules()))
        mark(model, replace(vars(model)[KEY], is_root=True, fuses_loss=any(part.defers_logits for part in parts)))

    def promote(self, module: nn.Module) -> None:
        """Makes a part a model of its own if the program calls it, and not the `forward` of a module around it."""
        if compat.backward_pass_id() == -1 and next(_running_modules("forward"), None) is None:
            with _lock:
                self._make_root(module)


def enable(
    *,
    fuse_loss: bool = False,
    compile: bool | None = None,
    precision: str | None = None,
    skip_padding: bool | None = None,
) -> None:
    """Optimises every model that this process calls from now on, and runs `torch.optim.AdamW` on imbrex's kernel.

    The options are those of `optimize`, and each is used on the models that can take it. They replace those of an
    earlier call. A model that is given to `optimize` or to `restore` follows that call alone.
    """
    if not isinstance(fuse_loss, bool):
        raise TypeError(f"enable: fuse_loss must be True or False, but is a {type(fuse_loss).__name__}")
    changes = checked_options("enable", compile=compile, precision=precision, skip_padding=skip_padding)
    if IS_OFF or not is_suited():
        return
    with _lock:
        release_automatic()
        Automatic.taker = _Taker(changes, fuses_loss=fuse_loss)
        nn.Module.__getstate__ = _state_without_automatic  # type: ignore[method-assign, assignment, unused-ignore]
        take_stock_adamw(True)


def disable() -> None:
    """Undoes `enable`. The models that it has optimised go back to stock, and those given to `optimize` stay."""
    with _lock:
        if Automatic.taker is not None:
            Automatic.taker = None
            release_automatic()
            restored.clear()
            nn.Module.__getstate__ = _stock_getstate  # type: ignore[method-assign]
            take_stock_adamw(False)
