"""Labyrinth as a task for one agent."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab_envs.labyrinth.cells import kernel
from sb3_lab_envs.labyrinth.observations import action_space, observation_space, observe
from sb3_lab_envs.labyrinth.opponents import as_player
from sb3_lab_envs.labyrinth.positions import set_position
from sb3_lab_envs.labyrinth.rules import NOBODY, score
from sb3_lab_envs.labyrinth.scene import make_scene
from sb3_lab_envs.labyrinth.tables import Tables
from sb3_lab_envs.labyrinth.text import describe
from sb3_lab_envs.simulator import RUNNING, TERMINATED, TRUNCATED, Simulator, validate_integer
from sb3_lab_envs.streams import random_below

ACTION_MODES = ("flat", "factored", "phased")
LEDGER = np.dtype([("seat", np.int64), ("score", np.float64)])  # the agent's seat, and its score before this step


class LabyrinthSimulator(Simulator):
    """Shift the maze, then walk; the first to find all their cards and get home wins.

    A step is the agent's turn and then every opponent's. In phased mode the turn takes two steps.

    - Action: `(rotation * insertions + insertion) * size * size + destination`, that triple, or its two halves.
    - Reward: +1 a target, -1 / (players - 1) for each that an opponent reaches, +1 for winning and -1 for losing.
      An illegal action loses the turn and costs 1.
    - The episode is truncated after `max_turns` of the agent's turns.
    """

    title = "Labyrinth"
    render_fps = 2
    render_modes = ("human", "rgb_array", "ansi")

    def __init__(
        self,
        n_envs: int,
        size: int = 7,
        players: int = 2,
        opponent: Any = "greedy",
        action_mode: str = "flat",
        max_turns: int = 200,
    ) -> None:
        if action_mode not in ACTION_MODES:
            raise ValueError(f"action_mode must be one of {', '.join(ACTION_MODES)}, not {action_mode!r}.")
        self.tables = tables = Tables(validate_integer("The number of environments", n_envs, least=1), size, players)
        self.opponent, self.action_mode = as_player(opponent), action_mode
        self.opponent.check_fits(tables.size, tables.players)
        self.max_turns = validate_integer("max_turns", max_turns, least=1)
        space = observation_space(tables.size, tables.players, tables.treasures, action_mode == "phased")
        super().__init__(n_envs, space, action_space(tables.size, action_mode))
        self.games, self.streams, self.ledger = tables.games, tables.streams, np.zeros(self.lanes, LEDGER)
        self.info = {key: np.zeros(self.lanes, bool) for key in ("found", "illegal_action")}
        self.final_info = {key: np.zeros(self.lanes, np.int64) for key in ("turns", "targets_found", "illegal_actions")}
        self.final_info["is_success"] = np.zeros(self.lanes, bool)

    def start(self, env_indices: np.ndarray, options: dict[str, Any] | None = None) -> None:
        if unknown := [key for key in options or () if key != "position"]:
            raise ValueError(f"Labyrinth has no reset option {unknown[0]!r}. Its one option is 'position'.")
        if options:
            set_position(self.tables, env_indices, options["position"])
        else:
            self.tables.deal(env_indices)
        _take_seats(self.games, env_indices, self.ledger, self.streams, not options)
        self._let_opponents_play(env_indices)
        _open_ledgers(self.games, env_indices, self.ledger)
        for column in (*self.info.values(), *self.final_info.values()):
            column[env_indices] = 0
        self._observe(env_indices)

    def advance(self, actions: np.ndarray) -> None:
        env_indices = (self.endings == RUNNING).nonzero()[0]
        legal = self.tables.play(env_indices, self._flatten_actions(actions[env_indices]), self.action_mode == "phased")
        self._let_opponents_play(env_indices)
        self.rewards.fill(0.0)
        _settle(
            self.games, env_indices, legal, self.ledger, self.rewards, *self.info.values(), *self.final_info.values()
        )
        _end_games(self.games, env_indices, self.final_info["turns"], self.max_turns, self.endings)
        self._observe(env_indices)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"agent_states": copy.deepcopy(self.tables.agent_states)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.tables.agent_states = copy.deepcopy(state.get("agent_states", {}))

    def picture(self, env_index: int) -> np.ndarray:
        from sb3_lab_envs.labyrinth.render import picture

        return picture(make_scene(self.games[env_index], self.ledger["seat"][env_index]))

    def text(self, env_index: int) -> str:
        return describe(make_scene(self.games[env_index], self.ledger["seat"][env_index]))

    def _flatten_actions(self, actions: np.ndarray) -> np.ndarray:
        if isinstance(self.action_space, spaces.MultiDiscrete):
            return np.ravel_multi_index(tuple(actions.T), tuple(self.action_space.nvec))
        return actions

    def _let_opponents_play(self, env_indices: np.ndarray) -> None:
        for _ in range(self.tables.players - 1):
            waiting = np.empty_like(env_indices)
            waiting = waiting[: _find_waiting(self.games, env_indices, self.ledger, waiting)]
            if len(waiting):
                self.tables.play(waiting, self.opponent.moves(self.tables, waiting))

    def _observe(self, env_indices: np.ndarray) -> None:
        observe(self.games, env_indices, self.ledger["seat"][env_indices], env_indices, self.observations)


@kernel
def _take_seats(
    games: np.ndarray, env_indices: np.ndarray, ledger: np.ndarray, streams: np.ndarray, draw: bool
) -> None:
    for env_index in env_indices:
        ledger[env_index].seat = random_below(streams, env_index, games[env_index].players) if draw else 0


@kernel
def _open_ledgers(games: np.ndarray, env_indices: np.ndarray, ledger: np.ndarray) -> None:
    """What opponents found before the agent's first turn is not held against it."""
    for env_index in env_indices:
        ledger[env_index].score = score(games[env_index], ledger[env_index].seat)


@kernel
def _find_waiting(games: np.ndarray, env_indices: np.ndarray, ledger: np.ndarray, waiting: np.ndarray) -> int:
    total = 0
    for env_index in env_indices:
        waiting[total] = env_index
        total += games[env_index].winner == NOBODY and games[env_index].mover != ledger[env_index].seat
    return total


@kernel
def _settle(
    games: np.ndarray,
    env_indices: np.ndarray,
    legal: np.ndarray,
    ledger: np.ndarray,
    rewards: np.ndarray,
    found: np.ndarray,
    illegal_action: np.ndarray,
    turns: np.ndarray,
    targets_found: np.ndarray,
    illegal_actions: np.ndarray,
    is_success: np.ndarray,
) -> None:
    for index, env_index in enumerate(env_indices):
        game, seat = games[env_index], ledger[env_index].seat
        illegal_action[env_index], found[env_index] = not legal[index], game.finds[seat] > targets_found[env_index]
        rewards[env_index] = score(game, seat) - ledger[env_index].score - illegal_action[env_index]
        ledger[env_index].score, targets_found[env_index] = score(game, seat), game.finds[seat]
        turns[env_index] += 1 - game.walking
        illegal_actions[env_index] += illegal_action[env_index]
        is_success[env_index] = game.winner == seat


@kernel
def _end_games(
    games: np.ndarray, env_indices: np.ndarray, turns: np.ndarray, max_turns: int, endings: np.ndarray
) -> None:
    for env_index in env_indices:
        if games[env_index].winner != NOBODY:
            endings[env_index] = TERMINATED
        elif turns[env_index] >= max_turns:
            endings[env_index] = TRUNCATED
