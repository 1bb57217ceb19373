"""Every private PyTorch name that imbrex uses. They are looked up once, so a release without one fails at import."""

import sys
import types
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch._subclasses.fake_tensor
import torch._subclasses.functional_tensor
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor, UntypedStorage, nn
from torch.autograd import forward_ad
from torch.optim import _muon

_Function = TypeVar("_Function", bound=Callable[..., Any])

_C: Any = torch._C
try:
    # Dispatch.
    below_autograd = _C._AutoDispatchBelowAutograd
    any_requires_grad: Callable[..., bool] = _C._any_requires_grad
    dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
    is_profiler_on: Callable[[], bool] = _C._autograd._profiler_enabled
    is_jit_tracing: Callable[[], bool] = _C._is_tracing
    is_functorch_active: Callable[[], bool] = _C._are_functorch_transforms_active
    is_functorch_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
    is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
    is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
    fp32_precision_of: Callable[[str, str], str] = _C._get_fp32_precision_getter
    FakeTensor = torch._subclasses.fake_tensor.FakeTensor
    without_fake_tensors = torch._subclasses.fake_tensor.unset_fake_temporarily
    OpOverload = torch._ops.OpOverload
    _OPERATOR_TYPES = OpOverload, torch._ops.OpOverloadPacket
    FunctionalTensor = torch._subclasses.functional_tensor.FunctionalTensor
    DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
    make_wrapper_subclass = Tensor._make_wrapper_subclass
    BASE_GETTER = vars(_C.TensorBase)["_base"].__get__
    tree_leaves = torch.utils._pytree.tree_leaves
    tree_map_only = torch.utils._pytree.tree_map_only
    stock_functions = _C._nn
    int8_product: Callable[[Tensor, Tensor], Tensor] = torch._int_mm
    grouped_mm = torch._grouped_mm  # which `torch.nn.functional.grouped_mm` calls
    extension_path: str = _C.__file__

    # Modes of __torch_function__.
    push_mode = _C._push_on_torch_function_stack
    pop_mode = _C._pop_torch_function_stack
    mode_count: Callable[[], int] = _C._len_torch_function_stack
    mode_at = _C._get_function_stack_at
    without_overrides = _C.DisableTorchFunction
    without_subclass_overrides = _C.DisableTorchFunctionSubclass

    # Autograd.
    backward_pass_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside any
    keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
    running_node = _C._current_autograd_node
    next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
    top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
    is_forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled  # not in an autograd.Function's forward
    set_forward_ad_enabled = _C._set_fwd_grad_enabled
    PythonNode = _C._FunctionBase

    # Optimisers.
    stock_muon = _muon.muon
    muon_rate = _muon._adjust_lr

    # Storages.
    _storage_use_count = _C._storage_Use_Count
    to_dlpack = _C._to_dlpack

    # Dynamo's C part, which is there without the seconds that importing Dynamo takes.
    _frames = _C._dynamo.eval_frame
    dynamo_callback = _frames.get_eval_frame_callback  # None, unless new frames would be compiled
    _skip, _default, _Strategy = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT, _frames._FrameExecStrategy
    _set_lru_cache = _frames._set_lru_cache

    CHILDREN = "_modules"
    CALL_OVERRIDE = (
        "_compiled_call_impl"  # Module.__call__ calls this attribute in place of `call_module`, unless it is None
    )
    getattr(nn.Module, CALL_OVERRIDE)
except AttributeError as error:
    raise ImportError(f"imbrex needs PyTorch 2.11 or later, and {torch.__version__} does not suit: {error}") from error

swap_storages: Callable[[UntypedStorage, UntypedStorage], None] | None = getattr(
    UntypedStorage, "_swap_data_ptr_", None
)


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return is_functorch_active() or has_dual_level()


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_foreign_operator(function: Any) -> bool:
    """One that another library has registered."""
    return isinstance(function, _OPERATOR_TYPES) and not str(function).startswith(("aten.", "prims.", "imbrex."))


def version_of(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def function_of(node: Any) -> type:
    """The autograd.Function of a PythonNode."""
    return node._forward_cls  # type: ignore[no-any-return]


def shortest_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, past the checks for torch.func. Its nodes now call `backward` directly too."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def move_first(module: nn.Module, name: str) -> None:
    """Among its parameters, whose order an optimiser's state depends on."""
    module._parameters = {name: module._parameters[name], **module._parameters}


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_any_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def storage_holders(storage: UntypedStorage) -> Callable[[], int]:
    """Counts the tensors and Python references that hold a storage, from some base."""
    handle = storage._cdata
    return lambda: _storage_use_count(handle) + sys.getrefcount(storage)


def _can_count_holders() -> bool:
    """If that count changed its meaning, the pool would hand out memory that is in use."""
    count = storage_holders(storage := UntypedStorage(8))
    base = count()
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    with_tensor = count()
    del tensor
    alias = storage
    with_name = count()
    del alias
    return with_tensor > base < with_name and count() == base


CAN_COUNT_HOLDERS = _can_count_holders()


redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


def without_override_check(function: Any) -> Callable[..., Any]:
    """A stock function that is written in Python, but does not hand itself to a mode, which so sees the calls in it."""
    if redispatch is not None:
        return lambda *args, **kwargs: redispatch(function, (Tensor,), args, kwargs)
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(*, nor_callees: bool) -> Callable[[_Function], _Function]:
    """Dynamo does not start a graph at this function, though it may still inline it."""

    def mark(function: _Function) -> _Function:
        _frames.set_code_exec_strategy(function.__code__, _Strategy(_skip, _skip if nor_callees else _default))
        return function

    return mark


@never_compiled(nor_callees=True)
def call_module(module: nn.Module) -> Callable[..., Any]:
    """Its hooks and `forward`."""
    return module._call_impl


def outside_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports Dynamo only when the function is called."""
    return torch._compile._disable_dynamo(function)  # type: ignore[return-value]


def _traced_frame() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return InstructionTranslator.current_tx()
    except AttributeError:  # a back end was called by hand
        return None


@constant_when_traced
def is_tracing_for_imbrex() -> bool:
    compiler = getattr(getattr(_traced_frame(), "output", None), "compiler_fn", None)
    return "imbrex" in (getattr(compiler, "_compiler_name", None), getattr(compiler, "__name__", None))


def traced_modules() -> list[nn.Module]:
    """In a back end: the modules whose methods are running, from the frame that is traced out to the compiled call."""
    found, frame = [getattr(_traced_frame(), "f_locals", {}).get("self")], sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != "compile_wrapper":
        found += [frame.f_locals.get("self")] * (frame.f_code.co_name == "_call_impl")
        frame = frame.f_back
    return [value for value in found if isinstance(value, nn.Module)] if frame.f_back is not None else []


def prefer_oldest_graph() -> None:
    """Of the graphs that fit a call, Dynamo otherwise takes the last used, so a recomputation could get another."""
    _set_lru_cache(False)


@cache
def block_settings(most_graphs: int) -> Callable[[], Callable[[], None]]:
    """Gives a function that sets Dynamo up for blocks, and returns one that undoes that.

    One graph serves many modules, so it has to notice a hook on any of them. A checkpoint in it repeats its part of
    the graph, so Python's side effects there happen once. DDP needs no graph to be split, since autograd runs it
    operator by operator.
    """
    from torch._dynamo import config

    return config._make_closure_patcher(  # type: ignore[no-any-return]
        skip_nnmodule_hook_guards=False,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        recompile_limit=most_graphs,
        optimize_ddp=False,
    )


def tracing_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit
