"""Runs a block's products, norms and activations on its real tokens alone, call by call.

Only what row-wise calls derive from the block's input counts as tokens. Each result is unpacked, so the block sees
ordinary tensors. The next call goes on from the packed form, unless the result was changed or its gradient is watched.
"""

from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._eager.checkpoint_scope import has_checkpoint_frame, is_in_checkpoint, of_thread
from imbrex._eager.mode import setting
from imbrex._eager.options import KEY
from imbrex._ops import rowwise
from imbrex._ops.eligibility import unsupported_reason
from imbrex._ops.packing import Padding, with_rank
from imbrex._runtime.native import native

_NAMES = {spelling: name for name in rowwise.NAMES for spelling in (name, f"{name}_", f"__{name}__", f"__r{name}__")}
_WATCHING = Tensor.register_hook, Tensor.retain_grad


class _Packed(NamedTuple):
    rows: Tensor
    version: int  # of the unpacked tensor


class _PackingMode(TorchFunctionMode):
    saw_checkpoint = False

    def __init__(self, padding: Padding, keeps_packed: bool) -> None:
        super().__init__()
        self.padding, self.keeps_packed = padding, keeps_packed
        self.shapes = padding.places.shape, (padding.places.numel(),)
        self.tokens = WeakIdKeyDictionary({padding.tokens: None})  # to their packed form, if there is one

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, spelling = kwargs or {}, getattr(func, "__name__", "")
        if (name := _NAMES.get(spelling)) is None:
            if func is F.scaled_dot_product_attention and self._may_pack():
                return self.padding.attend(func, args, kwargs)
            if func in _WATCHING:
                self.keeps_packed = False
            return func(*args, **kwargs)
        with compat.without_overrides():
            places = rowwise.row_arguments(name, args, kwargs)
            source = next((args[place] for place in places if args[place] in self.tokens), None)
            is_in_place = spelling == f"{name}_" or kwargs.get("inplace") or any(arg is True for arg in args)
            packs = source is not None and not is_in_place and self._packs(name, [args[place] for place in places])
            if packs:
                args = [self._pack(arg) if place in places else arg for place, arg in enumerate(args)]
        result = func(*args, **kwargs)
        if source is None:
            return result
        with compat.without_overrides():
            if packs:
                return self._remember(self.padding.unpack(result), result)
            for part in result if isinstance(result, tuple) else [result]:
                self._follow(name, source, part)
        return result

    def _may_pack(self) -> bool:
        """Not in a checkpoint inside the block, which is computed again without this mode."""
        scope = of_thread.scope
        if scope is not None and scope.padding is self.padding and scope.covers_call():
            return True
        self.saw_checkpoint = self.saw_checkpoint or has_checkpoint_frame(forward_without_padding.__code__)
        return False

    def _packs(self, name: str, operands: list[Tensor]) -> bool:
        if name in rowwise.ARITHMETIC:
            pays = all(self._kept(x) is not None and x.dim() == operands[0].dim() for x in operands)
        else:
            pays = name in rowwise.PRODUCTS or (self.keeps_packed and name in rowwise.NORMS | rowwise.ACTIVATIONS)
            pays = pays and len(operands) == 1
        return pays and not unsupported_reason(*operands) and self._may_pack()

    def _kept(self, x: Tensor) -> Tensor | None:
        kept: _Packed | None = self.tokens.get(x) if self.keeps_packed else None
        if kept is None or kept.version != compat.version_of(x) or kept.rows.requires_grad != x.requires_grad:
            return None
        return kept.rows

    def _remember(self, x: Tensor, rows: Tensor | None) -> Tensor:
        is_kept = self.keeps_packed and not x.is_inference()
        self.tokens[x] = _Packed(rows, compat.version_of(x)) if is_kept and rows is not None else None
        return x

    def _pack(self, x: Tensor) -> Tensor:
        if (rows := self._kept(x)) is None:
            self._remember(x, rows := self.padding.pack(x))
        return with_rank(rows, x.dim())

    def _follow(self, name: str, source: Tensor, result: Any) -> None:
        if type(result) is not Tensor or result in self.tokens:
            return
        if name not in rowwise.RESHAPES and result.shape[:-1] == source.shape[:-1]:
            self._remember(result, None)
        elif name in rowwise.RESHAPES and result.shape[:-1] in self.shapes and result.dtype == source.dtype:
            self._remember(result, self._kept(source))


def forward_without_padding(block: nn.Module, padding: Padding | None, args: Any, kwargs: dict[str, Any]) -> Any:
    if padding is None or (scope := of_thread.scope) is None:
        return block.forward(*args, **kwargs)
    # A hook may keep a result, and ask for its gradient later.
    is_hooked = any(compat.has_any_forward_hooks(part) for part in block.modules() if part is not block)
    mode = _PackingMode(padding, not is_hooked)
    steps = [
        setting(of_thread, "scope", scope._replace(padding=padding)),
        (partial(compat.push_mode, mode), compat.pop_mode),
    ]
    outputs = native.call_between(steps, block.forward, args, kwargs)
    if mode.saw_checkpoint and not is_in_checkpoint():  # an outer one has to repeat this call as it was
        state = vars(block)[KEY].padding_state
        state.compilers.setdefault(type(block), state.new_compiler())
    return outputs
