import numpy as np
import pytest
from scipy import stats

from sb3_lab.errors import UserError
from sb3_lab.games.reacher.solving import ArmScores
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations, write_evaluations
from sb3_lab.runs.evaluation.measures import (
    Measure,
    compute_mean_interval,
    compute_ratio_interval,
    compute_task_measure,
    compute_wilson_interval,
)
from sb3_lab.runs.reporting.verdict import format_comparison
from sb3_lab.runs.training.progress import Progress


def test_the_interval_of_a_mean_is_scipys():
    values = [3.0, 4.5, 9.0, -1.0]
    assert compute_mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_one_episode_has_no_interval_rather_than_one_of_width_zero():
    evaluation = Evaluation(np.array([3.0]), np.array([5]))
    assert evaluation.as_json()["ci95"] is None
    assert "too few episodes" in str(evaluation.return_measure)


def test_one_episode_gives_no_verdict_against_the_reference():
    agent, reference = (Evaluation(np.array([score]), np.array([5])) for score in (3.0, 1.0))
    assert format_comparison(agent, reference)[-1].startswith("One episode cannot show which is better")


@pytest.mark.parametrize("wins", [0, 37, 40])
def test_the_interval_of_a_rate_is_scipys(wins):
    assert compute_wilson_interval(wins, 40) == pytest.approx(
        tuple(stats.binomtest(wins, 40).proportion_ci(method="wilson"))
    )


def test_the_interval_of_a_ratio_covers_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    samples = (rng.integers(1, 14, 60) for _ in range(1000))
    intervals = [compute_ratio_interval(rng.poisson(1.5 * targets), targets) for targets in samples]
    assert 930 <= sum(low < 1.5 < high for low, high in intervals) <= 970


def test_solo_labyrinth_is_measured_in_all_turns_over_all_targets():
    infos = [{"turns": 10, "targets_found": 8, "is_success": True}, {"turns": 20, "targets_found": 2}]
    assert compute_task_measure("Labyrinth-v0", {"players": 1}, infos).brief == "turns per target 3.000"
    assert compute_task_measure("sb3_lab/Labyrinth-v0", {}, infos).brief == "win rate 50.0%"


def test_the_best_solo_model_is_the_quickest_though_all_return_the_same():
    def solo(turns):
        return Evaluation(np.array([14.0]), np.array([20]), Measure("turns_per_target", turns, None))

    assert Progress([solo(np.inf), solo(1.4), solo(1.6)]).best.measure.value == 1.4


def arms_scoring(means):
    returns = np.repeat(means, 2) + np.tile([-1, 1], len(means))
    return ArmScores.of(returns, np.repeat(np.arange(1.0, len(means) + 1), 2), arms=2)


def test_reacher_cannot_be_solved_before_episode_100():
    assert arms_scoring([39.0] * 99).solved_at is None
    assert arms_scoring([39.0] * 120).solved_at == 100


def test_reacher_is_solved_once_100_consecutive_episodes_average_30():
    arms = arms_scoring([0.0] * 50 + [40.0] * 100)  # 75 forties among the last hundred
    assert (arms.first_past_goal, arms.solved_at) == (51, 125)
    assert "episode 51, after 51 s" in arms.describe()[0]
    assert "Solved at episode 125" in arms.describe()[1]


def test_evaluations_come_back_from_their_file(tmp_path):
    measure = Measure("win_rate", 0.5, (0.1, 0.9))
    write_evaluations(tmp_path / "e.npz", [Evaluation(np.array([1.0, 2.0]), np.array([3, 4]), measure, 70, 1.5, 0.5)])
    [back] = read_evaluations(tmp_path / "e.npz")
    assert (back.mean_return, back.measure, back.timesteps, back.seconds) == (1.5, measure, 70, 1.5)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"\x80\x04pickle"])
def test_a_damaged_file_of_evaluations_is_named(tmp_path, content):
    (tmp_path / "e.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"e\.npz is damaged"):
        read_evaluations(tmp_path / "e.npz")
