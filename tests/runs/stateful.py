"""Users' wrappers, environments, networks and callbacks that keep state, each in its own way."""

import collections
import random
import threading

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from tests.runs.toys import Corridor


class Counter(gym.RewardWrapper):
    steps = 0  # a default on the class

    def __init__(self, env):
        super().__init__(env)
        self.visits, self.stream = collections.defaultdict(int), random.Random(0)

    def reward(self, reward):
        self.steps += 1
        self.visits[self.steps // 20] += 1
        return self.steps / 100 + self.visits[self.steps // 20] + self.stream.random()


class Curriculum(gym.Wrapper):
    def reset(self, **kwargs):
        self.unwrapped.force_mag *= 1.05
        return self.env.reset(**kwargs)


class Slippery(gym.ActionWrapper):
    def action(self, action):
        return self.action_space.sample() if self.np_random.random() < 0.3 else action


class Hoarder(gym.Wrapper):
    def get_state(self):
        return "x" * 2**24

    def set_state(self, state):
        pass


class Failing(Hoarder):
    def get_state(self):
        raise NotImplementedError


class Refusing(Hoarder):
    def get_state(self):
        return 0

    def set_state(self, state):
        raise KeyError("level")


class Locked(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()


class Drawn(Corridor):
    """Its ``get_state`` leaves out what the constructor drew, and Gymnasium's stream."""

    def __init__(self, draw="global"):
        super().__init__()
        self.bonus = np.random.random() if draw == "global" else np.random.default_rng().random()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.bonus + self.np_random.random(), *rest

    def get_state(self):
        return [self.steps, self.position]

    def set_state(self, state):
        self.steps, self.position = state


gym.register("runs/Drawn-v0", Drawn)


class Fading(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.scale = 1.0

    def forward(self, observations):
        self.scale *= 0.99
        return super().forward(observations) * self.scale


class Annealing(BaseCallback):
    def __init__(self):
        super().__init__()
        self.rate = 0.01

    def _on_step(self):
        self.rate *= 0.99
        self.model.learning_rate = self.rate
        self.model._setup_lr_schedule()
        return True


class SavedAnnealing(Annealing):
    def get_state(self):
        return self.rate

    def set_state(self, state):
        self.rate = state
