"""What a run's ``Monitor`` records: one number a step, in the task's own units."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.monitor import Monitor

from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError

_SCALAR_TYPES = (float, int, np.floating, np.integer)
_TRAINING_REWARD_WRAPPERS = (gym.wrappers.NormalizeReward, gym.wrappers.ClipReward, ClipRewardEnv)


class ScalarReward(TransparentWrapper):
    """Converts a reward that is an array or a tensor of size 1 to a float."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return result if isinstance(result[1], _SCALAR_TYPES) else (result[0], _convert_reward(result[1]), *result[2:])


def _convert_reward(reward: Any) -> float:
    array = np.asarray(reward.tolist() if isinstance(reward, torch.Tensor) else reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise UserError(
            f"step() returned reward={reward!r:.80}, of shape {array.shape}; expected one number. "
            "Combine several objectives in step(), or in a wrapper inside the function that creates the environment."
        )
    return float(array.item())


class _RewardSum(ScalarReward):
    total = 0.0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.total += float(result[1])
        return result


class _TaskRewardMonitor(TransparentWrapper):
    """Corrects the record of the ``Monitor`` that it wraps. Moving that would change the layers of a checkpoint."""

    env: Monitor
    task_reward: Any = None

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self.task_reward = _attach_reward_sum(self.env)  # the reset may have replaced the instance
        return result

    def step(self, action: Any) -> Any:
        self.task_reward.total = 0.0  # a wrapper in between may take several steps
        result, monitor = self.env.step(action), self.env
        monitor.rewards[-1] = self.task_reward.total
        if monitor.needs_reset:
            monitor.episode_returns[-1] = sum(monitor.rewards)
            result[4]["episode"]["r"] = round(monitor.episode_returns[-1], 6)
        return result


def monitor_task_reward(monitor: gym.Wrapper) -> gym.Env:
    """Make ``monitor`` record the reward that enters the innermost wrapper that normalizes or clips it for training.

    The agent still receives the transformed reward.
    """
    monitor.env = ScalarReward(monitor.env)
    return _TaskRewardMonitor(monitor) if _attach_reward_sum(monitor) else monitor


def _attach_reward_sum(monitor: gym.Wrapper) -> gym.Env | None:
    innermost, layer = None, monitor.env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, _TRAINING_REWARD_WRAPPERS) or getattr(type(layer), "training_only", False):
            innermost = layer
        layer = layer.env
    if innermost and not isinstance(innermost.env, _RewardSum):
        innermost.env = _RewardSum(innermost.env)
    return innermost.env if innermost else None
