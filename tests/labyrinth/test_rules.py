from collections import Counter

import gymnasium as gym
import numpy as np
import pytest

import sb3_lab  # noqa: F401
from sb3_lab_envs.labyrinth import fewest_turns
from sb3_lab_envs.labyrinth.table import Table
from tests.labyrinth.referee import Maze, drawn, flat, get_open_sides

OPEN = ["┼┼┼┼┼"] * 5
SHUT = ["·····"] * 5


def make_started_env(position, **kwargs):
    env = gym.make("Labyrinth5x5-v0", players=len(position["pawns"]), **kwargs)
    return env, env.reset(seed=0, options={"position": position})[0]


def get_stay_action(observation):
    """An opponent that shifts a column from the top and does not walk."""
    return int(np.flatnonzero(observation["action_mask"].reshape(-1, 25)[:, observation["pawns"][0]])[0] * 25) + int(
        observation["pawns"][0]
    )


@pytest.mark.parametrize(("size", "players"), [(5, 1), (5, 4), (7, 2), (9, 3), (11, 2), (13, 4)])
def test_masks_and_turns_match_the_referee(size, players):
    table, seats = Table(size, players, seed=size), range(players)
    for turn in range(40):
        observation = table.observation()
        maze, action = Maze(observation), table.choice_of("greedy" if turn % 3 == 0 else "random")
        np.testing.assert_array_equal(observation["action_mask"], maze.mask())
        assert table.play(action)
        maze, now = maze.played(action), table.observation()
        found = maze.where("target") == maze.where(("pawn", 0))
        np.testing.assert_array_equal(np.vstack([now["tiles"].reshape(-1, 4), now["spare"]]), maze.flags())
        assert np.roll(now["pawns"], 1).tolist() == [maze.where(("pawn", seat)) for seat in seats]
        assert now["treasures"].tolist() == [maze.where(("treasure", n)) for n in range(len(now["treasures"]))]
        assert now["barred"] == maze.barred
        assert now["cards_left"][-1] == max(observation["cards_left"][0] - found, 0)
        assert (
            now["unfound"].sum() - now["cards_left"].sum()
            == observation["unfound"].sum() - observation["cards_left"].sum()
        )
        assert (table.winner is not None) == (found and observation["cards_left"][0] == 0)
        if table.winner is not None:
            table.deal()


