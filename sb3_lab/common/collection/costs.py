"""``max_cost``: a Lagrange multiplier under PI control (Stooke et al. 2020) on the deterministic policy's cost."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.common.replay.normalization import get_reward_scale_and_limit
from sb3_lab.errors import DivergenceError, UserError

COST_KEY = "cost"
# A controller that aims at the limit exceeds it half of the time, so the setpoint is lower by this many standard
# deviations of an episode's cost, and by at most this fraction of the limit.
MARGIN_DEVIATIONS, MAX_MARGIN = 0.4, 0.15
# The control signal is dimensionless, and time is the fraction of the run.
PROPORTIONAL_GAIN, SMOOTHING_TIME, MAX_SIGNAL = 0.5, 0.02, 10.0
MAX_ERROR_PER_MEASUREMENT = 0.1  # an episode's error is clipped at this times the run's measured episodes
MAX_RUN_STEPS = 3_000_000  # a longer run is controlled at the rate of one this long


class MissingCostError(UserError):
    """``max_cost`` is set, and the environment reports no cost."""


def accumulate_cost(total: float | None, info: dict[str, Any]) -> float | None:
    """Add a step's ``info["cost"]`` to ``total``. Several costs in an array are summed, and other values ignored."""
    if type(cost := info.get(COST_KEY)) is float:
        return (total or 0.0) + cost
    array = np.asarray(cost.tolist() if isinstance(cost, torch.Tensor) else cost)
    return (total or 0.0) + float(array.sum()) if array.dtype.kind in "biuf" else total


def get_step_costs(infos: Sequence[dict[str, Any]]) -> np.ndarray:
    return np.array([accumulate_cost(None, info) or 0.0 for info in infos])


def validate_max_cost(max_cost: Any) -> None:
    if max_cost is not None and not (isinstance(max_cost, Real) and 0 <= float(max_cost) < math.inf):
        raise UserError(f"max_cost must be a finite number of at least 0, or None, not {max_cost!r}.")


