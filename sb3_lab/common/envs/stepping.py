"""Stepping environments one after another, without the deep copies that cost SB3 more than most games do."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

_IMMUTABLE_TYPES = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})


class LeanVecEnv(DummyVecEnv):
    """What ``make_vec_env`` gives in place of a ``DummyVecEnv``."""

    paused_indices: Collection[int] = ()  # these instances take no step, and repeat the result of their reset

    def step_wait(self) -> VecEnvStepReturn:
        return _step_serially(self, self.actions)


def step(venv: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    """``venv.step(actions)``, with the same saving for a bare ``DummyVecEnv``."""
    if type(venv) is DummyVecEnv:
        attributes = venv.__dict__
        if not ("step" in attributes or "step_async" in attributes or "step_wait" in attributes):
            return _step_serially(venv, actions)
    return venv.step(actions)


def get_busy_worker_counter(venv: Any) -> Callable[[], int] | None:
    """A function that counts the processes inside a step, or ``None`` if ``step_async`` does not start any."""
    while isinstance(venv, VecEnvWrapper) and type(venv).step is VecEnv.step:  # an override must not be bypassed
        venv = venv.venv
    if type(venv) is SubprocVecEnv:
        return lambda: venv.num_envs
    return None if isinstance(venv, VecEnvWrapper) else getattr(venv, "count_busy_workers", None)


def copy_value(value: Any) -> Any:
    """A copy of what an environment gives or takes, which it may write into later."""
    if type(value) is np.ndarray:
        return value.copy()
    return value if type(value) in _IMMUTABLE_TYPES else copy.deepcopy(value)


def _copy_observations(venv: DummyVecEnv) -> Any:
    return dict_to_obs(venv.observation_space, {key: rows.copy() for key, rows in venv.buf_obs.items()})


def _step_serially(venv: DummyVecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    rows, rewards, dones, infos = venv.buf_obs.get(None), venv.buf_rews, venv.buf_dones, []  # type: ignore[call-overload]
    paused_indices = getattr(venv, "paused_indices", ())
    for index, env in enumerate(venv.envs):
        if index in paused_indices:
            rewards[index], dones[index] = 0, False
            infos.append(dict(venv.reset_infos[index]))
            continue
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        info = {**info}
        for key, value in info.items():
            if type(value) not in _IMMUTABLE_TYPES:  # the environment may fill the same array or dict at its next step
                info[key] = copy_value(value)
        info["TimeLimit.truncated"] = truncated and not terminated
        dones[index] = done = terminated or truncated
        if done:
            # The reset may reuse the array that the step returned.
            info["terminal_observation"] = copy_value(observation)
            observation, venv.reset_infos[index] = env.reset()
        if rows is None:
            venv._save_obs(index, observation)
        else:
            rows[index] = observation
        infos.append(info)
    venv.buf_infos = infos
    observations = _copy_observations(venv) if rows is None else rows.copy()
    return observations, rewards.copy(), dones.copy(), infos
