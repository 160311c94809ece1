"""The preprocessing of Mnih et al. 2013 for Atari screens."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

SIDE, SHRUNK_HEIGHT = 84, 110
CROP_TOP = 18  # leaves out the score and keeps the playing area


class Frames2013(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Converts a screen to grayscale, downsamples it to 110 x 84 and crops it to ``(84, 84, 1)``."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        shrunk = Image.fromarray(observation).convert("L").resize((SIDE, SHRUNK_HEIGHT), Image.Resampling.BOX)
        return np.array(shrunk)[CROP_TOP : CROP_TOP + SIDE, :, None]
