"""A counting task whose every transition can be checked, as a single environment and as a hand-written batch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import DummyVecEnv


class Counter(gym.Env):
    """Observes (steps taken, episode length) and pays the step's number. Odd lengths terminate, even ones truncate.

    Only the action ``steps % 2`` is legal.
    """

    observation_space = spaces.Box(0, 99, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, has_masks=False):
        self.length, self.has_masks = length, has_masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0, self.length]), self.get_info()

    def step(self, action):
        assert self.steps < self.length
        assert not self.has_masks or action == self.steps % 2
        self.steps += 1
        done, is_odd = self.steps == self.length, self.length % 2 == 1
        return np.float32([self.steps, self.length]), self.steps, done and is_odd, done and not is_odd, self.get_info()

    def get_info(self):
        mask = np.eye(2, dtype=bool)[self.steps % 2] & (self.steps < self.length or self.length % 2 == 0)
        return {"steps": self.steps} | ({"action_mask": mask} if self.has_masks else {})


class CounterBatch(VectorEnv):
    """Next-step autoreset with no partial reset. Environment ``i`` has episodes of ``3 + i * stagger`` steps."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs=3, stagger=1, has_masks=False):
        self.num_envs, self.has_masks, self.lengths = num_envs, has_masks, 3 + stagger * np.arange(num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observations = np.stack([0 * self.lengths, self.lengths], axis=1).astype(np.float32)  # reused

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observations[:, 0] = 0
        return self.observations, self.get_info()

    def step(self, actions):
        steps = self.observations[:, 0]
        is_resetting = steps == self.lengths
        assert not self.has_masks or ((actions == steps % 2) | is_resetting).all()
        steps[:] = np.where(is_resetting, 0, steps + 1)
        done, is_odd = steps == self.lengths, self.lengths % 2 == 1
        return self.observations, steps.copy(), done & is_odd, done & ~is_odd, self.get_info()

    def get_info(self):
        steps = self.observations[:, 0].astype(int)
        masks = np.eye(2, dtype=bool)[steps % 2] & ((steps < self.lengths) | (self.lengths % 2 == 0))[:, None]
        return {"steps": steps} | ({"action_mask": masks} if self.has_masks else {})

    def get_state(self):
        return {"steps": self.observations[:, 0].copy()}

    def set_state(self, state):
        self.observations[:, 0] = state["steps"]


def make_sync(mode=AutoresetMode.NEXT_STEP, num_envs=3, has_masks=False):
    return SyncVectorEnv([lambda i=i: Counter(3 + i, has_masks) for i in range(num_envs)], autoreset_mode=mode)


def make_three_sb3_envs():
    return DummyVecEnv([lambda i=i: Counter(3 + i) for i in range(3)])


gym.register("test/CounterBatch-v0", vector_entry_point=f"{__name__}:CounterBatch")
