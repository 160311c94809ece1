"""A peer's scores over a fixed time, with RL Zoo's settings: ``ENV PACKAGE ALGO SEED SECONDS``."""

import sys
import time

from stable_baselines3.common.callbacks import BaseCallback

import sb3_lab
from benchmarks.timed_run import peer_model, zoo_file
from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.scoring import Evaluator, get_periodic_seed

CHECKS, EPISODES = 10, 5  # as in our own run


class Curve(BaseCallback):
    def __init__(self, config: Config, seconds: float) -> None:
        super().__init__()
        self.scores: list[float] = []
        self._scorer, self._interval = Evaluator(config, EPISODES, get_periodic_seed(config)), seconds / CHECKS
        self._due = time.process_time() + self._interval

    def _on_step(self) -> bool:
        if time.process_time() >= self._due:
            self.scores.append(self._scorer(self.model).mean_return)
            self._due = time.process_time() + self._interval
        return len(self.scores) < CHECKS


def main(env: str, package: str, algo: str, seed: str, seconds: str) -> None:
    tuned_on = env.replace("-v5", "-v4")  # RL Zoo has no entries for the newest MuJoCo tasks
    settings = sb3_lab.preset(algo, tuned_on, conf=zoo_file(algo), params={"seed": int(seed)})
    config = settings.model_copy(update={"env": env})
    model = peer_model(package, config)
    model.learn(config.n_timesteps, curve := Curve(config, float(seconds)))
    print(f"{model.num_timesteps:,} steps;", *(f"{score:.4g}" for score in curve.scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
