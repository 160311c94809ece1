"""An environment in which a test can hold a real trial half-way. `GATE` names the file that holds it."""

import os
import time
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.toy_text import FrozenLakeEnv


class GatedLake(FrozenLakeEnv):
    steps_in_this_process = 0

    def step(self, action):
        GatedLake.steps_in_this_process += 1
        if "GATE" in os.environ and GatedLake.steps_in_this_process == int(os.environ["GATE_STEP"]):
            Path(os.environ["GATE"], str(os.getpid())).touch()
            time.sleep(600)
        return super().step(action)


gym.register("GatedLake-v0", GatedLake, max_episode_steps=5)
