"""Converts the optimised and quantised models that earlier releases pickled, which name classes that are gone.

`install` puts stand-ins where those pickles look. They turn what was stored into today's form.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import call_as
from imbrex._eager.options import Options, mark, options_of
from imbrex._quantize.layer import Quantized
from imbrex._quantize.weight import quantized_parameter


class _PaddingState:
    """It stands for the state that the second form kept under `skip_padding`. Only its presence matters."""


class _BlockCompiler:
    """It stands for what the second form kept on each traced block. Only its presence matters."""


def _upgrade_options(options: Options, state: dict[str, Any]) -> None:
    """Fills options from the second form, in which the modules of one model shared a set of warnings."""
    kept = {name: state[name] for name in ("precision", "is_root", "defers_logits", "fuses_loss", "is_implied")}
    is_traced, skips = bool(state["compiler"] or state["skips_padding"]), state["padding_state"] is not None
    Options.__init__(options, **kept, is_traced=is_traced, compile=is_traced or None, skip_padding=skips or None)
    options.holds_traced = is_traced or skips
    if (shared := state["compiler"] or state["padding_state"]) is not None:
        options.model = vars(shared).setdefault("model", options.model)


class _Forward:
    """The first form has this in place of each `forward`.

    Such a module gets today's options at its first call. It cannot while it is unpickled, since it is still empty.
    """

    KEY = "_imbrex_forward"
    module: nn.Module
    replaced: Callable[..., Any] | None
    enabled: bool
    defers_logits: bool

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Also lets `inspect.signature` see through, as trainers need it to."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def remove(self) -> None:
        self.enabled = False  # Something else may have wrapped it.
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.replaced is not None:
                vars(self.module)["forward"] = self.replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.__wrapped__(*args, **kwargs)
        upgrade_first_form(self.module)
        return call_as(self.module, self.__wrapped__, args, kwargs)


def upgrade_first_form(model: nn.Module) -> None:
    shared = Options()
    for module in model.modules():
        if isinstance(forward := vars(module).pop(_Forward.KEY, None), _Forward):
            forward.remove()
            options = options_of(module) or replace(shared, is_root=module is model)
            mark(module, replace(options, defers_logits=options.defers_logits or forward.defers_logits))


_set_quantized_state = Quantized.__setstate__


def _upgrade_quantized_layer(layer: Quantized, state: dict[str, Any]) -> None:
    """Loads a layer. An old one kept its blocks in an attribute, and had a stub in place of its weight."""
    _set_quantized_state(layer, state)
    if (old := vars(layer).pop("quantized", None)) is not None:
        parameters, layer.quantized_group = compat.parameters_of(layer), old.group
        del parameters["weight_stub"]
        parameters["weight"] = quantized_parameter(old.blocks, old.columns, old.dtype, old.is_transposed)
        parameters["weight"].stored.layers.add(layer)
        compat.move_first(layer, "weight")


def _provide(module: str, name: str, value: Any) -> None:
    vars(sys.modules.setdefault(module, ModuleType(module)))[name] = value


def install() -> None:
    _provide("imbrex._optimize", "_Forward", _Forward)
    _provide("imbrex._compile.blocks", "BlockCompiler", _BlockCompiler)
    _provide("imbrex._eager.padding", "PaddingState", _PaddingState)
    for name in "Stored", "Group":
        _provide("imbrex._quantize.layer", name, SimpleNamespace)
    Quantized.__setstate__ = _upgrade_quantized_layer  # type: ignore[method-assign, assignment]
    Options.__setstate__ = _upgrade_options  # type: ignore[attr-defined]
