"""Observations with a structure that SB3 cannot carry. A Tuple becomes one vector, and a nested Dict a flat one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_lab.common.spaces.structure import MASK_KEY, check_observations, get_part, iterate_leaves
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError, reject_reset_tuple


def is_nested(space: spaces.Space) -> bool:
    """Whether even a ``VecEnv`` refuses it."""
    return any(len(path) > 1 for path, _ in iterate_leaves(space))


def needs_flattening(space: spaces.Space) -> bool:
    has_other_keys = isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces)
    return isinstance(space, spaces.Tuple) or has_other_keys or is_nested(space)


class Flattener:
    """Takes one observation of ``nested`` or a batch, and gives it in ``space``. One that is there already passes."""

    def __init__(self, nested: spaces.Space) -> None:
        check_observations(nested)
        self.nested, self._leaves = nested, list(iterate_leaves(nested))
        self._paths = {"/".join(map(str, path)): path for path, _ in self._leaves}
        if len(self._paths) < len(self._leaves):
            raise UserError("Two parts of the observation have one name once their keys are joined by '/'. Rename one.")
        # Gymnasium's own masks for several factors are a Tuple.
        self._mask_paths = [path for path, _ in self._leaves if path[0] == MASK_KEY and len(path) > 1]
        self._paths = {key: path for key, path in self._paths.items() if path not in self._mask_paths}
        self.space = spaces.flatten_space(nested) if isinstance(nested, spaces.Tuple) else self._build_dict_space()

    def _build_dict_space(self) -> spaces.Dict:
        parts = dict(self._leaves)
        keyed = [(key, parts[path]) for key, path in self._paths.items()]
        if self._mask_paths:
            size = sum(math.prod(parts[path].shape) for path in self._mask_paths)
            keyed.append((MASK_KEY, spaces.MultiBinary(size)))
        return spaces.Dict(keyed)

    def fits(self, space: spaces.Space) -> bool:
        """Whether ``space`` is still this one in outline, after any later wrappers."""
        if isinstance(self.space, spaces.Dict):
            return isinstance(space, spaces.Dict) and space.spaces.keys() == self.space.spaces.keys()
        return space.shape == self.space.shape

    def __call__(self, observation: Any) -> Any:
        try:
            return (
                self._flatten_to_dict(observation)
                if isinstance(self.space, spaces.Dict)
                else self._flatten_to_vector(observation)
            )
        except (LookupError, TypeError, ValueError) as error:
            reject_reset_tuple(observation)
            space = " ".join(str(self.nested).split())
            raise UserError(f"The observation is not of the space {space} ({error!r}).") from error

    def _flatten_to_dict(self, observation: Any) -> dict[str, Any]:
        flat = {
            key: observation[key] if key in observation else get_part(observation, path)
            for key, path in self._paths.items()
        }
        if self._mask_paths:
            is_joined = not isinstance(masks := observation[MASK_KEY], Mapping | tuple | list)
            flat[MASK_KEY] = (
                masks if is_joined else np.concatenate([get_part(observation, p) for p in self._mask_paths], -1)
            )
        return flat

    def _flatten_to_vector(self, observation: Any) -> np.ndarray:
        if isinstance(observation, np.ndarray) and observation.shape[-1:] == self.space.shape:
            return observation
        values = [np.asarray(get_part(observation, path)) for path, _ in self._leaves]
        if values[0].ndim == len(self._leaves[0][1].shape):
            return self._concatenate_leaves(iter(values))
        return np.array([self._concatenate_leaves(iter(row)) for row in zip(*values, strict=True)])

    def _concatenate_leaves(self, values: Iterator[Any]) -> np.ndarray:
        pieces: Any = [spaces.flatten(part, next(values)) for _, part in self._leaves]
        return np.concatenate(pieces).astype(self.space.dtype, copy=False)


class FlatObservations(TransparentWrapper):
    flattener: Any = None  # a name of the class is kept here, and not passed on

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.flattener = Flattener(env.observation_space)
        self.observation_space = self.flattener.space

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self.flattener(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.flattener(observation), reward, terminated, truncated, info

    def nested_observation_space(self) -> spaces.Space:
        return self.flattener.nested


class VecFlatObservations(VecEnvWrapper):
    """For environments that the user has vectorised already."""

    def __init__(self, venv: VecEnv) -> None:
        self._flatten = Flattener(venv.observation_space)
        super().__init__(venv, self._flatten.space)

    def reset(self) -> VecEnvObs:
        return self._flatten(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = self._flatten(infos[index]["terminal_observation"])
        return self._flatten(observations), rewards, dones, infos

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass


def flatten_env(env: Any, keeps_tuples: bool = False) -> Any:
    """``env``, in a wrapper if it needs one. ``keeps_tuples`` leaves alone whatever a ``VecEnv`` can carry."""
    if not (is_nested if keeps_tuples else needs_flattening)(env.observation_space):
        return env
    return VecFlatObservations(env) if isinstance(env, VecEnv) else FlatObservations(env)


def get_nested_space(venv: VecEnv) -> spaces.Space | None:
    """What the observations of ``venv`` were before one of these wrappers flattened them."""
    layer = venv
    while isinstance(layer, VecEnvWrapper):
        if isinstance(layer, VecFlatObservations):
            return layer.venv.observation_space
        layer = layer.venv
    if (isinstance(layer, DummyVecEnv | SubprocVecEnv) or hasattr(layer, "map_instances")) and layer.has_attr(
        "nested_observation_space"
    ):
        return layer.env_method("nested_observation_space", indices=0)[0]
    return None
