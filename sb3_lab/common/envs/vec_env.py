"""SB3's ``VecEnv`` over a batched simulator, and ``make_vec_env``, which uses it for our games."""

import contextlib
import functools
import warnings
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_lab.common.envs.batched import get_single_env_spec, is_batched, is_batched_class, make_batched_env
from sb3_lab.common.envs.monitor import EpisodeLog
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.multiagent.registry import find_game_creator, wrap_game_creator
from sb3_lab.common.multiagent.team_vec_env import split_seats, validate_team_wrappers
from sb3_lab.common.spaces.nesting import flatten_env
from sb3_lab.errors import UserError
from sb3_lab.masks import MaskInInfo, has_observed_mask
from sb3_lab_envs.registry import NAMESPACE, get_game_name, make_simulator
from sb3_lab_envs.simulator import TRUNCATED

_RESET_KWARGS = ("allow_early_resets", "reset_keywords")  # Monitor's; batched games may be reset at any time
_MONITOR_COLUMNS = {"get_episode_rewards": (1, float), "get_episode_lengths": (2, int), "get_episode_times": (3, float)}


class SimulatorVecEnv(VecEnv):
    """Steps all environments of one of our games in a single kernel call, and is its own ``Monitor``."""

    def __init__(
        self,
        game: str,
        n_envs: int = 1,
        render_mode: str | None = "rgb_array",
        max_episode_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Imported here so that other people's environments do not wait for numba.
        from sb3_lab_envs.episodes import Episodes
        from sb3_lab_envs.viewer import Viewer

        self.simulator = make_simulator(game, n_envs, **kwargs)
        self.episodes = Episodes(self.simulator, max_episode_steps)
        self.viewer = Viewer(self.episodes, render_mode)
        self.spec, self.render_mode = gym.spec(f"{NAMESPACE}/{game}"), render_mode
        self.stacked_frames = self.simulator.stacked_frames
        super().__init__(n_envs, self.simulator.observation_space, self.simulator.action_space)
        self.metadata = self.viewer.metadata
        self._returns = np.zeros(n_envs)
        self.log = EpisodeLog()
        self._history = array("d")  # of each episode: the environment, the return, the length and the time
        if self.episodes.has_masks:
            self.action_masks = self.episodes.masks

    @property
    def envs(self) -> list[BatchedEnvView]:
        return [BatchedEnvView(self, index) for index in range(self.num_envs)]

    def reset(self) -> VecEnvObs:
        self.episodes.seed(self._seeds)
        if any(self._options):
            for env_index, options in enumerate(self._options):
                self.episodes.start(np.array([env_index]), options)
        else:
            self.episodes.start(self.episodes.all_indices)
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = 0
        self.reset_infos = self._make_infos()
        self.viewer.refresh()
        return self.episodes.observations()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = self.episodes.actions.read(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.episodes.advance(self._actions)
        self._returns += self.simulator.rewards
        rewards, dones = self.simulator.rewards.astype(np.float32), self.simulator.endings.astype(bool)
        infos, ended = self._make_infos(), self.episodes.get_ended_indices()
        if len(ended):
            self._end_episodes(ended, infos)
        self.viewer.refresh()
        return self.episodes.observations(), rewards, dones, infos

    def close(self) -> None:
        self.viewer.close()
        self.log.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [self.simulator.picture(env_index) for env_index in range(self.num_envs)]

    def render(self, mode: str | None = None) -> Any:
        mode = mode or self.render_mode
        if mode == "human" and self.render_mode != "human":
            return self.viewer.show()
        if mode == "rgb_array":
            return self.viewer.render_grid()
        texts = self.viewer.render()
        return texts and "\n\n".join(texts)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self._get_attribute_owner(attr_name), attr_name)] * len(list(self._get_indices(indices)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise UserError(f"Batched games share {attr_name!r}. Set it for all, or pass vec_env_cls=DummyVecEnv.")
        setattr(self._get_attribute_owner(attr_name), attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "get_wrapper_attr":
            return self.get_attr(args[0], indices)
        if method_name == "action_masks":
            results: Any = self.action_masks()
        elif method_name == "render":
            results = self.viewer.render() or [None] * self.num_envs
        elif method_name in _MONITOR_COLUMNS:
            history, (column, dtype) = np.array(self._history).reshape(-1, 4), _MONITOR_COLUMNS[method_name]
            results = {
                i: history[history[:, 0] == i, column].astype(dtype).tolist() for i in self._get_indices(indices)
            }
        else:
            raise AttributeError(f"Batched games have no {method_name}(). Pass vec_env_cls=DummyVecEnv to call it.")
        return [results[env_index] for env_index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_state(self) -> dict[str, Any]:
        return {"episodes": self.episodes.get_state(), "returns": self._returns.copy(), "seeds": list(self._seeds)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.episodes.set_state(state["episodes"])
        self._returns[:] = state["returns"]
        self._seeds = list(state["seeds"])

    def _get_attribute_owner(self, name: str) -> Any:
        return self.simulator if name not in vars(self) and hasattr(self.simulator, name) else self

    def _make_infos(self) -> list[dict[str, Any]]:
        columns = iter(self.simulator.info.items())
        if (first := next(columns, None)) is None:
            return [{} for _ in range(self.num_envs)]
        key, column = first
        infos = [{key: value} for value in column.tolist()]
        for key, column in columns:
            for info, value in zip(infos, column.tolist(), strict=False):
                info[key] = value
        return infos

    def _end_episodes(self, env_indices: np.ndarray, infos: list[dict[str, Any]]) -> None:
        for env_index, length in zip(env_indices.tolist(), self.episodes.lengths(env_indices).tolist(), strict=True):
            infos[env_index] = self._make_last_info(env_index, length)
        self._returns[env_indices] = 0
        self.episodes.start(env_indices)
        for env_index in env_indices.tolist():
            self.reset_infos[env_index] = self.episodes.info(env_index)

    def _make_last_info(self, env_index: int, length: int) -> dict[str, Any]:
        info = self.episodes.info(env_index)
        info["terminal_observation"] = self.episodes.observation(env_index)
        info["TimeLimit.truncated"] = self.simulator.endings.item(env_index) == TRUNCATED
        self.log.record(info, self._returns.item(env_index), length)
        self._history.extend((env_index, info["episode"]["r"], length, info["episode"]["t"]))
        return info


class BatchedEnvView:
    """What ``venv.envs[index]`` is for a batched game: its attributes and methods, but no ``step`` of its own."""

    _venv: SimulatorVecEnv
    _index: int

    def __init__(self, venv: SimulatorVecEnv, index: int) -> None:
        vars(self).update(_venv=venv, _index=index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("env", "unwrapped"):
            return self
        if name in ("step", "reset"):
            raise AttributeError(f"Batched games {name} all at once. Pass vec_env_cls=DummyVecEnv for single ones.")
        if name in ("render", *_MONITOR_COLUMNS) or (name == "action_masks" and hasattr(self._venv, name)):
            return lambda: self._venv.env_method(name, indices=self._index)[0]
        return self._venv.get_attr(name, self._index)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._venv.set_attr(name, value, self._index)

    get_wrapper_attr, set_wrapper_attr = __getattr__, __setattr__

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name)


def make_vec_env(
    env_id: str | EnvSpec | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: type[DummyVecEnv | SubprocVecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """SB3's ``make_vec_env``. It also takes a ``VectorEnv`` or ``VecEnv`` class, or an id of one.

    Those and our games stay batched, unless ``wrapper_class`` or ``vec_env_cls`` is given.
    A PettingZoo ``ParallelEnv`` gives ``n_envs`` games, with one row for each seat.
    An environment with ``action_masks()`` also reports its mask in ``info``, where an episode's last one survives.
    """
    game, env_kwargs = get_game_name(env_id) if isinstance(env_id, str) else None, env_kwargs or {}
    spec = None if game else _get_batched_spec(env_id, env_kwargs)
    if wrapper_class is None and vec_env_cls is None and (game or spec):
        venv = make_batched_env(spec, n_envs, seed, env_kwargs) if spec else _make_game(game, n_envs, seed, env_kwargs)
        file_kwargs = {name: value for name, value in (monitor_kwargs or {}).items() if name not in _RESET_KWARGS}
        venv.log.info_keywords = tuple(file_kwargs.pop("info_keywords", ()))
        if monitor_dir is not None:
            venv.log.open(
                Path(monitor_dir, str(start_index)), spec.id if spec else f"{NAMESPACE}/{game}", **file_kwargs
            )
        return flatten_env(venv, keeps_tuples=True)
    wrap = functools.partial(_wrap_single_env, wrapper_class, wrapper_kwargs or {})
    source = make_env_creator(
        get_single_env_spec(spec, env_kwargs) if spec else f"{NAMESPACE}/{game}" if game else env_id
    )
    stepper = vec_env_cls or LeanVecEnv
    separate_envs = env_util.make_vec_env(
        source, n_envs, seed, start_index, monitor_dir, wrap, env_kwargs, stepper, vec_env_kwargs, monitor_kwargs
    )
    return split_seats(separate_envs)


def _get_batched_spec(env_id: Any, env_kwargs: dict[str, Any]) -> EnvSpec | None:
    spec = EnvSpec(env_id.__name__, env_id) if is_batched_class(env_id) else env_id
    spec = gym.registry.get(spec) if isinstance(spec, str) else spec
    return spec if isinstance(spec, EnvSpec) and is_batched(spec, env_kwargs) else None


def _make_game(game: Any, n_envs: int, seed: int | None, kwargs: dict[str, Any]) -> SimulatorVecEnv:
    try:
        venv = SimulatorVecEnv(game, n_envs, **kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(str(error)) from error
    venv.action_space.seed(seed)
    venv.seed(seed)
    return venv


def make_env_creator(env_id: str | EnvSpec | Callable[..., gym.Env]) -> str | Callable[..., gym.Env]:
    """Carry an id's registration along, since subprocess workers start with a fresh registry."""
    if callable(env_id):
        return wrap_game_creator(env_id)
    source = gym.registry.get(env_id) or find_game_creator(env_id) or env_id if isinstance(env_id, str) else env_id
    return functools.partial(_make_from_spec, source) if isinstance(source, EnvSpec) else source


def _make_from_spec(spec: EnvSpec, /, **kwargs: Any) -> gym.Env:
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    modes = (
        metadata.get("render_modes", ()) if isinstance(metadata := getattr(creator, "metadata", None), dict) else None
    )
    if modes is None or "rgb_array" in (modes or ()):
        # As in SB3, the environment may take no render mode. What a function makes may not render, which is no fault.
        with contextlib.suppress(TypeError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*render_mode='rgb_array' that is not in")
            return gym.make(spec, **{"render_mode": "rgb_array", **kwargs})
    return gym.make(spec, **kwargs)


def _wrap_single_env(wrapper_class: Callable[..., gym.Env] | None, kwargs: dict[str, Any], env: gym.Env) -> gym.Env:
    if wrapper_class is not None:
        env = wrapper_class(env, **kwargs)
        validate_team_wrappers(env)
    env = flatten_env(env, keeps_tuples=True)
    needs_copy = env.has_wrapper_attr("action_masks") and not has_observed_mask(env.observation_space)
    return MaskInInfo(env) if needs_copy else env
