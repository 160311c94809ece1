import numpy as np
import pytest

from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab_envs.labyrinth.opponents import BuiltIn
from sb3_lab_envs.labyrinth.table import Table
from tests.labyrinth.referee import Maze


def sample_positions(can_reach, count, player, size=5):
    """Pairs of a maze and the player's action in it."""
    table = Table(size, seed=7)
    while count:
        maze = Maze(observation := table.observation())
        if maze.is_solvable_in(1) == can_reach and observation["cards_left"].min() > 1:
            count -= 1
            yield maze, table.choice_of(player)
        table.play(table.choice_of("random"))


def iter_outcomes(maze):
    return (maze.played(action) for action in np.flatnonzero(maze.mask()))


def get_target_distance(maze):
    pawn, target = (np.array(divmod(maze.where(thing), maze.size)) for thing in (("pawn", 0), "target"))
    return abs(pawn - target).sum() if target[0] < maze.size else 99


def count_reaching_insertions(maze):
    return len(
        {insertion for rotation, insertion in maze.shifts() if maze.after(rotation, insertion).is_target_reachable()}
    )


def count_reachable_treasures(maze, pawn):
    mazes = (maze.after(*shift) for shift in maze.shifts())
    things = {thing for then in mazes for cell in then.reachable(pawn) for thing in then.tiles[cell].things}
    return sum(thing[0] == "treasure" for thing in things)


def compute_blocking_score(maze):
    return count_reachable_treasures(maze, 0) / 2 - count_reachable_treasures(maze, 1)


@pytest.mark.parametrize("player", ["greedy", "search", "blocker"])
def test_a_target_in_reach_is_taken(player):
    assert all(get_target_distance(maze.played(action)) == 0 for maze, action in sample_positions(True, 10, player))


def test_greedy_ends_nearest_to_the_target():
    for maze, action in sample_positions(False, 10, "greedy", size=7):
        assert get_target_distance(maze.played(action)) == min(map(get_target_distance, iter_outcomes(maze)))


def test_search_ends_where_most_insertions_would_reach_the_target():
    for maze, action in sample_positions(False, 3, "search"):
        assert count_reaching_insertions(maze.played(action)) == max(
            map(count_reaching_insertions, iter_outcomes(maze))
        )


def test_blocker_weighs_its_coverage_against_the_next_players():
    for maze, action in sample_positions(True, 10, "blocker"):
        assert compute_blocking_score(maze.played(action)) == max(
            compute_blocking_score(then) for then in iter_outcomes(maze) if get_target_distance(then) == 0
        )


def test_random_draws_every_legal_action_alike():
    table = Table(5, seed=2)
    mask = table.observation()["action_mask"]
    actions = BuiltIn("random").moves(table.tables, np.zeros(200 * mask.sum(), np.int64))
    assert np.abs(np.bincount(actions, minlength=len(mask)) - 200 * mask.astype(int)).max() < 60


@pytest.mark.parametrize(
    ("player", "rival", "size", "rate"),
    [("greedy", "random", 7, 1.0), ("search", "greedy", 5, 0.54), ("search", "greedy", 7, 0.74),
     ("blocker", "greedy", 7, 0.90), ("blocker", "search", 7, 0.74)],
)  # fmt: skip
def test_win_rates_match_an_independent_prototype(player, rival, size, rate):
    match = play_match(BuiltIn(player), BuiltIn(rival), 400, 0, Rules(size))
    assert match.won.mean() == pytest.approx(rate, abs=0.07)
