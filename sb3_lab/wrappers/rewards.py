"""Rewards for the learner alone: episode statistics keep the true ones, and evaluation leaves these wrappers out."""

from typing import ClassVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_lab.errors import UserError
from sb3_lab.wrappers.arguments import validate_non_negative


class _RewardWrapper(VecEnvWrapper):
    training_only = True

    def reset(self) -> VecEnvObs:
        return self.venv.reset()


class ClipReward(_RewardWrapper):
    """Clips rewards to ``low`` and ``high``. With ``sign`` they are reduced to -1, 0 or 1 first."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_low", "_high", "_sign")

    def __init__(self, venv: VecEnv, low: float = -1.0, high: float = 1.0, sign: bool = False) -> None:
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
            raise UserError(f"ClipReward needs two numbers with low <= high, not {low!r} and {high!r}.")
        if not isinstance(sign, bool):
            raise UserError(f"ClipReward's sign must be true or false, not {sign!r}.")
        super().__init__(venv)
        self._low, self._high, self._sign = low, high, sign

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, np.clip(np.sign(rewards) if self._sign else rewards, self._low, self._high), dones, infos


class TerminationPenalty(_RewardWrapper):
    """Subtracts ``penalty`` from the reward of a terminating step. A truncation is not penalized."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_penalty",)

    def __init__(self, venv: VecEnv, penalty: float = 1.0) -> None:
        super().__init__(venv)
        self._penalty = validate_non_negative("TerminationPenalty's penalty, which is subtracted,", penalty)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        rewards = rewards.copy()
        for env_index in dones.nonzero()[0]:
            if not infos[env_index].get("TimeLimit.truncated", False):
                rewards[env_index] -= self._penalty
        return observations, rewards, dones, infos
