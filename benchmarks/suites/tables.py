"""Tabular Q-learning. SB3 and SBX have none, so the peer is the textbook loop over one Gymnasium environment."""

import time
from functools import partial

import numpy as np

from benchmarks.case import Case, Contender, calls_per_second

STEPS = 40_000


def _agent(env: str, **changes: int):
    import sb3_lab

    return sb3_lab.build(sb3_lab.preset("tabular", env).changed(changes), seed=0)


def learning(env: str, n_envs: int, steps: int = STEPS) -> float:
    agent = _agent(env, n_envs=n_envs).learn(n_envs)
    return steps * calls_per_second(partial(agent.learn, steps))


def textbook_loop() -> float:
    import gymnasium as gym

    env, rng, q = gym.make("FrozenLake-v1"), np.random.default_rng(0), np.zeros((16, 4))
    state, began = env.reset(seed=0)[0], time.perf_counter()
    for _ in range(STEPS):
        action = rng.integers(4) if rng.random() < 0.1 else q[state].argmax()
        reached, reward, terminated, truncated, _ = env.step(action)
        q[state, action] += 0.1 * (reward + 0.99 * q[reached].max() * (not terminated) - q[state, action])
        state = env.reset()[0] if terminated or truncated else reached
    return STEPS / (time.perf_counter() - began)


def predicting(rows: int) -> float:
    agent, observations = _agent("FlappyBird-v0", n_envs=1), np.zeros((rows, 6), np.float32).squeeze()
    return rows * calls_per_second(partial(agent.predict, observations, deterministic=True))


CASES = [
    Case(
        "Q-learning, FrozenLake",
        "steps/s",
        [
            Contender("the preset's 32 envs", partial(learning, "FrozenLake-v1", 32)),
            Contender("1 env", partial(learning, "FrozenLake-v1", 1, STEPS // 10)),
            Contender("textbook loop", textbook_loop, peer=True),
        ],
    ),
    Case(
        "Q-learning, Flappy Bird, 144,000 states",
        "steps/s",
        [
            Contender(f"{n_envs:,} envs", partial(learning, "FlappyBird-v0", n_envs, 500 * n_envs))
            for n_envs in (20, 1024)
        ],
    ),
    Case(
        "predict from that table",
        "observations/s",
        [Contender(f"{rows} at a time", partial(predicting, rows)) for rows in (1, 256)],
    ),
]
