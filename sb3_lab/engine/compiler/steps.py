"""The steps of a schedule. Each lists the views that it ``reads`` and ``writes``."""

import enum
from typing import NamedTuple

from sb3_lab.engine.compiler.expressions import Expression, Load, Reduction
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.views import IOTA, View, collect_views


class Assignment:
    """``target = value``, or its ``reduction`` over the axes that ``target`` lacks.

    Views are normalized to the loop's iteration space: the same axes, in memory order, without those of size 1.
    """

    def __init__(self, target: View, value: Expression, reduction: Reduction | None = None) -> None:
        self.value, self.reduction = value, reduction
        shape = value.shape if reduction else target.shape
        target = target.expand(shape)
        order = get_memory_order(value) if reduction else target.get_memory_order()
        axes = [axis for axis in order if shape[axis] != 1]
        self.target = target.permute(axes)
        self.loads = {view: view.expand(shape).permute(axes) for view in _collect_loads(value, {})}


def get_memory_order(value: Expression) -> list[int]:
    """The axes of ``value``, by decreasing stride in the largest tensor that it loads."""
    views = [view for view in _collect_loads(value, {}) if view.storage is not IOTA]
    strides = max(views, key=lambda view: view.size).expand(value.shape).strides if views else [0] * len(value.shape)
    spans_all_axes = all(stride or size == 1 for stride, size in zip(strides, value.shape, strict=True))
    return sorted(range(len(strides)), key=lambda axis: -strides[axis] * spans_all_axes)


def _collect_loads(value: Expression, visited: dict[Expression, None]) -> list[View]:
    visited[value] = None
    views = [value.view] if isinstance(value, Load) else []
    for operand in value.operands:
        if operand not in visited:
            views += _collect_loads(operand, visited)
    return views


class Loop:
    """Assignments over one shape, which are all executed for one element before the next.

    ``operators`` names the traced operators that they come from.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.shape, self.assignments = assignment.target.shape, [assignment]
        self.reads, self.writes = list(assignment.loads.values()), [assignment.target]
        self.operators: list[str] = []

    def fuse(self, other: Loop) -> None:
        self.assignments += other.assignments
        self.reads += other.reads
        self.writes += other.writes
        self.operators += other.operators


class Matmul(NamedTuple):
    """``target = left @ right + bias``. The rows of ``target`` and ``bias`` are contiguous, as is an axis of ``right``.

    In ``left``, the rows and the contracted axis may each consist of several axes.
    With ``is_paired``, each element of ``left`` and ``right`` holds two bfloat16 numbers along the contracted axis.
    ``packed``, if given, is the result of a `Pack` of ``right``, and is read in its place.
    """

    is_paired: bool
    target: View
    left: View
    right: View
    bias: View | None = None
    packed: View | None = None

    @property
    def reads(self) -> list[View]:
        return [view for view in (self.left, self.packed or self.right, self.bias) if view]

    @property
    def writes(self) -> list[View]:
        return [self.target]


class Pack(NamedTuple):
    """Copies the matrix ``source`` into the panel layout of the matmul kernel, for several products to share."""

    target: View
    source: View

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.target]


class IndexMode(enum.StrEnum):
    GATHER, SCATTER, SCATTER_ADD = enum.auto(), enum.auto(), enum.auto()


class IndexedCopy(NamedTuple):
    """``torch.gather``, ``scatter_`` or ``scatter_add_`` along ``axis``. An earlier `Check` validates ``indices``."""

    mode: IndexMode
    target: View
    source: View
    indices: View
    axis: int

    @property
    def reads(self) -> list[View]:
        return [self.source, self.indices, *([] if self.mode is IndexMode.GATHER else [self.target])]

    @property
    def writes(self) -> list[View]:
        return [self.target]


class Check(NamedTuple):
    """If the single bool ``has_failed`` is true, the run stops here and raises ``message``."""

    has_failed: View
    message: str

    @property
    def reads(self) -> list[View]:
        return [self.has_failed]

    @property
    def writes(self) -> list[View]:
        return []


class TorchCall(NamedTuple):
    """A fallback to torch, for this ``reason``."""

    call: Call
    reason: str

    @property
    def reads(self) -> list[View]:
        return collect_views((self.call.args, self.call.kwargs))

    @property
    def writes(self) -> list[View]:
        """Its results. It may also write to its arguments, so no step is moved across it."""
        return collect_views(self.call.results)


type Step = Loop | Matmul | Pack | IndexedCopy | Check | TorchCall
