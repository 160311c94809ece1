"""Tiny environments and callbacks that misbehave on cue. Commands get them with ``--gym-packages``."""

import signal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback


class Corridor(gym.Env):
    """Ten steps, with reward 1 for action 1. Its state is its own, so it cannot be saved."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, fault=None, fault_at=150, length=10, continuous=False, render_mode=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.fault, self.fault_at, self.length, self.render_mode = fault, fault_at, length, render_mode
        self.steps = self.position = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.position += 1
        fault = self.fault if self.steps >= self.fault_at else None
        observation = np.array([np.nan if fault == "observation" else self.position / 10], np.float32)
        reward = {"reward": np.inf, "loss": 1e30}.get(fault, float(np.sum(action)))
        if self.fault == "peak":  # whatever the agent does
            reward = -abs(self.steps - self.fault_at)
        return observation, reward, self.position == self.length, False, {}

    def render(self):
        picture = np.zeros((21, 33, 3), np.uint8)  # odd sides, which video encoders dislike
        picture[:, : 3 * self.position] = 255
        return picture


class Masked(Corridor):
    def action_masks(self):
        fault = self.fault if self.steps >= self.fault_at else None
        return np.array({"shape": [True] * 3, "empty": [False] * 2}.get(fault, [True] * 2))


class Blind(Corridor):
    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self):
        super().__init__()


for toy in (Corridor, Masked, Blind):
    gym.register(f"runs/{toy.__name__}-v0", entry_point=toy)


class OwnBuffer(ReplayBuffer):
    pass


class Crash(BaseException):
    """Ends a run with no chance to checkpoint, as ``kill -9`` does."""


class Mishap(BaseCallback):
    """Sends ``planned = (step, signal or None for a crash)`` once."""

    planned = None

    def _on_step(self):
        if Mishap.planned and self.num_timesteps >= Mishap.planned[0]:
            (_, number), Mishap.planned = Mishap.planned, None
            if number is None:
                raise Crash
            signal.raise_signal(number)
        return True