@pytest.mark.parametrize(
    ("size", "fixed", "movable", "prized"),
    [
        (7, "ES ESW ESW SW NES NES ESW NSW NES NEW NSW NSW NE NEW NEW NW", {"L": 15, "T": 6, "I": 13}, (6, 18, 0)),
        (5, "ES ESW SW NES NESW NSW NE NEW NW", {"L": 8, "T": 3, "I": 6}, (4, 7, 1)),
    ],
)
def test_the_box_holds_the_documented_tiles(size, fixed, movable, prized):
    observation = Table(size, seed=3).observation()
    tiles = [tile.sides for tile in Maze(observation).tiles]
    tile_types = ["I" if sides in ({"N", "S"}, {"E", "W"}) else "LTX"[len(sides) - 2] for sides in tiles]
    assert [get_open_sides(flags) for flags in observation["tiles"][::2, ::2].reshape(-1, 4)] == list(
        map(set, fixed.split())
    )
    assert (
        Counter(tile_type for cell, tile_type in enumerate(tile_types) if cell // size % 2 or cell % size % 2)
        == movable
    )
    assert (
        tuple([tile_types[cell] for cell in set(observation["treasures"])].count(tile_type) for tile_type in "LTX")
        == prized
    )


@pytest.mark.parametrize("size", [9, 11, 13])
def test_fixed_edge_tiles_of_large_boards_face_inwards(size):
    tiles = Table(size).observation()["tiles"]
    edges = [tiles[0, 2:-1:2], tiles[2:-1:2, -1], tiles[-1, 2:-1:2], tiles[2:-1:2, 0]]
    assert all((edge == 1 - np.eye(4)[outwards]).all() for outwards, edge in enumerate(edges))


@pytest.mark.parametrize(("players", "homes", "cards"), [(1, [0], 12), (2, [0, 48], 12), (4, [0, 6, 48, 42], 6)])
def test_players_start_at_home_with_equal_cards(players, homes, cards):
    observation = Table(7, players).observation()
    assert observation["pawns"].tolist() == observation["homes"].tolist() == homes
    assert observation["cards_left"].tolist() == [cards] * players


def test_hidden_cards_never_show_in_an_observation():
    table = Table(7, 3, seed=0)
    before, game = table.observation(), table.tables.games[0]
    hidden = np.delete(np.arange(24), 21)
    game["deck"][hidden] = game["deck"][hidden[::-1]]
    np.testing.assert_equal(table.observation(), before)


def test_the_agents_seat_is_drawn_at_each_reset():
    homes = gym.make_vec("Labyrinth-v0", 600, players=3).reset(seed=0)[0]["homes"][:, 0]
    assert all(160 < (homes == corner).sum() < 240 for corner in (0, 6, 48))


def test_a_pawn_wraps_round_while_a_treasure_waits_on_the_spare():
    env, _ = make_started_env(drawn(SHUT, spare="·", pawns=[21], target=21))
    observation, reward, *_ = env.step(flat(0, 0, 1))
    assert (observation["pawns"][0], observation["target"][0], observation["barred"][0], reward) == (1, 25, 4, 0)
    observation, reward, _, _, info = env.step(flat(0, 0, 6))
    assert (observation["pawns"][0], observation["target"][0], info["found"]) == (6, 1, False)


def test_passing_over_the_target_does_not_count_but_staying_on_it_does():
    env, _ = make_started_env(drawn(["─────", *SHUT[1:]], pawns=[0], target=2))
    assert env.step(flat(0, 2, 4))[1] == 0
    env, _ = make_started_env(drawn(SHUT, pawns=[2], target=2))
    _, reward, _, _, info = env.step(flat(0, 2, 2))
    assert (reward, info["found"]) == (1, True)


def test_home_is_the_last_target_and_wins():
    env, _ = make_started_env(drawn(OPEN, pawns=[12, 24], target=4, cards_left=[1, 3]), opponent=get_stay_action)
    observation, reward, terminated, *_ = env.step(flat(0, 2, 4))
    assert (observation["target"][0], reward, terminated) == (0, 1, False)
    _, reward, terminated, _, info = env.step(flat(0, 2, 0))
    assert (reward, terminated, info["is_success"], info["turns"], info["targets_found"]) == (2, True, True, 2, 2)


def test_an_opponents_win_costs_a_share_of_its_find_and_the_loss():
    env, _ = make_started_env(drawn(OPEN, spare="┼", pawns=[12, 12, 12], target=4, cards_left=[2, 0, 2]))
    _, reward, terminated, _, info = env.step(flat(0, 2, 12))
    assert (reward, terminated, info["is_success"]) == (-1.5, True, False)


@pytest.mark.parametrize("action", [flat(0, 0, 3), flat(0, 1, 12)], ids=["walled off", "barred"])
def test_an_illegal_action_loses_the_turn_and_changes_nothing(action):
    env, before = make_started_env(drawn(SHUT, pawns=[12], target=3, barred=1), max_turns=1)
    observation, reward, terminated, truncated, info = env.step(action)
    np.testing.assert_equal(observation, before)
    assert (reward, terminated, truncated, info["illegal_action"], info["illegal_actions"]) == (
        -1,
        False,
        True,
        True,
        1,
    )


def test_the_three_action_modes_play_the_same_game():
    full, factored, phased = (gym.make("Labyrinth-v0", action_mode=mode) for mode in ("flat", "factored", "phased"))
    (observation, _), _, (half, _) = (env.reset(seed=5) for env in (full, factored, phased))
    rng, over = np.random.default_rng(0), False
    while not over:
        mask, action = (
            observation["action_mask"].reshape(48, 49),
            rng.choice(np.flatnonzero(observation["action_mask"])),
        )
        assert half["action_mask"].tolist() == [*mask.any(axis=1), 0]
        half, reward, *_ = phased.step(action // 49)
        assert (half["action_mask"].tolist(), half["phase"][0], reward) == (mask[action // 49].tolist(), 1, 0)
        observation, *result = full.step(action)
        np.testing.assert_equal(factored.step(np.unravel_index(action, (4, 12, 49))), (observation, *result))
        half, *halfs_result = phased.step(action % 49)
        assert halfs_result == result and (half["tiles"] == observation["tiles"]).all()
        over = result[1] or result[2]


def test_an_illegal_walk_in_phased_mode_keeps_the_shift_and_ends_the_turn():
    env, _ = make_started_env(drawn(SHUT, pawns=[12], target=3), action_mode="phased")
    env.step(0)
    observation, reward, *_ = env.step(3)
    assert (reward, observation["phase"][0], observation["barred"][0], observation["pawns"][0]) == (-1, 0, 4, 12)


def test_a_callable_opponent_sees_from_its_own_seat():
    views = []
    env, observation = make_started_env(
        drawn(OPEN, pawns=[2, 22], target=4), opponent=lambda view: views.append(view) or get_stay_action(view)
    )
    env.step(flat(0, 2, 12))
    assert views[0]["pawns"].tolist() == [22, 12] and views[0]["homes"].tolist() == [24, 0]
    assert views[0]["target"] != observation["target"] and env.observation_space.contains(views[0])


@pytest.mark.parametrize("response", [800, -1, 2.5, None, [1, 2]])
def test_an_opponents_action_outside_the_space_raises(response):
    env, _ = make_started_env(drawn(OPEN, pawns=[2, 22], target=4), opponent=lambda _: response)
    with pytest.raises(ValueError, match="flat action from 0 to 799"):
        env.step(flat(0, 2, 12))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"size": 6},
        {"size": 15},
        {"players": 0},
        {"players": 5},
        {"opponent": "x"},
        {"action_mode": "x"},
        {"max_turns": 0},
    ],
)
def test_bad_keywords_are_refused_by_name(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        gym.make("Labyrinth-v0", **kwargs)


@pytest.mark.parametrize(
    "change",
    [
        {"pawns": [25]},
        {"target": 26},
        {"target": 1.5},
        {"barred": 8},
        {"spare": [1, 1]},
        {"bared": 1},
        {"tiles": [[1]]},
    ],
)
def test_a_bad_position_is_refused_by_key_and_leaves_the_game_alone(change):
    env, _ = make_started_env(drawn(SHUT, pawns=[2], target=2))
    with pytest.raises(ValueError, match=next(iter(change))):
        env.reset(options={"position": drawn(OPEN, pawns=[0], target=3) | change})
    assert env.step(flat(0, 2, 2))[1] == 1


def test_an_observation_is_a_position():
    table = Table(7, 3, seed=1)
    for _ in range(20):
        table.play(table.choice_of("search"))
    observation, _ = gym.make("Labyrinth-v0", players=3).reset(options={"position": table.observation()})
    np.testing.assert_equal(observation, table.observation())


def test_fewest_turns_agrees_with_brute_force_on_arbitrary_tiles():
    rng, responses = np.random.default_rng(0), Counter()
    for _ in range(25):
        position = {"tiles": rng.random((5, 5, 4)) < 0.55, "spare": rng.random(4) < 0.5, "barred": rng.integers(-1, 8)}
        position |= {"pawns": [rng.integers(25)], "target": rng.integers(26)}
        expected = next((turns for turns in (1, 2) if Maze(position).is_solvable_in(turns)), None)
        responses[expected] += 1
        if expected:
            assert fewest_turns(position) == expected
        else:
            with pytest.raises(ValueError, match="cannot be reached in 2 turns"):
                fewest_turns(position, limit=2)
    assert len(responses) == 3


def test_fewest_turns_counts_a_ride_of_four_turns_on_the_largest_board():
    rows = [["·"] * 13 for _ in range(13)]
    rows[1][2], rows[2][6] = "╷", "╵"
    assert fewest_turns(drawn(rows, spare="·", pawns=[1 * 13 + 2], target=2 * 13 + 6)) == 4


def test_the_text_shows_corridors_pawns_the_target_and_the_barred_arrow():
    env, _ = make_started_env(drawn(["┌─┬─┐", *SHUT[1:]], pawns=[1], target=2, barred=0), render_mode="ansi")
    assert env.render().splitlines()[:2] == ["         x         v", "    ┌───R─────┬*────────┐"]
