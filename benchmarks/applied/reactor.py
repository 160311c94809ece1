"""A chemical reactor, its PI controller and that controller's log."""

import csv
import math
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.applied.clipping import clip_value


class Reactor(gym.Env):
    """Exothermic stirred-tank reactor. The coolant temperature holds an open-loop unstable set-point.

    `step_seconds` is the sleep per step that represents an expensive solver. `info["cost"]` is 1 on each step above
    `temperature_limit`, and `info["episode_cost"]` is its sum. With `maximize_yield`, the reward is the conversion,
    which rises with the temperature, and `cost_weight` is the penalty per unit of cost.
    """

    observation_space = spaces.Box(np.float32([0, 250, 300, 330]), np.float32([1.5, 600, 400, 370]))
    action_space = spaces.Box(250.0, 350.0, (1,))
    temperature_limit = 355.0

    def __init__(self, step_seconds: float = 0.0, maximize_yield: bool = False, cost_weight: float = 0.0) -> None:
        self.step_seconds, self.maximize_yield, self.cost_weight = step_seconds, maximize_yield, cost_weight

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.concentration, self.temperature = self.np_random.uniform([0.8, 320], [0.9, 328]).tolist()
        self.feed_temperature, self.step_count, self.episode_cost = 350.0, 0, 0.0
        self.sample_setpoint()
        return self.get_observation(), {}

    def sample_setpoint(self) -> None:
        self.setpoint = self.temperature_limit - 1 if self.maximize_yield else self.np_random.uniform(330, 350)

    def get_observation(self) -> np.ndarray:
        return np.float32([self.concentration, self.temperature, self.feed_temperature, self.setpoint])

    def step(self, action: Any) -> tuple:
        if self.step_seconds:
            time.sleep(self.step_seconds)
        coolant = clip_value(float(action[0]), 250.0, 350.0)
        concentration, temperature = self.concentration, self.temperature
        for _ in range(5):
            rate = 7.2e10 * math.exp(-8750 / temperature)
            concentration = (concentration + 0.01) / (1.01 + 0.01 * rate)
            heat = self.feed_temperature - temperature + 209.2 * rate * concentration + 2.092 * (coolant - temperature)
            temperature += 0.01 * heat
        self.concentration, self.temperature = concentration, temperature
        cost = float(temperature > self.temperature_limit)
        self.episode_cost += cost
        if self.maximize_yield:
            reward = 1 - concentration - self.cost_weight * cost
        else:
            reward = -min(abs(temperature - self.setpoint), 20.0) / 10
        self.feed_temperature += 0.05 * (350 - self.feed_temperature) + self.np_random.normal()
        self.step_count += 1
        if self.step_count % 50 == 0:
            self.sample_setpoint()
        return self.get_observation(), reward, False, False, {"cost": cost, "episode_cost": self.episode_cost}


class ReactorController:
    """PI controller with conditional integration. The default gains are the best of a grid search."""

    def __init__(self, env: gym.Env, proportional_gain: float = 14.0, integral_gain: float = 4.0) -> None:
        self.proportional_gain, self.integral_gain, self.integral = proportional_gain, integral_gain, 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        error = float(observation[3] - observation[1])
        coolant = 300 + self.proportional_gain * error + self.integral_gain * self.integral
        if 250 < coolant < 350:
            self.integral += error
        return np.float32([clip_value(coolant, 250, 350)])


def write_reactor_log(path: str | Path, episode_count: int = 50, noise_std: float = 3.0) -> None:
    """Write a CSV of transitions from the PI controller, with Gaussian action noise of `noise_std` kelvin."""
    env, generator = gym.make("user/Reactor-v0"), np.random.default_rng(0)
    columns = ["concentration", "temperature", "feed_temperature", "setpoint"]
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*columns, "coolant", "reward", *(f"next_{name}" for name in columns), "truncated"])
        for seed in range(episode_count):
            observation, _ = env.reset(seed=seed)
            controller, truncated = ReactorController(env), False
            while not truncated:
                action = np.clip(controller(observation) + generator.normal(0, noise_std), 250, 350)
                next_observation, reward, _, truncated, _ = env.step(action)
                writer.writerow([*observation, *action, reward, *next_observation, int(truncated)])
                observation = next_observation
