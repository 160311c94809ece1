"""Records the tensor operations of a function that works in place on fixed tensors, including its backward pass."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sb3_lab.engine.compiler.aliases import get_base_storage
from sb3_lab.engine.compiler.torch_dispatch import (
    PYTHON_OPERATOR,
    call_with_generator,
    get_written_arguments,
    intercept_operators,
    suspend_interception,
)
from sb3_lab.engine.compiler.views import Storage, View, collect_views, map_leaves

aten = torch.ops.aten
_VALUE_READERS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.item, Tensor.__bool__, Tensor.data_ptr}


class UntraceableError(Exception):
    """The function does something that a static graph would not repeat."""


class Call(NamedTuple):
    """A call of a torch operator, with a `View` in place of each tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any


def trace(function: Callable[[], None]) -> list[Call]:
    """Run and record ``function``. The tensors that it writes are restored, and it draws from a private generator."""
    recorder = _Recorder()
    try:
        with torch.inference_mode(False), _RejectValueReads(recorder), intercept_operators(recorder.record):
            function()
    except (RuntimeError, TypeError) as error:
        raise UntraceableError(str(error).partition("\n")[0]) from error
    finally:
        for memory, content in reversed(recorder.backups.values()):
            memory.copy_(content)
    recorder.reject_hidden_aliasing()
    return recorder.calls


def untraced[Function: Callable[..., Any]](function: Function) -> Function:
    """Where gradients are disabled, a graph calls ``function`` at each run, so it may use NumPy and read values.

    It must be deterministic, write to no tensor, and return new tensors whose shapes do not depend on the data.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.is_grad_enabled() else PYTHON_OPERATOR(function, *args, **kwargs)

    return cast(Function, call)


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.backups: dict[Storage, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._generator = torch.Generator().manual_seed(0)
        # By address and size. The references are weak so that temporaries are freed, as in an eager run.
        self._storages: dict[tuple[int, int], tuple[Storage, weakref.ref[torch.UntypedStorage]]] = {}
        self._external: list[tuple[int, Storage]] = []
        self._storage_count = 0

    def record(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _reject_data_dependence(operator, args)
        if operator is aten.lift_fresh.default:  # a constant that the function creates, and may then write
            operator = aten.clone.default
        inputs = map_leaves(Tensor, lambda tensor: self._get_view(tensor, is_result=False), (args, kwargs))
        written = collect_views(get_written_arguments(operator, *inputs))
        for storage in (view.storage for view in written):
            if storage.memory is not None and storage not in self.backups:
                self.backups[storage] = storage.memory, storage.memory.clone()
        results, storage_count = call_with_generator(operator, args, kwargs, self._generator), self._storage_count
        outputs = map_leaves(Tensor, lambda tensor: self._get_view(tensor, is_result=True), results)
        # A view operator needs no record, since each use of its result records the strides.
        if self._storage_count > storage_count or (written and torch.Tag.inplace_view not in operator.tags):
            self.calls.append(Call(operator, inputs[0], inputs[1], outputs))
        return results

    def _get_view(self, tensor: Tensor, is_result: bool) -> View:
        memory, offset = get_base_storage(tensor)
        address, size = key = memory.data_ptr(), memory.nbytes()
        if key not in self._storages or self._storages[key][1]() is None:
            self._storages[key] = Storage(size, None if is_result else memory), weakref.ref(memory)
            self._storage_count += 1
            if not is_result:
                self._external.append((address, self._storages[key][0]))
        storage = self._storages[key][0]
        return View(storage, tensor.dtype, offset, (*tensor.shape,), tensor.stride())

    def reject_hidden_aliasing(self) -> None:
        """Dependencies are tracked by storage, and ``from_numpy`` can give overlapping memory several storages."""
        for start, written in (entry for entry in self._external if entry[1] in self.backups):
            for other_start, other in self._external:
                if other is not written and max(start, other_start) < min(
                    start + written.nbytes, other_start + other.nbytes
                ):
                    raise UntraceableError("it writes to a tensor that overlaps another one with a different storage")


def _reject_data_dependence(operator: Any, args: tuple[Any, ...]) -> None:
    if torch.Tag.data_dependent_output in operator.tags:  # also called wherever torch's C++ code needs a number
        raise UntraceableError(f"it reads a tensor's values in Python ({operator.__name__})")
    is_dynamic = torch.Tag.dynamic_output_shape in operator.tags
    if operator is aten.index.Tensor:  # always tagged, but dynamic only with a mask
        is_dynamic = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if is_dynamic:
        raise UntraceableError("the shape of one of its tensors depends on the data")


class _RejectValueReads(TorchFunctionMode):
    """A value read from a tensor would silently become a constant of the graph."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is PYTHON_OPERATOR:
            with suspend_interception():
                return self._recorder.record(func, args, kwargs or {})
        if func in _VALUE_READERS:
            raise UntraceableError(f"it reads a tensor's values in Python ({func.__name__})")
        if func is torch.nn.functional.one_hot:  # its range check reads values
            return _encode_one_hot(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _encode_one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UntraceableError("one_hot is called without num_classes")
    index = classes.unsqueeze(-1)
    return index.new_zeros(*classes.shape, num_classes).scatter_add(-1, index, torch.ones_like(index))
