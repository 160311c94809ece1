"""What a traced function read from the model. Its floats become inputs of the graph, so a callback may anneal them."""

import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor

from sb3_lab.engine.batch import make_scalar
from sb3_lab.engine.guards.guard import Guard
from sb3_lab.engine.guards.python_state import PythonState
from sb3_lab.engine.guards.traced_float import TracedFloat

_FLOAT_TYPES = (float, np.floating)


class ModelReads:
    """Without ``floats_are_inputs``, floats are constants of the graph like every other attribute."""

    def __init__(self, model: Any, floats_are_inputs: bool) -> None:
        self._model, self._floats_are_inputs = model, floats_are_inputs
        self.inputs: dict[str, tuple[np.ndarray, Tensor]] = {}
        self.constants: dict[str, Any] = {}
        self.python_state: PythonState | None = None

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        model, thread_id = self._model, threading.get_ident()
        cls: Any = type(model)

        def get_attribute(instance: Any, name: str) -> Any:
            value = cls.__getattribute__(instance, name)
            is_traced = threading.get_ident() == thread_id
            return self._record_read(name, value, sys._getframe(1).f_code) if is_traced else value

        model.__class__ = type(cls)(cls.__name__, (cls,), {"__getattribute__": get_attribute, "__module__": __name__})
        try:
            yield
        finally:
            model.__class__ = cls

    def _record_read(self, name: str, value: Any, reader: CodeType) -> Any:
        if self._floats_are_inputs and isinstance(value, _FLOAT_TYPES) and not _calls_type(reader):
            if name not in self.inputs:
                self.inputs[name] = make_scalar(float(value))
            return TracedFloat(self.inputs[name][1], value)
        if not name.startswith("__"):
            self.constants[name] = value
        return value

    def refresh_inputs(self) -> None:
        for name, (array, _) in self.inputs.items():
            array[()] = getattr(self._model, name)

    def register(self, guard: Guard) -> None:
        model, names = self._model, list(self.inputs)
        guard.watch_attributes(model, list(self.constants))
        guard.watch_tensors(value for value in self.constants.values() if isinstance(value, Tensor))
        if self.python_state is not None:
            self.python_state.register(guard)
        if names:
            guard.watch_results(lambda: [isinstance(getattr(model, name), _FLOAT_TYPES) for name in names])


@functools.lru_cache(maxsize=256)
def _calls_type(code: CodeType) -> bool:
    """``type(x)`` reveals any proxy, so such a function gets the float itself."""
    return "type" in code.co_names and any(
        (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "type")
        for instruction in dis.get_instructions(code)
    )
