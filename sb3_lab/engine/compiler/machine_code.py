"""Compiles LLVM IR for the host CPU with llvmlite, and loads the object code."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from numba.core.codegen import get_host_cpu_features

from sb3_lab.engine.compiler import cache
from sb3_lab.engine.compiler.llvm_ir import VectorUnit


@functools.cache
def _get_host_cpu() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), get_host_cpu_features()  # numba's version handles hosts that LLVM cannot query


def has_cpu_feature(feature: str) -> bool:
    return f"+{feature}" in _get_host_cpu()[1].split(",")


def get_host_vectors() -> VectorUnit:
    return (
        VectorUnit(16, 32)
        if has_cpu_feature("avx512f")
        else VectorUnit(8 if has_cpu_feature("avx") else 4, 16 if has_cpu_feature("sse2") else 32)
    )


def _create_target_machine() -> llvm.TargetMachine:
    name, features = _get_host_cpu()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, jit=True)


def _compile_object_code(text: str) -> bytes:
    machine, module = _create_target_machine(), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The IR is vectorized already, so few passes are needed.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_instcombine_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


class Library:
    """The functions of ``text``. They can be called for as long as this object lives."""

    def __init__(self, text: str) -> None:
        key = repr((text, llvmlite.__version__, llvm.get_process_triple(), _get_host_cpu()))
        code = cache.load_or_build(key, functools.partial(_compile_object_code, text))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return self._engine.get_function_address(name)

    def get_function(self, name: str) -> Callable[[object, bool, ctypes.c_void_p], int]:
        """The function of a `NativeSegment`. It holds the GIL, so that no other thread frees its memory."""
        function: Any = ctypes.PYFUNCTYPE(ctypes.c_int32)(self.get_address(name))
        function.argtypes = None  # converting the arguments would almost double the cost of a call
        function.library = self  # keeps the code loaded
        return function
