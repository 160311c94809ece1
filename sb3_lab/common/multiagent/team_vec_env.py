"""A ``VecEnv`` with one row for each seat of each game, so that any algorithm trains one shared policy."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_lab.common.envs.idle_steps import make_idle_info
from sb3_lab.common.envs.step_counts import FAILURE_KEY
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.multiagent.team_env import SEATS_KEY, SeatResult, TeamEnv
from sb3_lab.common.spaces.nesting import flatten_env
from sb3_lab.common.spaces.structure import MASK_KEY
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError
from sb3_lab.masks import MaskAsMethod

_TEAM_WRAPPERS = TransparentWrapper, Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker, MaskAsMethod


class TeamVecEnv(VecEnvWrapper):
    """Row ``game * seat_count + seat`` of a ``VecEnv`` of `TeamEnv`. Each row gets its game's ``info["episode"]``.

    A seat that has left or not yet appeared is idle (see ``idle_steps``), and shows an active seat's observation.
    """

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self.seat_count = venv, venv.get_attr("seat_count", 0)[0]
        VecEnv.__init__(self, venv.num_envs * self.seat_count, *venv.get_attr("seat_spaces", 0)[0])
        self.class_attributes, self.has_idle_steps = {}, True
        self._has_masks, self._masks = venv.get_attr("has_masks", 0)[0], list[Any]()
        self.game_results: tuple[Any, ...] = ()  # the last step's rewards, dones and infos, one for each game

    @property
    def unwrapped(self) -> VecEnv:
        return self  # callers read `reset_infos` there, by row

    def reset(self) -> VecEnvObs:
        self.venv.reset()
        rows = [row for info in self.venv.unwrapped.reset_infos for row in _fill_idle_seats(info[SEATS_KEY])]
        self.reset_infos = [row.info for row in rows]
        return self._stack_observations(rows)

    def step_async(self, actions: np.ndarray) -> None:
        rows, count = list(np.array(actions)), self.seat_count
        self.venv.step_async([rows[start : start + count] for start in range(0, len(rows), count)])  # type: ignore[arg-type]

    def step_wait(self) -> VecEnvStepReturn:
        self.game_results = _, game_dones, game_infos = self.venv.step_wait()[1:]
        rows, rewards, dones, infos = list[SeatResult](), [], [], []
        for game_index, (is_over, game_info) in enumerate(zip(game_dones.tolist(), game_infos, strict=True)):
            seats = game_info.pop(SEATS_KEY)
            if FAILURE_KEY in game_info or not any(seat.has_acted for seat in seats):  # a wrapper repeated an old info
                seats = [SeatResult(seat.observation, seat.info, seat.is_active, seat.is_active) for seat in seats]
            next_seats = self.venv.unwrapped.reset_infos[game_index][SEATS_KEY] if is_over else seats
            for seat, row in zip(seats, _fill_idle_seats(next_seats), strict=True):
                info, done = seat.info, is_over or not (seat.has_acted and seat.is_active)
                if done:
                    self.reset_infos[len(rows)] = row.info
                    ending = {"terminal_observation": seat.observation, "TimeLimit.truncated": not seat.terminated}
                    info = info | ending if seat.has_acted else make_idle_info(row.observation)
                    if "episode" in game_info:
                        info["episode"] = game_info["episode"]
                rows.append(row)
                rewards.append(seat.reward if seat.has_acted else 0.0)
                dones.append(done)
                infos.append(info)
        return self._stack_observations(rows), np.array(rewards, np.float32), np.array(dones), infos

    def _stack_observations(self, rows: list[SeatResult]) -> Any:
        if self._has_masks:
            self._masks = [row.info.get(MASK_KEY) for row in rows]
        space, observations = self.observation_space, [row.observation for row in rows]
        if space.shape is not None:
            return np.array(observations, space.dtype)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, observations, empty)

    def _get_game_indices(self, indices: VecEnvIndices) -> list[int]:
        return [index // self.seat_count for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        return self._has_masks if attr_name == "action_masks" else self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, self._get_game_indices(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.venv.set_attr(attr_name, value, self._get_game_indices(indices))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Calls the method once in each game."""
        if method_name == "action_masks":
            return [self._masks[index] for index in self._get_indices(indices)]
        games = sorted(set(game_indices := self._get_game_indices(indices)))
        results = dict(zip(games, self.venv.env_method(method_name, *args, indices=games, **kwargs), strict=True))
        return [results[index] for index in game_indices]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, self._get_game_indices(indices))

    def get_state(self) -> dict[str, Any]:
        return {"masks": self._masks}

    def set_state(self, state: dict[str, Any]) -> None:
        self._masks = state["masks"]


def _fill_idle_seats(seats: Sequence[SeatResult]) -> list[SeatResult]:
    return [seat if seat.is_active else next(other for other in seats if other.is_active) for seat in seats]


def split_seats(venv: VecEnv) -> VecEnv:
    """A ``VecEnv`` of teams as one of seats. Any other is returned unchanged."""
    return flatten_env(TeamVecEnv(venv), keeps_tuples=True) if venv.has_attr("seat_spaces") else venv


def count_env_instances(venv: VecEnv) -> int:
    """``num_envs``, or for a team the number of games."""
    return base.venv.num_envs if isinstance(base := venv.unwrapped, TeamVecEnv) else venv.num_envs


def adapt_parallel_env(parallel_env: Any) -> VecEnv:
    env = flatten_env(Monitor(TeamEnv(parallel_env)), keeps_tuples=True)
    return split_seats(LeanVecEnv([lambda: env]))


def validate_team_wrappers(env: gym.Env) -> None:
    """A Gymnasium wrapper sees only one seat's observation and the mean reward, so its changes would be lost."""
    while isinstance(env, gym.Wrapper) and isinstance(env.unwrapped, TeamEnv):
        if not (isinstance(env, _TEAM_WRAPPERS) or hasattr(env, "renders_frames")):
            raise UserError(
                f"A team cannot use the env_wrapper {type(env).__name__}. Use a vec_env_wrapper, "
                "or give env a function that returns the game inside PettingZoo's wrappers."
            )
        env = env.env
