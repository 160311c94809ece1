"""Dead code elimination, loop fusion and memory planning."""

import bisect
import collections
import math
from collections.abc import Sequence

from sb3_lab.engine.compiler.forks import Fork
from sb3_lab.engine.compiler.steps import Check, Loop, Step, TorchCall
from sb3_lab.engine.compiler.torch_dispatch import RANDOM_FILLS
from sb3_lab.engine.compiler.views import IOTA, Storage, View

CACHE_LINE = 64


def schedule_steps(steps: list[Step]) -> list[Step]:
    schedule = _Schedule()
    for step in _eliminate_dead_steps(steps):
        schedule.add(step)
    return _hoist_random_fills(schedule.steps)


def _hoist_random_fills(steps: list[Step]) -> list[Step]:
    """Move each up to the preceding fallback, so that it does not split a segment of machine code in two."""
    for index, step in enumerate(steps):
        if isinstance(step, TorchCall) and step.call.operator in RANDOM_FILLS and not _writes_external(step):
            storage, target = step.writes[0].storage, index
            while target and not isinstance(previous := steps[target - 1], TorchCall):
                if any(view.storage is storage for view in previous.reads + previous.writes):
                    break
                target -= 1
            steps.insert(target, steps.pop(index))
    return steps


def _eliminate_dead_steps(steps: list[Step]) -> list[Step]:
    live_steps, live_storages = [], set[Storage]()
    for step in reversed(steps):
        is_root = isinstance(step, TorchCall | Check) or _writes_external(step)
        if is_root or any(view.storage in live_storages for view in step.writes):
            live_steps.append(step)
            live_storages.update(view.storage for view in step.reads)
    return live_steps[::-1]


def _writes_external(step: Step) -> bool:
    return any(view.storage.memory is not None for view in step.writes)


