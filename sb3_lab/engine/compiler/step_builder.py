"""Splits expressions into steps."""

import copy
import math

from sb3_lab.engine.compiler.expressions import (
    Expression,
    Load,
    Materialize,
    MatrixProduct,
    Reduce,
    as_expression,
    materialize,
    maximum,
    reduce_axes,
)
from sb3_lab.engine.compiler.steps import Assignment, Check, Loop, Matmul, Step, get_memory_order
from sb3_lab.engine.compiler.views import View


class StepBuilder:
    """Collects the ``steps`` of one operator. Each reduction, matrix product and materialized value is a step."""

    def __init__(self, inputs: list[View]) -> None:
        self.steps: list[Step] = []
        self._input_storages = {view.storage for view in inputs}
        self._destinations: dict[Expression, View] = {}
        self._elementwise: dict[Expression, Expression] = {}

    def copy(self, target: View, source: View | float) -> None:
        self.steps.append(Loop(Assignment(target, as_expression(source))))

    def assign(self, results: list[tuple[View, Expression]]) -> None:
        # Expressions keep the axes that they reduce, and torch's results may not.
        results = [(t.reshape_unit_axes(v.shape) if t.size == math.prod(v.shape) else t, v) for t, v in results]
        for target, value in results:
            is_same_type = (target.shape, target.dtype) == (value.shape, value.dtype)
            if is_same_type and target.storage not in self._input_storages:
                self._destinations[value] = target
        # Reductions go first, so that they can still fuse with the loop that produces their operand.
        for target, value in sorted(results, key=lambda result: not isinstance(result[1], Reduce)):
            value = self._make_elementwise(value)
            if not (isinstance(value, Load) and value.view == target):
                self.steps.append(Loop(Assignment(target, value)))

    def check(self, is_invalid: Expression, message: str) -> None:
        """Make the run raise ``message`` if any element of ``is_invalid`` is true."""
        self.steps.append(Check(self.get_view(reduce_axes(maximum, is_invalid)), message))

    def get_view(self, value: Expression) -> View:
        """The memory that holds ``value``, which is materialized if necessary."""
        load = self._make_elementwise(value)
        return load.view if isinstance(load, Load) else self.get_view(materialize(load))

    def _make_elementwise(self, value: Expression) -> Expression:
        """``value`` with a load in place of each node that needs a step of its own."""
        if not value.operands:
            return value
        if value not in self._elementwise:
            result, operands = value, tuple(map(self._make_elementwise, value.operands))
            if isinstance(value, Reduce | Materialize | MatrixProduct):
                result = Load.from_view(self._add_step(value, operands))
            elif operands != value.operands:
                result = copy.copy(value)
                result.operands = operands
            self._elementwise[value] = result
        return self._elementwise[value]

    def _add_step(self, value: Expression, operands: tuple[Expression, ...]) -> View:
        target = self._destinations.get(value)
        if isinstance(value, MatrixProduct):
            if target is None or target.strides[1] != 1:
                target = View.new(value.shape, value.dtype)
            left, right, *biases = map(self.get_view, operands)
            self.steps.append(Matmul(value.is_paired, target, left, right, *(b.expand(value.shape) for b in biases)))
        else:
            target = target or View.new(value.shape, value.dtype, get_memory_order(operands[0]))
            reduction = value.reduction if isinstance(value, Reduce) else None
            self.steps.append(Loop(Assignment(target, operands[0], reduction)))
        return target
