import csv
import math
import types

import numpy as np
import optuna
import pytest

from sb3_lab import tune
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.training import training
from sb3_lab.studies.tuning import plots


class Lab:
    """The `tune` command in this process, in a folder of its own."""

    def __init__(self, folder, capsys):
        self.logs, self.folder, self.capsys = folder, folder / "studies" / "study", capsys
        self.flags = ["--algo", "tabular", "--env", "FrozenLake-v1", "-n", "600", "--eval-freq", "200", "--seed", "0"]
        self.flags += ["--workers", "1", "--study-name", "study", "-f", str(folder)]

    def __call__(self, *flags):
        status = tune.main([*self.flags, *map(str, flags)])
        return types.SimpleNamespace(status=status, **self.capsys.readouterr()._asdict())

    def space(self, text):
        (self.logs / "space.yml").write_text(f"default:\n  {text}\n")
        return "--space", self.logs / "space.yml"

    def table(self, name="trials.csv"):
        with (self.folder / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def study(self):
        return optuna.load_study(study_name="study", storage=f"sqlite:///{self.folder / 'study.db'}")

    def trials(self):
        return self.study().trials


@pytest.fixture
def lab(tmp_path, capsys):
    return Lab(tmp_path, capsys)


@pytest.fixture
def toy(monkeypatch):
    """Stands in for training: a run's score rises evenly to `toy.score(config)`. `toy.runs` lists the configs."""
    toy = types.SimpleNamespace(runs=[], score=lambda config: -abs(math.log(config.exploration_final_eps / 0.2)))
    replace_training(toy, monkeypatch)
    return toy


def replace_training(toy, monkeypatch):
    def train(config, on_evaluation):
        toy.runs.append(config.model_copy(update={"step_seconds": None}))  # a trial pins it, and best.yml does not
        final, evaluations = toy.score(config), []
        for steps in range(config.eval_interval, config.n_timesteps + 1, config.eval_interval):
            score = final * steps / config.n_timesteps
            evaluations.append(Evaluation(np.array([score]), np.array([1]), timesteps=steps, seconds=steps / 100))
            on_evaluation(evaluations[-1])
        return types.SimpleNamespace(evaluations=evaluations)

    monkeypatch.setattr(training, "train_run", train)
    monkeypatch.setattr(plots, "draw_plots", lambda study: None)
    monkeypatch.setattr("gc.unfreeze", lambda: None)  # or each study would search the libraries for cycles
