"""The reward half of the setting ``normalize``."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lab.common.normalization.returns import ReturnStatistics


class RewardNormalizer(VecNormalize):
    """Divides rewards by the deviation of the discounted return, as RL Zoo does, and leaves observations alone.

    It belongs to the agent, which takes it along to any environment that it trains in. Evaluation needs no twin of it.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = ("return_statistics",)
    return_statistics: dict[str, Any] | None = None
    """The state of a `ReturnStatistics`, which corrects ``ret_rms`` for outliers."""

    def __init__(self, venv: VecEnv, clip_reward: float = 10.0, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(venv, norm_obs=False, clip_reward=clip_reward, gamma=gamma, epsilon=epsilon)

    def step_wait(self) -> VecEnvStepReturn:
        if not (self.training and self.norm_reward):
            return super().step_wait()
        statistics = ReturnStatistics(self.return_statistics)
        if statistics.is_empty and self.ret_rms.count >= 1:  # a file that has only `ret_rms`
            statistics = ReturnStatistics.from_moments(self.ret_rms, self.returns)
        had_outliers = statistics.count_outliers() > 0
        observations, rewards, dones, infos = super().step_wait()
        if not np.isfinite(self.old_reward).all():  # clipping would hide it from the learner, which reports it
            return observations, self.old_reward, dones, infos
        statistics.add(self.old_reward, dones, infos, self.gamma)
        self.return_statistics = statistics.state
        if had_outliers or statistics.count_outliers():
            self.ret_rms.mean, self.ret_rms.var = map(np.float64, statistics.get_moments())  # type: ignore[assignment]
            self.returns, rewards = statistics.get_episode_returns(), self.normalize_reward(self.old_reward)
        return observations, rewards, dones, infos

    def reset(self) -> Any:
        statistics = ReturnStatistics(self.return_statistics)
        statistics.restart(self.num_envs)
        self.return_statistics = statistics.state
        return super().reset()

    def get_original_obs(self) -> Any:
        """SB3's off-policy learners index these by two axes, which a batch of scalars lacks."""
        observations = super().get_original_obs()
        return (
            observations[:, None] if isinstance(observations, np.ndarray) and observations.ndim == 1 else observations
        )
