"""What the replay kernels need from the machine. They move bytes, so one compilation serves every space."""

from typing import Any

import numba
from llvmlite import ir
from numba import extending, types

from sb3_lab_envs.jit import njit

# These kernels allocate nothing, so they can do without reference counts, which would cost more than their work.
kernel = njit(error_model="numpy", _nrt=False)
# For functions that only kernels call: leaving out the Python wrappers shortens the first compilation.
helper = numba.njit(  # type: ignore[call-overload]
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
intrinsic: Any = extending.intrinsic

memcpy: Any = types.ExternalFunction("memcpy", types.voidptr(types.voidptr, types.voidptr, types.intp))
memcmp: Any = types.ExternalFunction("memcmp", types.intc(types.voidptr, types.voidptr, types.intp))


class FixedTypes:
    """A kernel whose arguments always have the same types, so that numba need work them out only once.

    For named tuples of arrays that takes ten times as long as the call itself.
    """

    def __init__(self, function: Any) -> None:
        self._kernel = kernel(function)
        self.call = self._first_call

    def _first_call(self, *arguments: Any) -> Any:
        self.call = self._kernel.compile(tuple(numba.typeof(argument) for argument in arguments))
        return self.call(*arguments)


@intrinsic
def address(_typing: Any, array: Any, row: Any) -> Any:
    """The address of ``array[row]``, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(builder.extract_value(view.strides, 0), arguments[1])
        return builder.add(builder.ptrtoint(view.data, offset.type), offset)

    return types.intp(array, types.intp), generate


@intrinsic
def prefetch(_typing: Any, location: Any) -> Any:
    """Start loading an address into the cache, so that the misses of a whole batch overlap."""

    def generate(_context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        declared = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], declared)
        for_reading, keep_close, as_data = word(0), word(3), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, keep_close, as_data])

    return types.void(types.intp), generate
