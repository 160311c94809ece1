import signal
import time
import weakref
from datetime import timedelta

import pytest
from optuna.trial import TrialState

from sb3_lab import preset, train, tune
from sb3_lab.errors import DivergenceError
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from sb3_lab.runs.training import setup
from sb3_lab.studies.tuning.search import MAX_CONSECUTIVE_FAILURES

SEARCH_ONLY = ("--finalists", 0)
EPSILONS = "exploration_final_eps: {low: 0.01, high: 0.3}"


def states(lab):
    return [row["state"] for row in lab.table()]


def raising(error):
    raise error


def test_training_with_best_yml_gives_the_trials_score(lab, tmp_path):
    flags = "--algo", "dqn", "--env", "CartPole-v1", "--eval-episodes", 3, "-params", "learning_starts:100"
    assert lab(*flags, "--n-trials", 4, "--pruner", "none", *SEARCH_ONLY).status == 0
    best = max(lab.trials(), key=lambda trial: trial.value)
    assert preset(conf=lab.folder / "best.yml").seed == best.user_attrs["seed"]
    assert train.main(["-conf", str(lab.folder / "best.yml"), "-f", str(tmp_path), "--verbose", "0"]) == 0
    evaluations = read_evaluations(tmp_path / "dqn" / "CartPole-v1_1" / "evaluations.npz")
    assert [each.mean_return for each in evaluations] == [*best.intermediate_values.values(), best.value]
    assert all((lab.folder / name).read_bytes().startswith(b"\x89PNG") for name in ("history.png", "importance.png"))


def test_a_finished_trials_buffer_is_freed_before_the_next_trial(lab, monkeypatch):
    buffers, alive, build = weakref.WeakSet(), [], setup.build_as_stored

    def watched(config):
        alive.append(len(buffers))
        buffers.add((agent := build(config)).replay_buffer)
        return agent

    monkeypatch.setattr(setup, "build_as_stored", watched)
    monkeypatch.setattr("sb3_lab.studies.tuning.plots.draw_plots", lambda study: None)
    lab("--algo", "dqn", "--env", "CartPole-v1", "--eval-episodes", 1, "--n-trials", 4, *SEARCH_ONLY)
    assert alive == [0] * 4


def test_the_starting_settings_are_the_first_trial_even_outside_the_space(lab, toy):
    lab(*lab.space("gamma: [0.5, 0.6]"), "--n-trials", 3, *SEARCH_ONLY)
    assert [config.gamma in (0.5, 0.6) for config in toy.runs] == [False, True, True]
    assert toy.runs[0].gamma == preset("tabular", "FrozenLake-v1").gamma == float(lab.table()[0]["gamma"])


def test_a_dependent_setting_is_drawn_only_under_its_switch(lab, toy):
    space = lab.space("priority_alpha: {low: 0.1, high: 0.9, when: prioritized}\n  prioritized: [false, true]")
    lab("--algo", "dqn", *space, "--n-trials", 8, *SEARCH_ONLY)
    drawn = {(trial.params["prioritized"], "priority_alpha" in trial.params) for trial in lab.trials()}
    assert drawn == {(False, False), (True, True)}


def test_a_second_command_continues_with_new_trials_up_to_the_total(lab, toy):
    lab("--n-trials", 3, *SEARCH_ONLY)
    assert "Continuing after 3 trials" in lab("--n-trials", 6, *SEARCH_ONLY).out
    lab("--n-trials", 6, *SEARCH_ONLY)
    assert (
        len(toy.runs) == len({run.exploration_fraction for run in toy.runs}) == len({run.seed for run in toy.runs}) == 6
    )


@pytest.mark.parametrize(
    ("flags", "what"),
    [
        (("--algo", "value-iteration"), "algorithm"),
        (("--env", "FrozenLake8x8-v1"), "environment"),
        (("-params", "gamma:0.9"), "search space (in gamma)"),
        (("-n", 800), "setting n_timesteps (600, not 800)"),
        (("--target", 1), "objective"),
    ],
)
def test_changing_a_study_under_its_name_is_refused(lab, toy, flags, what):
    lab("--n-trials", 1, *SEARCH_ONLY)
    result = lab("--n-trials", 2, *flags)
    assert (result.status, len(lab.trials())) == (2, 1)
    assert f"another {what}" in result.err


def test_a_study_goes_on_from_its_own_files_once_its_preset_and_space_are_gone(lab, toy):
    space = (
        "learning_rate: {low: 0.01, high: 0.5, log: true}\n  gamma: {low: 0.5, high: 0.9, step: 0.1}\n  bins: [null, 4]"
    )
    lab(*lab.space(space), "-params", "initial_value:3", "--n-trials", 2, *SEARCH_ONLY)
    flags = "-conf", lab.folder / "start.yml", "--space", lab.folder / "searched.yml"
    assert " ".join(map(str, flags)) in lab("--n-trials", 4, *SEARCH_ONLY).err
    assert lab(*flags, "--n-trials", 4, *SEARCH_ONLY).status == 0
    assert [(run.initial_value, run.learning_rate[:4]) for run in toy.runs] == [(3, "lin_")] * 4


