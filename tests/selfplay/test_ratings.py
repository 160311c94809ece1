import numpy as np
import pettingzoo
import pytest

from sb3_lab.runs.evaluation.aec_matches import Arena, choose_random_actions
from sb3_lab.runs.evaluation.matches import Match, compute_ratings
from tests.selfplay.games import Heap


def match(wins, draws, losses, seats=2):
    results = np.repeat([1, 0, -1], [wins, draws, losses]).reshape(-1, seats)
    return Match(results > 0, results < 0)


def test_ratings_are_log_odds_that_add_along_a_ladder_and_count_a_duel_once():
    rated = compute_ratings(
        {("b", "a"): match(70, 10, 20), ("a", "b"): match(20, 10, 70), ("c", "b"): match(100, 0, 0)}, "a"
    )
    assert rated["a"] == (0, (0, 0)) and rated["b"].elo == pytest.approx(400 * np.log10(75.5 / 25.5))
    assert rated["c"].elo - rated["b"].elo == pytest.approx(400 * np.log10(100.5 / 0.5))
    margin = 1.96 * 400 / np.log(10) * np.sqrt(1 / 75.5 + 1 / 25.5)
    assert rated["b"].ci95[1] - rated["b"].elo == pytest.approx(margin, rel=1e-3)


def test_winning_one_game_in_three_at_three_seats_is_equal_strength():
    assert compute_ratings({("b", "a"): match(30, 0, 60, seats=3)}, "a")["b"].elo == pytest.approx(0, abs=1e-6)


def test_the_interval_holds_the_true_rating_about_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        wins = rng.binomial(100, 1 / (1 + 10 ** (-200 / 400)), 2)
        ladder = {pair: match(won, 0, 100 - won) for pair, won in zip([("b", "a"), ("c", "b")], wins, strict=True)}
        low, high = compute_ratings(ladder, "a")["c"].ci95
        covered += low < 400 < high
    assert 183 <= covered <= 197


def always(action):
    return lambda games, rng: [action] * len(games)


def test_each_random_opening_is_played_from_both_seats():
    def lowest(games, rng):
        return [int(game.legal_actions()[0]) for game in games]

    result = Arena(lambda: pettingzoo.make("aec", "classic/tictactoe-v3"), 140, seed=0).play(lowest, lowest)
    assert (result.won[:, 0] == result.lost[:, 1]).all() and 0 < result.won[:, 0].mean() < 1


def test_an_illegal_move_loses_the_game():
    assert Arena(lambda: Heap(counters=2), 10, 0, opening=0).play(always(3), choose_random_actions).lost.all()
