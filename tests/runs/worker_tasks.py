"""Environments for the tests of workers. They report through files, since they run in other processes."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

REWARD_OFFSET = 0.0
SHARED_LOG = []


class Walk(gym.Env):
    """Draws from the global generators, and has masks, a cost and a nested observation.

    It exits its process in ``fatal_call``: always, or only if it can create the directory ``fuse``.
    """

    observation_space = gym.spaces.Dict({"state": gym.spaces.Dict({"position": gym.spaces.Box(-99, 99, (1,))})})
    action_space = gym.spaces.Discrete(3)

    def __init__(self, log_path=None, sleep_seconds=0.0, fatal_call=None, fuse=None, resource=None):
        self.log_path, self.sleep_seconds, self.fatal_call, self.fuse = log_path, sleep_seconds, fatal_call, fuse
        self.position, self.time = 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-1, 1), 0
        self.exit_if_fatal("reset")
        return self.observe(), {}

    def step(self, action):
        assert self.action_masks()[action]
        self.exit_if_fatal(f"step {self.time}")
        if self.log_path:
            with Path(f"{self.log_path}.{os.getpid()}").open("a") as file:  # on Windows appending is not atomic
                file.write(f"{os.getpid()}\n")
        if self.sleep_seconds:  # even sleep(0) takes milliseconds on a busy machine
            time.sleep(self.sleep_seconds)
        self.position += action - 1 + np.random.normal(0, 0.1) + random.uniform(-0.1, 0.1)
        self.time += 1
        info = {"cost": 1.0, "is_success": abs(self.position) < 1}
        return self.observe(), REWARD_OFFSET - abs(self.position), abs(self.position) > 3, self.time == 8, info

    def action_masks(self):
        return np.arange(3) != self.time % 3

    def observe(self):
        return {"state": {"position": np.float32([self.position])}}

    def exit_if_fatal(self, call):
        if call == self.fatal_call:
            try:
                if self.fuse:
                    Path(self.fuse).mkdir()  # on Windows two processes can both delete a file
            except FileExistsError:
                return
            os._exit(1)

    def get_state(self):
        return {"position": float(self.position), "time": self.time}

    def set_state(self, state):
        self.position, self.time = state["position"], state["time"]


class BusyWalk(Walk):
    def step(self, action):
        end_time = time.process_time() + 0.003
        while time.process_time() < end_time:
            pass
        return super().step(action)


class LoggingWalk(Walk):
    def step(self, action):
        SHARED_LOG.append(self.time)
        return super().step(action)


class WalkController:
    def __init__(self, env):
        self.walk = env.unwrapped

    def __call__(self, observation):
        return int(np.flatnonzero(self.walk.action_masks())[0 if self.walk.position > 0 else -1])
