"""Small parallel games. Each one raises on an action that its seat may not take."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Shifts(ParallelEnv):
    """Four steps. Seat 1 terminates after two, and seat 2 appears after three. Seat ``s`` earns ``s + 1`` a step."""

    metadata, possible_agents = {"name": "shifts", "render_modes": ["rgb_array"]}, [0, 1, 2]

    def __init__(self, render_mode=None):
        self.render_mode, self.buffer = render_mode, np.zeros((3, 3), np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 4, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.rng = [0, 1], 0, np.random.default_rng(seed)
        return self.observe(self.agents)

    def observe(self, agents):
        self.buffer[:] = [[agent, self.time, self.rng.random()] for agent in range(3)]
        infos = {agent: {"action_mask": np.arange(3) != (agent + self.time) % 3} for agent in agents}
        return {agent: self.buffer[agent] for agent in agents}, infos

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action != (agent + self.time) % 3 for agent, action in actions.items())
        self.time += 1
        self.agents = {1: [0, 1], 2: [0], 3: [0, 2], 4: []}[self.time]
        agents = sorted({*actions, *self.agents})
        observations, infos = self.observe(agents)
        rewards = {agent: (agent + 1.0) * (agent in actions) for agent in agents}
        terminations = {agent: agent == 1 and self.time == 2 for agent in agents}
        return observations, rewards, terminations, dict.fromkeys(agents, self.time == 4), infos

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((8, 8, 3), 60 * self.time, np.uint8)


class ShiftsController:
    def __init__(self, env, agent):
        self.env, self.agent = env, agent

    def __call__(self, observation):
        assert observation[0] == self.agent
        return (self.agent + self.env.time + 1) % 3


class AntiCoordination(ParallelEnv):
    """One step with equal observations. Both seats earn 1 if their actions differ; in a duel one wins by that."""

    metadata, possible_agents, render_mode = {"name": "anti_coordination"}, ["left", "right"], None

    def __init__(self, is_duel=False, observation_spaces=None, action_spaces=None):
        self.is_duel = is_duel
        self.observation_spaces = dict(
            zip(self.possible_agents, observation_spaces or [spaces.Box(0, 1)] * 2, strict=True)
        )
        self.action_spaces = dict(zip(self.possible_agents, action_spaces or [spaces.Discrete(2)] * 2, strict=True))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        for space in self.observation_spaces.values():
            space.seed(seed)
        self.observations = {agent: space.sample() for agent, space in self.observation_spaces.items()}
        if self.observation_spaces["left"] == self.observation_spaces["right"]:
            self.observations["right"] = self.observations["left"]
        return self.observations, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(action in self.action_spaces[agent] for agent, action in actions.items())
        self.last_actions, self.agents = actions, []
        reward = float(not np.array_equal(actions["left"], actions["right"]))
        rewards = {"left": reward, "right": -reward if self.is_duel else reward}
        flags = dict.fromkeys(actions, True), dict.fromkeys(actions, False)
        return self.observations, rewards, *flags, {agent: {} for agent in actions}


def make_aec_game(is_duel=False):
    return parallel_to_aec(AntiCoordination(is_duel))
