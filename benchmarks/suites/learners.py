"""Training beside SB3 and SBX: same settings, same number of updates, one plain environment."""

import copy
import importlib
import os
import tempfile
import time
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.case import Case, Contender

SMALL_DQN = {"buffer_size": 100_000, "policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 32, "train_freq": 4}
ZOO_DQN = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
SMALL_DDPG = {"buffer_size": 100_000, "batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}}
WIDE_DDPG = {"buffer_size": 100_000, "batch_size": 256, "policy_kwargs": {"net_arch": [400, 300]}}
SMALL_TWINS = {"buffer_size": 100_000, "batch_size": 256, "policy_kwargs": {"net_arch": [64, 64]}}
WIDE_TWINS = SMALL_TWINS | {"policy_kwargs": {"net_arch": [256, 256]}}
CNN_DQN = {"buffer_size": 2_000, "learning_starts": 32}
CNN_OF_2013 = CNN_DQN | {"layers": "LAYERS_OF_2013", "dense": 256}
LIGHT_CNN = CNN_DQN | {"layers": "LIGHT_LAYERS", "dense": 128}
RAINBOW = dict.fromkeys(("double", "dueling", "noisy", "distributional", "prioritized"), True) | {"n_steps": 3}
SB3 = "stable_baselines3"


def _model(package: str, algorithm: str, env: str, settings: dict[str, Any]) -> Any:
    policy = "CnnPolicy" if "Pixels" in env else "MlpPolicy"
    if policy == "CnnPolicy":
        settings = _with_convolutions(**settings)
    return getattr(importlib.import_module(package), algorithm)(policy, env, seed=0, **copy.deepcopy(settings))


def _with_convolutions(layers: str | None = None, dense: int = 0, **settings: Any) -> dict[str, Any]:
    """``layers`` names one of our stacks, which SB3 can take too. Without it the network is the Nature CNN."""
    from sb3_lab.dqn import pixels

    if layers is None:
        return settings
    stack = {
        "features_extractor_class": pixels.ConvStack,
        "features_extractor_kwargs": {"layers": getattr(pixels, layers)},
    }
    return settings | {"policy_kwargs": stack | {"net_arch": [dense]}}


def steps_per_second(package: str, algorithm: str, env: str, steps: int, settings: dict[str, Any]) -> float:
    return _second_learn(_model(package, algorithm, env, settings), steps)


def _second_learn(model: Any, steps: int) -> float:
    """Steps a second, after a first ``learn`` that fills the warm-up and lets everything compile."""
    model.learn(model.learning_starts + max(2 * model.train_freq.frequency * model.n_envs, 64))
    getattr(model, "prepare", int)()  # acting, which exploration may not have needed yet
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def labyrinth_steps_per_second(size: int) -> float:
    import sb3_lab

    model = sb3_lab.build(sb3_lab.preset("dqn", "Labyrinth-v0", env_kwargs={"size": size}), seed=0)
    return _second_learn(model, 1280)


def builds_per_second(algorithm: str, env: str, settings: dict[str, Any], cached: bool) -> float:
    """Of all that one model compiles, tracing included."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SB3_LAB_CACHE=cache):
        for _ in range(1 + cached):
            model = _model("sb3_lab", algorithm, env, settings | {"compile": True}).learn(1)
            start = time.perf_counter()
            model.prepare()
        return 1 / (time.perf_counter() - start)


def _building(name: str, algorithm: str, env: str, settings: dict[str, Any]) -> Case:
    measure = partial(builds_per_second, algorithm, env, settings)
    contenders = [Contender("the first", partial(measure, False)), Contender("cached", partial(measure, True))]
    return Case(f"Compiling {name}", "builds/s", contenders)


def _training(name: str, algorithm: str, env: str, steps: int, settings: dict[str, Any], **ours: Any) -> Case:
    def timed(package: str, **extra: Any) -> Any:
        return partial(steps_per_second, package, algorithm, env, steps, settings | extra)

    contenders = [Contender(label, timed("sb3_lab", **extra)) for label, extra in ours.items()]
    contenders.append(Contender("SB3", timed(SB3), peer=True))
    if "Pixels" not in env:
        contenders.append(Contender("SBX", timed("sbx"), peer=True, python="peers"))
    return Case(name, "steps/s", contenders)


def _switch(label: str, settings: dict[str, Any]) -> Contender:
    settings = SMALL_DQN | settings | {"compile": True}
    return Contender(label, partial(steps_per_second, "sb3_lab", "DQN", "CartPole-v1", 10_000, settings))


def _ddpg_switch(name: str, value: Any) -> Contender:
    settings = SMALL_DDPG | {name: value, "compile": True}
    return Contender(name, partial(steps_per_second, "sb3_lab", "DDPG", "Pendulum-v1", 2000, settings))


_PLAIN = {"compiled": {"compile": True}, "eager": {"compile": False}}
_WIDE = {"bfloat16": {"compile": True, "bfloat16": "auto"}, **_PLAIN}

CASES = [
    _training("DQN, CartPole, 64x64", "DQN", "CartPole-v1", 10_000, SMALL_DQN, **_PLAIN),
    _training("DQN, CartPole, RL Zoo's 256x256", "DQN", "CartPole-v1", 5120, ZOO_DQN, **_WIDE),
    _training("DQN, pixels, Nature CNN", "DQN", "FlappyBirdPixels-v0", 200, CNN_DQN, **_WIDE),
    _training("DQN, pixels, the CNN of 2013", "DQN", "FlappyBirdPixels-v0", 400, CNN_OF_2013, **_WIDE),
    _training("DQN, pixels, the Flappy Bird CNN", "DQN", "FlappyBirdPixels-v0", 400, LIGHT_CNN, **_WIDE),
    _training("DDPG, Pendulum, 64x64", "DDPG", "Pendulum-v1", 2000, SMALL_DDPG, **_PLAIN),
    _training("DDPG, Pendulum, 400x300", "DDPG", "Pendulum-v1", 300, WIDE_DDPG, **_WIDE),
    _training("TD3, Pendulum, 64x64", "TD3", "Pendulum-v1", 600, SMALL_TWINS, **_PLAIN),
    _training("TD3, Pendulum, 256x256", "TD3", "Pendulum-v1", 200, WIDE_TWINS, **_WIDE),
    _training("SAC, Pendulum, 64x64", "SAC", "Pendulum-v1", 500, SMALL_TWINS, **_PLAIN),
    _training("SAC, Pendulum, 256x256", "SAC", "Pendulum-v1", 150, WIDE_TWINS, **_WIDE),
    Case(
        "DQN switches, CartPole, 64x64, compiled",
        "steps/s",
        [
            *(_switch(name, {name: value}) for name, value in RAINBOW.items()),
            _switch("all six", RAINBOW),
            _switch("no target network", {"target_network": False}),
        ],
    ),
    Case(
        "DDPG switches, Pendulum, 64x64, compiled",
        "steps/s",
        [_ddpg_switch("prioritized", True), _ddpg_switch("n_steps", 3)],
    ),
    Case(
        "The Labyrinth preset, 32 envs",
        "steps/s",
        [Contender(f"{size}x{size}", partial(labyrinth_steps_per_second, size)) for size in (5, 7, 13)],
    ),
    _building("DQN, 64x64", "DQN", "CartPole-v1", SMALL_DQN),
    _building("SAC, 256x256, with LayerNorm", "SAC", "Pendulum-v1", WIDE_TWINS | {"layer_norm": True}),
]
