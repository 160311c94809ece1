"""A batch of games in which any seat can be played. The environment, self-play and the window all stand on it."""

from typing import Any

import numpy as np

from sb3_lab_envs.agents import AgentStates
from sb3_lab_envs.labyrinth import rules
from sb3_lab_envs.labyrinth.layout import SIZES, get_homes, get_layout
from sb3_lab_envs.labyrinth.observations import Observation, observation_space, observe
from sb3_lab_envs.simulator import validate_integer


class Tables:
    """`games` holds one `rules.GAME` record per environment and `streams` its RNG state. `env_indices` are int64."""

    def __init__(self, count: int, size: Any = 7, players: Any = 2) -> None:
        self.size, self.players = validate_size(size), validate_integer("players", players, least=1)
        if self.players > rules.MOST_PLAYERS:
            raise ValueError(f"players must be 1 to {rules.MOST_PLAYERS}, not {players}.")
        self._layout, self.homes = get_layout(self.size), np.array(get_homes(self.size, self.players), np.int64)
        self._scratch = np.empty_like(self._layout.tiles)
        self.treasures = len(self._layout.treasures)
        self.space = observation_space(self.size, self.players, self.treasures, phased=False)
        self.streams = np.zeros(count, np.uint64)
        self.games = np.zeros(count, rules.GAME)
        self.games["size"], self.games["players"] = self.size, self.players
        self.games["treasure_count"] = self.treasures
        self.agent_states: dict[int, AgentStates] = {}  # by game index, where an agent has moved

    def deal(self, env_indices: np.ndarray) -> None:
        rules.start_games(self.games, env_indices, self.streams, self._layout, self.homes, self._scratch)
        for index in env_indices.tolist() if self.agent_states else ():
            self.agent_states.pop(index, None)

    def play(self, env_indices: np.ndarray, actions: np.ndarray, phased: bool = False) -> np.ndarray:
        """Play each mover's action (int64, inside the action space), and return whether it was legal."""
        legal = np.empty(len(env_indices), bool)
        (rules.play_phases if phased else rules.play_turns)(self.games, env_indices, actions, legal)
        return legal

    def observe(self, env_indices: np.ndarray, seats: np.ndarray | None = None, phased: bool = False) -> Observation:
        """What `seats` see, by default the movers, as a fresh batch."""
        parts: Any = observation_space(self.size, self.players, self.treasures, True) if phased else self.space
        batch = {key: np.empty((len(env_indices), *part.shape), part.dtype) for key, part in parts.items()}
        observe(
            self.games,
            env_indices,
            self.games["mover"][env_indices] if seats is None else seats,
            np.arange(len(env_indices)),
            batch,
        )
        return batch

    def scores(self) -> np.ndarray:
        """The sum of each seat's rewards so far, [n_envs, players]."""
        scores = np.empty((len(self.games), self.players))
        rules.write_scores(self.games, scores)
        return scores


def validate_size(size: Any) -> int:
    if validate_integer("size", size, least=SIZES[0]) not in SIZES:
        raise ValueError(f"size must be odd and from {SIZES[0]} to {SIZES[-1]}, not {size}.")
    return int(size)
