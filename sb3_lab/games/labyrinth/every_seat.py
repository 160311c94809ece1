"""A ``VecEnv`` in which the learner moves for every seat in turn."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lab.algorithms.selfplay.turn_based import TurnBasedEnv
from sb3_lab.errors import UserError
from sb3_lab_envs.labyrinth.observations import observe
from sb3_lab_envs.labyrinth.opponents import BUILT_IN, BuiltIn
from sb3_lab_envs.labyrinth.rules import NOBODY
from sb3_lab_envs.labyrinth.simulator import LabyrinthSimulator
from sb3_lab_envs.labyrinth.tables import Tables
from sb3_lab_envs.streams import make_stream

# A seat's unreported reward ("owed") and episode statistics.
_SEAT_RECORD = np.dtype(
    [("owed", "f8"), ("total", "f8"), ("turns", "i8"), ("ended", "?"), ("truncated", "?"), ("won", "?")], align=True
)


class EverySeat(VecEnvWrapper, TurnBasedEnv):
    """``venv`` only describes the games to play, and is never stepped."""

    moves_in_rounds = True

    def __init__(self, venv: VecEnv) -> None:
        model = _get_simulator(venv)
        super().__init__(venv)
        self.tables = Tables(venv.num_envs, model.tables.size, model.tables.players)
        self.max_turns, self.n_seats, self.seat = model.max_turns, model.tables.players, 0
        players = {"opponent": model.opponent, **{name: BuiltIn(name) for name in BUILT_IN}}
        self.players = {name: functools.partial(player.moves, self.tables) for name, player in players.items()}
        self.default_pool = {"current": 0.5, "frozen": 0.2, "blocker": 0.2, "search": 0.05, "greedy": 0.05}
        self._lanes = np.arange(self.num_envs)
        self._accounts = np.zeros((self.tables.players, self.num_envs), _SEAT_RECORD)
        self.ages = np.zeros(self.num_envs, np.int64)  # turns of all seats in the present game
        self._last_seen: list[Any] = [create_empty_array(self.tables.space, self.num_envs) for _ in self._accounts]
        self.seed()

    @staticmethod
    def seats_in(observation_space: spaces.Space[Any]) -> int | None:
        parts = getattr(observation_space, "spaces", {})
        return parts["pawns"].shape[0] if "tiles" in parts and "pawns" in parts else None

    @property
    def seats(self) -> np.ndarray:  # type: ignore[override]
        return np.full(self.num_envs, self.seat)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        seeds = [None if seed is None else seed + env_index for env_index in range(self.num_envs)]
        self.tables.streams[:] = [make_stream(env_seed) for env_seed in seeds]
        return seeds

    def reset(self) -> Any:
        self.seat, self._accounts[...] = 0, 0
        self._deal(self._lanes)
        return self.tables.observe(self._lanes)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions, np.int64)

    def step_wait(self) -> VecEnvStepReturn:
        self._apply_actions()
        self.seat = (self.seat + 1) % self.tables.players
        over = (self.tables.games["winner"] != NOBODY) | (self.ages >= self.max_turns * self.tables.players)
        if over.any():
            self._finish_games(over.nonzero()[0])
        return self.tables.observe(self._lanes), *self._pop_step_results(self._accounts[self.seat])

    def _apply_actions(self) -> None:
        before, records = self.tables.scores(), self._accounts
        legal = self.tables.play(self._lanes, self._actions)
        records["turns"][self.seat] += 1
        records["owed"][self.seat] -= ~legal
        # A seat that has yet to move in this game has no turn to credit.
        records["owed"] += (self.tables.scores() - before).T * ((records["turns"] > 0) & ~records["ended"])
        self.ages += 1

    def _finish_games(self, env_indices: np.ndarray) -> None:
        winners = self.tables.games["winner"][env_indices]
        for seat, record in enumerate(self._accounts):
            record["ended"][env_indices], record["truncated"][env_indices] = True, winners == NOBODY
            record["won"][env_indices] = winners == seat
            observe(self.tables.games, env_indices, np.full(len(env_indices), seat), env_indices, self._last_seen[seat])
        self._deal(env_indices)

    def _deal(self, env_indices: np.ndarray) -> None:
        self.tables.deal(env_indices)
        self.tables.games["mover"][env_indices], self.ages[env_indices] = self.seat, 0

    def _pop_step_results(self, record: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        rewards, dones = record["owed"].astype(np.float32), record["ended"].copy()
        record["total"] += record["owed"]
        infos = [self._build_final_info(record[i], i) if done else {} for i, done in enumerate(dones.tolist())]
        record["owed"], record[dones] = 0, 0
        return rewards, dones, infos

    def _build_final_info(self, record: Any, env_index: int) -> dict[str, Any]:
        return {
            "terminal_observation": {key: part[env_index].copy() for key, part in self._last_seen[self.seat].items()},
            "TimeLimit.truncated": bool(record["truncated"]),
            "is_success": bool(record["won"]),
            "episode": {"r": round(float(record["total"]), 6), "l": int(record["turns"])},
        }

    def get_state(self) -> dict[str, Any]:
        arrays = [array.copy() for array in self._get_arrays()]
        return {"seat": self.seat, "arrays": arrays, "agent_states": copy.deepcopy(self.tables.agent_states)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.seat, self.tables.agent_states = state["seat"], copy.deepcopy(state.get("agent_states", {}))
        for array, saved in zip(self._get_arrays(), state["arrays"], strict=True):
            array[...] = saved

    def _get_arrays(self) -> list[np.ndarray]:
        records = [self.tables.games.view(np.uint8), self._accounts.view(np.uint8)]
        return [
            *records,
            self.tables.streams,
            self.ages,
            *(part for observations in self._last_seen for part in observations.values()),
        ]


def _get_simulator(venv: VecEnv) -> LabyrinthSimulator:
    simulator = venv.get_attr("simulator", 0)[0] if venv.has_attr("simulator") else None
    if not isinstance(simulator, LabyrinthSimulator) or simulator.tables.players < 2:
        raise UserError("Self-play needs Labyrinth with 2 to 4 players: set players in env_kwargs, or use dqn.")
    if isinstance(venv, VecEnvWrapper) or _has_custom_wrappers(venv) or simulator.action_mode != "flat":
        raise UserError(
            "Self-play steps its own games: use flat actions, with no wrapper or normalisation."
            f" Got action_mode={simulator.action_mode!r} in a {type(venv).__name__}."
        )
    return simulator


def _has_custom_wrappers(venv: VecEnv) -> bool:
    wrapper_classes = gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper
    return any(venv.env_is_wrapped(wrapper_class, 0)[0] for wrapper_class in wrapper_classes)
