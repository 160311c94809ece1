"""The task of a stored run whose images were normalised."""

import gymnasium as gym
import numpy as np


class SmallImages(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(9, size=(4, 4, 3), dtype=np.uint8), float(action), False, False, {}

    def get_state(self):
        return self.np_random

    def set_state(self, state):
        self.np_random = state


gym.register("storage/SmallImages-v0", SmallImages, max_episode_steps=10)