def test_pruned_trials_count_towards_the_total_and_are_the_poor_ones(lab, toy):
    lab(*lab.space(EPSILONS), "--n-trials", 16, "--sampler", "random", *SEARCH_ONLY)
    scores = {state: [] for state in ("complete", "pruned")}
    for state, config in zip(states(lab), toy.runs, strict=True):
        scores[state].append(toy.score(config))
    assert len(scores["complete"]) + len(scores["pruned"]) == 16
    assert max(scores["pruned"]) < sorted(scores["complete"])[len(scores["complete"]) // 2]


def test_divergence_is_a_failed_trial_with_its_reason_and_does_not_count(lab, toy):
    toy.score = lambda config: raising(DivergenceError("=the loss is nan")) if len(toy.runs) == 2 else 0
    assert lab("--n-trials", 3, *SEARCH_ONLY).status == 0
    assert states(lab) == ["complete", "fail", "complete", "complete"]
    assert lab.table()[1]["failure"] == "'=the loss is nan"  # kept as text in a spreadsheet


def test_a_bug_stops_the_study(lab, toy):
    toy.score = lambda config: 1 / (2 - len(toy.runs))
    with pytest.raises(ZeroDivisionError):
        lab("--n-trials", 5)
    assert states(lab) == ["complete", "fail"]


def test_a_study_whose_trials_keep_failing_stops_and_can_go_on_once_mended(lab, toy):
    toy.score = lambda config: raising(DivergenceError("the reward is inf"))
    result = lab("--n-trials", 2)
    assert (result.status, states(lab)) == (2, ["fail"] * MAX_CONSECUTIVE_FAILURES)
    assert "the reward is inf" in result.err
    toy.score = lambda config: 0
    assert lab("--n-trials", 2, *SEARCH_ONLY).status == 0
    assert [row["start"] for row in lab.table()[-2:]] == ["True", "False"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_the_finished_trials_and_writes_the_best_so_far(lab, toy, number, status):
    toy.score = lambda config: signal.raise_signal(number) if len(toy.runs) == 3 else len(toy.runs)
    assert lab("--n-trials", 9).status == status
    assert [trial.state for trial in lab.trials()] == [TrialState.COMPLETE] * 2 + [TrialState.FAIL]
    assert preset(conf=lab.folder / "best.yml") == toy.runs[1]


def test_a_timeout_covers_the_confirmation_too(lab, toy, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10.0 * len(toy.runs))
    monkeypatch.setattr("optuna.trial.FrozenTrial.duration", timedelta(seconds=10))
    result = lab(*lab.space(EPSILONS), "--timeout", 200, "--finalists", 1, "--selection-seeds", 2, "--report-seeds", 2)
    assert 16 <= len(toy.runs) <= 20
    assert "on other fresh seeds" in result.out


def test_the_cost_of_a_target_is_minimised_and_a_miss_has_no_value(lab, toy):
    toy.score = lambda config: {0.5: 0.5, 0.6: 3.0}.get(config.gamma, 1.0)
    flags = "--objective", "time", "--target", 1, "--n-trials", 8, "--pruner", "none"
    lab(*lab.space("gamma: [0.5, 0.6]"), *flags, *SEARCH_ONLY)
    outcomes = {(row["gamma"], row["state"], row["value"]) for row in lab.table()[1:]}
    assert outcomes == {("0.5", "pruned", ""), ("0.6", "complete", "2.0")}
    assert (lab.table()[0]["value"], preset(conf=lab.folder / "best.yml").gamma) == ("6.0", 0.6)


def test_a_trial_far_slower_than_the_others_is_stopped_before_it_reaches_the_target(lab, toy):
    toy.score = lambda config: 1.0 if len(toy.runs) == 7 else 6.0  # the target at 600 steps, else at 100
    lab("--objective", "steps", "--target", 1, "--eval-freq", 100, "--n-trials", 8, "--pruner", "halving", *SEARCH_ONLY)
    assert states(lab) == ["complete"] * 6 + ["pruned", "complete"]
    assert len(lab.trials()[6].intermediate_values) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--algo", "td3"), "needs Box actions"),
        (("--algo", "random"), "no settings to tune"),
        (("--objective", "time"), "need a --target"),
        (("--timeout", 0), "positive"),
        (("--study-name", ".."), "short name"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(lab, flags, cause):
    result = lab(*flags)
    assert (result.status, result.err.count("\n"), list(lab.logs.iterdir())) == (2, 1, [])
    assert cause in result.err


def test_a_studys_name_stays_text_in_its_path(lab, toy):
    assert lab("--study-name", "../a{0}?b", "--n-trials", 1, *SEARCH_ONLY).status == 0
    assert [path.parent.parent for path in lab.logs.rglob("study.db")] == [lab.logs / "studies"]


def test_with_no_arguments_it_says_first_that_it_tunes_labyrinth_for_ten_minutes(monkeypatch, capsys):
    monkeypatch.setattr("sb3_lab.studies.workers.WorkerPool.run", lambda *_, **__: raising(KeyboardInterrupt()))
    assert tune.main([]) == 130
    assert capsys.readouterr().out.startswith("Tuning dqn on Labyrinth-v0 for about 10 minutes")
