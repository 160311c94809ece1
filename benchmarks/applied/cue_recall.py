"""A task that requires memory, and its optimal policy."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class CueRecall(gym.Env):
    """The first observation holds a binary cue. The action after `delay_steps` steps earns 1 if it equals the cue."""

    observation_space = spaces.Box(-1.0, 1.0, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay_steps: int = 10) -> None:
        self.delay_steps = delay_steps

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action: Any) -> tuple:
        terminated = self.step_count == self.delay_steps
        self.step_count += 1
        observation = np.float32([0, self.step_count == self.delay_steps])
        return observation, float(terminated and action == self.cue), terminated, False, {}


class CueController:
    """Optimal policy: store the cue."""

    def __init__(self, env: gym.Env) -> None:
        self.cue = 0

    def __call__(self, observation: np.ndarray) -> int:
        if observation[0]:
            self.cue = int(observation[0] > 0)
        return self.cue
