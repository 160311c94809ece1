"""Widening the range of an action that has no bound, for as long as the policy gains by pressing against its end."""

from typing import Any

import numpy as np

from sb3_lab.common.spaces.actions import ContinuousAdapter

_EDGE = 0.8  # an action beyond this, of a range from -1 to 1, is saturated
# The fraction of saturated actions that widens the range. Uniform actions give 0.2, and a unit Gaussian 0.42.
_OFF_POLICY_THRESHOLD, _ON_POLICY_THRESHOLD = 0.45, 0.7
_MIN_WINDOW, _MAX_WINDOW = 100, 5_000  # steps between decisions


class ReachTracker:
    """Doubles the reach of saturated columns. ``state`` is a dict of arrays, which the agent stores."""

    def __init__(self, adapter: ContinuousAdapter, state: dict[str, Any]) -> None:
        self._adapter, self.state = adapter, state
        if not state:
            size = len(adapter.is_open)
            state |= {"extra_reach": np.zeros(size), "saturated_counts": np.zeros(size)}
            state |= {"step_count": 0, "reward_sum": 0.0, "baseline_reward": None}
        adapter.set_extra_reach(state["extra_reach"])

    def record_step(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        adapter, state = self._adapter, self.state
        values = self._get_continuous_columns(actions.reshape(len(rewards), -1))
        is_saturated = (adapter.is_open_above & (values > _EDGE)) | (adapter.is_open_below & (values < -_EDGE))
        state["saturated_counts"] = state["saturated_counts"] + is_saturated.sum(axis=0)
        state["step_count"] += len(rewards)
        state["reward_sum"] += float(rewards.sum())

    def update_reach(self, agent: Any) -> None:
        """Call it between rollouts. Actions in the replay buffer are re-encoded, so they keep their meaning."""
        state, buffer = self.state, getattr(agent, "replay_buffer", None)
        window = min(max(agent._total_timesteps / 100, _MIN_WINDOW), _MAX_WINDOW)
        if state["step_count"] < window or agent.num_timesteps < getattr(agent, "learning_starts", 0):
            return
        mean_reward, fractions = (state[name] / state["step_count"] for name in ("reward_sum", "saturated_counts"))
        state |= {"step_count": 0, "reward_sum": 0.0, "saturated_counts": np.zeros_like(fractions)}
        is_saturated = fractions > (_ON_POLICY_THRESHOLD if buffer is None else _OFF_POLICY_THRESHOLD)
        if state["baseline_reward"] is None:
            state["baseline_reward"] = mean_reward
        # An untrained actor saturates too, and so does one whose environment clips the action. Neither gains by it.
        elif is_saturated.any() and mean_reward > state["baseline_reward"]:
            extra_reach = self._adapter.double_reach(is_saturated)
            if buffer is not None:
                self._adapter.reencode_actions(buffer.actions[: buffer.size()], extra_reach)
            self._adapter.set_extra_reach(extra_reach)
            state |= {"extra_reach": extra_reach, "baseline_reward": mean_reward}

    def _get_continuous_columns(self, actions: np.ndarray) -> np.ndarray:
        """A hybrid action has its discrete columns first."""
        return actions[:, -len(self._adapter.is_open) :]
