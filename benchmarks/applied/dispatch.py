"""Job dispatch with masked `MultiDiscrete` actions, and a greedy controller."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dispatch(gym.Env):
    """Ten machines each idle (0) or process one of four job types. A change of type costs a set-up.

    `action_masks()` has one part per machine: a machine that is down or not qualified for a type cannot process it.
    """

    observation_space = spaces.Box(0.0, 40.0, (4 + 10 + 40,))
    action_space = spaces.MultiDiscrete([5] * 10)
    job_values = np.array([1.0, 1.5, 2.0, 2.5])
    operating_costs = np.random.default_rng(0).uniform(0.2, 1.2, (10, 4))
    qualified = np.random.default_rng(1).random((10, 4)) < 0.75

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.queues, self.setups = self.np_random.integers(0, 6, 4), self.np_random.integers(0, 4, 10)
        self.available = np.ones(10, bool)
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        return np.concatenate([self.queues, self.available, np.eye(4)[self.setups].ravel()], dtype=np.float32)

    def action_masks(self) -> np.ndarray:
        mask = np.ones((10, 5), bool)
        mask[:, 1:] = self.qualified & self.available[:, None] & (self.queues > 0)
        return mask.ravel()

    def step(self, action: Any) -> tuple:
        reward = 0.0
        for machine, option in enumerate(np.asarray(action).tolist()):
            if option == 0:
                continue
            job_type = option - 1
            if not (self.available[machine] and self.qualified[machine, job_type]):
                raise ValueError(f"option {option} is masked for machine {machine}")
            reward -= self.operating_costs[machine, job_type] + 0.5 * (self.setups[machine] != job_type)
            self.setups[machine] = job_type
            if self.queues[job_type]:
                self.queues[job_type] -= 1
                reward += self.job_values[job_type]
        reward -= 0.1 * self.queues.sum()
        self.queues = np.minimum(self.queues + self.np_random.poisson(1.5, 4), 40)
        self.available = self.np_random.random(10) < np.where(self.available, 0.95, 0.3)
        return self.get_observation(), float(reward), False, False, {}


class DispatchController:
    """Greedy assignment in order of increasing operating and set-up cost."""

    def __init__(self, env: gym.Env) -> None:
        self.shop = env.unwrapped

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        shop, action = self.shop, np.zeros(10, np.int64)
        costs = shop.operating_costs + 0.5 * (shop.setups[:, None] != np.arange(4))
        legal, queues = shop.action_masks().reshape(10, 5)[:, 1:], shop.queues.copy()
        for index in np.argsort(costs, axis=None):
            machine, job_type = divmod(int(index), 4)
            if legal[machine, job_type] and not action[machine] and queues[job_type] and costs[machine, job_type] < 1:
                action[machine] = job_type + 1
                queues[job_type] -= 1
        return action
