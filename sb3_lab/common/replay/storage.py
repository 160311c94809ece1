"""Ring-buffer storage for the transitions of all environments."""

import functools
import math
from typing import Any

import numpy as np

from sb3_lab.common.replay import frames
from sb3_lab.common.replay.batch import Batch
from sb3_lab.common.replay.layout import Field, FrameLayout
from sb3_lab.common.replay.ring import DONE, NO_ROOM, NOT_FINITE, Ring, Step, gather, store
from sb3_lab.errors import DivergenceError, UserError

# A frame's reference count and free-list entry, with an allowance for the extra frame of each episode.
POOL_BYTES_PER_FRAME, FRAMES_PER_TRANSITION = 8, 1.05


def get_transition_bytes(layout: FrameLayout, action: Field, mask_size: int) -> int:
    pooled = math.ceil(FRAMES_PER_TRANSITION * (layout.frame_bytes + POOL_BYTES_PER_FRAME))
    return pooled + sum(array.nbytes for array in _make_ring(1, layout, action, mask_size))


def _make_ring(slots: int, layout: FrameLayout, action: Field, mask_size: int) -> Ring:
    return Ring(
        frame_ids=np.zeros((slots, 2 * layout.depth), np.int32),
        actions=np.zeros((slots, action.run_bytes), np.uint8),
        rewards=np.zeros(slots, np.float32),
        endings=np.zeros((slots, 2), np.float32),
        next_masks=np.zeros((slots, mask_size), bool),
    )


def _make_step(n_envs: int, layout: FrameLayout, action: Field) -> Step:
    return Step(
        frames=np.zeros((n_envs * 2 * layout.depth, layout.frame_bytes), np.uint8),
        actions=np.zeros((n_envs, action.run_bytes), np.uint8),
        rewards=np.zeros(n_envs, np.float32),
        dones=np.zeros(n_envs, bool),
        known=np.zeros(3 * layout.depth, np.int32),
    )


