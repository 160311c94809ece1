"""A heating plant with hybrid actions, and a model-based controller."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.applied.clipping import clip_value


class HeatingPlant(gym.Env):
    """Hold a room at 21 °C for 96 steps with a mode (off, heat pump, boiler) and a continuous power."""

    observation_space = spaces.Box(np.float32([-30, -30, 0, 0, 0, 0]), np.float32([80, 40, 2, 1, 1, 1]))
    action_space = spaces.Dict(mode=spaces.Discrete(3), power=spaces.Box(0.0, 1.0, (1,)))
    capacities = (0.0, 1.5, 3.0)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.inside, self.mean_outside = self.np_random.uniform([18, -5], [23, 18]).tolist()
        self.mode = self.step_count = 0
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        phase = 2 * math.pi * self.step_count / 96
        self.outside, self.price = self.mean_outside - 5 * math.cos(phase), 1 + 0.6 * math.sin(2 * phase)
        return np.float32([self.inside, self.outside, self.price, self.mode == 0, self.mode == 1, self.mode == 2])

    def get_cost(self, mode: int, power: float) -> tuple[float, float]:
        """Return the delivered heat and the step's cost, for `mode` and `power` in the current state."""
        heat = self.capacities[mode] * power
        unit_cost = 0.4 if mode == 2 else self.price / max(1.0, 2.5 + 0.1 * self.outside)
        error = abs(self.inside + heat + 0.08 * (self.outside - self.inside) - 21)
        return heat, heat * unit_cost + 0.05 * (mode > 0) + 0.1 * (mode != self.mode) + error

    def step(self, action: Any) -> tuple:
        mode = int(np.asarray(action["mode"]).item())
        heat, cost = self.get_cost(mode, clip_value(float(action["power"][0]), 0.0, 1.0))
        self.inside += heat + 0.08 * (self.outside - self.inside)
        self.mode, self.step_count = mode, self.step_count + 1
        return self.get_observation(), -cost, False, False, {}


class HeatingController:
    """One-step optimal mode and power, computed with the plant's model."""

    def __init__(self, env: gym.Env) -> None:
        self.plant = env.unwrapped

    def __call__(self, observation: np.ndarray) -> dict[str, Any]:
        demand = 21 - self.plant.inside - 0.08 * (self.plant.outside - self.plant.inside)
        candidates = [(0, 0.0), *((mode, clip_value(demand / self.plant.capacities[mode], 0, 1)) for mode in (1, 2))]
        mode, power = min(candidates, key=lambda candidate: self.plant.get_cost(*candidate)[1])
        return {"mode": mode, "power": np.float32([power])}
