"""A cooperative PettingZoo task, and a scripted assignment."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Coverage(ParallelEnv):
    """Three agents cover three landmarks on a line, with one shared reward."""

    metadata: ClassVar = {"name": "coverage_v0"}
    possible_agents: ClassVar = ["agent_0", "agent_1", "agent_2"]
    render_mode = None
    agent_observation_space = spaces.Box(-2.0, 2.0, (6,))
    agent_action_space = spaces.Discrete(3)

    def __init__(self) -> None:
        self.generator = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return self.agent_observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self.agent_action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents, self.step_count = list(self.possible_agents), 0
        self.positions, self.landmarks = self.generator.uniform(-1, 1, 3), np.sort(self.generator.uniform(-1, 1, 3))
        return self.get_observations(), {agent: {} for agent in self.agents}

    def get_observations(self) -> dict[str, np.ndarray]:
        positions, landmarks = self.positions.tolist(), self.landmarks.tolist()
        observations = {}
        for index, (agent, position) in enumerate(zip(self.possible_agents, positions, strict=True)):
            other_positions = sorted(positions[:index] + positions[index + 1 :])
            observations[agent] = np.float32([position, *(x - position for x in other_positions + landmarks)])
        return observations

    def step(self, actions: Any) -> tuple:
        agents = self.agents
        self.positions = (self.positions + [0.1 * (actions[agent] - 1) for agent in agents]).clip(-1, 1)
        reward = -float(np.abs(self.positions[:, None] - self.landmarks).min(axis=0).sum())
        self.step_count += 1
        truncated = self.step_count == 25
        if truncated:
            self.agents = []
        rewards, terminations, truncations = (dict.fromkeys(agents, value) for value in (reward, False, truncated))
        return self.get_observations(), rewards, terminations, truncations, {agent: {} for agent in agents}


class CentralizedCoverage(gym.Env):
    """`Coverage` as one Gymnasium agent with the joint action and all agents' observations."""

    observation_space = spaces.Box(-2.0, 2.0, (18,))
    action_space = spaces.MultiDiscrete([3, 3, 3])

    def __init__(self) -> None:
        self.parallel_env = Coverage()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return np.concatenate(list(self.parallel_env.reset(seed=seed)[0].values())), {}

    def step(self, action: Any) -> tuple:
        actions = dict(zip(Coverage.possible_agents, action, strict=True))
        observations, rewards, _, truncations, _ = self.parallel_env.step(actions)
        return np.concatenate(list(observations.values())), rewards["agent_0"], False, truncations["agent_0"], {}


class CoverageController:
    """Each agent moves to the landmark whose rank equals its own rank by position.

    The observation is one agent's in `Coverage`, or all three agents' in `CentralizedCoverage`.
    """

    def __init__(self, env: gym.Env) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        offsets = np.array([row[3 + int((row[1:3] < 0).sum())] for row in observation.reshape(-1, 6)])
        return (1 + np.sign(offsets).astype(np.int64) * (np.abs(offsets) > 0.05)).squeeze()
