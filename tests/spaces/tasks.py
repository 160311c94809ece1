"""Environments of any spaces, and random spaces for them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sb3_lab
from sb3_lab import stock

OFF_POLICY = {"buffer_size": 200, "learning_starts": 10, "batch_size": 8, "train_freq": 4}
ON_POLICY = {"n_steps": 12, "batch_size": 12, "n_epochs": 1}
LEARNERS = {
    "dqn": (sb3_lab.DQN, OFF_POLICY),
    "sac": (sb3_lab.SAC, OFF_POLICY),
    "td3": (sb3_lab.TD3, OFF_POLICY),
    "ddpg": (sb3_lab.DDPG, OFF_POLICY),
    "stock td3": (stock.TD3, OFF_POLICY),
    "qrdqn": (stock.QRDQN, OFF_POLICY),
    "ppo": (stock.PPO, ON_POLICY),
}


def learner(name, env, policy="MultiInputPolicy", **settings):
    cls, usual = LEARNERS[name]
    return cls(policy, env, **{"seed": 0, "policy_kwargs": {"net_arch": [8]}, **usual, **settings})


class Strict(gym.Env):
    """Gives random observations, and fails on any action outside its space."""

    def __init__(self, observations=None, actions=None, length=5):
        self.observation_space = spaces.Box(-1, 1, (3,)) if observations is None else observations
        self.action_space = spaces.Discrete(3) if actions is None else actions
        self.length, self.sent = length, []
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        is_scalar_box = isinstance(self.action_space, spaces.Box) and not self.action_space.shape
        assert self.action_space.contains(np.asarray(action) if is_scalar_box else action), repr(action)
        self.age += 1
        self.sent.append(action)
        return self.observation_space.sample(), 1.0, self.age >= self.length, False, {}


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_shape(rng):
    return pick(rng, (), (1,), (3,), (2, 2))


def random_finite(rng):
    shape, start = pick(rng, (1,), (2,), (2, 2)), pick(rng, 0, 0, -2, 5)
    return pick(
        rng,
        spaces.Discrete(rng.integers(1, 5), start=start, dtype=pick(rng, np.int64, np.int32)),
        spaces.MultiDiscrete(rng.integers(1, 4, shape), pick(rng, np.int64, np.int8), start=np.full(shape, start)),
        spaces.MultiBinary(pick(rng, 2, [2], [2, 2])),
        spaces.Box(start, start + 2, pick(rng, (), (2,)), pick(rng, np.int64, np.int16)),
    )


def random_box(rng):
    shape, dtype = random_shape(rng), pick(rng, np.float32, np.float64)
    low, high = pick(rng, (-1, 1), (0.1, 0.9), (-0.7, 0.3), (3, 3), (0, np.inf), (-np.inf, 2), (-np.inf, np.inf))
    return pick(
        rng,
        *[spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)] * 3,
        spaces.Box(pick(rng, 0, 4), pick(rng, 9, 200), shape, pick(rng, np.int64, np.uint8)),
        spaces.Box(0, np.inf, shape, np.int32),
    )


def random_observed(rng):
    grid = pick(rng, spaces.Box(0, 255, (5, 5, 3), np.uint8), spaces.Box(0, 1, (4, 4, 2), bool))
    return pick(rng, random_finite(rng), random_box(rng), random_finite(rng), random_box(rng), grid)


def random_structure(rng, leaf, depth):
    kind = pick(rng, "leaf", "dict", "dict", "tuple") if depth else "leaf"
    if kind == "leaf":
        return leaf(rng)
    parts = [random_structure(rng, leaf, depth - 1) for _ in range(rng.integers(1, 3))]
    keys = pick(rng, ("b", "a"), ("items", "x.y"), (1, 0))
    return spaces.Tuple(parts) if kind == "tuple" else spaces.Dict(list(zip(keys, parts, strict=False)))
