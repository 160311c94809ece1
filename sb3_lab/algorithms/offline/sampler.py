"""A dataset as the source of an off-policy learner's batches."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab.algorithms.base.replay_batch import ReplayBatch
from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.spaces.structure import get_finite_factors
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError

# From this many on, online transitions fill half of a batch (Ball et al. 2023). Fewer would be overfit.
RAMP_TRANSITIONS = 1_000


class DatasetSampler:
    """Draws n-step transitions in the form that the agent's replay buffer gives them."""

    def __init__(self, agent: Any, dataset: Dataset) -> None:
        self.dataset = dataset = dataset.conform(*agent.env_spaces)
        self.actions = encode_actions(agent, dataset.actions)
        last_indices = np.flatnonzero(dataset.ends)
        self._last_indices = np.repeat(last_indices, np.diff(last_indices, prepend=-1))

    def fill(self, arrays: Any, indices: np.ndarray, n_steps: int, gamma: float, cost_multiplier: float) -> None:
        """Overwrite the last rows of ``arrays`` with the windows that start at ``indices``."""
        dataset, rows = self.dataset, slice(len(arrays.rewards) - len(indices), None)
        lengths = np.minimum(self._last_indices[indices] - indices + 1, n_steps)
        offsets, last_indices = np.arange(n_steps), indices + lengths - 1
        rewards = dataset.rewards.take(windows := indices[:, None] + offsets, mode="clip")
        if cost_multiplier and dataset.costs is not None:
            rewards = rewards - cost_multiplier * dataset.costs.take(windows, mode="clip")
        rewards = rewards * (offsets < lengths[:, None])
        arrays.rewards[rows, 0], arrays.discounts[rows, 0] = rewards @ gamma**offsets, gamma**lengths
        arrays.dones[rows, 0], arrays.weights[rows] = dataset.terminated[last_indices], 1
        for targets, sources, source_rows in (
            (arrays.actions, self.actions, indices),
            (arrays.observations, dataset.observations, indices),
            (arrays.next_observations, dataset.next_observations, last_indices),
        ):
            tree_map(lambda target, source, at=source_rows: _copy_rows(source, at, target[rows]), targets, sources)


def _copy_rows(source: np.ndarray, indices: np.ndarray, target: np.ndarray) -> None:
    target[...] = source.take(indices, 0).reshape(target.shape)


class MixedBatch(ReplayBatch):
    """The first rows come from the replay buffer, and the others from the dataset."""

    def __init__(self, agent: Any, sampler: DatasetSampler, size: int) -> None:
        super().__init__(agent.replay_buffer, size, None)
        self._agent, self._sampler, self._online_rows = agent, sampler, 0

    def refill(self, gamma: float) -> None:
        size, dataset_size = len(self.priorities), len(self._sampler.dataset)
        stored = self._buffer.size() * self._buffer.n_envs
        self._online_rows = int(size * max(min(stored / RAMP_TRANSITIONS, 1) / 2, stored / (stored + dataset_size)))
        if self._online_rows:
            super().refill(gamma)
        indices = self._agent._rng.integers(dataset_size, size=size - self._online_rows)
        self._sampler.fill(
            self.arrays, indices, self._buffer.n_steps, gamma, getattr(self._buffer, "cost_multiplier", 0)
        )

    def update_priorities(self) -> None:
        if rows := self._online_rows:
            self._buffer.update_priorities(self._samples.indices[:rows], self.priorities[:rows])


def encode_actions(agent: Any, actions: np.ndarray) -> np.ndarray:
    """The environment's actions ``[n, k]`` as the replay buffer stores them."""
    env_space = agent.env_spaces[1]
    if not isinstance(agent.action_space, spaces.Box):
        finite = get_finite_factors(env_space)
        assert finite
        return (actions - finite.starts * (agent.action_space is not env_space)).astype(np.int64)
    # The map from [-1, 1] to the environment's units is affine, so two points determine it.
    if not (isinstance(env_space, spaces.Box) and env_space.is_bounded() and env_space.dtype.kind == "f"):
        raise UserError(f"Continuous actions from a dataset need a bounded Box of floats, not {env_space}.")
    low, high = (bound.ravel().astype(np.float64) for bound in (env_space.low, env_space.high))
    return ((2 * actions - low - high) / np.where(high > low, high - low, 1)).astype(np.float32)
