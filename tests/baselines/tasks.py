"""Small tasks whose answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Treadmill(gym.Env):
    """Pays ``reward`` for ever, whatever is observed or done."""

    def __init__(self, observation_space=None, action_space=None, reward=1.0):
        self.observation_space = observation_space or spaces.Discrete(1)
        self.action_space, self.reward = action_space or spaces.Discrete(1), reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), self.reward, False, False, {}


class Corridor(gym.Env):
    """Four cells; action 1 goes right, and leaving pays 1. In each cell one of actions 0 and 2 raises."""

    action_space = spaces.Discrete(3)

    def __init__(self, convention):
        self.convention, cells = convention, spaces.Discrete(5)
        keyed = spaces.Dict(cell=cells, action_mask=spaces.MultiBinary(3))
        self.observation_space = keyed if convention == "observation" else cells
        if convention == "method":
            self.action_masks = self._mask

    def get_state(self):
        return self.cell

    def set_state(self, cell):
        self.cell = cell

    def _mask(self):
        return np.array([self.cell % 2, 1, 1 - self.cell % 2], np.int8)

    def _seen(self):
        observation = (
            {"cell": self.cell, "action_mask": self._mask()} if self.convention == "observation" else self.cell
        )
        return observation, {"action_mask": self._mask()} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self._seen()

    def step(self, action):
        assert self._mask()[action], "illegal action"
        self.cell += int(action == 1)
        observation, info = self._seen()
        return observation, float(self.cell == 4), self.cell == 4, False, info
