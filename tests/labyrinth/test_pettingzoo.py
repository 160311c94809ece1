import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from pettingzoo.test import api_test, seed_test

from sb3_lab_envs.labyrinth import aec


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")  # advice on names and on keys of the observation
@pytest.mark.parametrize("kwargs", [{"max_turns": 20}, {"size": 5, "players": 4, "max_turns": 6}])
def test_it_passes_pettingzoos_own_tests(kwargs):
    api_test(pettingzoo.make("aec", "sb3_lab/labyrinth-v0", **kwargs), num_cycles=60)
    seed_test(lambda: aec.env(**kwargs), num_cycles=100)
    for mode, dtype in (("ansi", str), ("rgb_array", np.ndarray)):
        (game := aec.env(render_mode=mode, **kwargs)).reset()
        assert isinstance(game.render(), dtype)


@pytest.mark.parametrize("players", [2, 3])
def test_a_seat_sees_and_earns_what_it_would_in_the_gymnasium_environment(players):
    game, replies = aec.env(5, players), []
    game.reset(seed=players)
    single = gym.make("Labyrinth5x5-v0", players=players, opponent=lambda observation: replies.pop(0))
    single.reset(options={"position": game.last()[0]})
    single.unwrapped.simulator.games[:] = game.table.tables.games  # with the cards that lie face down
    action, ended = None, False
    for name in game.agent_iter():
        observation, reward, terminated, _, _ = game.last()
        if name == "player_0" and action is not None:
            expected, expected_reward, ended, _, _ = single.step(action)
            assert (reward, terminated) == (pytest.approx(expected_reward), ended)
            assert all(
                np.array_equal(observation[key], expected[key])
                for key in observation
                if not (ended and key == "action_mask")
            )
        move = None if terminated else game.table.choice_of("search")
        action, replies[:] = (move, []) if name == "player_0" else (action, [*replies, move])
        game.step(move)
    assert ended
