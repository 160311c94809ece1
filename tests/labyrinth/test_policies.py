import gymnasium as gym
import numpy as np
import pytest
import torch

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.features.moves import RACE_FEATURES, describe_actions, parse_observations
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.games.labyrinth.opponents import _to_player
from sb3_lab.policies.labyrinth_cnn import LabyrinthExtractor
from sb3_lab.stock import MaskablePPO
from tests.labyrinth.agents import agent, create_midgame, have_same_weights, rotated, to_batch, transposed
from tests.labyrinth.referee import drawn, flat
from tests.learners.tasks import is_compiled

RAINBOW = {"double": True, "dueling": True, "noisy": True, "distributional": True, "prioritized": True, "n_steps": 3}


@pytest.mark.parametrize("symmetry", [rotated, transposed])
@pytest.mark.parametrize(("size", "players", "turns"), [(5, 1, 3), (5, 2, 14), (7, 2, 9), (13, 4, 9)])
@pytest.mark.parametrize("policy", ["LabyrinthPolicy", "LabyrinthPassagePolicy"])
def test_one_set_of_weights_scores_any_board_and_its_mirror_images_alike(policy, symmetry, size, players, turns):
    network, observation = agent(policy).q_net, create_midgame(size, players, turns).observation()
    with torch.no_grad():
        torch.testing.assert_close(
            *(network(to_batch(view)).sort().values for view in (observation, symmetry(observation)))
        )


@pytest.mark.parametrize(
    "switches", [{}, {"dueling": True}, {"distributional": True, "dueling": True}, {"policy": "LabyrinthPassagePolicy"}]
)
def test_chosen_best_and_all_outputs_agree_on_exactly_the_legal_moves(switches):
    network = agent(**switches).q_net
    observation = gym.make_vec("Labyrinth5x5-v0", 40).reset(seed=0)[0]
    batch = {key: torch.as_tensor(part) for key, part in observation.items()}
    masks, last_legal = batch["action_mask"].bool(), 799 - batch["action_mask"].flip(1).argmax(dim=1)
    values, (actions, outputs) = network(batch), network.best(batch, masks)
    assert torch.equal(values > (network.head.support.atoms[0] if network.head.atoms > 1 else -torch.inf), masks)
    torch.testing.assert_close(network.head.values(outputs), values.max(dim=1).values)
    for picked in (actions, last_legal):
        torch.testing.assert_close(network.head.values(network.chosen(batch, picked)), values[range(40), picked])


def test_a_stricter_mask_is_obeyed_even_if_it_leaves_only_a_repeated_rotation():
    env = gym.make("Labyrinth5x5-v0", players=1)
    observation, _ = env.reset(options={"position": drawn(["┼┼┼┼┼"] * 5, spare="│", pawns=[0], target=4)})
    mask = np.arange(800) == flat(3, 2, 20)
    assert agent(env_kwargs={"players": 1}).predict(observation, deterministic=True, action_masks=mask)[0] == flat(
        3, 2, 20
    )


@pytest.mark.parametrize(("target", "in_region", "near"), [(6, 1, 1), (10, 0, 1), (12, 0, 1), (14, 0, 0)])
def test_openings_one_cell_apart_count_as_near(target, in_region, near):
    position = drawn(["·····", "╶┐···", "╵·╵·╵", "·····", "·····"], spare="·", pawns=[5, 24], target=target)
    observation, _ = gym.make("Labyrinth5x5-v0").reset(options={"position": position})
    features = describe_actions(parse_observations(to_batch(observation)), np.array([flat(0, 3, 5)])).outcomes[
        0, 0, RACE_FEATURES:
    ]
    assert (features[0] > 0, features[2] > 0) == (in_region, near)


def test_a_rival_about_to_win_counts_even_when_it_is_not_next():
    network, observation = agent().q_net, create_midgame(players=3).observation() | {"cards_left": np.array([4, 10, 0])}
    with torch.no_grad():
        moved = [observation | {"pawns": np.where(np.arange(3) == seat, 12, observation["pawns"])} for seat in (1, 2)]
        by_next, by_leader = (
            (network(to_batch(view)) - network(to_batch(observation))).abs().nanmean() for view in moved
        )
    assert by_leader > 10 * by_next > 0