class TransitionStore:
    def __init__(self, rows: int, n_envs: int, layout: FrameLayout, action: Field, mask_size: int) -> None:
        self.n_envs, self.capacity = n_envs, rows * n_envs
        self.layout, self.action, self.mask_size = layout, action, mask_size
        self.head = 0  # the next slot to be written
        self.filled = 0
        self.ring = _make_ring(self.capacity, layout, action, mask_size)
        self.pool = frames.make_pool(self.capacity + 3 * layout.depth * n_envs, layout.frame_bytes)
        self.step = _make_step(n_envs, layout, action)
        # Assigning to these typed views makes numpy check sizes, cast, and cut observations into frames.
        stacks = self.step.frames.reshape(n_envs, 2, layout.depth, layout.frame_bytes)
        self._inlets = [(f.key, layout.view(stacks[:, 0], f), layout.view(stacks[:, 1], f)) for f in layout.fields]
        actions = self.step.actions.view(action.dtype)
        self._action_inlet = actions[:, 0] if action.shape == (1,) else actions

    def add(self, obs: Any, next_obs: Any, action: np.ndarray, reward: Any, done: Any, next_masks: Any) -> int:
        """Store one vector step, with every ``done`` as a termination. Return the number of episodes that ended."""
        self._stage(obs, next_obs, action, reward, done)
        if self.mask_size and np.shape(next_masks) != (self.n_envs, self.mask_size):
            raise UserError(f"next_masks must have shape {(self.n_envs, self.mask_size)}, not {np.shape(next_masks)}.")
        ended = self._store()
        if self.mask_size:
            self.ring.next_masks[self.head : self.head + self.n_envs] = next_masks
        self.head += self.n_envs
        if self.filled < self.head:
            self.filled = self.head
        self.head %= self.capacity
        return ended

    def _stage(self, obs: Any, next_obs: Any, action: np.ndarray, reward: Any, done: Any) -> None:
        for key, inlet, next_inlet in self._inlets:
            rows, next_rows = (obs, next_obs) if key is None else (obs[key], next_obs[key])
            if not (type(rows) is type(next_rows) is np.ndarray and rows.shape == next_rows.shape == inlet.shape):
                rows, next_rows = np.asarray(rows).reshape(inlet.shape), np.asarray(next_rows).reshape(inlet.shape)
            inlet[...], next_inlet[...] = rows, next_rows
        inlet = self._action_inlet
        inlet[...] = action if action.shape == inlet.shape else action.reshape(inlet.shape)
        self.step.rewards[...] = reward
        self.step.dones[...] = done

    def _store(self) -> int:
        layout, full = self.layout, self.filled == self.capacity
        outcome = store.call(self.ring, self.pool, self.step, layout.table, layout.stacked_bytes, self.head, full)
        if outcome == NOT_FINITE:
            raise self._make_divergence_error()
        if outcome == NO_ROOM:
            self.pool = frames.grow_pool(self.pool, len(self.step.frames))
            return self._store()
        return outcome

    def _make_divergence_error(self) -> DivergenceError:
        staged = [("observation" if key is None else f"observation {key!r}", both) for key, *both in self._inlets]
        named = [(name, array) for name, both in staged for array in both] + [("reward", self.step.rewards)]
        name, array = next((name, array) for name, array in named if not np.isfinite(array).all())
        where = tuple(np.argwhere(~np.isfinite(array))[0])
        return DivergenceError(f"Environment {where[0]} gave a non-finite {name} ({array[where]}).")

    def get_newest_slots(self) -> slice:
        first = (self.head - self.n_envs) % self.capacity
        return slice(first, first + self.n_envs)

    def cut_episodes(self) -> None:
        newest = self.ring.endings[self.get_newest_slots()]
        if self.filled:
            newest[newest[:, DONE] == 0] = 1

    def new_batch(self, size: int, normalized: list[Any]) -> Batch:
        return Batch(size, self.action, self.mask_size, self.layout.fields, normalized)

    def gather(self, batch: Batch, n_steps: int, gamma: float, reward_scale: float, reward_limit: float) -> None:
        """Fill ``batch`` with the n-step windows that start at ``batch.indices``, which must be filled slots."""
        ring, pool, table, out = self.ring, self.pool, self.layout.table, batch.targets
        gather.call(ring, pool, out, table, self.n_envs, self.head, n_steps, float(gamma), reward_scale, reward_limit)

    @functools.cached_property
    def grids(self) -> list[np.ndarray]:
        """The row and the environment of every slot, each ``[rows, n_envs]``, to resolve numpy indices."""
        shape = (self.capacity // self.n_envs, self.n_envs)
        return [np.broadcast_to(grid, shape) for grid in np.indices(shape, sparse=True)]

    def get_observations(self, slots: np.ndarray, field: Field, side: int) -> np.ndarray:
        """One field of the observations (``side`` 0) or next observations (1) in ``slots``; zeros in empty ones."""
        is_filled = slots < self.filled
        batch = self.new_batch(int(is_filled.sum()), [])
        batch.indices[:] = slots[is_filled]
        self.gather(batch, 1, 1.0, 1.0, math.inf)
        values = np.zeros((*slots.shape, *field.shape), field.dtype)
        values[is_filled] = batch.pairs[field.key][side][0]
        return values

    def clear(self) -> None:
        self.head = self.filled = 0
        self.pool.counts[:] = 0

    def describe(self) -> str:
        actions = f"actions {self.action.dtype}{list(self.action.shape)}, masks of {self.mask_size}"
        return f"buffer_size {self.capacity}, n_envs {self.n_envs}, {self.layout.describe()}, {actions}"

    def get_state(self) -> dict[str, Any]:
        ring = {name: array[: self.filled] for name, array in self.ring._asdict().items()}
        # These are a third of a small transition, and the time to save is proportional to the size.
        ring["endings"] = _narrow_to_bytes(ring["endings"], otherwise=ring["endings"])
        if self.action.dtype.kind in "iu":
            ring["actions"] = _narrow_to_bytes(ring["actions"].view(self.action.dtype), otherwise=ring["actions"])
        return {"shape": self.describe(), "head": self.head, "ring": ring, "pool": frames.get_pool_state(self.pool)}

    def validate_layout(self, state: dict[str, Any]) -> None:
        """Raise unless ``state`` differs from this storage in its size at most."""
        saved, expected = (text.partition(", ")[2] for text in (state["shape"], self.describe()))
        if saved != expected:
            raise UserError(f"The saved replay buffer has {saved}, but this one has {expected}.")

    def set_state(self, state: dict[str, Any]) -> int:
        """Load a state whose transitions fit the capacity. Return the number of slots by which they were shifted."""
        self.validate_layout(state)
        saved, head = _migrate_ring(Ring(**state["ring"])), int(state["head"])
        capacity = int(state["shape"].partition(", ")[0].removeprefix("buffer_size "))
        ring, filled = self.ring, len(saved.rewards)
        if saved.actions.shape[1:] == self.action.shape != ring.actions.shape[1:]:
            ring = ring._replace(actions=ring.actions.view(self.action.dtype))
        is_complete = all(old.shape == new[:filled].shape for old, new in zip(saved, ring, strict=True))
        if not is_complete or head not in range(0, capacity, self.n_envs) or filled not in (head, capacity):
            raise UserError("The saved replay buffer is damaged: its arrays disagree in length.")
        self.pool = frames.restore_pool(self.pool, state["pool"], saved.frame_ids)
        oldest = head if filled == capacity != self.capacity else 0  # a ring of another length starts with the oldest
        for old, new in zip(saved, ring, strict=True):
            new[: filled - oldest], new[filled - oldest : filled] = old[oldest:], old[:oldest]
        self.head, self.filled = head if capacity == self.capacity else filled % self.capacity, filled
        return oldest


def _narrow_to_bytes(values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Return ``values`` as uint8 if that is lossless, else ``otherwise``."""
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.uint8)
    return narrow if np.array_equal(narrow, values) else otherwise


def _migrate_ring(ring: Ring) -> Ring:
    """Version 1 of the format had one done code: 1 for a termination and 2 for a time limit."""
    codes = ring.endings
    return ring._replace(endings=np.stack([codes > 0, codes == 2], axis=1)) if codes.ndim == 1 else ring