class CostController:
    """Its attributes are the entries of ``state``, a dict that the agent stores. An empty one is initialized.

    One episode in ``period`` is played without exploration, and only those are measured. ``is_deterministic`` says
    which environments are playing one.
    """

    initial_signal, integral_gain, max_error = 3.0, 12.0, 2.0

    def __init__(self, state: dict[str, Any], n_envs: int, period: int) -> None:
        self.__dict__ = state
        if not state:
            self.period, self.integral = period, self.initial_signal
            self.multiplier = self.relative_multiplier = 0.0
            self.step_count = self.episode_count = self.measured_count = 0
            self.mean_reward = self.deviation_sum = self.cost_sum = self.squared_cost_sum = self.mean_cost = 0.0
            self.has_cost, self.cost_variance = False, 0.0
            self.restart_episodes(n_envs)

    def restart_episodes(self, n_envs: int) -> None:
        self.episode_costs, self.episode_indices = np.zeros(n_envs), np.arange(n_envs)
        self.is_deterministic = np.zeros(n_envs, bool)

    def compute_penalties(
        self, agent: Any, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[dict[str, Any]], warming_up: bool
    ) -> np.ndarray:
        """Take one step of ``agent``'s environments into account, and return what to subtract from its ``rewards``."""
        normalizer = agent._vec_normalize_env
        costs = self.record_step(rewards if normalizer is None else normalizer.old_reward, dones, infos, warming_up)
        self.update_multiplier(agent.max_cost, agent._total_timesteps)
        agent.logger.record("train/cost_multiplier", self.multiplier)
        if self.measured_count:
            agent.logger.record("rollout/deterministic_ep_cost_mean", self.mean_cost)
        return (self.multiplier * get_reward_scale_and_limit(normalizer)[0] * costs).astype(np.float32)

    def record_step(
        self, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[dict[str, Any]], warming_up: bool
    ) -> np.ndarray:
        """Count one step of each environment, with unnormalized ``rewards``, and return its costs."""
        costs = get_step_costs(infos)
        if not math.isfinite(squares := float(costs @ costs)):
            raise DivergenceError(f"The environment gave a non-finite info['cost']: {costs.tolist()}.")
        self.has_cost = self.has_cost or any(accumulate_cost(None, info) is not None for info in infos)
        self.step_count += len(costs)
        self.mean_reward += float((rewards - self.mean_reward).sum()) / self.step_count
        self.deviation_sum += float(np.abs(rewards - self.mean_reward).sum())
        self.cost_sum += float(np.abs(costs).sum())
        self.squared_cost_sum += squares
        self.episode_costs += costs
        self.measured_costs: list[float] = []
        for index in dones.nonzero()[0].tolist():
            if IDLE_KEY not in infos[index]:
                self._end_episode(index, warming_up)
        if not self.has_cost and self.episode_count >= len(costs):
            raise MissingCostError(
                f"max_cost limits the sum of info['cost'], but {self.episode_count} whole episodes reported no number "
                "under that key. Return info['cost'] from step(), as 0 where there is none, or leave max_cost out."
            )
        return costs

    def _end_episode(self, index: int, warming_up: bool) -> None:
        if self.is_deterministic[index]:
            self.measured_costs.append(float(self.episode_costs[index]))
        self.episode_count += 1
        self.episode_costs[index] = 0
        self.episode_indices[index] += 1
        self.is_deterministic[index] = not warming_up and self.episode_indices[index] % self.period == 0

    def update_multiplier(self, max_cost: float, total_steps: float) -> None:
        """Call it after each `record_step`. ``multiplier`` is in units of reward for each unit of cost."""
        n_envs, run_steps = len(self.episode_costs), min(total_steps, MAX_RUN_STEPS)
        episode_length = self.step_count / max(self.episode_count, n_envs)
        cost_size = self.squared_cost_sum / self.cost_sum if self.cost_sum else 1.0  # of a step that has a cost
        error_unit = max_cost or 0.1 * cost_size
        # In a run with few measurements, one overshoot would otherwise wind the integral up for much of the run.
        max_error = max(MAX_ERROR_PER_MEASUREMENT * run_steps / (self.period * episode_length), self.max_error)
        ceiling = max(max_cost + max_error * error_unit, cost_size)
        for cost in self.measured_costs:
            self.measured_count += 1
            # A rare cost is averaged over more episodes, or clipping the error would understate it.
            weight = min(self.period * episode_length / (SMOOTHING_TIME * run_steps), error_unit / cost_size, 0.5)
            weight, deviation = max(weight, 1 / self.measured_count), min(cost, ceiling) - self.mean_cost
            self.mean_cost += weight * deviation
            self.cost_variance = (1 - weight) * (self.cost_variance + weight * deviation**2)
        setpoint = max_cost - min(MARGIN_DEVIATIONS * math.sqrt(self.cost_variance), MAX_MARGIN * max_cost)
        error = (self.mean_cost - setpoint) / error_unit if self.measured_count else 0.0
        error = min(max(error, -1.0), self.max_error)
        self.integral = min(max(self.integral + self.integral_gain * error * n_envs / run_steps, 0.0), MAX_SIGNAL)
        # Exponential, as the right value may be orders of magnitude from the first. It still reaches 0.
        self.relative_multiplier = 0.01 * math.expm1(max(self.integral + PROPORTIONAL_GAIN * error, 0.0))
        # At a relative multiplier of 1, the allowed cost weighs as much as an episode's variation in reward.
        reward_size = self.deviation_sum / self.step_count
        if reward_size <= 1e-6 * abs(self.mean_reward):
            reward_size = abs(self.mean_reward) or 1.0
        unit = reward_size * episode_length / max(max_cost, cost_size) if self.cost_sum else 0.0
        self.multiplier = self.relative_multiplier * unit
