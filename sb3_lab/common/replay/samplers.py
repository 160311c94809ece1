"""Ways to choose which slots make a batch. Samplers see slot numbers only."""

from typing import Any

import numpy as np

from sb3_lab.common.replay.native import kernel
from sb3_lab.common.replay.ring import DONE
from sb3_lab.common.replay.sum_tree import SumTree, assign, descend, flatten_update, make_update_error
from sb3_lab.errors import UserError
from sb3_lab_envs.streams import make_stream, random_below, random_unit

MIN_PRIORITY = 1e-6  # a transition with no error can still be drawn
DRAWS_WITHOUT_UPDATE = 64


def make_rng_state(seed: int | None) -> np.ndarray:
    """A random stream for the kernels. Without a seed it follows numpy's global one, which SB3 seeds."""
    return np.array([make_stream(np.random.randint(2**31) if seed is None else seed)])


@kernel
def draw_uniform(stream: np.ndarray, count: int, slots: np.ndarray) -> None:
    for row in range(len(slots)):
        slots[row] = random_below(stream, 0, count)


@kernel
def draw_recent(stream: np.ndarray, count: int, head: int, power: float, slots: np.ndarray) -> None:
    for row in range(len(slots)):
        slots[row] = (head - 1 - int(count * random_unit(stream, 0) ** power)) % count


@kernel
def draw_future(
    stream: np.ndarray, endings: np.ndarray, n_envs: int, head: int, max_offset: int, slots: np.ndarray, out: np.ndarray
) -> None:
    """For each of ``slots``, itself or a later transition of the same episode, uniformly."""
    for row in range(len(slots)):
        slot, count = slots[row], 1
        newer_count = (head - 1 - slot) % len(endings) // n_envs
        while count <= min(newer_count, max_offset) and not endings[slot, DONE]:
            slot, count = slot + n_envs - (len(endings) if slot + n_envs >= len(endings) else 0), count + 1
        out[row] = (slots[row] + n_envs * random_below(stream, 0, count)) % len(endings)


@kernel
def shuffle_rows(stream: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for row in range(1, len(slots)):
        other = random_below(stream, 0, row + 1)
        slots[row], slots[other] = slots[other], slots[row]
        weights[row, 0], weights[other, 0] = weights[other, 0], weights[row, 0]


@kernel
def _draw_stratified(
    stream: np.ndarray,
    nodes: np.ndarray,
    starts: np.ndarray,
    beta: float,
    masses: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
) -> None:
    """One draw from each of ``len(slots)`` equal parts of the total, weighted relative to the rarest drawn."""
    for row in range(len(slots)):
        masses[row] = (row + random_unit(stream, 0)) * nodes[-1] / len(slots)
    descend(nodes, starts, masses, slots)
    rarest = np.inf
    for row in range(len(slots)):
        rarest = min(rarest, nodes[slots[row]])
    for row in range(len(slots)):
        weights[row, 0] = max((rarest / nodes[slots[row]]) ** beta, 1e-30)


class Priorities:
    """Proportional prioritized replay (Schaul et al. 2016, arXiv 1511.05952). The tree holds priority ** alpha."""

    def __init__(self, capacity: int, n_envs: int, alpha: float) -> None:
        self.tree, self.alpha = SumTree(capacity), float(alpha)
        self.largest = 1.0
        self.draws, self.updated = 0, False
        self._env_indices, self._entry_values = np.arange(n_envs, dtype=np.int64), np.ones(n_envs)
        self._masses = np.empty(0)

    def admit(self, first: int) -> None:
        """New transitions get the largest priority so far, so that each is likely to be seen."""
        self._entry_values.fill(self.largest)
        assign(
            self.tree.nodes, self.tree.starts, self._env_indices + first, self._entry_values, len(self.tree), 0.0, 1.0
        )

    def draw(self, stream: np.ndarray, beta: float, slots: np.ndarray, weights: np.ndarray) -> None:
        self.draws += 1
        if not self.updated and self.draws > DRAWS_WITHOUT_UPDATE:
            raise UserError(
                f"A prioritized buffer was sampled {DRAWS_WITHOUT_UPDATE} times but never got update_priorities, so "
                "replay would be uniform: use sb3_lab.DQN or sb3_lab.DDPG with prioritized=True, or call it yourself."
            )
        if len(self._masses) < len(slots):
            self._masses = np.empty(len(slots))
        _draw_stratified(stream, self.tree.nodes, self.tree.starts, float(beta), self._masses, slots, weights)

    def update(self, slots: Any, priorities: Any, filled: int) -> None:
        slots, priorities = flatten_update(slots, priorities)
        largest = assign(self.tree.nodes, self.tree.starts, slots, priorities, filled, MIN_PRIORITY, self.alpha)
        if largest < 0:
            raise make_update_error(slots, priorities, filled)
        self.largest, self.updated = max(self.largest, largest), True

    def get_state(self, filled: int) -> dict[str, Any]:
        return {"leaves": self.tree[:filled], "largest": self.largest, "draws": self.draws, "updated": self.updated}

    def set_state(self, state: dict[str, Any] | None, filled: int) -> None:
        """Without a state, as from a uniform buffer, all transitions start equal."""
        state = state or {"leaves": 1.0, "largest": 1.0, "draws": 0, "updated": False}
        self.tree.nodes.fill(0)
        self.tree.update(np.arange(filled), state["leaves"])
        self.largest, self.draws, self.updated = float(state["largest"]), state["draws"], state["updated"]


class Reserve:
    """Keeps ``share`` of each batch for marked transitions, drawn uniformly from those still in the buffer."""

    def __init__(self, capacity: int, share: float) -> None:
        self.share = share
        self._marked = np.zeros(capacity, bool)
        # The marked slots in the order of arrival, which is the order in which the ring overwrites them.
        self._queue = np.zeros(capacity, np.int32)
        self._oldest = self._count = 0

    def admit(self, slots: slice, marks: np.ndarray) -> None:
        overwritten = int(np.count_nonzero(self._marked[slots]))
        self._oldest, self._count = (self._oldest + overwritten) % len(self._queue), self._count - overwritten
        self._marked[slots] = marks
        arrivals = marks.nonzero()[0]
        if len(arrivals):
            self._queue.put(self._oldest + self._count + np.arange(len(arrivals)), slots.start + arrivals, mode="wrap")
            self._count += len(arrivals)

    def draw(self, stream: np.ndarray, batch_size: int, free: np.ndarray) -> int:
        """Fill the end of ``free`` with this share of the batch, and return how many slots that took."""
        taken = min(max(round(self.share * batch_size), 1), len(free)) if self._count else 0
        mine = free[len(free) - taken :]
        draw_uniform(stream, self._count, mine)
        mine[:] = self._queue.take(self._oldest + mine, mode="wrap")
        return taken

    def clear(self) -> None:
        self._marked.fill(False)
        self._oldest = self._count = 0
