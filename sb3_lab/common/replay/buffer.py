"""The replay buffer: uniform or prioritized, with n-step returns, masks and shared frames in any mix."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.common.envs.idle_steps import get_source_indices
from sb3_lab.common.history.sampling import WindowAssembler
from sb3_lab.common.history.window import HistoryWindow
from sb3_lab.common.replay.attributes import ReadOnlyAttribute, get_stored_observations, make_column_property
from sb3_lab.common.replay.batch import Batch, Samples
from sb3_lab.common.replay.layout import Field, FrameLayout
from sb3_lab.common.replay.normalization import (
    get_observation_statistics,
    get_reward_scale_and_limit,
    normalize_observations,
)
from sb3_lab.common.replay.ring import DONE, TIMEOUT
from sb3_lab.common.replay.samplers import Priorities, Reserve, draw_recent, draw_uniform, make_rng_state
from sb3_lab.common.replay.storage import TransitionStore, get_transition_bytes
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.common.utils.memory import ALWAYS_FREE, format_gigabytes, get_available_bytes
from sb3_lab.errors import UserError

SAMPLER_BYTES = 20  # a transition's share of a sum tree and two reserves, at most
MAX_FRAMES = 2**31 - 1  # frames are numbered in 32 bits


class ReplayBuffer(buffers.ReplayBuffer):
    """SB3's replay buffer for array and Dict observations, which stores each observation once.

    ``optimize_memory_usage`` is accepted and has no effect.

    :param n_steps: The length of the n-step returns, which are discounted by ``gamma``.
    :param prioritized: Sample in proportion to ``priority ** alpha``, with importance weights of exponent ``beta``.
    :param recency: Without priorities, a sample's age is ``u ** (1 + recency)`` of the buffer, for a uniform ``u``.
    :param mask_size: Length of the ``next_masks`` given to ``add``; 0 where masks are absent or in the observation.
    :param frame_stack: Frames in each observation. Frames that repeat are stored once.
    :param ending_share: The fraction of each batch that is reserved for terminations.
    :param reward_share: The fraction of each batch that is reserved for rewards above ``reward_threshold``.
    """

    # SB3's arrays, each [buffer_size, n_envs, ...]
    actions = make_column_property(lambda storage: storage.ring.actions.view(storage.action.dtype))
    rewards = make_column_property(lambda storage: storage.ring.rewards)
    dones = make_column_property(lambda storage: storage.ring.endings[:, DONE])
    timeouts = make_column_property(lambda storage: storage.ring.endings[:, TIMEOUT])
    observations: Any = ReadOnlyAttribute(lambda buffer: get_stored_observations(buffer._storage, 0))
    next_observations: Any = ReadOnlyAttribute(lambda buffer: get_stored_observations(buffer._storage, 1))

    pos: Any = ReadOnlyAttribute(lambda buffer: buffer._storage.head // buffer._storage.n_envs)
    full: Any = ReadOnlyAttribute(lambda buffer: buffer._storage.filled == buffer._storage.capacity)
    buffer_size: Any = ReadOnlyAttribute(lambda buffer: buffer._storage.capacity // buffer._storage.n_envs)
    n_envs: Any = ReadOnlyAttribute(lambda buffer: buffer._storage.n_envs)
    prioritized, alpha, mask_size, frame_stack = (
        ReadOnlyAttribute(),
        ReadOnlyAttribute(),
        ReadOnlyAttribute(),
        ReadOnlyAttribute(),
    )
    ending_share, reward_share = ReadOnlyAttribute(), ReadOnlyAttribute()
    replaces_idle_steps = True
    history_window: HistoryWindow | None = None
    """With one, the observations of a sample are the policy's inputs, assembled from consecutive transitions."""
    expected_masks: np.ndarray | None = None
    """The ``next_masks`` of the next ``add``, for a caller that has SB3's signature."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        recency: float = 0.0,
        mask_size: int = 0,
        frame_stack: int = 1,
        ending_share: float = 0.0,
        reward_share: float = 0.0,
        reward_threshold: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "self"}
        _validate_counts(buffer_size=buffer_size, n_envs=n_envs, n_steps=n_steps, frame_stack=frame_stack)
        _validate_fractions(gamma=gamma, alpha=alpha, beta=beta, ending_share=ending_share, reward_share=reward_share)
        _validate_fractions(**{"ending_share + reward_share": ending_share + reward_share})
        if not 0 <= recency < math.inf:
            raise UserError(f"recency must be at least 0, not {recency}.")
        # SB3's constructors are not called: they would allocate every observation twice.
        self.observation_space, self.action_space, self.device = observation_space, action_space, get_device(device)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self.n_steps, self.gamma, self.beta, self.recency = int(n_steps), float(gamma), beta, recency
        self.action_dim, self.reward_threshold = get_action_dim(action_space), reward_threshold
        self._allocate(max(int(buffer_size // n_envs), 1), int(n_envs))
        self.obs_shape = buffers.get_obs_shape(observation_space)  # type: ignore[assignment]
        self._stream = make_rng_state(seed)
        self._drawn: tuple[np.ndarray, Batch] | None = None  # the rows that `sample` is passing to `_get_samples`

    def _allocate(self, rows: int, n_envs: int) -> None:
        layout, capacity = FrameLayout(self.observation_space, int(self.frame_stack)), rows * n_envs
        dtype = np.dtype(self._maybe_cast_dtype(self.action_space.dtype))
        action = Field("action", (self.action_dim,), dtype, depth=1, runs=1)
        transition_bytes = get_transition_bytes(layout, action, self.mask_size) + SAMPLER_BYTES
        _validate_memory(capacity, transition_bytes, MAX_FRAMES // (3 * layout.depth))
        if hasattr(self, "_storage"):
            layout = self._storage.layout  # so that existing batches stay valid
        self._storage: TransitionStore = TransitionStore(rows, n_envs, layout, action, self.mask_size)
        self._scratch: dict[tuple[Any, ...], Batch] = {}  # the batch that `sample` used last
        self._priorities = Priorities(capacity, n_envs, self.alpha) if self.prioritized else None
        shares = [(self.ending_share, _is_terminal), (self.reward_share, _exceeds_reward_threshold)]
        self._reserves = [(Reserve(capacity, share), marks) for share, marks in shares if share]

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        next_masks: np.ndarray | None = None,
    ) -> None:
        """Store one transition of each environment. A non-finite observation or reward raises and stores nothing."""
        storage = self._storage
        first = storage.head
        if next_masks is None and storage.mask_size:
            next_masks, self.expected_masks = self.expected_masks, None
        has_ended = 1 in np.asarray(done, bool).tobytes()  # several times quicker than `any`
        if has_ended and (sources := get_source_indices(done, infos)) is not None:
            obs, next_obs, action, reward, done, next_masks = (
                tree_map(lambda rows: np.asarray(rows)[sources], values)
                for values in (obs, next_obs, action, reward, done, next_masks)
            )
            infos, is_cut = [infos[index] for index in sources], (sources != np.arange(len(sources))) & (done == 0)
        else:
            is_cut = None
        if storage.add(obs, next_obs, action, reward, done, next_masks) and self.handle_timeout_termination:
            for env_index in storage.step.dones.nonzero()[0].tolist():
                if infos[env_index].get("TimeLimit.truncated", False):
                    storage.ring.endings[first + env_index, TIMEOUT] = 1
        if is_cut is not None:  # an n-step window must end at a copy
            storage.ring.endings[first + np.flatnonzero(is_cut)] = 1
        if self._priorities is not None:
            self._priorities.admit(first)
        for reserve, marks in self._reserves:
            reserve.admit(storage.get_newest_slots(), marks(self, storage.get_newest_slots()))

    def end_episodes(self) -> None:
        """Record an external reset of the environment, so that no n-step window spans two episodes."""
        self._storage.cut_episodes()

    def new_batch(self, size: int, env: VecNormalize | None = None) -> Batch:
        """Allocate arrays for ``draw_into``. Observations that ``env`` normalizes are float32."""
        _validate_counts(batch_size=size)
        batch = self._storage.new_batch(size, normalized := list(get_observation_statistics(env)))
        if self.history_window is not None:
            batch.window_assembler = WindowAssembler(self.history_window, self._storage, batch, normalized)
        return batch

    def draw_into(self, batch: Batch, env: VecNormalize | None = None) -> None:
        """Refill the arrays of a batch from ``new_batch`` in place."""
        storage = self._storage
        if not storage.filled:
            raise UserError("The replay buffer is empty: add a transition before sampling.")
        if batch.fields is not storage.layout.fields:
            raise UserError("batch belongs to another buffer: allocate it with this buffer's new_batch().")
        slots = self._draw_reserves(batch) if self._reserves else batch.indices
        if self._priorities is not None:
            self._priorities.draw(self._stream, self.beta, slots, batch.weights)
        elif storage.capacity == storage.n_envs == len(slots):  # online learning: each environment's latest step, once
            slots[:] = np.arange(storage.n_envs)
        elif self.recency:
            draw_recent(self._stream, storage.filled, storage.head, 1.0 + self.recency, slots)
        else:
            draw_uniform(self._stream, storage.filled, slots)
        self._fill_batch(batch, env)

    def _fill_batch(self, batch: Batch, env: VecNormalize | None) -> None:
        self._gather(batch, env)
        if batch.window_assembler is not None:
            batch.window_assembler.fill_inputs(self._storage, batch, env)

    def _gather(self, batch: Batch, env: VecNormalize | None) -> None:
        self._storage.gather(batch, self.n_steps, self.gamma, *get_reward_scale_and_limit(env))
        if env is not None:
            normalize_observations(batch, env)

    def _draw_reserves(self, batch: Batch) -> np.ndarray:
        """Fill the end of the batch from the reserves, and return the slots that remain to be drawn."""
        free = batch.indices
        for reserve, _ in self._reserves:
            free = free[: len(free) - reserve.draw(self._stream, len(batch.indices), free)]
        batch.weights[len(free) :] = 1  # their bias is intended
        return free

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Return new tensors: SB3's fields, with ``weights`` [n, 1], ``indices`` [n] and ``next_masks``."""
        key = (batch_size, self.history_window, *get_observation_statistics(env))
        if key not in self._scratch:
            self._scratch = {key: self.new_batch(batch_size, env)}
        self.draw_into(batch := self._scratch[key], env)
        if not self._overrides("_get_samples"):
            return batch.copy_to(self.device, with_discounts=self.n_steps > 1)
        self._drawn = batch.indices // self.n_envs, batch
        try:
            return self._get_samples(self._drawn[0].copy(), env)
        finally:
            self._drawn = None

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """SB3's hook: the samples in some rows. Rows not selected by ``sample`` get a random environment index."""
        if self._drawn is not None and np.array_equal(batch_inds, self._drawn[0]):
            batch = self._drawn[1]
        else:
            batch, rows = self.new_batch(len(batch_inds), env), self._storage.grids[0][batch_inds, 0]
            if rows.max() >= self.size():
                raise IndexError(f"Row {rows.max()} of the replay buffer is empty: it holds {self.size()}.")
            draw_uniform(self._stream, self.n_envs, batch.indices)
            batch.indices += rows * self.n_envs
            self._fill_batch(batch, env)
        return batch.copy_to(self.device, with_discounts=self.n_steps > 1)

    @property
    def draws_in_place(self) -> bool:
        """Whether ``draw_into`` is equivalent to ``sample``. It is not if a subclass overrides sampling."""
        return not (self._overrides("sample") or self._overrides("_get_samples"))

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not _BUILTIN_METHODS[method]

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Set priorities from absolute TD errors, as arrays or tensors. Invalid input raises and changes nothing."""
        if self._priorities is None:
            raise UserError("This buffer is uniform and has no priorities: build it with prioritized=True.")
        self._priorities.update(_to_array(indices), _to_array(priorities), self._storage.filled)

    def prioritize(self, prioritized: bool, alpha: float) -> None:
        """Enable or disable priorities, or change their exponent. The transitions are kept."""
        _validate_fractions(alpha=alpha)
        kept = self._get_priority_state() if self.alpha else None
        if kept:
            power = alpha / self.alpha
            kept |= {"leaves": kept["leaves"] ** power, "largest": kept["largest"] ** power}
        self._arguments |= {"prioritized": prioritized, "alpha": alpha}
        self._priorities = Priorities(self._storage.capacity, self.n_envs, alpha) if prioritized else None
        self._rebuild_samplers(kept)

    def reset(self) -> None:
        self._storage.clear()
        self._rebuild_samplers(None)

    def get_state(self) -> dict[str, Any]:
        """Return the filled rows, mostly as views, with the priorities and the random generator's state."""
        return {
            "storage": self._storage.get_state(),
            "priorities": self._get_priority_state(),
            "stream": self._stream,
            "beta": self.beta,
        }

    def _get_priority_state(self) -> dict[str, Any] | None:
        return None if self._priorities is None else self._priorities.get_state(self._storage.filled)

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the transitions of a buffer of any size. This buffer grows if they do not fit."""
        if (held := len(state["storage"]["ring"]["rewards"])) > self._storage.capacity:
            self._storage.validate_layout(state["storage"])
            self._allocate(held // self.n_envs, self.n_envs)
        moved, priorities = self._storage.set_state(state["storage"]), state["priorities"]
        self._rebuild_samplers(priorities and priorities | {"leaves": np.roll(priorities["leaves"], -moved)})
        self._stream[:], self.beta = state["stream"], state["beta"]

    def _rebuild_samplers(self, priorities: dict[str, Any] | None) -> None:
        head, filled = self._storage.head, self._storage.filled
        if self._priorities is not None:
            self._priorities.set_state(priorities, filled)
        for reserve, marks in self._reserves:
            reserve.clear()
            for oldest_first in (slice(head, filled), slice(0, head)):
                reserve.admit(oldest_first, marks(self, oldest_first))

    def __getstate__(self) -> dict[str, Any]:
        # A plain copy would turn the storage's views into separate arrays.
        allocated = ("_storage", "_scratch", "_priorities", "_reserves")
        fields = {name: value for name, value in vars(self).items() if name not in allocated}
        return {"fields": fields, "shape": (self.buffer_size, self.n_envs), **ReplayBuffer.get_state(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "fields" in state:  # The first release's pickles call the constructor instead.
            vars(self).update(state["fields"], _stream=state["stream"].copy())
            self._allocate(*state["shape"])
        ReplayBuffer.set_state(self, state)

    @property
    def nbytes(self) -> int:
        """The memory in bytes that the full buffer takes."""
        tree = [] if self._priorities is None else [self._priorities.tree.nodes]
        return sum(array.nbytes for array in (*self._storage.ring, *self._storage.pool, *tree))


_BUILTIN_METHODS = {name: vars(ReplayBuffer)[name] for name in ("sample", "_get_samples")}


def _is_terminal(buffer: ReplayBuffer, slots: slice) -> np.ndarray:
    endings = buffer._storage.ring.endings[slots]
    return endings[:, DONE] > endings[:, TIMEOUT]


def _exceeds_reward_threshold(buffer: ReplayBuffer, slots: slice) -> np.ndarray:
    return buffer._storage.ring.rewards[slots] > buffer.reward_threshold


def _to_array(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


def _validate_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not (1 <= count < math.inf and count == int(count)):
            raise UserError(f"{name} must be an integer of at least 1, not {count}.")


def _validate_fractions(**fractions: float) -> None:
    for name, fraction in fractions.items():
        if not 0 <= fraction <= 1:
            raise UserError(f"{name} must be between 0 and 1, not {fraction}.")


def _validate_memory(transitions: int, transition_bytes: int, max_transitions: int) -> None:
    if transitions * transition_bytes <= ALWAYS_FREE and transitions <= max_transitions:
        return
    available = get_available_bytes()
    if transitions * transition_bytes > available or transitions > max_transitions:
        fitting = max(min(0.8 * available / transition_bytes, max_transitions), 1)  # leaves room for the learner
        step = 10 ** max(int(math.log10(fitting)) - 1, 0)
        raise UserError(
            f"A replay buffer of {transitions:,} transitions needs "
            f"{format_gigabytes(transitions * transition_bytes)}, and "
            f"{format_gigabytes(available)} is free: buffer_size={int(fitting // step * step)} would fit."
        )
