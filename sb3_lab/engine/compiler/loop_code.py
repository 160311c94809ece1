"""Emits the kernel of a fused loop, vectorized along its last axis."""

import functools
import math
from collections.abc import Callable

from sb3_lab.engine.compiler.expressions import BOOL, get_compute_dtype, get_identity, where
from sb3_lab.engine.compiler.llvm_ir import Function, Module, Variable
from sb3_lab.engine.compiler.steps import Assignment, Loop
from sb3_lab.engine.compiler.vector_code import REGISTER_TYPES, VectorCode, get_memory_type, wrap_register
from sb3_lab.engine.compiler.views import IOTA, Storage, View

_MIN_PART_ELEMENTS = 2048


def emit_loop(module: Module, loop: Loop, is_in_memory: Callable[[Storage], bool]) -> list[tuple[str, list[View]]]:
    """The kernels to call in order, each with the views whose addresses it takes."""
    emitter = _LoopEmitter(module, loop, is_in_memory)
    calls = []
    for assignment in loop.assignments:
        if assignment.reduction and emitter.revisits(assignment.target):
            flat = assignment.target.as_strided(
                [assignment.target.storage.nbytes // assignment.target.dtype.itemsize], [1]
            )
            start = Loop(Assignment(flat, get_identity(assignment.reduction, assignment.value.dtype)))
            calls += emit_loop(module, start, is_in_memory)
    return [*calls, emitter.emit()]


def _merge_axes(shape: tuple[int, ...], views: list[View]) -> tuple[list[int], dict[View, list[int]]]:
    """Merge adjacent axes that are contiguous in every view."""
    sizes: list[int] = []
    strides: dict[View, list[int]] = {view: [] for view in views}
    for axis, size in enumerate(shape):
        if sizes and all(view_strides[-1] == view.strides[axis] * size for view, view_strides in strides.items()):
            size *= sizes.pop()
            for view_strides in strides.values():
                view_strides.pop()
        sizes.append(size)
        for view, view_strides in strides.items():
            view_strides.append(view.strides[axis])
    return sizes or [1], {view: view_strides or [1] for view, view_strides in strides.items()}


class _LoopEmitter:
    def __init__(self, module: Module, loop: Loop, is_in_memory: Callable[[Storage], bool]) -> None:
        self._assignments = loop.assignments
        views = [view for view in loop.reads + loop.writes if view.storage is IOTA or is_in_memory(view.storage)]
        self._sizes, self._strides = _merge_axes(loop.shape, views)
        self._function = Function(module, min(module.vectors.width, 1 << (self._sizes[-1] - 1).bit_length()))
        self._code = VectorCode(self._function)
        self._bases = {view: self._function.load_next_address() for view in self._strides if view.storage is not IOTA}
        self._indices: list[str] = []

    def revisits(self, target: View) -> bool:
        """Whether a reduction accumulates in memory, which must then be initialized."""
        return 0 in self._strides[target][:-1]

    def _select_split_axis(self) -> int | None:
        """The outermost axis that no reduction runs over, so that threads write disjoint elements in the same order."""
        views = [assignment.target for assignment in self._assignments if assignment.target in self._bases]
        targets = [view.as_strided(self._sizes, self._strides[view]) for view in views]
        for axis, size in enumerate(self._sizes):
            block_count = size // self._function.lanes if axis == len(self._sizes) - 1 else size
            max_part_count = min(block_count, math.prod(self._sizes) // _MIN_PART_ELEMENTS)
            is_disjoint = targets and all(target.is_disjoint_along(axis) for target in targets)
            if is_disjoint and self._function.add_part_parameters(max_part_count):
                return axis
        return None

    def emit(self) -> tuple[str, list[View]]:
        function, split_axis = self._function, self._select_split_axis()
        with function.emit_loops(self._sizes[:-1], split_axis) as outer:
            accumulators = {
                assignment: function.add_variable(
                    function.get_vector_type(REGISTER_TYPES[assignment.value.dtype]),
                    self._code.evaluate(get_identity(assignment.reduction, assignment.value.dtype)),
                )
                for assignment in self._assignments
                if assignment.reduction and self._strides[assignment.target][-1] == 0
            }
            for start, count in function.iterate_blocks(self._sizes[-1], function.lanes, split_axis == len(outer)):
                self._indices = [*outer, start]
                self._emit_body(function.make_prefix_mask(count), accumulators)
            self._indices = [*outer, "0"]
            for assignment, variable in accumulators.items():
                self._finish_reduction(assignment, variable.get())
        return function.module.define(function), list(self._bases)

    def _emit_body(self, mask: str | None, accumulators: dict[Assignment, Variable]) -> None:
        code, values, results = self._code, dict[View, str](), dict[View, str]()

        def read(view: View) -> str:
            if view not in values:
                values[view] = self._load(view, mask)
            return values[view]

        def read_operand(assignment: Assignment, view: View) -> str:
            return read(assignment.loads[view])

        for assignment in self._assignments:
            target, dtype = assignment.target, get_compute_dtype(assignment.target.dtype)
            value = code.evaluate(assignment.value.to(dtype), functools.partial(read_operand, assignment))
            if assignment in accumulators:
                before = accumulators[assignment].get()
                combined = wrap_register(self._combine(assignment, before, value), dtype)
                after = where(wrap_register(mask, BOOL), combined, wrap_register(before, dtype)) if mask else combined
                accumulators[assignment].set(code.evaluate(after))
            else:
                value = self._combine(assignment, read(target), value) if assignment.reduction else value
                results[target] = code.to_memory_type(value, target.dtype)
                values[target] = code.to_register_type(results[target], target.dtype)
        for target, value in results.items():
            if target in self._bases:
                stride = self._strides[target][-1]
                self._function.store(get_memory_type(target.dtype), value, self._get_address(target), mask, stride)

    def _combine(self, assignment: Assignment, first: str, second: str) -> str:
        assert assignment.reduction
        dtype = assignment.value.dtype
        return self._code.evaluate(assignment.reduction(wrap_register(first, dtype), wrap_register(second, dtype)))

    def _finish_reduction(self, assignment: Assignment, value: str) -> None:
        """Fold the vector in halves, until each lane holds the result."""
        function, target = self._function, assignment.target
        for bit in reversed(range(function.lanes.bit_length() - 1)):
            partners = (lane ^ (1 << bit) for lane in range(function.lanes))
            value = self._combine(
                assignment, value, function.shuffle(REGISTER_TYPES[assignment.value.dtype], value, value, partners)
            )
        if self.revisits(target):
            value = self._combine(assignment, self._load(target, None), value)
        element = get_memory_type(target.dtype)
        value = self._code.to_memory_type(value, target.dtype)
        first = function.emit(f"extractelement {function.get_vector_type(element)} {value}, i32 0")
        function.lines.append(f"store {element} {first}, ptr {self._get_address(target)}, align 1")

    def _load(self, view: View, mask: str | None) -> str:
        function, stride = self._function, self._strides[view][-1]
        if view.storage is IOTA:
            first = function.broadcast(
                "i64", function.emit_offset(*zip(self._indices, self._strides[view], strict=True))
            )
            steps = function.format_constants("i64", (lane * stride for lane in range(function.lanes)))
            return function.emit(f"add {function.get_vector_type('i64')} {first}, {steps}")
        return self._code.to_register_type(
            function.load(get_memory_type(view.dtype), self._get_address(view), mask, stride), view.dtype
        )

    def _get_address(self, view: View) -> str:
        terms = zip(self._indices, self._strides[view], strict=True)
        return self._function.emit_address(get_memory_type(view.dtype), self._bases[view], *terms)
