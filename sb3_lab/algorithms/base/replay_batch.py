"""The batch of the off-policy learners, and how a replay buffer fills it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.engine.batch import Batch, map_leaves


class Transitions(NamedTuple):
    """A batch of ``n``. Rewards, dones, discounts and weights are ``[n, 1]``.

    ``rewards`` are summed over ``n_steps``, and ``discounts`` is gamma to the power of the steps summed.
    ``weights`` undo the bias of prioritized replay. ``next_masks`` is bool ``[n, actions]``, or ``None``.
    """

    observations: Any
    actions: Tensor
    next_observations: Any
    rewards: Tensor
    dones: Tensor
    discounts: Tensor
    weights: Tensor
    next_masks: Tensor | None

    def bootstrap(self, next_values: Tensor) -> Tensor:
        """The Bellman target. ``next_values`` broadcasts against ``[n, 1]``."""
        return self.rewards + (1 - self.dones) * self.discounts * next_values


class ReplayBatch(Batch):
    """Samples from our buffer straight into its arrays."""

    def __init__(self, buffer: Any, size: int, normalizer: VecNormalize | None) -> None:
        self._buffer, self._normalizer = buffer, normalizer
        self._samples = buffer.new_batch(size, normalizer)
        super().__init__(Transitions(*(getattr(self._samples, name) for name in Transitions._fields)))
        self._is_weighted = self.has_priorities = buffer.prioritized
        self.priorities = np.zeros(size, dtype=np.float32)
        self._priority_tensor = torch.from_numpy(self.priorities)

    def refill(self, gamma: float) -> None:
        self._buffer.gamma = gamma
        self._buffer.draw_into(self._samples, self._normalizer)

    def average_losses(self, batch: Transitions, losses: Tensor, compute_errors: Callable[[], Tensor]) -> Tensor:
        """Average the transitions' ``losses`` by their weights, and keep their errors as their new priorities."""
        if self.has_priorities:
            with torch.no_grad():
                self._priority_tensor.copy_(compute_errors().abs().reshape(-1))
        return (losses * batch.weights if self._is_weighted else losses).mean()

    def update_priorities(self) -> None:
        self._buffer.update_priorities(self._samples.indices, self.priorities)


class CopiedBatch(ReplayBatch):
    """Copies the samples of any other buffer, such as ``HerReplayBuffer``."""

    def __init__(self, buffer: Any, size: int, normalizer: VecNormalize | None) -> None:
        self._is_builtin = isinstance(buffer, ReplayBuffer)
        layout = buffer if self._is_builtin else ReplayBuffer(1, buffer.observation_space, buffer.action_space, seed=0)
        super().__init__(layout, size, normalizer)
        self._buffer, self._size, self._is_weighted = buffer, size, True  # it may give weights of its own

    def refill(self, gamma: float) -> None:
        if self._is_builtin:
            self._buffer.gamma = gamma
        self._samples = self._buffer.sample(self._size, env=self._normalizer)
        self.tensors.discounts.fill_(gamma)
        for name, tensors in zip(Transitions._fields, self.tensors, strict=True):
            if (sampled := getattr(self._samples, name, None)) is not None:
                map_leaves(lambda target, source: target.copy_(source.reshape(target.shape)), tensors, sampled)


def samples_in_place(buffer: buffers.ReplayBuffer | None) -> bool:
    return isinstance(buffer, ReplayBuffer) and buffer.draws_in_place
