"""Prepares a checkpoint's entries for Transformers' loader, which treats a quantised weight as any other tensor."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from imbrex._quantize.entries import BLOCKS, DESCRIPTION, SCALES, SUFFIXES, storage_from
from imbrex._quantize.selection import Place
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime.native import IS_OFF

BYTES_PER_MAPPING = 128 << 20


def quantized_weights(model: Any, state: dict[str, Any], conversions: list[Any]) -> dict[str, Place]:
    """Finds the weights that a checkpoint has as blocks. Returns their names there, and their places in the model."""
    stems = {key.rpartition("_")[0] for key in state if key.endswith((BLOCKS, DESCRIPTION, SCALES))}
    parameters = dict(model.named_parameters(remove_duplicate=False)) if stems else {}
    renamings, found = [each for each in conversions if isinstance(each, WeightRenaming)], {}
    for stem in sorted(stems):
        names = (
            rename_source_key(stem, rules, [], model.base_model_prefix, parameters)[0] for rules in (renamings, [])
        )
        if name := next((name for name in names if name in parameters), None):
            place = Place.of(model, name)
            if not any(hasattr(place.module, place.name + suffix) for suffix in (BLOCKS, DESCRIPTION, SCALES)):
                found[stem] = place
    return found


def with_entries_joined(state: dict[str, Any], weights: dict[str, Place]) -> dict[str, Any]:
    """Returns the state with one tensor in place of each quantised weight's entries. Mapped blocks stay mapped."""
    state = dict(state)
    for name, place in weights.items():
        entries = {suffix: state.pop(name + suffix)[...] for suffix in SUFFIXES if name + suffix in state}
        try:
            stored = storage_from(entries, place.weight.dtype, place.is_transposed)
        except ValueError as error:
            raise RuntimeError(f"{name} cannot be loaded: {error}") from error
        state[name] = stored.read() if IS_OFF else QuantizedWeight(stored)
    return state


def conversions_that_spare(weights: dict[str, Place], conversions: list[Any]) -> list[Any]:
    """Leaves out those that would permute or split a quantised weight, since that is saved as the model has it."""
    return [
        each
        for each in conversions
        if not isinstance(each, WeightConverter) or all(each.rename_source_key(name)[1] is None for name in weights)
    ]


class _Reader:
    """Reads entries through short-lived mappings of their files.

    Transformers maps each file once, so every page that was read would count as our memory for as long as any tensor
    lies in that file. One of these mappings goes away with the last of the few tensors that came from it.
    """

    def __init__(self) -> None:
        self._path, self._bytes = "", 0
        self._file: Any = None

    def read(self, path: str, name: str) -> Tensor:
        if path != self._path or self._bytes >= BYTES_PER_MAPPING:
            self._file, self._path, self._bytes = safe_open(path, framework="pt"), path, 0
        tensor: Tensor = self._file.get_slice(name)[...]
        self._bytes += tensor.nbytes
        return tensor


class _Entry:
    """Stands for the loader's own lazy entry, but has a `_Reader` fetch the values."""

    def __init__(self, own: Any, reader: _Reader, path: str, name: str) -> None:
        self._own, self._reader, self._path, self._name = own, reader, path, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._reader.read(self._path, self._name)[index]


def read_in_passing(
    model: Any, state: dict[str, Any], conversions: list[Any], files: list[str], rounded: Collection[str]
) -> dict[str, Any]:
    """Returns a state whose entries leave memory once they are rounded. `rounded` names those weights in the model."""
    state, parameters = dict(state), dict(model.named_parameters(remove_duplicate=False))
    conversions = deepcopy(conversions)  # They remember what they have matched.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    readers = {True: _Reader(), False: _Reader()}  # An entry that stays must not hold on to the pages of those that go.
    for path in files:
        for name in state.keys() & safe_open(path, framework="pt").keys():  # type: ignore[no-untyped-call]
            if not isinstance(state[name], Tensor):
                target, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
                state[name] = _Entry(state[name], readers[target in rounded], path, name)
    return state
