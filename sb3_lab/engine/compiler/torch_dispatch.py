"""The compiler's uses of torch's private API: the dispatch mode, operator schemas, storages and oneDNN."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_variadic

type Arguments = tuple[Any, ...]
type Keywords = dict[str, Any]

RANDOM_FILLS = (torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.exponential_)
_MAX_HEADER_WORDS = 10
suspend_interception = torch._C._DisableTorchDispatch


def intercept_operators(handle: Callable[[Any, Arguments, Keywords], Any]) -> AbstractContextManager[Any]:
    """In this context and thread, ``handle(operator, args, kwargs)`` replaces each operator, in backward passes too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(func, args, kwargs or {})

    return Interceptor()


class _PythonOperator:
    """Calls its first argument with the others. To torch function modes and in a trace it is one operator."""

    __name__ = namespace = "python"
    tags, _schema = (), torch._C.parse_schema("python::call() -> ()")

    def name(self) -> str:
        return self._schema.name

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function_variadic(function):  # some mode is active
            return handle_torch_function(self, (), function, *args, **kwargs)
        with torch.no_grad():
            return function(*args, **kwargs)


PYTHON_OPERATOR = _PythonOperator()


def get_written_arguments(operator: Any, args: Arguments, kwargs: Keywords) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _find_written(operator)]


@functools.cache
def _find_written(operator: Any) -> list[tuple[int, str]]:
    """Batch normalization writes its running statistics without declaring so."""
    return [
        (index, parameter.name)
        for index, parameter in enumerate(operator._schema.arguments)
        if (parameter.alias_info and parameter.alias_info.is_write) or parameter.name.startswith("running_")
    ]


@functools.cache
def get_functional_name(operator: Any) -> tuple[str, str]:
    """The name and overload, such as ``("add", "Tensor")``. An in-place or ``out=`` variant gives its functional's."""
    name, _, overload = operator.name().removeprefix("aten::").partition(".")
    if operator.namespace == "aten" and operator._schema.is_mutable:
        base_name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        for candidate in _get_overloads(getattr(torch.ops.aten, base_name, None)):
            if not candidate._schema.is_mutable and _get_input_types(candidate) == _get_input_types(operator):
                return get_functional_name(candidate)
    return name, overload or "default"


def _get_overloads(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()] if packet else []


def _get_input_types(operator: Any) -> list[str]:
    return [str(parameter.type) for parameter in operator._schema.arguments if not parameter.is_out]


def _get_parameter_names(operator: Any) -> list[str]:
    return [parameter.name for parameter in operator._schema.arguments]


def get_output_names(operator: Any) -> set[str]:
    return {parameter.name for parameter in operator._schema.arguments if parameter.is_out}


def call_with_generator(operator: Any, args: Arguments, kwargs: Keywords, generator: torch.Generator) -> Any:
    """Call ``operator`` so that it draws from ``generator``, and neither reads nor advances any other."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    names = _get_parameter_names(operator)
    provided = dict(zip(names, args, strict=False)) | kwargs
    for candidate in _get_overloads(operator.overloadpacket):
        candidate_names = _get_parameter_names(candidate)
        if candidate is operator if "generator" in names else sorted(candidate_names) == sorted([*names, "generator"]):
            types = dict(zip(candidate_names, (str(p.type) for p in candidate._schema.arguments), strict=True))
            if all(types[parameter.name] == str(parameter.type) for parameter in operator._schema.arguments):
                return candidate(**provided | {"generator": generator})
    if "dropout_p" in names and not provided.get("dropout_p"):  # attention without dropout
        return operator(*args, **kwargs)
    raise RuntimeError(f"the random operator {operator} accepts no generator")


def get_storage_header(memory: torch.UntypedStorage) -> memoryview:
    """A live view of the bytes of torch's ``StorageImpl``. Its first word is the data address, and its last the size.

    Reading it is many times quicker than ``data_ptr()`` and ``nbytes()``. It is valid for as long as ``memory`` lives.
    """
    header_type, offset = _find_header_layout()
    return memoryview(header_type.from_address(memory._cdata + offset)).cast("B")


@functools.cache
def _find_header_layout() -> tuple[Any, int]:
    """The layout depends on the C++ compiler, so it is read from a storage with a known address and size."""
    memory = torch.UntypedStorage(1001, device="cpu")
    words = list((ctypes.c_size_t * _MAX_HEADER_WORDS).from_address(memory._cdata))
    first = words.index(memory.data_ptr())
    return ctypes.c_size_t * (words.index(memory.nbytes(), first) + 1 - first), first * ctypes.sizeof(ctypes.c_size_t)


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def call_onednn_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """``inputs @ weight.T`` by oneDNN, without autograd support."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
