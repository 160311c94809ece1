"""Any PettingZoo AEC game, for self-play."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_lab.algorithms.selfplay.turn_based import TurnBasedEnv
from sb3_lab.common.envs.stepping import copy_value
from sb3_lab.common.multiagent.game import Game, View, unwrap_validation
from sb3_lab.common.multiagent.observing import PolicyObservationAdapter
from sb3_lab.common.multiagent.probing import is_open_duel
from sb3_lab.common.multiagent.seat_env import SeatEnv
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY

_PASSTHROUGH_WRAPPERS = TransparentWrapper, Monitor, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


class AECGames(TurnBasedEnv):
    """One environment for each of PettingZoo's ``envs``. Its state is each game's seed and moves."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.games = [Game(unwrap_validation(env)) for env in envs]
        game = self.games[0]
        if len(game.names) < 2:
            raise UserError(f"Self-play needs a game with 2 or more seats, got possible_agents={game.names}. Use dqn.")
        self.for_policy = PolicyObservationAdapter(game.observation_space)
        super().__init__(len(envs), self.for_policy.space, game.action_space)
        self.n_seats, self.players, self.default_pool = len(game.names), {}, {"current": 0.8, "frozen": 0.2}
        self.seats, self.ages, self.gains = (np.zeros(self.num_envs, dtype) for dtype in (int, int, np.float32))
        self._observations: Any = create_empty_array(self.observation_space, self.num_envs)
        self._turns = [[0] * self.n_seats for _ in envs]  # of each seat in the present game
        self._pending_endings: list[dict[int, dict[str, Any]]] = [{} for _ in envs]  # final infos, by seat
        self._rng = np.random.default_rng()

    @classmethod
    def from_vec_env(cls, venv: VecEnv) -> AECGames:
        """Create the games that ``venv``'s `SeatEnv` describes, and close ``venv``."""
        inner = venv.venv if isinstance(venv, VecTransposeImage) else venv
        layer: Any = inner.envs[0] if isinstance(inner, DummyVecEnv) else inner
        while isinstance(layer, _PASSTHROUGH_WRAPPERS):
            layer = layer.env
        if not isinstance(layer, SeatEnv):
            raise UserError(
                f"Self-play steps its own games in this process, so it cannot use {type(layer).__name__}. To change a"
                " game, give --env a function that returns it inside PettingZoo's wrappers."
            )
        venv.close()
        return cls([layer.make_game() for _ in range(venv.num_envs)])

    @staticmethod
    def seats_in(observation_space: spaces.Space[Any]) -> None:
        return None

    @functools.cached_property
    def is_open_duel(self) -> bool:
        """Probes the first environment, so it must be read before the first reset."""
        return is_open_duel(self.games[0])

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._rng = np.random.default_rng(None if seed is None else [seed, 1])  # not the agent's own stream
        return [seed] * self.num_envs

    def reset(self) -> Any:
        for index, pending_endings in enumerate(self._pending_endings):
            pending_endings.clear()
            self._deal(index)
            self.reset_infos[index] = self._write_observation(index)
        return tree_map(np.copy, self._observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions.tolist()

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, infos = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool), []
        for index, (game, mover, action) in enumerate(zip(self.games, self.seats.tolist(), self._actions, strict=True)):
            self._turns[index][mover] += 1
            self.gains[index] = game.play(action)
            for ending in game.endings:
                self._record_episode_end(index, ending)
            if game.turn is None:
                self._deal(index)
            info, turn = self._write_observation(index), game.turn
            assert turn
            if turn.seat in self._pending_endings[index]:
                self.reset_infos[index], info = info, self._pending_endings[index].pop(turn.seat)
                rewards[index], dones[index] = info.pop("reward"), True
            elif self._turns[index][turn.seat]:  # a seat that has yet to move has no move to credit
                rewards[index] = turn.reward
            infos.append(info)
        return tree_map(np.copy, self._observations), rewards, dones, infos

    def _deal(self, index: int) -> None:
        self._turns[index] = [0] * self.n_seats
        self.games[index].start(int(self._rng.integers(2**31)))
        if self.games[index].turn is None:
            raise UserError("The game is over as soon as it is reset. Check it with pettingzoo.test.api_test.")

    def _record_episode_end(self, index: int, ending: View) -> None:
        if turns := self._turns[index][ending.seat]:
            self._pending_endings[index][ending.seat] = _copy_mask_info(ending.info) | {
                "reward": ending.reward,
                "terminal_observation": tree_map(copy_value, self.for_policy(ending.observation)),
                "TimeLimit.truncated": ending.truncated and not ending.terminated,
                "episode": {"r": round(self.games[index].returns[ending.seat], 6), "l": turns},
            }

    def _write_observation(self, index: int) -> dict[str, Any]:
        """Write the mover's observation into the batch, and return its info."""
        game = self.games[index]
        assert game.turn
        self.seats[index], self.ages[index] = game.turn.seat, len(game.moves)
        policy_observation = self.for_policy(game.turn.observation)
        if isinstance(self._observations, dict):
            for key, rows in self._observations.items():
                rows[index] = policy_observation[key]
        else:
            self._observations[index] = policy_observation
        return _copy_mask_info(game.turn.info)

    def get_state(self) -> dict[str, Any]:
        return {
            "seeds": [game.seed for game in self.games],
            "moves": [np.array(game.moves, np.int64) for game in self.games],
            "observations": self._observations,
            "turns": self._turns,
            "untold": self._pending_endings,
            "rng": self._rng,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._rng = state["rng"]
        for index, game in enumerate(self.games):
            game.replay(state["seeds"][index], state["moves"][index])
            self._write_observation(index)
        same = tree_map(np.array_equal, self._observations, state["observations"])
        if not (all(same.values()) if isinstance(same, dict) else same):
            raise ValueError("the same seed and moves gave another position")
        self._turns, self._pending_endings = state["turns"], state["untold"]

    def close(self) -> None:
        for game in self.games:
            game.env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [None for _ in self._get_indices(indices)]
        return [getattr(self.games[index].env, attr_name) for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        """A game's own ``action_masks()`` is no part of PettingZoo's interface, and is for no seat in particular."""
        return attr_name != "action_masks" and super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for index in self._get_indices(indices):
            setattr(self.games[index].env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _copy_mask_info(info: dict[str, Any]) -> dict[str, Any]:
    return {MASK_KEY: np.array(info[MASK_KEY])} if MASK_KEY in info else {}
