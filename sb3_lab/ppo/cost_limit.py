"""What ``max_cost`` changes in a PPO rollout."""

import math
from typing import Any

import numpy as np

from sb3_lab.common.collection.costs import CostController

DETERMINISTIC_EPISODE_PERIOD = 8


class OnPolicyCostController(CostController):
    """PPO has no replay buffer, so it cannot return to a policy that an extreme multiplier has driven it from.

    The relative multiplier therefore starts at 1, not near 0, and rises at a quarter of the off-policy rate.
    """

    initial_signal, integral_gain, max_error = math.log1p(100), 6.0, 1.0


def get_cost_controller(agent: Any) -> CostController:
    return OnPolicyCostController(agent._cost_state, agent.n_envs, DETERMINISTIC_EPISODE_PERIOD)


class CostLimit:
    """Lives for one rollout of ``agent``."""

    def __init__(self, agent: Any) -> None:
        self._agent, self._controller = agent, get_cost_controller(agent)
        self._is_deterministic: list[np.ndarray] = []

    def select_actions(self, sampled_actions: np.ndarray, inputs: tuple[Any, ...]) -> np.ndarray:
        """Return a copy, with the distribution's mode for each environment whose episode is deterministic."""
        actions = sampled_actions.copy()
        self._is_deterministic.append(mask := self._controller.is_deterministic.copy())
        if mask.any():
            actions[mask] = self._agent.infer("modes", *inputs).reshape(actions.shape)[mask]
        return actions

    def penalize_rewards(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        penalties = self._controller.compute_penalties(self._agent, rewards, dones, infos, warming_up=False)
        return (rewards - penalties) / (1 + self._controller.relative_multiplier)  # keeps the scale of the values

    def finish_rollout(self, buffer: Any) -> None:
        """The policy did not sample the actions of deterministic steps, so they get no gradient."""
        mask = np.array(self._is_deterministic)
        buffer.advantages[mask], buffer.returns[mask] = 0, buffer.values[mask]
