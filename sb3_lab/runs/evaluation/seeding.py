"""Seeding evaluation episodes, without disturbing the global generators that training or another thread uses."""

import functools
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_lab.common.envs.worker_vec_env import WorkerVecEnv
from sb3_lab.common.multiagent.team_vec_env import TeamVecEnv
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import is_library_module
from sb3_lab.storage.streams import seed_global_rngs


@contextmanager
def fork_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU, and restore their states on exit."""
    with ExitStack() as stack:
        if not _has_background_consumer():
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            seed_global_rngs(seed)
        yield


def _has_background_consumer() -> bool:
    """Whether another thread runs user code that imports a global generator. Seeding would repeat its numbers."""
    namespaces, frames = [], sys._current_frames()
    for thread in set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}:
        if top_frame := frames.get(thread.ident or 0):
            namespaces += [frame.f_globals for frame, _ in traceback.walk_stack(top_frame)]
        if isinstance(thread, threading.Timer):
            namespaces.append(getattr(thread.function, "__globals__", {}))
    user_namespaces = (names for names in namespaces if not is_library_module(str(names.get("__name__"))))
    return any(_is_global_rng(value) for names in user_namespaces for value in list(names.values()))


def _is_global_rng(value: Any) -> bool:
    """A module that holds a global generator, or one of that generator's methods."""
    if type(value).__name__ in ("method", "builtin_function_or_method"):
        return isinstance(value.__self__, random.Random | np.random.RandomState)
    return any(value is module for module in (random, np, np.random, torch))


class _EpisodeSeeds(TransparentWrapper):
    stride = episode_seed = 0

    def __init__(self, stride: int, env: gym.Env) -> None:
        super().__init__(env)
        self.stride = stride

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        self.episode_seed = self.episode_seed + self.stride if seed is None else seed
        if not _has_background_consumer():
            seed_global_rngs(self.episode_seed)  # for an environment that ignores its seed
        return self.env.reset(seed=self.episode_seed, **kwargs)


def seed_each_episode(env: VecEnv) -> VecEnv:
    """After ``env.seed(seed)``, episode ``k`` starts from ``seed + k``, whatever was played before it.

    Use ``env`` only inside `fork_global_rngs`. A batched game seeds only each environment's first episode.
    """
    base = env.unwrapped
    if isinstance(base := base.venv.unwrapped if isinstance(base, TeamVecEnv) else base, DummyVecEnv):
        base.envs = [_EpisodeSeeds(base.num_envs, single_env) for single_env in base.envs]
    elif isinstance(base, WorkerVecEnv):
        base.wrap_instances(functools.partial(_EpisodeSeeds, base.num_envs))
    return env