class _Schedule:
    """Indexes the steps by the storages that they access, so that adding one does not scan all earlier ones."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        # Each maps a view to the index of the last step that accesses it.
        self._readers: dict[Storage, dict[View, int]] = collections.defaultdict(dict)
        self._writers: dict[Storage, dict[View, int]] = collections.defaultdict(dict)
        self._loop_readers: dict[View, int] = {}
        self._reductions: set[tuple[View, int]] = set()
        self._last_fallback = self._last_check = -1

    def add(self, step: Step) -> None:
        index = self._find_fusion_index(step) if isinstance(step, Loop) else None
        if index is None:
            index = len(self.steps)
            self.steps.append(step)
        else:
            self.steps[index].fuse(step)  # type: ignore[union-attr, arg-type]
        for accesses, views in ((self._readers, step.reads), (self._writers, step.writes)):
            for view in views:
                accesses[view.storage][view] = max(index, accesses[view.storage].get(view, 0))
        if isinstance(step, Loop):
            for view in step.reads:
                self._loop_readers[view] = max(index, self._loop_readers.get(view, 0))
            self._reductions.update((item.target, index) for item in step.assignments if item.reduction)
        elif isinstance(step, TorchCall):
            self._last_fallback = index
        elif isinstance(step, Check):
            self._last_check = index

    def _find_fusion_index(self, loop: Loop) -> int | None:
        """The last loop of the same shape that ``loop`` can move up to, if it is adjacent or shares data with it."""
        conflicts = [
            (index, view, earlier_view)
            for accesses, views in ((self._writers, loop.reads + loop.writes), (self._readers, loop.writes))
            for view in views
            for earlier_view, index in accesses[view.storage].items()
            if view.overlaps(earlier_view)
        ]
        barrier = max(self._last_fallback, self._last_check if _writes_external(loop) else -1)
        dependency = max((index for index, _, _ in conflicts), default=-1)
        candidates = [
            len(self.steps) - 1,
            *(self._loop_readers.get(view, -1) for view in loop.reads if all(view.strides)),
        ]
        for index in sorted(candidates, reverse=True):
            if index > max(barrier, dependency) and self._has_shape(index, loop):
                return index
        if dependency <= barrier or not self._has_shape(dependency, loop):
            return None
        reductions = [assignment.target for assignment in loop.assignments if assignment.reduction]
        is_elementwise = all(
            view == earlier_view and view not in reductions and (view, index) not in self._reductions
            for index, view, earlier_view in conflicts
            if index == dependency
        )
        return dependency if is_elementwise else None

    def _has_shape(self, index: int, loop: Loop) -> bool:
        step = self.steps[index]
        return isinstance(step, Loop) and step.shape == loop.shape


def plan_memory(steps: list[Step], forks: Sequence[Fork] = ()) -> tuple[dict[Storage, int], int]:
    """Each temporary's offset in one arena, and the arena's size. A temporary that stays in registers has no offset.

    Memory is reused as soon as it is free, so that an update stays in the CPU's cache. The second branches of
    ``forks`` allocate from a range of their own, so that two threads never use the same memory for different values.
    """
    first_uses: dict[Storage, int] = {}
    last_uses: dict[Storage, int] = {}
    for index, step in enumerate(steps):
        for storage in (view.storage for view in step.reads + step.writes):
            if storage.memory is None and storage is not IOTA:
                first_uses.setdefault(storage, index)
                last_uses[storage] = index
    second_indices = {index for fork in forks for index in fork.second}
    in_second_range = {storage for storage, index in first_uses.items() if index in second_indices}
    for fork in forks:
        for index in range(fork.first.start, fork.second.stop):
            for storage in (view.storage for view in steps[index].reads + steps[index].writes):
                # The other branch runs at the same time, and may be at any of its steps.
                if storage in first_uses and (storage in in_second_range) != (index in fork.second):
                    first_uses[storage] = min(first_uses[storage], fork.first.start)
                    last_uses[storage] = max(last_uses[storage], fork.second[-1])
    offsets, size = dict[Storage, int](), 0
    for is_second in (False, True):
        lifetimes = {
            storage: (index, last_uses[storage])
            for storage, index in first_uses.items()
            if (storage in in_second_range) == is_second
            and (index != last_uses[storage] or not _stays_in_registers(storage, steps[index]))
        }
        range_offsets, range_size = _allocate_storages(lifetimes, len(steps))
        offsets |= {storage: size + offset for storage, offset in range_offsets.items()}
        size += range_size
    return offsets, size


def _allocate_storages(lifetimes: dict[Storage, tuple[int, int]], step_count: int) -> tuple[dict[Storage, int], int]:
    allocations, releases = collections.defaultdict(list), collections.defaultdict(list)
    for storage, (first_use, last_use) in lifetimes.items():
        allocations[first_use].append(storage)
        releases[last_use].append(storage)
    offsets, allocator = dict[Storage, int](), _FirstFitAllocator()
    for index in range(step_count):
        offsets.update((storage, allocator.allocate(_get_aligned_size(storage))) for storage in allocations[index])
        for storage in releases[index]:
            allocator.release(offsets[storage], _get_aligned_size(storage))
    return offsets, allocator.peak_size


def _get_aligned_size(storage: Storage) -> int:
    return max(math.ceil(storage.nbytes / CACHE_LINE), 1) * CACHE_LINE


class _FirstFitAllocator:
    def __init__(self) -> None:
        self.peak_size = 0
        self._free = [(0, 2**63)]  # sorted, disjoint ranges

    def allocate(self, size: int) -> int:
        index = next(index for index, (start, end) in enumerate(self._free) if end - start >= size)
        start, end = self._free[index]
        self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
        self.peak_size = max(self.peak_size, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self._free, (start, start))
        if self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))


def _stays_in_registers(storage: Storage, step: Step) -> bool:
    if not isinstance(step, Loop):
        return False
    written = [item.target for item in step.assignments if item.target.storage is storage and not item.reduction]
    return all(view in written for view in step.reads + step.writes if view.storage is storage)
