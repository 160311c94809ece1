"""Ids, classes and functions that make a whole batch of environments: a Gymnasium ``VectorEnv`` or an SB3 ``VecEnv``.

SB3 is imported only once a batch is made, because settings are resolved without torch.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from sb3_lab.common.envs.step_counts import record_steps
from sb3_lab.common.multiagent.registry import is_parallel_env
from sb3_lab.common.utils.arrays import map_arrays
from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.errors import is_library_module

if TYPE_CHECKING:
    from sb3_lab.common.envs.monitor import BatchMonitor

_COUNT_PARAMETERS = ("num_envs", "n_envs")
_is_batched_by_function: dict[str, bool] = {}


def is_batched_class(cls: Any) -> bool:
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    return isinstance(cls, type) and issubclass(cls, (VectorEnv, sb3.VecEnv) if sb3 else VectorEnv)


def use_vector_entry_point(spec: EnvSpec) -> EnvSpec:
    """A registration with only a ``vector_entry_point``, with that as its ``entry_point`` too."""
    return spec if spec.entry_point else dataclasses.replace(spec, entry_point=spec.vector_entry_point)  # type: ignore[arg-type]


def is_batched(spec: EnvSpec, kwargs: Mapping[str, Any]) -> bool:
    """Whether the entry point makes a batch. A user's function is called, once in each process, to find out."""
    creator = inspect.unwrap(_load_creator(spec), stop=inspect.isroutine)
    if _is_vector_entry_point(spec):
        return True
    if isinstance(creator, type) or (inspect.isfunction(creator) and is_library_module(creator.__module__)):
        return is_batched_class(creator)
    if repr(creator) not in _is_batched_by_function:
        try:
            env = creator(**_get_creator_kwargs(spec, kwargs, env_count=1, seed=None))
        except Exception:  # gym.make calls it again, and reports the error
            return False
        _is_batched_by_function[repr(creator)] = is_batched_class(type(env))
        getattr(env, "close", lambda: None)()
    return _is_batched_by_function[repr(creator)]


def get_default_step_limit(spec: EnvSpec) -> int | None:
    """The default of a function's or batched class's own ``max_episode_steps``."""
    if isinstance(creator := _load_creator(spec), type) and not is_batched_class(creator):
        return None
    default = getattr(_get_parameters(spec).get("max_episode_steps"), "default", None)
    return default if isinstance(default, int) else None


def get_declared_env_count(spec: EnvSpec, kwargs: Mapping[str, Any]) -> int | None:
    """The batch size that the entry point's arguments set or its code fixes. None if ``n_envs`` may be anything."""
    if not is_batched(spec, kwargs):
        return None
    if name := _get_count_parameter(spec):
        bound = getattr(inspect.unwrap(_load_creator(spec), stop=inspect.isroutine), "keywords", {})  # of a partial
        return (bound | spec.kwargs | dict(kwargs)).get(name)
    venv = make_batched_env(spec, None, None, kwargs)
    venv.close()
    return venv.num_envs


def make_batched_env(spec: EnvSpec, n_envs: int | None, seed: int | None, kwargs: Mapping[str, Any]) -> BatchMonitor:
    """The batch as a monitored ``VecEnv``. It has ``n_envs`` environments if the entry point takes a count."""
    from sb3_lab.common.envs.gymnasium_vec_env import GymnasiumVecEnv
    from sb3_lab.common.envs.monitor import BatchMonitor

    creator_kwargs = _get_creator_kwargs(spec, kwargs, n_envs, seed)
    env = _load_creator(spec)(**creator_kwargs)
    limit = None if "max_episode_steps" in creator_kwargs else _get_step_limit(spec, kwargs)
    venv = BatchMonitor(GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else env, limit)
    if seed is not None:
        venv.action_space.seed(seed)
        venv.seed(seed)
    return venv


def make_if_batched(env: Any) -> Any:
    """For an agent's ``env`` argument: make a batched or ``ParallelEnv`` class, or an id of one."""
    if isinstance(env, type) and is_parallel_env(env):
        return env()
    if isinstance(env, str) and env in getattr(sys.modules.get("pettingzoo"), "parallel_registry", ()):
        return sys.modules["pettingzoo"].make("parallel", env)
    spec = gym.registry.get(env) if isinstance(env, str) else None
    if is_batched_class(env):
        spec = EnvSpec(env.__name__, env)
    elif spec is None or not _is_vector_entry_point(spec):
        return env
    return make_batched_env(spec, None, None, {})


