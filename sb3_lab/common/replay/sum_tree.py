"""A sum tree in which each node has eight children: one cache line, and a third of a binary tree's depth."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_lab.common.replay.layout import round_up
from sb3_lab.common.replay.native import address, helper, kernel, prefetch
from sb3_lab.errors import UserError

FAN_OUT = 8
MAX_VALUE = 1e290  # so that no sum overflows


class SumTree:
    """A sum tree of non-negative values, for sampling leaves in proportion to their value.

    A parent is always recomputed from its children, so rounding errors do not accumulate.
    """

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise UserError(f"A SumTree needs a capacity of at least 1, not {capacity}.")
        self.capacity = capacity
        widths = [round_up(capacity, FAN_OUT)]
        while widths[-1] > FAN_OUT:
            widths.append(round_up(widths[-1] // FAN_OUT, FAN_OUT))
        self.starts = np.cumsum([0, *widths], dtype=np.int64)  # where each level begins: leaves first, the root last
        self.nodes = _make_aligned_zeros(int(self.starts[-1]) + 1)

    def __len__(self) -> int:
        return self.capacity

    def __getitem__(self, indices: Any) -> Any:
        return self.leaves[indices]

    @property
    def leaves(self) -> np.ndarray:
        """The values, read-only."""
        leaves = self.nodes[: self.capacity]
        leaves.flags.writeable = False
        return leaves

    @property
    def total(self) -> float:
        return float(self.nodes[-1])

    def update(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Set leaves; a repeated index takes its last value. Invalid input raises and changes nothing."""
        indices, values = flatten_update(indices, values)
        if assign(self.nodes, self.starts, indices, values, self.capacity, 0.0, 1.0) < 0:
            raise make_update_error(indices, values, self.capacity)

    def find(self, masses: ArrayLike) -> np.ndarray:
        """Return the leaf at which the prefix sum exceeds each mass in [0, total]. It is never an empty leaf."""
        remaining = np.array(masses, np.float64, order="C")
        if self.total == 0 or not (remaining >= 0).all():
            raise UserError("SumTree.find needs a tree with a positive value, and masses between 0 and its total.")
        found = np.empty(remaining.shape, np.int64)
        descend(self.nodes, self.starts, remaining.reshape(-1), found.reshape(-1))
        return found


def _make_aligned_zeros(count: int) -> np.ndarray:
    padded = np.zeros(count + FAN_OUT)
    skip = -(padded.ctypes.data // padded.itemsize) % FAN_OUT
    return padded[skip : skip + count]


def flatten_update(indices: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Indices and values as the kernels take them; one value may stand for all."""
    indices, values = np.asarray(indices).ravel(), np.asarray(values, np.float64).ravel()
    if len(indices) and indices.dtype.kind not in "iu":
        raise UserError(f"Indices must be integers, not {indices.dtype}.")
    if len(values) not in (len(indices), 1):
        raise UserError(f"Got {len(values)} priorities for {len(indices)} indices: give one for each.")
    return indices.astype(np.int64, copy=False), values if len(values) == len(indices) else values.repeat(len(indices))


def make_update_error(indices: np.ndarray, values: np.ndarray, limit: int) -> UserError:
    outside = indices[(indices < 0) | (indices >= limit)]
    if len(outside):
        return UserError(f"Index {outside[0]} is outside the {limit} slots in use.")
    bad = values[~((values >= 0) & (values <= MAX_VALUE))]
    return UserError(f"Priorities must be finite and not negative, but one is {bad[0]}.")


@kernel
def assign(
    nodes: np.ndarray,
    starts: np.ndarray,
    leaves: np.ndarray,
    values: np.ndarray,
    limit: int,
    floor: float,
    power: float,
) -> float:
    """Set leaves to ``max(value, floor) ** power``. Returns the largest, or -1 for bad input, with nothing changed."""
    for row in range(len(leaves)):
        if not (0 <= leaves[row] < limit and 0 <= values[row] <= MAX_VALUE):
            return -1.0
    largest = 0.0
    for row in range(len(leaves)):
        value = max(values[row], floor)
        nodes[leaves[row]] = value if power == 1 else value**power
        largest = max(largest, nodes[leaves[row]])
    _update_sums(nodes, starts, leaves)
    return largest


@helper
def _update_sums(nodes: np.ndarray, starts: np.ndarray, leaves: np.ndarray) -> None:
    for level in range(len(starts) - 1):
        done = -1
        for row in range(len(leaves)):
            parent = leaves[row] >> (3 * level + 3)  # three bits a level, for eight children
            if parent != done:
                nodes[starts[level + 1] + parent] = _sum_children(nodes, starts[level] + parent * FAN_OUT)
            done = parent


@helper
def _sum_children(nodes: np.ndarray, first: int) -> float:
    total = 0.0
    for child in range(FAN_OUT):
        total += nodes[np.uint64(first + child)]  # unsigned: spares numba's test for a negative index
    return total


@kernel
def descend(nodes: np.ndarray, starts: np.ndarray, masses: np.ndarray, found: np.ndarray) -> None:
    """Walk all queries down a level at a time, so that their cache misses overlap. Uses up ``masses``."""
    for row in range(len(found)):
        found[row] = 0
    for level in range(len(starts) - 2, -1, -1):
        for row in range(len(found)):
            child, masses[row] = _pick_child(nodes, starts[level] + found[row] * FAN_OUT, masses[row])
            found[row] = found[row] * FAN_OUT + child
            if level:
                prefetch(address(nodes, starts[level - 1] + found[row] * FAN_OUT))


@helper
def _pick_child(nodes: np.ndarray, first: int, mass: float) -> tuple[int, float]:
    """The last non-empty child that starts at or before ``mass``, and the mass left. Rounding cannot overshoot."""
    picked, picked_start, start = 0, 0.0, 0.0
    for child in range(FAN_OUT):
        value = nodes[np.uint64(first + child)]
        reached = (value > 0) & (start <= mass)
        picked = max(picked, child * reached)
        picked_start = max(picked_start, start * reached)
        start += value
    return picked, mass - picked_start
