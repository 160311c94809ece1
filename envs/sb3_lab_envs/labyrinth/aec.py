"""Labyrinth for PettingZoo. Importing this registers ``sb3_lab/labyrinth-v0`` there."""

from typing import Any, ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils.wrappers import OrderEnforcingWrapper

from sb3_lab_envs.labyrinth.observations import Observation, action_space
from sb3_lab_envs.labyrinth.table import Table
from sb3_lab_envs.labyrinth.text import describe
from sb3_lab_envs.simulator import validate_integer
from sb3_lab_envs.streams import make_stream


class LabyrinthAEC(pettingzoo.AECEnv):
    """Every seat has the observations, flat actions and rewards of ``Labyrinth-v0``. Only the mover's mask is set.

    :param max_turns: The game is truncated when each seat has had so many.
    """

    metadata: ClassVar[dict[str, Any]] = {
        "name": "labyrinth_v0",
        "render_modes": ["ansi", "rgb_array"],
        "render_fps": 2,
        "is_parallelizable": False,
    }

    def __init__(self, size: int = 7, players: int = 2, max_turns: int = 200, render_mode: str | None = None) -> None:
        super().__init__()
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be ansi or rgb_array, not {render_mode!r}.")
        self.table, self.render_mode = Table(size, players), render_mode
        self.max_turns = validate_integer("max_turns", max_turns, least=1)
        self.possible_agents = [f"player_{seat}" for seat in range(self.table.tables.players)]
        self.observation_spaces = dict.fromkeys(self.possible_agents, self.table.tables.space)
        self.action_spaces = {name: action_space(self.table.size, "flat") for name in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is not None:
            self.table.tables.streams[0] = make_stream(seed)
        self.table.deal()
        self.agents, self.agent_selection, self._turns = list(self.possible_agents), self.possible_agents[0], 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos: dict[str, dict[str, Any]] = {name: {} for name in self.agents}

    def observe(self, agent: str) -> Observation:
        seat = self.possible_agents.index(agent)
        observation = {key: part[0] for key, part in self.table.tables.observe(np.array([0]), np.array([seat])).items()}
        observation["action_mask"] *= seat == self.table.mover
        return observation

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        before = self.table.tables.scores()[0]
        is_legal = self.table.play(int(action))
        self.rewards = dict(zip(self.agents, (self.table.tables.scores()[0] - before).tolist(), strict=True))
        self.rewards[mover] -= not is_legal
        self._turns += 1
        is_won = self.table.winner is not None
        self.terminations = dict.fromkeys(self.agents, is_won)
        self.truncations = dict.fromkeys(self.agents, not is_won and self._turns >= self.max_turns * len(self.agents))
        self.agent_selection = self.agents[self._turns % len(self.agents)]
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()

    def render(self) -> Any:
        """As the mover sees it."""
        scene = self.table.scene(self.table.mover)
        if self.render_mode == "rgb_array":
            from sb3_lab_envs.labyrinth.render import picture

            return picture(scene)
        return describe(scene) if self.render_mode else None

    def close(self) -> None:
        pass


def env(size: int = 7, players: int = 2, max_turns: int = 200, render_mode: str | None = None) -> pettingzoo.AECEnv:
    return OrderEnforcingWrapper(LabyrinthAEC(size, players, max_turns, render_mode))


pettingzoo.register("aec", "sb3_lab/labyrinth-v0", env)
