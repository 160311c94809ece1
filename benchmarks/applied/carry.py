"""A goal-conditioned task with sparse rewards, and a scripted controller."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Carry(gym.Env):
    """A gripper attaches to an object within 0.15, and must bring it within 0.08 of the goal.

    The reward is 0 at the goal and -1 elsewhere. The observation and `compute_reward` follow the GoalEnv interface.
    """

    observation_space = spaces.Dict(
        observation=spaces.Box(-2.0, 2.0, (5,)),
        achieved_goal=spaces.Box(-1.0, 1.0, (2,)),
        desired_goal=spaces.Box(-1.0, 1.0, (2,)),
    )
    action_space = spaces.Box(-1.0, 1.0, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.gripper, self.object_position, self.goal = self.np_random.uniform(-0.7, 0.7, (3, 2))
        self.attached = False
        return self.get_observation(), {}

    def get_observation(self) -> dict[str, np.ndarray]:
        return {
            "observation": np.float32([*self.gripper, *(self.object_position - self.gripper), self.attached]),
            "achieved_goal": np.float32(self.object_position),
            "desired_goal": np.float32(self.goal),
        }

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.08).astype(np.float32)

    def step(self, action: Any) -> tuple:
        self.gripper = (self.gripper + 0.1 * np.asarray(action).clip(-1, 1)).clip(-1, 1)
        self.attached = self.attached or math.dist(self.gripper, self.object_position) < 0.15
        if self.attached:
            self.object_position = self.gripper
        is_success = math.dist(self.object_position, self.goal) <= 0.08
        return self.get_observation(), is_success - 1.0, False, False, {"is_success": is_success}


class CarryController:
    """Move to the object, and then to the goal."""

    def __init__(self, env: gym.Env) -> None:
        pass

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        state = observation["observation"]
        offset = observation["desired_goal"] - state[:2] if state[4] else state[2:4]
        return np.clip(10 * offset, -1, 1)
