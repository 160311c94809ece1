import functools

import numpy as np
import pettingzoo
import pytest
import torch

import sb3_lab
from sb3_lab.algorithms.selfplay.board import BoardExtractor
from sb3_lab.common.multiagent import game as aec_game
from sb3_lab.common.multiagent.game import Game
from sb3_lab.common.multiagent.probing import is_open_duel
from sb3_lab.errors import UserError
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.resume import InexactResumeWarning
from tests.labyrinth.agents import have_same_weights
from tests.selfplay.games import Heap, Knockout, Lopsided, Unseeded

INFO_HEAP = functools.partial(Heap, masks="info")


def create_learner(make, n_envs=4, **settings):
    envs = [make() for _ in range(n_envs)]
    policy = "MlpPolicy" if envs[0].observation_space(envs[0].possible_agents[0]).shape else "MultiInputPolicy"
    reference = {"seed": 0, "buffer_size": 5_000, "train_freq": 1, "compile": False, "exploration_fraction": 1e-9}
    return sb3_lab.SelfPlayDQN(policy, envs, **reference | settings)


def sample_transitions(model, size=1_000):
    model.replay_buffer.draw_into(batch := model.replay_buffer.new_batch(size))
    return batch


def make_classic_game(name):
    return pettingzoo.make("aec", f"classic/{name}")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: make_classic_game("tictactoe-v3"), True),
        (Heap, True),
        (lambda: make_classic_game("rps-v2"), False),
        (lambda: Heap(seats=3), False),
        (lambda: type("Both", (Heap,), {"after": lambda self, name: name})(), False),
        (lambda: type("Dealt", (Heap,), {"deal": lambda self: deal_at_random(self)})(), False),
    ],
    ids=["tic-tac-toe", "extra moves", "hidden moves", "three seats", "rewards do not cancel", "chance"],
)
def test_only_an_open_duel_is_taken_for_one(make, expected):
    assert is_open_duel(Game(make())) == expected


def deal_at_random(heap):
    heap.left = int(heap.rng.integers(5, 10))
    heap.tell()


def test_in_a_duel_a_move_leads_to_the_other_seats_turn_with_all_that_it_gained_until_then():
    batch = sample_transitions(create_learner(INFO_HEAP, learning_starts=10_000).learn(1_000))
    before, after = batch.observations.argmax(axis=1), batch.next_observations.argmax(axis=1)
    taken, ended = np.where(batch.dones[:, 0], before, before - after), batch.dones[:, 0] > 0
    actions, rewards = batch.actions[:, 0], batch.rewards[:, 0]
    assert (taken == actions)[actions != 2].all() and (taken > 2)[(actions == 2) & ~ended].all()
    twos = np.round((rewards - ended) * 10)
    assert np.isin(taken - 2 * twos, [0, 1, 3]).all() and twos.max() > 1 and ((twos > 0) == (actions == 2)).all()
    assert (batch.next_masks == (np.arange(1, 4) <= after[:, None])).all()


def test_seats_in_any_order_that_leave_one_by_one_each_learn_from_their_own_next_turn():
    batch = sample_transitions(create_learner(Knockout, learning_starts=10_000, n_steps=2, gamma=1.0).learn(1_000))
    (seat, count), (next_seat, next_count) = batch.observations.T, batch.next_observations.T
    first, left = seat + 10 * count, batch.actions[:, 0] == 1
    assert (seat == next_seat).all() and set(seat) == {0, 1, 2} and batch.dones[left].all()
    np.testing.assert_array_equal(next_count, count + np.where(left, 1, 2))
    np.testing.assert_array_equal(batch.rewards[:, 0], np.where(left, first, 2 * first + 10))


def test_an_endless_game_is_learned_from_in_pieces_and_cut_without_being_taken_for_over(monkeypatch):
    monkeypatch.setattr(aec_game, "MAX_MOVES", 700)
    model = create_learner(lambda: Knockout(endless=True), 1, learning_starts=10_000).learn(600)
    assert model.replay_buffer.size() == 3 * 129
    batch = sample_transitions(model.learn(200, reset_num_timesteps=False))
    assert model.replay_buffer.size() == 700 and not batch.dones.any()
    np.testing.assert_array_equal(batch.rewards[:, 0], batch.observations @ [1, 10])


@functools.cache
def compute_heap_value(left, taken):
    gain = 0.1 * (taken == 2) + (left == taken)
    best = max(
        (compute_heap_value(left - taken, extra_fields) for extra_fields in range(1, min(left - taken, 3) + 1)),
        default=0,
    )
    return gain + (best if taken == 2 else -best)


