"""Holds the private PyTorch names that imbrex uses, so that a release which renames one cannot break the import.

If a name that all of imbrex needs is missing, it is listed in `missing`, and imbrex leaves every call to stock. A name
that only one feature needs is None instead, and that feature alone steps aside. Tracing's are in `_dynamo_compat`.
"""

import ctypes
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from operator import attrgetter, sub
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd import forward_ad

LAST_TESTED = (2, 16)

_Function = TypeVar("_Function", bound=Callable[..., Any])

missing: list[str] = []


def optional(name: str) -> Any:
    """Returns what a name such as "torch._C:_nn.gelu" stands for, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _needed(name: str) -> Any:
    """Looks a name up. The stand-in for a missing one is a class that gives None, so that modules can still load."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        missing.append(name.replace(":", "."))
        return type("Missing", (), {"__new__": lambda *args, **kwargs: None})


# Dispatch.
below_autograd = _needed("torch._C:_AutoDispatchBelowAutograd")
any_requires_grad: Callable[..., bool] = _needed("torch._C:_any_requires_grad")
dispatch_mode_count: Callable[[], int] = _needed("torch._C:_len_torch_dispatch_stack")
dispatch_mode_at = _needed("torch._C:_get_dispatch_stack_at")
push_dispatch_mode = _needed("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = _needed("torch._C:_pop_torch_dispatch_stack")
is_profiler_on: Callable[[], bool] = _needed("torch._C:_autograd._profiler_enabled")
is_jit_tracing: Callable[[], bool] = _needed("torch._C:_is_tracing")
is_functorch_active: Callable[[], bool] = _needed("torch._C:_are_functorch_transforms_active")
is_functorch_wrapped: Callable[[Tensor], bool] = _needed("torch._C:_functorch.is_functorch_wrapped_tensor")
is_legacy_batched: Callable[[Tensor], bool] = _needed("torch._C:_functorch.is_legacy_batchedtensor")
is_any_autocast_enabled: Callable[[], bool] = _needed("torch._C:_is_any_autocast_enabled")
fp32_precision_of: Callable[[str, str], str] = _needed("torch._C:_get_fp32_precision_getter")
FakeTensor = _needed("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode = optional("torch._subclasses.fake_tensor:FakeTensorMode")
python_dispatcher = optional("torch._dispatch.python:enable_python_dispatcher")
without_autocast = optional("torch._C:_DisableAutocast")
without_fake_tensors = _needed("torch._subclasses.fake_tensor:unset_fake_temporarily")
FunctionalTensor = _needed("torch._subclasses.functional_tensor:FunctionalTensor")
OpOverload = _needed("torch._ops:OpOverload")
HigherOrderOperator = _needed("torch._ops:HigherOrderOperator")
_OPERATOR_TYPES = OpOverload, _needed("torch._ops:OpOverloadPacket")
DispatchMode: Any = _needed("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = _needed("torch.utils._python_dispatch:_disable_current_modes")
COPY_TO = _needed("torch:ops.aten._to_copy.default")
make_wrapper_subclass = _needed("torch:Tensor._make_wrapper_subclass")
make_subclass: Any = optional("torch:Tensor._make_subclass")
BASE_GETTER = _needed("torch:Tensor._base.__get__")
VERSION_GETTER = _needed("torch:Tensor._version.__get__")
tree_leaves = _needed("torch.utils._pytree:tree_leaves")
tree_map_only = _needed("torch.utils._pytree:tree_map_only")
stock_functions = _needed("torch._C:_nn")
extension_path: str = _needed("torch._C:__file__")
int8_product: Callable[[Tensor, Tensor], Tensor] | None = optional("torch:_int_mm")
grouped_mm = optional("torch:_grouped_mm")  # `torch.nn.functional.grouped_mm` calls it

# Modes of __torch_function__.
push_mode = _needed("torch._C:_push_on_torch_function_stack")
pop_mode = _needed("torch._C:_pop_torch_function_stack")
mode_count: Callable[[], int] = _needed("torch._C:_len_torch_function_stack")
mode_at = _needed("torch._C:_get_function_stack_at")
without_overrides = _needed("torch._C:DisableTorchFunction")
without_subclass_overrides = _needed("torch._C:DisableTorchFunctionSubclass")
DefaultDeviceMode = _needed("torch.utils._device:DeviceContext")
redispatch: Callable[..., Any] | None = optional("torch.overrides:redispatch_function")

# Autograd.
backward_pass_id: Callable[[], int] = _needed("torch._C:_current_graph_task_id")  # It is -1 outside any.
keeps_graph: Callable[[], bool] = _needed("torch._C:_autograd._get_current_graph_task_keep_graph")
running_node = _needed("torch._C:_current_autograd_node")
next_node_number: Callable[[], int] = _needed("torch._C:_autograd._get_sequence_nr")
top_saved_tensors_hooks = _needed("torch._C:_autograd._top_saved_tensors_default_hooks")
is_forward_ad_enabled: Callable[[], bool] = _needed("torch._C:_is_fwd_grad_enabled")  # It is off in a Function.
set_forward_ad_enabled = _needed("torch._C:_set_fwd_grad_enabled")
PythonNode = _needed("torch._C:_FunctionBase")
_CheckpointHooks: Any = _needed("torch.utils.checkpoint:_checkpoint_hook")
_needed("torch.autograd.forward_ad:_current_level")
_use_count = optional("torch:Tensor._use_count")
run_backward_pass = optional("torch.autograd:_engine_run_backward")  # Both `backward` and `grad` end in it.

# Modules. `Module.__call__` calls the attribute CALL_OVERRIDE in place of `call_module`, unless it is None.
CHILDREN, CALL_OVERRIDE = "_modules", "_compiled_call_impl"
_needed(f"torch.nn:Module.{CALL_OVERRIDE}")
MODULE_CALL_CODE = getattr(_needed("torch.nn:Module._call_impl"), "__code__", None)
has_global_hooks: Callable[[], bool] = _needed("torch.nn.modules.module:_has_any_global_hook")

# Optimisers.
stock_muon = optional("torch.optim._muon:muon")
muon_rate = optional("torch.optim._muon:_adjust_lr")
check_graph_capture = optional("torch.optim:Optimizer._accelerator_graph_capture_health_check")
adamw_operands = optional("torch.optim:AdamW._init_group")
adam_module = optional("torch.optim.adam")  # `Adam.step` and `AdamW.step` call its function `adam`.
muon_operands = optional("torch.optim:Muon._init_group")

# Storages.
_storage_use_count = optional("torch._C:_storage_Use_Count")
to_dlpack = _needed("torch._C:_to_dlpack")

# Dynamo's C part, which is there without the seconds that importing Dynamo takes.
_get_callback = optional("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
_set_strategy = optional("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = optional("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_Action = optional("torch._C:_dynamo.eval_frame._FrameAction")
empty_on_cpu = optional("torch._C:_dynamo.guards._empty_strided_cpu")  # It takes sizes, strides and a type.
_disable_dynamo = optional("torch._compile:_disable_dynamo")

DYNAMO_PACKAGE = "torch._dynamo."  # The class of the module that `torch.compile` returns is in it.
COMPILED_ENTRY = "compile_wrapper"  # What `torch.compile` returns is a function of this name.
dynamo_callback: Callable[[], Any] = _get_callback or (lambda: None)  # It gives None unless frames are compiled.


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Says whether torch.func or forward-mode differentiation is at work."""
    return is_functorch_active() or has_dual_level()


def collective_count() -> int | None:
    """Returns how many collectives this rank has begun in all its process groups, or None if that is not known."""
    try:
        groups = pkgutil.resolve_name("torch.distributed.distributed_c10d:_world.pg_map")
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, ImportError, RuntimeError):
        return None


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_foreign_operator(function: Any) -> bool:
    """Says whether it is an operator that another library has registered."""
    return isinstance(function, _OPERATOR_TYPES) and not str(function).startswith(("aten.", "prims.", "imbrex."))


version_of: Callable[[Tensor], int] = attrgetter("_version")  # It costs no call of Python.


hooks_of_tensor = attrgetter("_backward_hooks")


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved") and getattr(node, name) for name in dir(node))


def function_of(node: Any) -> type:
    """Returns the autograd.Function of a PythonNode."""
    return node._forward_cls  # type: ignore[no-any-return]


def is_reentrant_checkpoint(node: Any) -> bool:
    """Says whether a PythonNode is that of PyTorch's own reentrant checkpoint."""
    return function_of(node).__module__ == "torch.utils.checkpoint"


def shortest_apply(function: Any) -> Callable[..., Any]:
    """Returns a Function's `apply`, past the checks for torch.func. Its nodes now call `backward` directly too."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def move_first(module: nn.Module, name: str) -> None:
    """Puts a parameter before the module's others. An optimiser's state depends on their order."""
    module._parameters = {name: module._parameters[name], **module._parameters}


def schema_of(operator: Any) -> Any:
    return operator._schema


def without_wrapper(operator: Any) -> Callable[..., Any]:
    """Returns the C++ function that an operator's overload calls."""
    return operator._op  # type: ignore[no-any-return]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Says whether a call of the module is more than a call of its `forward`."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks or has_global_hooks())


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the dicts that its hooks are put into."""
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def watch_checkpoints(on_start: Callable[[Any, Callable[..., None]], Callable[..., None]]) -> None:
    """Calls `on_start(pack_hook, recompute)` as each non-reentrant checkpoint begins. It returns a new `recompute`."""

    class CheckpointHooks(_CheckpointHooks):  # type: ignore[misc]
        def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(frame, *args, **kwargs)
            if hasattr(frame, "recompute_fn"):
                frame.recompute_fn = on_start(self.pack_hook, frame.recompute_fn)

    vars(torch.utils.checkpoint)["_checkpoint_hook"] = CheckpointHooks


def watch_backward_passes(on_start: Callable[[Any], None]) -> None:
    """Calls `on_start(inputs)` as each backward pass begins, with the tensors or edges that it is asked about."""
    before = vars(torch.autograd)["_engine_run_backward"]

    @never_compiled(nor_callees=False)
    def run(outputs: Any, gradients: Any, retains: bool, creates: bool, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        on_start(inputs)
        return before(outputs, gradients, retains, creates, inputs, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run


def storage_users(storage: UntypedStorage) -> Callable[[], int]:
    """Returns a function that counts the tensors that hold a storage, from some base. The storage has to outlive it."""
    return partial(_storage_use_count, storage._cdata)


def unused_storages(storages: Collection[Any]) -> list[UntypedStorage]:
    """Returns those that no tensor uses, so that their Python object is their one user."""
    return [*compress(storages, map((1).__eq__, map(_storage_use_count, map(attrgetter("_cdata"), storages))))]


def _can_count_holders() -> bool:
    """Tries that count out. If it changed its meaning, the pool would hand out memory that is in use."""
    users = storage_users(storage := UntypedStorage(8))

    def count() -> int:
        return users() + sys.getrefcount(storage)

    base = count()
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    with_tensor = count()
    del tensor
    alias = storage
    with_name = count()
    del alias
    return with_tensor > base < with_name and count() == base


CAN_COUNT_HOLDERS = _storage_use_count is not None and hasattr(UntypedStorage, "_cdata") and _can_count_holders()

# It takes a tensor, sizes, strides and a further offset. The result shares the memory, but is no view to autograd.
alias_of: Callable[..., Tensor] = optional("torch._C:_dynamo.guards._reinterpret_tensor")
CAN_EXTEND_CACHES = CAN_COUNT_HOLDERS and alias_of is not None


def _find_resizable_flag() -> int | None:
    """Returns the place in a C++ storage of the flag that allows resizing, if it is where it should be.

    A slice of a storage keeps its parent alive and knows its allocator, so only that flag tells it from an ordinary
    storage, and PyTorch has no call that sets it. It is the second byte after the size, which a known size gives away.
    """
    size = 0x1234
    whole = UntypedStorage(size)
    part = whole[:size]
    of_whole, of_part = (ctypes.string_at(storage._cdata, 72) for storage in (whole, part))
    place = of_whole.find(size.to_bytes(8, sys.byteorder)) + 9
    if not 9 <= place < 72 or (of_whole[place], of_part[place]) != (1, 0):
        return None
    ctypes.c_bool.from_address(part._cdata + place).value = True
    return place if part.resizable() else None


_RESIZABLE_FLAG = _find_resizable_flag() if CAN_COUNT_HOLDERS else None
CAN_SLICE_STORAGES = _RESIZABLE_FLAG is not None


def ordinary_slice(storage: UntypedStorage, start: int, size: int) -> UntypedStorage:
    """Returns part of a storage as one like any other. If it is resized, it moves to memory of its own."""
    part: UntypedStorage = storage[start : start + size]
    ctypes.c_bool.from_address(part._cdata + _RESIZABLE_FLAG).value = True
    return part


def held_by_python(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the tensors that a Python object other than this list refers to. None may be in the list twice.

    While C++ holds a tensor too, as autograd does with what it saves, PyTorch keeps one reference of its own.
    """
    with without_overrides():
        tensors.append(torch.empty(0, device="cpu"))
        *counts, unheld = map(sub, map(sys.getrefcount, tensors), map((1).__lt__, map(_use_count, tensors)))
        tensors.pop()
    return [*compress(tensors, map(unheld.__lt__, counts))]


def _can_count_references() -> bool:
    tensors = [torch.empty(1, device="cpu")]
    holders = [tensors[0][:]]
    is_held_by_view = bool(held_by_python(tensors))
    holders.append(tensors[0])
    return not is_held_by_view and bool(held_by_python(tensors))


def is_held_by_cpp(tensor: Tensor) -> bool:
    return bool(_use_count(tensor) > 1)


# It exchanges what two Python objects stand for. Whatever C++ holds stays as it was.
swap_tensors: Callable[[Tensor, Tensor], None] | None = optional("torch._C:_swap_tensor_impl")
outside_transforms = optional("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
is_whole_backward_pass = optional("torch.autograd:_is_checkpoint_valid")  # It is false under `torch.autograd.grad`.
_FOR_REPLACING = swap_tensors, outside_transforms, is_whole_backward_pass, _use_count, _storage_use_count
CAN_REPLACE_TENSORS = None not in _FOR_REPLACING and not missing and _can_count_references()


@contextmanager
def outside_batching() -> Iterator[None]:
    """Leaves the vmap of a backward pass for a batch of gradients, in which nothing may draw random numbers."""
    depth = torch._C._vmapmode_increment_nesting() - 1
    try:
        for _ in range(depth + 1):
            torch._C._vmapmode_decrement_nesting()
        with outside_transforms():
            yield
    finally:
        for _ in range(depth):
            torch._C._vmapmode_increment_nesting()


def without_override_check(function: Any) -> Callable[..., Any]:
    """Returns a stock function that is written in Python, in a form that lets a mode see the calls inside it."""
    if redispatch is not None:
        return lambda *args, **kwargs: redispatch(function, (Tensor,), args, kwargs)
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def constant_when_traced(function: _Function) -> _Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(*, nor_callees: bool) -> Callable[[_Function], _Function]:
    """Keeps Dynamo from starting a graph at a function. It may still inline it."""

    def mark(function: _Function) -> _Function:
        if _set_strategy and _Strategy and _Action:
            _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP if nor_callees else _Action.DEFAULT))
        return function

    return mark


@never_compiled(nor_callees=True)
def call_module(module: nn.Module) -> Callable[..., Any]:
    """Returns the function that runs a module's hooks and its `forward`."""
    return module._call_impl


def outside_dynamo(function: _Function) -> _Function:
    """Does what `torch.compiler.disable` does, but imports Dynamo only when the function is called."""
    return (_disable_dynamo or torch.compiler.disable)(function)  # type: ignore[no-any-return]


def traced_frame() -> Any:
    try:
        return pkgutil.resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
    except AttributeError:  # A back end was called by hand.
        return None


@constant_when_traced
def is_tracing_for_imbrex() -> bool:
    compiler = getattr(getattr(traced_frame(), "output", None), "compiler_fn", None)
    return "imbrex" in (getattr(compiler, "_compiler_name", None), getattr(compiler, "__name__", None))


def traced_modules() -> list[nn.Module]:
    """Returns, in a back end, the modules whose methods are running, from the traced frame out to the compiled call."""
    found, frame = [getattr(traced_frame(), "f_locals", {}).get("self")], sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != COMPILED_ENTRY:
        found += [frame.f_locals.get("self")] * (frame.f_code.co_name == "_call_impl")
        frame = frame.f_back
    return [value for value in found if isinstance(value, nn.Module)] if frame.f_back is not None else []


def forget_what_triton_supports() -> None:
    """Makes PyTorch ask again which devices Triton has a back end for. It keeps its first answers."""
    for function in getattr(optional("torch.utils._triton"), "__dict__", {}).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