def test_a_few_seconds_of_training_beat_greedy():
    model = agent(n_envs=32, batch_size=64, learning_rate=3e-3, target_update_interval=500).learn(8_000)
    assert play_match(_to_player(model), _to_player("greedy"), 200, 0, Rules(5)).won.mean() > 0.55


@pytest.mark.parametrize(
    ("env_kwargs", "switches"),
    [
        ({"action_mode": "factored"}, {}),
        ({"players": 3}, {"double": True, "distributional": True, "prioritized": True}),
    ],
)
def test_compiled_training_matches_eager_training(env_kwargs, switches):
    eager, compiled = (agent(env_kwargs=env_kwargs, compile=each, **switches).learn(128) for each in (False, True))
    assert is_compiled(compiled) and compiled._engine.programs.inference["actions"].program.is_compiled
    np.testing.assert_array_equal(compiled.replay_buffer.actions, eager.replay_buffer.actions)
    torch.testing.assert_close(compiled.q_net.state_dict(), eager.q_net.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("switch", ["dueling", "noisy"])
def test_a_dueling_or_noisy_network_is_not_compiled(switch):
    assert agent().will_compile(10_000) and not agent(**{switch: True}).will_compile(10_000)
    with pytest.raises(UserError, match=f"{switch}=True"):
        agent(compile=True, **{switch: True}).learn(8)


def test_factored_actions_train_the_same_weights_as_flat_ones():
    assert have_same_weights(*(agent(env_kwargs={"action_mode": mode}).learn(300) for mode in ("flat", "factored")))


@pytest.mark.parametrize(("policy", "mode"), [("LabyrinthPolicy", "factored"), ("LabyrinthCnnPolicy", "phased")])
def test_every_switch_trains_without_an_illegal_move_and_survives_saving(policy, mode, tmp_path):
    model, untrained = (agent(policy, env_kwargs={"action_mode": mode, "max_turns": 5}, **RAINBOW) for _ in range(2))
    model.learn(200, callback=lambda local, _: not any(info["illegal_action"] for info in local["infos"]))
    model.save(tmp_path / "agent")
    assert model.num_timesteps == 200 and not have_same_weights(model, untrained)
    assert have_same_weights(model, sb3_lab.load(tmp_path / "agent.zip"))


def test_the_policy_works_by_name_on_a_plain_environment():
    env = gym.make("Labyrinth-v0")
    observation, _ = env.reset(seed=0)
    assert observation["action_mask"][sb3_lab.DQN("LabyrinthPolicy", env).learn(120).predict(observation)[0]]


def test_maskable_ppo_takes_the_raw_board_extractor():
    env = sb3_lab.make_vec_env("Labyrinth5x5-v0", 4, env_kwargs={"action_mode": "phased"})
    model = MaskablePPO(
        "MultiInputPolicy", env, n_steps=16, policy_kwargs={"features_extractor_class": LabyrinthExtractor}
    )
    before = model.policy.features_extractor.convolutions[0].weight.clone()
    assert not torch.equal(model.learn(64).policy.features_extractor.convolutions[0].weight, before)


def test_policies_refuse_tasks_that_they_cannot_read():
    with pytest.raises(UserError, match="needs the observations of Labyrinth"):
        sb3_lab.DQN("LabyrinthPolicy", gym.make("CartPole-v1"))
    with pytest.raises(UserError, match="scores whole moves"):
        agent(env_kwargs={"action_mode": "phased"})
    with pytest.raises(UserError, match="homes has shape"):
        agent().predict(create_midgame().observation() | {"homes": np.zeros(1, int)}, deterministic=True)
    with pytest.raises(UserError, match="must not be normalised"):
        sb3_lab.build(sb3_lab.preset("dqn", "Labyrinth5x5-v0", params={"normalize": True})).learn(2_200)


@pytest.mark.parametrize("mode", ["flat", "factored"])
def test_predict_takes_another_board_and_more_players(mode):
    env = gym.make("Labyrinth-v0", size=9, players=3, action_mode=mode)
    action, _ = agent(env_kwargs={"action_mode": mode}).predict(env.reset(seed=0)[0], deterministic=True)
    assert not env.step(action)[4]["illegal_action"]
