"""The decorators of every kernel, the games' and the learners', and all uses of numba's private API."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import extending, types
from numba.core import caching, codegen, compiler, registry


class _KeyedCacheFile(caching.IndexDataCacheFile):
    """Names each data file after its key: the signature, the CPU and the bytecode.

    numba numbers them without a lock, so concurrent processes can leave an index that points at another CPU's code.
    """

    def save(self, key: Any, data: Any) -> None:
        name = f"{Path(self._index_name).stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit``, cached on disk. In a read-only install with no writable cache, each process recompiles."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(no_cfunc_wrapper=True, **options)(function)  # type: ignore[call-overload]
        if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            with contextlib.suppress(RuntimeError):  # numba found no writable directory
                kernel.enable_caching()
                kernel._cache._cache_file.__class__ = _KeyedCacheFile
        return kernel

    return decorate


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    """LLVM IR that is optimized and turned into machine code only as part of the kernels that link it."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Make ``function`` callable from kernels, with positional arguments. It may not allocate or return an array.

    ``register_jitable`` would generate machine code for it and all its callees at each level of the call tree.
    """

    @functools.cache
    def compile_ir(*argument_types: Any) -> Any:
        flags: Any = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model, target = "numpy", registry.cpu_target
        library = _LinkOnlyLibrary(target.target_context.codegen(), function.__name__)
        contexts = target.typing_context, target.target_context
        return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library)

    @functools.wraps(function)
    def infer_signature(*argument_types: Any) -> Any:
        return compile_ir(*map(types.unliteral, argument_types)).signature

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compile_ir(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    extending.type_callable(function)(lambda context: infer_signature)
    extending.lower_builtin(function, types.VarArg(types.Any))(emit_call)
    return function
