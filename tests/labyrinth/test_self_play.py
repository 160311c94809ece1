import json

import gymnasium as gym
import numpy as np
import pytest

import sb3_lab
from sb3_lab import evaluate, tournament, train
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.games.labyrinth.opponents import _to_player
from sb3_lab.storage.archive import read_archive, write_archive
from tests.labyrinth.agents import agent, create_midgame, have_same_weights
from tests.labyrinth.referee import Maze, drawn


def create_self_play_agent(players=2, max_turns=200, **settings):
    return agent(learner=sb3_lab.SelfPlayDQN, env_kwargs={"players": players, "max_turns": max_turns}, **settings)


@pytest.mark.parametrize("players", [2, 3, 4])
def test_each_seat_bootstraps_from_its_own_next_turn_and_is_paid_for_all_between(players):
    model = create_self_play_agent(players, max_turns=8, learning_starts=10_000, pool={"greedy": 1}).learn(1_600)
    model.replay_buffer.draw_into(batch := model.replay_buffer.new_batch(2_000))
    now, then, ended = batch.observations, batch.next_observations, batch.dones[:, 0] > 0
    finds, rewards = now["cards_left"] - then["cards_left"], batch.rewards[:, 0]
    expected = finds[:, 0] - finds[:, 1:].sum(axis=1) / (players - 1)
    won = (now["cards_left"][:, 0] == 0) & (batch.actions[:, 0] % 25 == now["target"][:, 0])
    assert (now["homes"] == then["homes"]).all() and len(set(now["homes"][:, 0])) == players
    assert (
        now["action_mask"][range(2_000), batch.actions[:, 0].astype(int)].all() and won.any() and (ended & ~won).any()
    )
    np.testing.assert_allclose(rewards, expected + np.where(won, 2, ended * (-1 - 1 / (players - 1))), atol=1e-6)


def test_the_pool_plays_the_other_seats_and_the_learner_keeps_one():
    model = create_self_play_agent(learning_starts=10_000, pool={"search": 1}).learn(2_000)
    returns = np.array([episode["r"] for episode in model.ep_info_buffer])
    assert np.abs(returns).min() > 3 and abs(np.sign(returns).sum()) <= 8  # warm-up's random moves lose heavily


def test_a_frozen_copy_keeps_the_weights_of_its_time():
    model = create_self_play_agent(frozen_copies=1, freeze_interval=160, learning_starts=0).learn(200)
    frozen = model.get_state()["parts"]["_pool"]["weights"][0]["destination.weight"]
    assert not any(frozen.equal(other.q_net.destination.weight) for other in (model, create_self_play_agent()))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    settings = {"players": 3, "max_turns": 4, "freeze_interval": 80, "n_steps": 2, "exploration_fraction": 1e-9}
    uninterrupted, stopped, resumed = (
        create_self_play_agent(**settings).learn(400),
        create_self_play_agent(**settings),
        create_self_play_agent(**settings),
    )
    write_archive(tmp_path / "state", "checkpoint", stopped.learn(200).get_state())
    assert resumed.set_state(read_archive(tmp_path / "state", "checkpoint"))
    assert have_same_weights(uninterrupted, resumed.learn(200, reset_num_timesteps=False))


@pytest.mark.parametrize(
    ("env", "settings", "expected_error"),
    [("CartPole-v1", {}, "needs Labyrinth"), ("Labyrinth-v0", {"pool": {"blokker": 1}}, "blocker")],
)
def test_self_play_refuses_what_it_cannot_play(env, settings, expected_error):
    with pytest.raises(UserError, match=expected_error):
        sb3_lab.SelfPlayDQN("LabyrinthPolicy", gym.make(env), **settings)


