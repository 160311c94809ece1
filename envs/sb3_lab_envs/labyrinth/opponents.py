"""Players behind one interface: the built-in ones, and any callable from an observation to a flat action."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from sb3_lab_envs.agents import AgentStates, SeatPredictor
from sb3_lab_envs.labyrinth import players
from sb3_lab_envs.labyrinth.observations import Observation, get_action_count
from sb3_lab_envs.labyrinth.positions import make_tables
from sb3_lab_envs.labyrinth.tables import Tables

BUILT_IN: dict[str, tuple[Callable[..., None], tuple[bool, ...]]] = {
    "random": (players.choose_random_moves, ()),
    "greedy": (players.choose_greedy_moves, ()),
    "search": (players.choose_search_moves, (False,)),
    "blocker": (players.choose_search_moves, (True,)),
}


class Player(ABC):
    @abstractmethod
    def moves(self, tables: Tables, env_indices: np.ndarray) -> np.ndarray:
        """The mover's flat action in each of `env_indices`, int64."""

    def check_fits(self, size: int, players: int) -> None:  # noqa: B027
        """Raise ValueError if it cannot play such a game."""


class BuiltIn(Player):
    def __init__(self, name: str) -> None:
        self.name = name

    def moves(self, tables: Tables, env_indices: np.ndarray) -> np.ndarray:
        choose, options = BUILT_IN[self.name]
        actions = np.empty(len(env_indices), np.int64)
        choose(tables.games, env_indices, tables.streams, actions, *options)
        return actions


class BatchPlayer(Player):
    """Sees only the movers' observations, a batch at a time. It also serves as a plain callable."""

    @abstractmethod
    def act(self, observations: Observation) -> Any:
        """One flat action for each row."""

    def __call__(self, observation: Observation) -> int:
        return int(self.act({key: np.asarray(part)[None] for key, part in observation.items()})[0])

    def moves(self, tables: Tables, env_indices: np.ndarray) -> np.ndarray:
        actions, limit = np.asarray(self._act_in_games(tables, env_indices)), get_action_count(tables.size)
        if (
            actions.size != len(env_indices)
            or actions.dtype.kind not in "iu"
            or actions.min() < 0
            or actions.max() >= limit
        ):
            raise ValueError(f"An opponent must return one flat action from 0 to {limit - 1}, not {actions[0]!r}.")
        return actions.reshape(-1).astype(np.int64)

    def _act_in_games(self, tables: Tables, env_indices: np.ndarray) -> Any:
        return self.act(tables.observe(env_indices))


class CallablePlayer(BatchPlayer):
    def __init__(self, choose: Callable[[Observation], Any]) -> None:
        self.choose = choose

    def act(self, observations: Observation) -> Any:
        rows = range(len(observations["target"]))
        return [self.choose({key: part[row] for key, part in observations.items()}) for row in rows]


class AgentPlayer(BatchPlayer):
    """An agent with Stable-Baselines3's `predict`, trained on Labyrinth in any action mode."""

    def __init__(self, agent: Any) -> None:
        self.agent, self._parts = agent, getattr(agent.observation_space, "spaces", {})
        if not {"tiles", "pawns", "action_mask"} <= set(self._parts):
            raise ValueError("This agent was not trained on Labyrinth's observations, so it cannot take a seat.")
        self.size, self.players = self._parts["tiles"].shape[0], self._parts["pawns"].shape[0]
        self._predictor = SeatPredictor(agent)
        # For direct calls, by row and home cell: the last observation and the agent's state.
        self._last_calls: dict[tuple[int, int], tuple[Observation, AgentStates]] = {}

    def check_fits(self, size: int, players: int) -> None:
        if (size, players) != (self.size, self.players):
            raise ValueError(f"This agent plays only on size {self.size} with {self.players} players, as it trained.")

    def act(self, observations: Observation) -> Any:
        """Each row continues the game that it showed in the last call, until an observation shows a new deal."""
        states = []
        for row, home in enumerate(observations["homes"][:, 0].tolist()):
            observation = {key: observations[key][row].copy() for key in ("tiles", "barred", "unfound")}
            previous, state = self._last_calls.get((row, home), (observation, {}))
            states.append({} if _is_new_game(previous, observation) else state)
            self._last_calls[row, home] = observation, states[-1]
        return self._predict_turns(observations, states, [0] * len(states))

    def reset(self) -> None:
        """Discard the recurrent state of direct calls."""
        self._last_calls.clear()

    def _act_in_games(self, tables: Tables, env_indices: np.ndarray) -> Any:
        states = [tables.agent_states.setdefault(index, {}) for index in env_indices.tolist()]
        return self._predict_turns(tables.observe(env_indices), states, tables.games["mover"][env_indices].tolist())

    def _predict_turns(self, observations: Observation, states: Sequence[AgentStates], seats: Sequence[int]) -> Any:
        def predict(batch: Observation) -> np.ndarray:
            return self._predictor.predict(batch, batch["action_mask"], states, seats).astype(np.int64)

        if "phase" in self._parts:
            return self._predict_phases(observations, predict)
        actions = predict(observations)
        return actions if actions.ndim == 1 else np.ravel_multi_index(tuple(actions.T), self.agent.action_space.nvec)

    def _predict_phases(self, observations: Observation, predict: Callable[[Observation], np.ndarray]) -> np.ndarray:
        rows = np.arange(len(observations["target"]))
        tables, is_legal, phases = make_tables(observations), np.ones(len(rows), bool), []
        for _ in ("shift", "walk"):
            phases.append(predict(tables.observe(rows, np.zeros_like(rows), phased=True)))
            is_legal &= tables.play(rows, phases[-1], phased=True)
        illegal_actions = observations["action_mask"].argmin(axis=1)
        return np.where(is_legal, phases[0] * self.size**2 + phases[1], illegal_actions)


def _is_new_game(previous: Observation, current: Observation) -> bool:
    """Within a game no treasure returns, and the tiles cannot change before the first shift."""
    has_new_tiles = current["barred"][0] < 0 and not np.array_equal(previous["tiles"], current["tiles"])
    return bool(has_new_tiles or (current["unfound"] > previous["unfound"]).any())


def as_player(opponent: Any) -> Player:
    if isinstance(opponent, Player):
        return opponent
    if hasattr(opponent, "predict"):
        return AgentPlayer(opponent)
    if callable(opponent):
        return CallablePlayer(opponent)
    name = str(opponent).lower()
    if name not in BUILT_IN:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, BUILT_IN, 1))
        raise ValueError(
            f"opponent must be one of {', '.join(BUILT_IN)}, an agent or a callable, not {opponent!r}.{hint}"
        )
    return BuiltIn(name)
