"""Replay: prioritized draws against cpprb, and plain adding and sampling against SB3's buffer."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks.case import Case, Contender, calls_per_second

FULL = 2**20
N_ENVS = 8192  # to fill large buffers quickly


def _observations(n_envs: int, steps: int) -> Any:
    """Pairs of consecutive CartPole-sized observations."""
    rng = np.random.default_rng(0)
    following = rng.random((n_envs, 4), np.float32)
    for _ in range(steps):
        current, following = following, rng.random((n_envs, 4), np.float32)
        yield current, following


def _errors(batch_size: int) -> Any:
    return cycle(np.random.default_rng(1).exponential(size=(1000, batch_size)).astype(np.float32))


def _empty(ours: bool, size: int, n_envs: int, **settings: Any) -> Any:
    from gymnasium import spaces

    if ours:
        from sb3_lab.common.replay.buffer import ReplayBuffer
    else:
        from stable_baselines3.common.buffers import ReplayBuffer  # type: ignore[assignment]
    return ReplayBuffer(size, spaces.Box(0, 1, (4,)), spaces.Discrete(2), "cpu", n_envs, **settings)


def _rest_of_step(n_envs: int) -> tuple[Any, ...]:
    return np.zeros(n_envs, np.int64), np.ones(n_envs, np.float32), np.zeros(n_envs, bool), [{}] * n_envs


def _full(ours: bool, size: int, **settings: Any) -> Any:
    buffer, rest = _empty(ours, size, N_ENVS, **settings), _rest_of_step(N_ENVS)
    for pair in _observations(N_ENVS, size // N_ENVS):
        buffer.add(*pair, *rest)
    return buffer


def prioritized(size: int, batch_size: int) -> float:
    buffer, errors = _full(True, size, prioritized=True), _errors(batch_size)
    return calls_per_second(lambda: buffer.update_priorities(buffer.sample(batch_size).indices, next(errors)))


def prioritized_cpprb(size: int, batch_size: int) -> float:
    from cpprb import PrioritizedReplayBuffer

    fields = {"obs": {"shape": 4}, "next_obs": {"shape": 4}, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    buffer, errors = PrioritizedReplayBuffer(size, fields, alpha=0.6), _errors(batch_size)
    actions, rewards, dones, _ = _rest_of_step(N_ENVS)
    for obs, next_obs in _observations(N_ENVS, size // N_ENVS):
        buffer.add(obs=obs, next_obs=next_obs, act=actions, rew=rewards, done=dones)
    return calls_per_second(lambda: buffer.update_priorities(buffer.sample(batch_size, 0.4)["indexes"], next(errors)))


def uniform(ours: bool, batch_size: int, size: int = FULL) -> float:
    return calls_per_second(partial(_full(ours, size).sample, batch_size))


def adding(ours: bool, n_envs: int = 1) -> float:
    buffer, rest, pairs = _empty(ours, 10_000, n_envs), _rest_of_step(n_envs), cycle(_observations(n_envs, 1000))
    return n_envs * calls_per_second(lambda: buffer.add(*next(pairs), *rest))


def _against_cpprb(label: str, size: int, batch_size: int) -> Case:
    ours = Contender("sb3_lab", partial(prioritized, size, batch_size))
    peer = Contender("cpprb", partial(prioritized_cpprb, size, batch_size), peer=True, python="peers")
    return Case(f"Prioritized draw and update, batch {batch_size}, buffer of {label}", "batches/s", [ours, peer])


def _against_sb3(name: str, unit: str, measure: Callable[[bool], float]) -> Case:
    return Case(
        name, unit, [Contender("sb3_lab", partial(measure, True)), Contender("SB3", partial(measure, False), peer=True)]
    )


CASES = [
    _against_cpprb("2^20", FULL, 256),
    _against_cpprb("2^20", FULL, 32),
    _against_cpprb("10 x 2^20", 10 * FULL, 256),
    _against_sb3("Uniform sample, batch 256, buffer of 2^20", "batches/s", partial(uniform, batch_size=256)),
    _against_sb3("The same, buffer of 10 x 2^20", "batches/s", partial(uniform, batch_size=256, size=10 * FULL)),
    _against_sb3("Adding from 1 env", "transitions/s", adding),
    _against_sb3("Adding from 64 envs", "transitions/s", partial(adding, n_envs=64)),
]
