"""Calling a network without gradients on arrays, through fixed tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_lab.engine.batch import copy_to_device, map_leaves
from sb3_lab.engine.program import Program


class InferenceSpec(NamedTuple):
    """``function`` takes tensors shaped like ``inputs``, which are arrays, nested arrays or ``None``.

    It returns a tensor, or a tuple of tensors.
    """

    function: Callable[..., Any]
    inputs: Sequence[Any]


class InferenceProgram:
    """With ``copy_to``, the function gets copies of its inputs on that device, which user code may keep."""

    def __init__(
        self, spec: InferenceSpec, copy_to: torch.device | None, make_program: Callable[[Callable[[], None]], Program]
    ) -> None:
        self._function, self._copy_to = spec.function, copy_to
        self._indexed_inputs = [(index, part) for index, part in enumerate(spec.inputs) if part is not None]
        self._input_tensors = map_leaves(torch.from_numpy, tuple(spec.inputs))
        self._output_tensors: Any = None
        self._output_arrays: Any = None
        self._unallocated_outputs: Any = None
        self.program = make_program(self._run)
        self.program.allocate_outputs = self._allocate_outputs

    def __call__(self, *inputs: Any) -> Any:
        """Return new arrays."""
        for index, target in self._indexed_inputs:
            if type(target) is np.ndarray:
                target[...] = inputs[index]  # casts freely: a SubprocVecEnv passes on any dtype that it receives
            else:
                map_leaves(_overwrite, target, inputs[index])
        self.program.refresh_inputs()
        self.program.run()
        if (outputs := self._output_arrays) is None:
            self._allocate_outputs()
            outputs = self._output_arrays
        return outputs.copy() if type(outputs) is np.ndarray else [output.copy() for output in outputs]

    def _allocate_outputs(self) -> bool:
        """Their shapes are known once the function has run or been traced. Return whether they are new."""
        if is_new := self._output_arrays is None:
            self._output_arrays = map_leaves(_copy_to_array, self._unallocated_outputs)
            self._output_tensors = map_leaves(torch.from_numpy, self._output_arrays)
        return is_new

    def _run(self) -> None:
        inputs = self._input_tensors if self._copy_to is None else copy_to_device(self._input_tensors, self._copy_to)
        with torch.set_grad_enabled(False):  # half the cost of no_grad
            outputs = self._function(*inputs)
            if self._output_tensors is None:
                self._unallocated_outputs = outputs
            elif isinstance(outputs, Tensor):
                self._output_tensors.copy_(outputs)
            else:
                for target, source in zip(self._output_tensors, outputs, strict=True):
                    target.copy_(source)


def _copy_to_array(tensor: Tensor) -> np.ndarray:
    is_reduced = tensor.dtype in (torch.bfloat16, torch.float16)
    return (tensor.float() if is_reduced else tensor).cpu().numpy().copy()


def _overwrite(target: np.ndarray, source: np.ndarray) -> None:
    target[...] = source
