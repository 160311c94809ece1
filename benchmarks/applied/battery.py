"""Battery arbitrage on a synthetic price series, and a threshold rule."""

import functools
import itertools
import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.applied.clipping import clip_value


@functools.cache
def generate_prices() -> np.ndarray:
    """Return 80 weeks of synthetic hourly prices: a daily profile, AR(1) noise, spikes and an upward trend."""
    generator, hours = np.random.default_rng(0), np.arange(80 * 168 + 1)
    noise = np.array(list(itertools.accumulate(generator.normal(0, 5, len(hours)), lambda x, e: 0.9 * x + e)))
    spikes = generator.exponential(80, len(hours)) * (generator.random(len(hours)) < 0.01)
    profile = 15 * np.sin(2 * np.pi * (hours - 12) / 24) + 10 * np.sin(4 * np.pi * (hours - 4) / 24)
    return (50 + profile + noise + spikes) * (1 + 0.3 * hours / len(hours))


class Battery(gym.Env):
    """Arbitrage with a 4 MWh, 1 MW battery. An episode is one week of the price series, drawn from `split`.

    `options={"week": index}` selects a week of the split, for a backtest.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Box(-1.0, 1.0, (1,))
    splits: ClassVar = {"train": range(1, 53), "validation": range(53, 66), "test": range(66, 80)}

    def __init__(self, split: str = "train") -> None:
        self.weeks, self.prices = self.splits[split], generate_prices()
        self.daily_means = np.convolve(self.prices, np.ones(24) / 24)[: len(self.prices)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        week_index = options["week"] if options else self.np_random.integers(len(self.weeks))
        self.hour, self.charge = 168 * self.weeks[week_index], 0.0
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        phase = 2 * math.pi * self.hour / 24
        price, daily_mean = self.prices[self.hour], self.daily_means[self.hour]
        return np.float32([self.charge, price, daily_mean, math.sin(phase), math.cos(phase)])

    def step(self, action: Any) -> tuple:
        energy = clip_value(clip_value(float(action[0]), -1.0, 1.0), -self.charge, 4 - self.charge)
        reward = -self.prices[self.hour] * (energy / 0.95 if energy > 0 else energy * 0.95) - 2 * abs(energy)
        self.charge, self.hour = self.charge + energy, self.hour + 1
        return self.get_observation(), float(reward), False, False, {}

    def compute_optimum(self, week_index: int) -> float:
        """Return the perfect-foresight profit of one week, by dynamic programming over integer charge levels."""
        values, start = np.zeros(5), 168 * self.weeks[week_index]
        for price in self.prices[start : start + 168][::-1]:
            charging = np.append(values[1:] - price / 0.95 - 2, -np.inf)
            discharging = np.insert(values[:-1] + price * 0.95 - 2, 0, -np.inf)
            values = np.maximum.reduce([values, charging, discharging])
        return values[0]


class BatteryController:
    """Charge at 20% below the trailing daily mean price, and discharge at 20% above it."""

    def __init__(self, env: gym.Env) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        ratio = observation[1] / observation[2]
        return np.float32([1 if ratio < 0.8 else -1 if ratio > 1.2 else 0])
