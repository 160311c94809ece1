"""``predict`` on one observation and on a batch: beside SB3 and SBX with equal networks, and for the shipped agents."""

import importlib
from functools import partial

from benchmarks.case import Case, Contender, calls_per_second

BATCH = 256
TASKS = {"DQN": "CartPole-v1", "DDPG": "Pendulum-v1"}


def untrained(package: str, algorithm: str, rows: int) -> float:
    import numpy as np

    learner = getattr(importlib.import_module(package), algorithm)
    model = learner("MlpPolicy", TASKS[algorithm], buffer_size=100, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    observations = np.random.default_rng(0).random((rows, *model.observation_space.shape), np.float32).squeeze()
    return rows * calls_per_second(partial(model.predict, observations, deterministic=True))


def shipped(game: str, rows: int, **keywords: int) -> float:
    import gymnasium as gym

    import sb3_lab

    env = gym.make(f"sb3_lab/{game}", **keywords) if rows == 1 else gym.make_vec(f"sb3_lab/{game}", rows, **keywords)
    return rows * calls_per_second(partial(sb3_lab.pretrained(game).predict, env.reset(seed=0)[0], deterministic=True))


def _against_peers(algorithm: str, rows: int) -> Case:
    ours, sb3, sbx = (partial(untrained, name, algorithm, rows) for name in ("sb3_lab", "stable_baselines3", "sbx"))
    contenders = [Contender("ours", ours), Contender("SB3", sb3, True), Contender("SBX", sbx, True, "peers")]
    return Case(f"{algorithm}, 64x64, {rows} at a time", "observations/s", contenders)


def _shipped(label: str, game: str, **keywords: int) -> Case:
    contenders = [Contender(f"{rows} at a time", partial(shipped, game, rows, **keywords)) for rows in (1, BATCH)]
    return Case(f"The shipped agent, {label}", "observations/s", contenders)


CASES = [
    *(_against_peers(algorithm, rows) for algorithm in TASKS for rows in (1, BATCH)),
    *(_shipped(game, game) for game in ("Labyrinth-v0", "FlappyBirdPixels-v0", "Reacher-v0")),
    _shipped("13x13 Labyrinth with four players", "Labyrinth-v0", size=13, players=4),
]
