"""Episode statistics and a time limit for environments that are batched by their own code."""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_lab.common.envs.idle_steps import IDLE_KEY, make_idle_info
from sb3_lab.common.utils.arrays import map_arrays
from sb3_lab.errors import UserError


class EpisodeLog:
    """Builds ``info["episode"]`` as ``Monitor`` does, and writes all environments' episodes to one file."""

    def __init__(self, info_keywords: tuple[str, ...] = ()) -> None:
        self.info_keywords, self._start_time = tuple(info_keywords), time.time()
        self._writer: ResultsWriter | None = None

    def open(self, path: Path, env_id: str, override_existing: bool = True) -> None:
        header: dict[str, float | str] = {"t_start": self._start_time, "env_id": env_id}
        self._writer = ResultsWriter(str(path), header, self.info_keywords, override_existing)

    def record(self, info: dict[str, Any], episode_return: float, length: int) -> None:
        episode = {"r": round(episode_return, 6), "l": length, "t": round(time.time() - self._start_time, 6)}
        for key in self.info_keywords:
            if key not in info:
                raise UserError(f"info_keywords names {key!r}, but the environment's info has {', '.join(info)}.")
            episode[key] = info[key]
        info["episode"] = episode
        if self._writer is not None:
            self._writer.write_row(episode)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class BatchMonitor(VecEnvWrapper):
    """``Monitor`` and ``TimeLimit`` for a whole batch. Idle steps count for neither.

    A ``VecEnv`` cannot reset one environment. So once an episode reaches ``max_episode_steps``, each environment is
    idle from the end of its current episode, until all are and the batch is reset.
    """

    def __init__(self, venv: VecEnv, max_episode_steps: int | None = None) -> None:
        super().__init__(venv)
        self.log, self._max_episode_steps = EpisodeLog(), max_episode_steps or np.inf
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._is_waiting = np.zeros(self.num_envs, bool)
        self._normalizer = unwrap_vec_normalize(venv)
        if max_episode_steps and not hasattr(venv, "has_idle_steps"):
            self.has_idle_steps = True

    def reset(self) -> VecEnvObs:
        self._returns[:], self._lengths[:], self._is_waiting[:] = 0, 0, False
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._returns += self._normalizer.get_original_reward() if self._normalizer else rewards
        self._lengths += 1
        is_cut = ((self._lengths >= self._max_episode_steps) | self._is_waiting) & ~dones
        has_ended = dones | is_cut
        if not has_ended.any():
            return observations, rewards, dones, infos
        is_draining, rewards = is_cut.any() or self._is_waiting.any(), np.where(self._is_waiting, 0, rewards)
        for index in np.flatnonzero(has_ended).tolist():
            if is_cut[index]:
                self.unwrapped.reset_infos[index] = infos[index]  # where masks are read after a done
                observation = map_arrays(lambda rows, index=index: rows[index].copy(), observations)
                infos[index] = infos[index] | {"TimeLimit.truncated": True, "terminal_observation": observation}
            if self._is_waiting[index]:
                infos[index] = make_idle_info(infos[index]["terminal_observation"])
            elif IDLE_KEY not in infos[index]:
                self._record_episode(index, infos[index])
        self._returns[has_ended], self._lengths[has_ended] = 0, 0
        if is_draining:
            self._is_waiting |= has_ended
            observations = self.reset() if self._is_waiting.all() else observations
        return observations, rewards, has_ended, infos

    def _record_episode(self, index: int, info: dict[str, Any]) -> None:
        # An inner record has the rewards before any rescaling. A shorter one was cleared by a partial reset.
        inner, length = info.get("episode"), self._lengths.item(index)
        if isinstance(inner, dict) and inner.get("l", 0) >= length:
            self.log.record(info, float(inner["r"]), int(inner["l"]))
        else:
            self.log.record(info, self._returns.item(index), length)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:
            return [True for _ in self._get_indices(indices)]
        return self.venv.env_is_wrapped(wrapper_class, indices)

    def close(self) -> None:
        self.log.close()
        self.venv.close()

    def get_state(self) -> dict[str, Any]:
        return {"returns": self._returns.copy(), "lengths": self._lengths.copy(), "waiting": self._is_waiting.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._returns[:], self._lengths[:], self._is_waiting[:] = state["returns"], state["lengths"], state["waiting"]
