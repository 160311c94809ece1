"""One run of `time_to_score`, which prints its seconds, steps and success: ``ENV PACKAGE SETTINGS SEED [STEPS]``."""

import importlib
import importlib.util
import inspect
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

import sb3_lab
from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.scoring import Evaluator, get_periodic_seed
from sb3_lab.runs.factory.building import get_learner_arguments, make_env

EPISODES = 20


class Task(NamedTuple):
    algo: str
    score: float
    check_every: int  # steps


TASKS = {
    "CartPole-v1": Task("dqn", 475, 2_000),
    "Acrobot-v1": Task("dqn", -100, 4_000),
    "Pendulum-v1": Task("ddpg", -200, 1_000),
    "LunarLander-v3": Task("dqn", 200, 10_000),
    "Reacher-v0": Task("ddpg", 30, 20_000),
}


class Stopwatch(BaseCallback):
    """Stops at the score. Reacher is judged by its own rule: the mean of the 20 training arms."""

    leaves_model_alone = True  # as `train` says of its own callback

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._task, self._due = TASKS[config.env], TASKS[config.env].check_every
        self._scorer = None if config.env == "Reacher-v0" else Evaluator(config, EPISODES, get_periodic_seed(config))
        self.has_scored, self._start = False, time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start

    def _on_step(self) -> bool:
        if self.num_timesteps > self._due:
            self._due += self._task.check_every
            before = time.process_time()
            self.has_scored = self._score() >= self._task.score
            self._start += time.process_time() - before
        return not self.has_scored

    def _score(self) -> float:
        if self._scorer:
            return self._scorer(self.model).mean_return
        return float(np.mean([episode["r"] for episode in self.model.ep_info_buffer or ()][-EPISODES:] or [0]))


def zoo_file(algo: str) -> Path:
    return Path(importlib.util.find_spec("rl_zoo3").origin).parent / "hyperparams" / f"{algo}.yml"


def config_of(env: str, settings: str) -> Config:
    algo = TASKS[env].algo
    if settings != "zoo":
        return sb3_lab.preset(algo, env, None if settings == "ours" else settings)
    return sb3_lab.preset(algo, env, conf=zoo_file(algo), params={"n_envs": EPISODES} if env == "Reacher-v0" else {})


def peer_model(package: str, config: Config) -> Any:
    """With the ``n_envs``, wrappers and normalisation of ``config``, and every argument that the peer has."""
    env, learner = make_env(config, seed=config.seed), getattr(importlib.import_module(package), config.algo.upper())
    if config.normalize and config.normalize.norm_obs:  # a peer's policy cannot do that itself
        inner = env.venv if config.normalize.norm_reward else env
        env = VecNormalize(inner, **{"gamma": config.gamma} | config.normalize.model_dump(exclude_none=True))
    accepted = inspect.signature(learner).parameters
    arguments = {name: value for name, value in get_learner_arguments(config, env).items() if name in accepted}
    if config.algo == "dqn":  # SBX's default is wider than SB3's and ours
        arguments["policy_kwargs"] = {"net_arch": [64, 64]} | arguments["policy_kwargs"]
    return learner(env=env, seed=config.seed, **arguments)


def main(env: str, package: str, settings: str, seed: str, steps: str = "") -> None:
    config = config_of(env, settings).changed(seed=int(seed))
    model = sb3_lab.build(config) if package == "sb3_lab" else peer_model(package, config)
    stopwatch = Stopwatch(config)
    model.learn(int(steps or config.n_timesteps), stopwatch)
    print(stopwatch.seconds, model.num_timesteps, int(stopwatch.has_scored))


if __name__ == "__main__":
    main(*sys.argv[1:])
