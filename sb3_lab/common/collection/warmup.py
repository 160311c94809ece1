"""``max_warmup_steps``: random actions continue until the reward is seen to depend on the state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.common.normalization.returns import MAX_OUTLIER_STEPS, OUTLIER_RATIO

MIN_RANGE_STEPS = 100  # after which the range of the rewards so far is taken as that of the action costs


class WarmupExtension:
    """Its attributes are the entries of ``state``, a dict that the agent stores. An empty one is initialized.

    A reward that is a function of the action alone, such as a constant or a control cost, teaches nothing about the
    task. Evidence of any other is a reward that changes while the action is repeated, a reward far outside the range
    so far, or episodes of unequal length with a nonzero reward. Reward scaling clips an outlier until it has recurred,
    so outliers are evidence only from then on.
    """

    def __init__(self, state: dict[str, Any], n_envs: int) -> None:
        self.__dict__ = state
        if not state:
            self.varied_at: int | None = None
            self.lowest, self.highest, self.has_repeats, self.step_count = math.inf, -math.inf, False, 0
            self.outlier_count = 0
            self.episode_lengths: list[int] = []  # two distinct ones at most
            self.restart_episodes(n_envs)

    def restart_episodes(self, n_envs: int) -> None:
        self.actions, self.rewards, self.lengths = np.zeros((n_envs, 1)), np.zeros(n_envs), np.zeros(n_envs, np.int64)
        self.is_comparable = np.zeros(n_envs, bool)

    def record_step(
        self, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[dict[str, Any]], step: int
    ) -> None:
        if self.varied_at is not None:
            return
        actions, is_counted = actions.reshape(len(rewards), -1), np.array([IDLE_KEY not in info for info in infos])
        has_range, peak = self.step_count >= MIN_RANGE_STEPS, max(-self.lowest, self.highest)
        is_outlier = np.abs(rewards) > (OUTLIER_RATIO * peak if has_range and peak else math.inf)
        self.outlier_count += bool(is_outlier.any())
        is_counted &= ~is_outlier
        is_repeat = self.is_comparable & is_counted & (actions == self.actions).all(axis=1)
        lowest = float(rewards[is_counted].min(initial=self.lowest))
        highest = float(rewards[is_counted].max(initial=self.highest))
        is_outside = has_range and max(self.lowest - lowest, highest - self.highest) > self.highest - self.lowest
        has_varied = is_outside or (rewards != self.rewards)[is_repeat].any() or self.outlier_count > MAX_OUTLIER_STEPS
        self.lowest, self.highest, self.has_repeats = lowest, highest, self.has_repeats or bool(is_repeat.any())
        self.episode_lengths = sorted({*self.episode_lengths, *(self.lengths[dones & is_counted] + 1).tolist()})[:2]
        self.actions, self.rewards, self.is_comparable = actions.copy(), rewards.copy(), is_counted & ~dones
        self.step_count, self.lengths = self.step_count + len(rewards), np.where(dones, 0, self.lengths + 1)
        if has_varied or (len(self.episode_lengths) > 1 and (lowest or highest)):
            self.varied_at = step

    def get_last_step(self, learning_starts: int, max_steps: int) -> int:
        """The step at which random actions end, given the evidence so far."""
        if self.varied_at is None:
            # Unless an action has been repeated, rewards that differ may well depend on the state.
            return max(learning_starts, max_steps if self.has_repeats or self.lowest == self.highest else 0)
        if self.varied_at < learning_starts:
            return learning_starts
        # One example of a rare reward is too few to learn from, so the search goes on for as long again.
        return min(self.varied_at * (1 if self.outlier_count > MAX_OUTLIER_STEPS else 2) + 1, max_steps)