@pytest.mark.parametrize(
    ("policy", "mode"), [("LabyrinthPolicy", "flat"), ("LabyrinthPolicy", "factored"), ("LabyrinthCnnPolicy", "phased")]
)
def test_an_agent_of_any_action_mode_moves_as_an_opponent_as_it_would_itself(policy, mode):
    model, table = agent(policy, env_kwargs={"action_mode": mode}), create_midgame()
    env, action = gym.make("Labyrinth5x5-v0", action_mode=mode), table.choice_of(model)
    observations, _ = env.reset(options={"position": table.observation()})
    parts = {"flat": [action], "factored": [np.unravel_index(action, (4, 8, 25))], "phased": divmod(action, 25)}
    for part in parts[mode]:
        np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], part)
        observations, *_ = env.step(part)


def test_an_agent_that_fits_one_board_is_refused_at_another():
    with pytest.raises(ValueError, match="only on size 5"):
        gym.make("Labyrinth-v0", opponent=agent("LabyrinthCnnPolicy"))


@pytest.mark.parametrize("players", [1, 2, 4])
def test_the_look_ahead_plays_legal_moves_to_the_end_of_a_game(players):
    table, player = create_midgame(players=players, turns=2), _to_player(agent(), lookahead=True)
    for turn in range(60):
        assert table.play(table.choice_of(player if turn % 3 == 0 else "search"))
        if table.winner is not None:
            break
    assert table.winner is not None


def test_the_look_ahead_shuts_the_way_home_when_only_that_saves_the_game():
    rows = ["·····", "·····", "·····", "····│", "···╷╵"]
    position = drawn(rows, spare="·", pawns=[0, 19], target=12, cards_left=[3, 0])
    observations, _ = gym.make("Labyrinth5x5-v0").reset(options={"position": position})
    player = _to_player(sb3_lab.pretrained("Labyrinth-v0"), lookahead=True)
    after = Maze(observations).played(player(observations))
    assert not any(24 in after.after(*shift).reachable(1) for shift in after.shifts())


def test_a_player_against_itself_wins_each_shared_deal_from_exactly_one_seat():
    match = play_match(_to_player("search"), _to_player("search"), 60, 0, Rules(5, players=3))
    assert match.won.sum(axis=1).tolist() == [1] * 20 and (match.won ^ match.lost).all()


def test_a_self_play_run_is_an_opponent_in_every_command(tmp_path, capsys):
    flags = "--algo self-play --env Labyrinth5x5-v0 -n 256 --eval-freq 0 --no-gif -params n_envs:8 buffer_size:1000"
    assert train.main([*flags.split(), "-f", str(tmp_path)]) == 0
    run = str(tmp_path / "self-play" / "Labyrinth5x5-v0_1")
    capsys.readouterr()
    assert evaluate.main([run, "--episodes", "4", "--json", "--env-kwargs", f"opponent:{run}", "max_turns:3"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 4
    assert evaluate.main([run, "--episodes", "2", "--json", "--env-kwargs", "players:1", "size:9", "max_turns:3"]) == 0
    assert "turns_per_target" in json.loads(capsys.readouterr().out)
    assert tournament.main(["greedy", run, "random", "--games", "6", "--max-turns", "60", "--json"]) == 0
    rows = {(row["player"], row["opponent"]): row for row in json.loads(capsys.readouterr().out)}
    assert len(rows) == 6 and (rows["greedy", "random"]["win_rate"], rows["random", "greedy"]["win_rate"]) == (1, 0)


def test_a_tournament_with_no_names_has_the_shipped_agent_meet_the_built_in_players(capsys):
    assert tournament.main(["--games", "2", "--only-first", "--json"]) == 0
    assert [row["opponent"] for row in json.loads(capsys.readouterr().out)] == ["blocker", "search", "greedy"]


def test_the_tournament_prints_a_table_with_intervals(capsys):
    assert tournament.main(["greedy", "random", "--games", "10", "--only-first"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == ["         random", "greedy   100.0% (72.2 to 100.0)"]


@pytest.mark.parametrize(
    ("tokens", "expected_error"),
    [("greedy", "two players"), ("greedy blokker", "blocker"), ("greedy search+lookahead", "LabyrinthPolicy")],
)
def test_a_mistaken_tournament_gets_one_line(tokens, expected_error, capsys):
    assert tournament.main(tokens.split()) == 2
    assert expected_error in capsys.readouterr().err
