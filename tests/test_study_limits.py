"""`compare` and `tune` under a step budget, an instance limit and a cost limit."""

import csv
import time
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab import compare

STEP_COUNT, EPISODE_LENGTH = 300, 5


class SlowPlant(gym.Env):
    """Only one instance may be open. Each step appends a byte to steps.log."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self):
        Path("license").mkdir()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(0.003)
        with Path("steps.log").open("a") as log:
            log.write(".")
        return 0, action + self.np_random.random(), False, False, {}

    def close(self):
        if Path("license").exists():
            Path("license").rmdir()


class Engine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def __init__(self, power):
        self.power = power

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.power, True, False, {"cost": 2 * self.power}


def choose_one(observation):
    return 1


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_lab.studies.comparison.plot.draw_curves", lambda path, standings: path.touch())
    monkeypatch.setattr("sb3_lab.studies.tuning.plots.draw_plots", lambda study: None)
    monkeypatch.setattr("sb3_lab.runs.reporting.curve.draw_curve", lambda *arguments: None)


@pytest.fixture
def slow_config():
    settings = {"n_timesteps": STEP_COUNT, "max_env_instances": 1}
    return sb3_lab.preset("tabular", SlowPlant, params=settings, env_kwargs={"max_episode_steps": EPISODE_LENGTH})


def pop_step_count():
    step_count = Path("steps.log").stat().st_size if Path("steps.log").exists() else 0
    Path("steps.log").unlink(missing_ok=True)
    return step_count


def test_compare_keeps_to_the_step_budget_and_finds_its_runs_again(slow_config):
    pop_step_count()
    table = sb3_lab.compare_runs({"plain": slow_config}, seeds=2, reference=choose_one)
    assert 2 * STEP_COUNT < pop_step_count() <= 2 * 1.2 * STEP_COUNT
    assert table.rows[0].difference <= 0  # on equal episodes, nothing beats the optimal controller
    assert sb3_lab.compare_runs({"plain": slow_config}, seeds=2).rows[0].scores == table.rows[0].scores
    assert pop_step_count() == 0


def test_tune_keeps_to_the_step_budget_and_continues_with_the_same_one(slow_config):
    options = {"space": {"gamma": [0.5, 0.9]}, "finalists": 0, "seed": 0, "pruner": "none"}
    pop_step_count()
    study = sb3_lab.tune_run(slow_config, n_trials=2, reference=choose_one, **options)
    assert 2 * STEP_COUNT < pop_step_count() <= 2 * 1.2 * STEP_COUNT
    assert "best.yml minus reference: +0." in str(study)  # the agent is optimal too, and the episodes are equal
    assert len(sb3_lab.tune_run(slow_config, n_trials=3, **options).trials) == 3
    assert STEP_COUNT < pop_step_count() <= 1.2 * STEP_COUNT


def test_variants_above_the_cost_limit_rank_last(capsys):
    start = sb3_lab.preset("random", Engine, params={"n_timesteps": 16, "eval_freq": 16}, env_kwargs={"power": 1})
    variants = {str(power): start.changed({"env_kwargs.power": power}) for power in (1, 2, 3, 4)}
    table = sb3_lab.compare_runs(variants, seeds=1, workers=1, max_cost=4)
    assert [(row.name, row.cost) for row in table.rows] == [("2", 4), ("1", 2), ("3", 6), ("4", 8)]
    assert "4.00 (within 4)" in str(table) and "6.00 (exceeds 4)" in str(table)
    for flags, expected in [([], [8, 6, 4, 2]), (["--max-cost", "6"], [6, 4, 2, 8])]:
        assert compare.main(["logs", "-o", "read", *flags]) == 0
        rows = csv.DictReader(Path("read/summary.csv").read_text().splitlines())
        assert [float(row["cost"]) for row in rows] == expected
