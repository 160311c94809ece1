"""PPO beside SB3, sb3-contrib and SBX: same settings, one plain environment."""

import copy
import importlib
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.case import Case, Contender

WIDE = {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}


class MaskedTaxi(gym.Wrapper):
    """Gymnasium's Taxi, with its state as four numbers and its mask as ``action_masks()``."""

    def __init__(self) -> None:
        super().__init__(gym.make(next(name for name in gym.registry if name.startswith("Taxi-"))))
        self.observation_space = gym.spaces.Box(0, 4, (4,))

    def reset(self, **kwargs: Any) -> Any:
        state, self._info = self.env.reset(**kwargs)
        return self._decode(state), {}

    def step(self, action: Any) -> Any:
        state, reward, terminated, truncated, self._info = self.env.step(action)
        return self._decode(state), reward, terminated, truncated, {}

    def action_masks(self) -> np.ndarray:
        return self._info["action_mask"]

    def _decode(self, state: int) -> np.ndarray:
        return np.fromiter(self.env.unwrapped.decode(state), np.float32)


def measure_training(package: str, algorithm: str, env: Any, step_count: int, settings: dict[str, Any]) -> float:
    """Steps a CPU-second, after a first rollout and update in which everything compiles."""
    policy = "MlpLstmPolicy" if algorithm == "RecurrentPPO" else "MlpPolicy"
    cls = getattr(importlib.import_module(package), algorithm)
    model = cls(policy, env if isinstance(env, str) else env(), seed=0, **copy.deepcopy(settings)).learn(1)
    getattr(model, "prepare", int)()
    start, first_step = time.process_time(), model.num_timesteps
    model.learn(step_count, reset_num_timesteps=False)
    return (model.num_timesteps - first_step) / (time.process_time() - start)


def _make_case(name: str, algorithm: str, env: Any, step_count: int, settings: dict[str, Any]) -> Case:
    def make_measure(package: str, **extra: Any) -> Any:
        factor = 4 if package == "sb3_lab" else 1  # a sample of under a second would be mostly noise
        return partial(measure_training, package, algorithm, env, factor * step_count, settings | extra)

    contenders = [Contender("compiled", make_measure("sb3_lab", compile=True))]
    if algorithm == "PPO":
        contenders.append(Contender("SB3", make_measure("stable_baselines3"), peer=True))
        contenders.append(Contender("SBX", make_measure("sbx"), peer=True, python="peers"))
    else:
        contenders.append(Contender("sb3-contrib", make_measure("sb3_contrib"), peer=True))
    return Case(name, "steps/s", contenders)


CASES = [
    _make_case("PPO, CartPole, SB3's defaults", "PPO", "CartPole-v1", 4096, {}),
    _make_case("PPO, HalfCheetah, 256x256, batches of 256", "PPO", "HalfCheetah-v5", 4096, WIDE),
    _make_case("MaskablePPO, Taxi, the defaults", "MaskablePPO", MaskedTaxi, 4096, {}),
    _make_case("RecurrentPPO, CartPole, the defaults", "RecurrentPPO", "CartPole-v1", 512, {}),
    _make_case("RecurrentPPO, Pendulum, the defaults", "RecurrentPPO", "Pendulum-v1", 512, {}),
]
