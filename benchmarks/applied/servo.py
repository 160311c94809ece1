"""A servo with optional hidden velocity and action delay, and its PD controller."""

import math
from collections import deque
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from benchmarks.applied.clipping import clip_value


class Servo(gym.Env):
    """Move a mass to position 0. `hide_velocity` omits the velocity; forces apply after `delay_steps` steps."""

    action_space = spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, hide_velocity: bool = False, delay_steps: int = 0) -> None:
        self.hide_velocity, self.delay_steps = hide_velocity, delay_steps
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 if hide_velocity else 2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform([-2, -1], [2, 1]).tolist()
        self.pending_forces = deque([0.0] * self.delay_steps)
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        return np.float32([self.position] if self.hide_velocity else [self.position, self.velocity])

    def step(self, action: Any) -> tuple:
        self.pending_forces.append(clip_value(float(action[0]), -1.0, 1.0))
        self.velocity += 0.2 * self.pending_forces.popleft()
        self.position += 0.2 * self.velocity
        if abs(self.position) > 5:
            self.position, self.velocity = math.copysign(5, self.position), 0.0
        return self.get_observation(), -abs(self.position), False, False, {}


class ServoController:
    """PD controller. It estimates a hidden velocity by finite difference and predicts over the action delay."""

    def __init__(self, env: gym.Env) -> None:
        self.previous_position = None
        self.pending_forces = deque([0.0] * env.unwrapped.delay_steps, maxlen=env.unwrapped.delay_steps)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        position = float(observation[0])
        if len(observation) == 2:
            velocity = float(observation[1])
        else:
            velocity = 0.0 if self.previous_position is None else (position - self.previous_position) / 0.2
        self.previous_position = position
        for force in self.pending_forces:
            velocity += 0.2 * force
            position += 0.2 * velocity
        force = clip_value(-4 * position - 4 * velocity, -1, 1)
        self.pending_forces.append(force)
        return np.float32([force])


class ServoVector(VectorEnv):
    """`Servo` with full observations, batched in NumPy with next-step autoreset."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space = spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, num_envs: int = 64, max_episode_steps: int = 100) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.uniform([-2, -1], [2, 1], (self.num_envs, 2)), 0
        return self.state.astype(np.float32), {}

    def step(self, actions: Any) -> tuple:
        terminated = np.zeros(self.num_envs, bool)
        if self.step_count == self.max_episode_steps:
            return self.reset()[0], np.zeros(self.num_envs), terminated, terminated.copy(), {}
        self.state[:, 1] += 0.2 * np.clip(actions[:, 0], -1, 1)
        self.state[:, 0] += 0.2 * self.state[:, 1]
        self.state[np.abs(self.state[:, 0]) > 5, 1] = 0
        self.state[:, 0] = np.clip(self.state[:, 0], -5, 5)
        self.step_count += 1
        truncated = np.full(self.num_envs, self.step_count == self.max_episode_steps)
        return self.state.astype(np.float32), -np.abs(self.state[:, 0]), terminated, truncated, {}
