"""Small agents of every class, and ways to compare and tamper with them."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

import sb3_lab
from sb3_lab import stock
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.attributes import get_declared_names


class AllLegal(gym.Wrapper):
    def action_masks(self):
        return np.ones(self.action_space.n, bool)


class MaskOnlyInInfo(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {"action_mask": np.array([True, True, False])}

    def step(self, action):
        observation, *outcome, _ = self.env.step(action)
        return observation, *outcome, {"action_mask": np.array([observation[1] > 0, True, observation[1] <= 0])}


def lanes(env_id, **kwargs):
    return sb3_lab.make_vec_env(env_id, n_envs=2, seed=0, **kwargs)


def off_policy(cls, env, **changes):
    settings = {"learning_starts": 16, "batch_size": 8, "buffer_size": 200, "train_freq": 4, "seed": 0}
    settings |= {"policy_kwargs": {"net_arch": [8]}, "learning_rate": LinearSchedule(1e-2, 1e-3, 1.0)}
    return cls(**{"policy": "MlpPolicy", "env": env} | settings | changes)


def on_policy(cls, env, **changes):
    settings = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
    return cls(**{"policy": "MlpPolicy", "env": env} | settings | changes)


def drifting_noise():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5))


EVERY_SWITCH = dict.fromkeys(["double", "dueling", "noisy", "distributional", "prioritized"], True) | {"n_steps": 3}
AGENTS = {
    "dqn": lambda: off_policy(sb3_lab.DQN, lanes("CartPole-v1")),
    "rainbow": lambda: off_policy(sb3_lab.DQN, lanes("FlappyBird-v0"), **EVERY_SWITCH),
    "ddpg": lambda: off_policy(sb3_lab.DDPG, lanes("Pendulum-v1"), action_noise=drifting_noise(), prioritized=True),
    "random": lambda: sb3_lab.RandomAgent("MlpPolicy", lanes("Pendulum-v1"), seed=0),
    "tabular": lambda: sb3_lab.TabularQ("MlpPolicy", lanes("FrozenLake-v1"), seed=0),
    "value-iteration": lambda: sb3_lab.ValueIteration("MlpPolicy", lanes("FrozenLake-v1"), seed=0),
    "td3": lambda: off_policy(stock.TD3, lanes("Pendulum-v1"), action_noise=drifting_noise()),
    "sac": lambda: off_policy(stock.SAC, lanes("Pendulum-v1"), n_steps=2),
    "qrdqn": lambda: off_policy(stock.QRDQN, lanes("CartPole-v1"), policy_kwargs={"net_arch": [8], "n_quantiles": 4}),
    "ppo": lambda: on_policy(stock.PPO, lanes("CartPole-v1")),
    "maskable-ppo": lambda: on_policy(stock.MaskablePPO, lanes("CartPole-v1", wrapper_class=AllLegal)),
}


class CheckpointAt(BaseCallback):
    """Writes the agent's state at the first rollout that starts at ``step`` or later."""

    def __init__(self, step, path):
        super().__init__()
        self.step, self.path = step, path

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.step and not self.path.exists():
            write_archive(self.path, "checkpoint", self.model.get_state())

    def _on_step(self):
        return True


def assert_same(first, second):
    assert type(first) is type(second) or (isinstance(first, dict) and isinstance(second, dict))
    if isinstance(first, dict):
        assert list(first) == list(second)
        assert_same(list(first.values()), list(second.values()))
    elif isinstance(first, list | tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    elif isinstance(first, np.ndarray | np.generic | float):
        np.testing.assert_array_equal(first, second, strict=True)
    else:
        assert first == second


def predictions(agent):
    agent.observation_space.seed(0)
    observations = [agent.observation_space.sample() for _ in range(20)]
    return np.array([agent.predict(observation, deterministic=True)[0] for observation in observations])


def find_undeclared_names(instance, names):
    """The ``names`` that neither a class of sb3_lab declares nor a class of SB3 or Gymnasium assigns."""
    bases = [base for base in type(instance).__mro__ if not base.__module__.startswith("sb3_lab")]
    inherited = {name for base in bases for name in vars(base).get("__static_attributes__", ())}
    return set(names) - inherited - get_declared_names(type(instance))


def tamper(path, **attributes):
    model = read_archive(path, "model")
    model["attributes"] |= attributes
    model["undeclared"] += attributes
    write_archive(path, "model", model)


def a_class(name):
    return {"@": "class", "value": name}