@pytest.mark.parametrize(("masks", "negamax"), [("observation", "auto"), ("nested", "auto"), ("info", False)])
def test_it_finds_the_best_moves_of_a_game_with_extra_turns(masks, negamax, tmp_path):
    settings = {"gamma": 1.0, "learning_rate": 3e-3, "target_update_interval": 200, "exploration_final_eps": 0.2}
    model = create_learner(lambda: Heap(masks=masks), 16, negamax=negamax, compile=True, batch_size=64, **settings)
    model.learn(8_000).save(tmp_path / "model")
    agent, heap = sb3_lab.load(tmp_path / "model"), Heap(masks=masks)
    heap.reset()
    for heap.left in range(1, 10):
        heap.tell()
        action, _ = agent.predict(heap.observe("p0"), deterministic=True, action_masks=heap.mask)
        values = [compute_heap_value(heap.left, taken) for taken in range(1, min(heap.left, 3) + 1)]
        assert values[action - 1] > max(values) - 0.5
    assert model.uses_negamax == (negamax == "auto")


@pytest.mark.parametrize(
    "make", [Heap, INFO_HEAP, Knockout, lambda: Heap(3, masks="info"), lambda: make_classic_game("rps-v2")]
)
def test_a_resumed_run_equals_an_unbroken_one(make, tmp_path):
    exploring = {"exploration_temperature": 0.1, "random_opening": 3, "normalize_observations": True}
    new = functools.partial(create_learner, make, freeze_interval=40, learning_starts=140, **exploring)
    write_archive(tmp_path / "state", "checkpoint", new().learn(164).get_state())
    uninterrupted = new().learn(260)
    assert (resumed := new()).set_state(read_archive(tmp_path / "state", "checkpoint"))
    assert have_same_weights(uninterrupted, resumed.learn(96, reset_num_timesteps=False))


def test_a_game_that_ignores_its_seed_resumes_with_new_games_and_says_so():
    state, resumed = create_learner(Unseeded).learn(40).get_state(), create_learner(Unseeded)
    with pytest.warns(InexactResumeWarning, match="another position"):
        assert not resumed.set_state(state)
    assert resumed.learn(40, reset_num_timesteps=False).num_timesteps == 80


def test_frozen_copies_take_every_seat_but_one():
    model = create_learner(lambda: Heap(counters=40), 2, pool={"frozen": 1}, frozen_copies=1, learning_starts=10_000)
    with torch.no_grad():
        model._pool._frozen[0].network.q_net[-1].bias[0] = 100
    model.learn(40)
    for index, game in enumerate(model.env.games):
        replayed, by_seat = Game(Heap(counters=40)), [set(), set()]
        replayed.start(0)
        for action in game.moves:
            by_seat[replayed.turn.seat].add(action)
            replayed.play(action)
        assert by_seat[1 - index] == {1} and len(by_seat[index]) > 1


@pytest.mark.parametrize("compile", [False, True])
def test_moves_are_drawn_by_a_softmax_of_their_values_after_a_random_opening(compile):
    fixed = {"learning_starts": 0, "gradient_steps": 0, "exploration_final_eps": 0, "pool": {"current": 1}}
    model = create_learner(lambda: Heap(counters=99), 500, exploration_temperature=0.5, random_opening=3, **fixed)
    model.compile = compile
    with torch.no_grad():
        model.q_net.q_net[-1].weight[:], model.q_net.q_net[-1].bias[:] = 0, torch.tensor([0.0, -9.0, 0.5])
    moves = np.array([game.moves for game in model.learn(4_000).env.games])
    np.testing.assert_allclose((moves == 2).mean(axis=0)[1:4], [2 / 12, 1 / 12, 0], atol=0.04)
    assert (moves[:, 3:] == 3).mean() == pytest.approx(np.e / (1 + np.e), abs=0.03)


def test_the_constructor_takes_an_id_or_its_vec_env():
    for env, n_envs in (("classic/tictactoe-v3", 1), (sb3_lab.make_vec_env("classic/tictactoe-v3", 3), 3)):
        assert sb3_lab.SelfPlayDQN("MultiInputPolicy", env, buffer_size=99).learn(12).replay_buffer.pos == 12 / n_envs


def test_the_board_extractor_is_a_convolution():
    space = make_classic_game("connect_four-v3").observation_space("player_0")
    extractor, boards = BoardExtractor(space, filters=5), torch.rand(3, 6, 7, 2)
    kernel = extractor.filters.weight.view(5, 4, 4, 2).permute(0, 3, 1, 2)
    expected = torch.conv2d(boards.permute(0, 3, 1, 2), kernel, extractor.filters.bias).relu().permute(0, 2, 3, 1)
    torch.testing.assert_close(extractor({"observation": boards}), extractor.summary(expected).relu().flatten(1))


@pytest.mark.parametrize(
    ("make", "settings", "expected_error"),
    [
        (Lopsided, {}, "different spaces"),
        (lambda: Heap(1), {}, "2 or more seats"),
        (lambda: Heap(3), {"negamax": True}, "two seats"),
        (Heap, {"negamax": True, "n_steps": 3}, "n_steps must be 1"),
        (Heap, {"pool": {"greedy": 1}}, "current, frozen"),
    ],
)
def test_what_cannot_be_played_is_refused(make, settings, expected_error):
    with pytest.raises(UserError, match=expected_error):
        create_learner(make, **settings)
