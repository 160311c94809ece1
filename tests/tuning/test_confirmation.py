import re

import numpy as np
import pytest
from scipy import stats

from sb3_lab import preset

FLAGS = "--n-trials", 7, "--pruner", "none", "--finalists", 2, "--selection-seeds", 2, "--report-seeds", 3
GAMMAS = "gamma: {low: 0.1, high: 0.9}"


def noise(config):
    return np.random.default_rng([config.seed, int(config.gamma * 1e4)]).normal(scale=1e-3)


def test_a_lucky_trial_loses_to_a_better_one_on_fresh_seeds(lab, toy):
    toy.score = lambda config: 9 if len(toy.runs) == 2 else -config.gamma + noise(config)
    result = lab(*lab.space(GAMMAS), *FLAGS)
    best = min(toy.runs[:7], key=lambda config: config.gamma)
    assert best is not toy.runs[1]
    assert preset(conf=lab.folder / "best.yml") == best
    assert f"Winner: trial {toy.runs.index(best)}, which beat the starting settings" in result.out


def test_the_report_is_on_fresh_seeds_and_its_runs_are_not_trials(lab, toy):
    toy.score = lambda config: -config.gamma + 100 * noise(config)
    result = lab(*lab.space(GAMMAS), *FLAGS)
    searched, selected, reported = (
        {run.seed for run in runs} for runs in (toy.runs[:7], toy.runs[7:13], toy.runs[13:])
    )
    assert (len(searched | selected | reported), len(toy.runs), len(lab.trials())) == (7 + 2 + 3, 7 + 6 + 6, 7)
    values = [toy.score(run) for run in toy.runs[13:] if run.gamma < 0.9]
    printed = re.search(r"other fresh seeds.*\n.*: (\S+) over 3 seeds \(95% t interval (\S+) to (\S+)\)", result.out)
    expected = np.mean(values), *stats.ttest_1samp(values, 0).confidence_interval()
    assert list(map(float, printed.groups())) == pytest.approx(expected, rel=1e-3)
    assert {int(row["seed"]) for row in lab.table("confirmation.csv")} == selected | reported


def test_it_says_when_nothing_beat_the_start(lab, toy):
    toy.score = lambda config: 9 if len(toy.runs) == 2 else config.gamma
    assert "Nothing beat the starting settings" in lab(*lab.space(GAMMAS), *FLAGS).out
    assert preset(conf=lab.folder / "best.yml") == toy.runs[0]


def test_a_lead_within_the_noise_is_not_called_a_win(lab, toy):
    toy.score = lambda config: 0 if config.gamma > 0.9 else {14: -1, 15: -1}.get(len(toy.runs), 1)
    assert "Nothing clearly beat the starting settings" in lab(*lab.space(GAMMAS), *FLAGS).out


def test_a_finished_study_reports_again_without_training(lab, toy):
    first = lab(*FLAGS).out
    toy.runs.clear()
    assert lab(*FLAGS).out.partition("Trials:")[2] == first.partition("Trials:")[2]
    assert not toy.runs


def test_a_confirmed_winner_outlives_an_unconfirmed_continuation(lab, toy):
    lab(*FLAGS)
    winner = preset(conf=lab.folder / "best.yml")
    toy.score = lambda config: 9
    lab(*FLAGS, "--n-trials", 8, "--finalists", 0)
    assert (preset(conf=lab.folder / "confirmed.yml"), preset(conf=lab.folder / "best.yml")) == (winner, toy.runs[-1])


def test_a_target_that_no_trial_reaches_gives_no_winner(lab, toy):
    result = lab("--target", 1, "--n-trials", 2)
    assert (result.status, len(toy.runs), (lab.folder / "best.yml").exists()) == (2, 2, False)
    assert "Lower --target" in result.err
