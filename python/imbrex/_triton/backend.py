"""Implements Triton's interface for a compiler.

Triton's passes simplify the IR, `reader` reads it, `rewrite` prepares its pointers, dots and sums, `loop_fusion` plans
its loops, `emit_kernel` writes C++ with the help of `pointers`, and the JIT builds that.
"""

from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.compiler import BaseBackend, Language

from imbrex._jit.cache import digest
from imbrex._jit.diagnostics import CompileError
from imbrex._runtime.target import target
from imbrex._triton import libdevice, sorting
from imbrex._triton.build import library_of
from imbrex._triton.emit_kernel import emit
from imbrex._triton.reader import read
from imbrex._triton.rewrite import rewrite
from imbrex._triton.targets import target_named

# Kernels may pass these options of NVIDIA's and AMD's back ends, which Triton itself does not read.
_GPU_OPTIONS = (
    *(
        "maxnreg",
        "ptx_version",
        "ptx_options",
        "sched4reg",
        "enable_reflect_ftz",
        "launch_pdl",
        "clc",
        "min_shared_mem",
    ),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "allow_flush_denorm", "schedule_hint"),
    *("llvm_fn_attrs", "wgp_cu_mode", "ir_override"),
)


@dataclass
class Options:
    arch: str
    debug: bool = False
    sanitize_overflow: bool = True
    backend_name: str = "cpu"
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0
    launch_cooperative_grid: bool = False

    # These change nothing.
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    warp_size: int = 32
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    enable_fp_fusion: bool = False
    extern_libs: Any = None
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False

    def __post_init__(self) -> None:
        if self.num_warps < 1 or self.num_warps & (self.num_warps - 1):  # The kernel would fail on any GPU.
            raise ValueError(f"num_warps must be a power of 2, but it is {self.num_warps}")
        vars(self).update(dict.fromkeys(_GPU_OPTIONS))
        self.sanitize_overflow = self.sanitize_overflow and self.debug
        self.debug = self.debug or target_named(self.arch).checks_accesses

    def hash(self) -> str:
        return digest(vars(self))


def _simplify(module: Any, _: dict[str, Any]) -> Any:
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # Before Triton 3.8, the IR has block pointers.
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.ttir.add_reorder_broadcast(manager)
    passes.common.add_cse(manager)
    passes.common.add_licm(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "simplify")
    return module


def _translate(module: Any, metadata: dict[str, Any]) -> str:
    functions, name = read(module), module.get_entry_func_name()
    own_target = target_named(metadata["arch"])
    rewrite(functions, own_target)
    emitted = emit(functions, name, own_target)
    # Scratch stands for a GPU's shared memory. Programs divide by its size to find how many fit, so that is never zero.
    metadata.update(name=name, shared=max(emitted.scratch_bytes, 1), parameters=emitted.parameters)
    metadata.update(source_digest=digest(emitted.source))
    return emitted.source


def _build(source: str, metadata: dict[str, Any]) -> bytes:
    """Builds the library, and returns the source for Triton to keep as the binary.

    The library stays in the JIT's cache, which knows when it is stale.
    """
    library_of(source, metadata["name"], metadata["arch"])
    return source.encode()


@cache
def _own_digest() -> str:
    return digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class Backend(BaseBackend):  # type: ignore[misc]
    binary_ext = "imbrex"

    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "cpu")

    def hash(self) -> str:
        return f"{target()}-{_own_digest()}"

    def parse_options(self, options: dict[str, Any]) -> Options:
        given = {field.name: options[field.name] for field in fields(Options) if options.get(field.name) is not None}
        given["arch"] = target()
        return Options(**given)

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        if language != Language.TRITON:
            raise CompileError("imbrex runs Triton, but not Gluon, whose layouts are a GPU's")
        stages.update(ttir=_simplify, cpp=_translate, imbrex=_build)

    def load_dialects(self, context: Any) -> None:
        pass

    def get_module_map(self) -> dict[str, ModuleType]:
        return {"triton.language.extra.libdevice": libdevice.module(), "triton.language.standard": sorting.module()}

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        return {"min_dot_size": lambda a, b: (1, 1, 1)}

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()