def get_single_env_spec(spec: EnvSpec, kwargs: Mapping[str, Any]) -> EnvSpec:
    """A spec that ``gym.make(spec, **kwargs)`` accepts: ``spec`` itself, unless it makes a batch."""
    if not is_batched(spec, kwargs):
        return spec
    entry_point = functools.partial(SingleEnvView, spec, _get_step_limit(spec, kwargs))
    limit = spec.max_episode_steps or get_default_step_limit(spec)
    return dataclasses.replace(spec, entry_point=entry_point, max_episode_steps=limit, disable_env_checker=True)


class SingleEnvView(gym.Env):
    """The first environment of the smallest batch, for Gymnasium wrappers and for inspecting the task."""

    def __init__(self, spec: EnvSpec, max_episode_steps: int | None, /, **kwargs: Any) -> None:
        # gym.make applies the limit, but an entry point that takes one must not keep a shorter default.
        limit = max_episode_steps if "max_episode_steps" in _get_parameters(spec) else -1
        self._venv = make_batched_env(spec, 1, None, kwargs | {"max_episode_steps": limit}).venv
        self.observation_space, self.action_space = self._venv.observation_space, self._venv.action_space
        self.render_mode = self._venv.render_mode
        self.metadata = self._venv.metadata | {"render_modes": [self.render_mode] if self.render_mode else []}
        if self._venv.has_attr("action_masks"):
            self.action_masks = lambda: self._venv.env_method("action_masks", indices=0)[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._venv.seed(seed)
        self._venv.set_options(options)
        return map_arrays(lambda rows: rows[0], self._venv.reset()), self._venv.unwrapped.reset_infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = [action] * self._venv.num_envs
        batch = np.fromiter(actions, object) if self.action_space.shape is None else np.array(actions)
        observations, rewards, dones, (info, *_) = self._venv.step(batch)
        record_steps(self._venv.num_envs - 1)  # the caller counts one
        observation = info.pop("terminal_observation", map_arrays(lambda rows: rows[0], observations))
        truncated = bool(info.pop("TimeLimit.truncated", False))
        return observation, float(rewards[0]), bool(dones[0]) and not truncated, truncated, info

    def render(self) -> Any:
        return self._venv.get_images()[0]

    def close(self) -> None:
        self._venv.close()


def _load_creator(spec: EnvSpec) -> Callable[..., Any]:
    entry_point = spec.entry_point or spec.vector_entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point  # type: ignore[return-value]


def _get_parameters(spec: EnvSpec) -> Mapping[str, inspect.Parameter]:
    return get_signature(_load_creator(spec)).parameters


def _is_vector_entry_point(spec: EnvSpec) -> bool:
    return spec.entry_point in (None, spec.vector_entry_point)


def _get_count_parameter(spec: EnvSpec) -> str | None:
    parameters = _get_parameters(spec)
    return "num_envs" if _is_vector_entry_point(spec) else next((n for n in _COUNT_PARAMETERS if n in parameters), None)


def _get_step_limit(spec: EnvSpec, kwargs: Mapping[str, Any]) -> int | None:
    """As in ``gym.make``, -1 means no limit."""
    limit = kwargs.get("max_episode_steps") or spec.max_episode_steps
    return None if limit == -1 else limit


def _get_creator_kwargs(
    spec: EnvSpec, kwargs: Mapping[str, Any], env_count: int | None, seed: int | None
) -> dict[str, Any]:
    parameters, result = _get_parameters(spec), spec.kwargs | dict(kwargs)
    for name in ("max_episode_steps", "disable_env_checker"):  # gym.make's own
        result.pop(name, None)
    if (limit := _get_step_limit(spec, kwargs)) and "max_episode_steps" in parameters:
        result["max_episode_steps"] = limit
    if seed is not None and "seed" in parameters:
        result.setdefault("seed", seed)
    if count_name := _get_count_parameter(spec):
        default = getattr(parameters.get(count_name), "default", None)
        result[count_name] = env_count or result.get(count_name) or (default if isinstance(default, int) else 1)
    return result
