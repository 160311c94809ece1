import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import sb3_lab
from sb3_lab.common.collection.action_repeat import ActionRepeat
from sb3_lab.common.replay.batch import Samples
from sb3_lab.dqn import losses
from sb3_lab.dqn.exploration import Explorer
from sb3_lab.errors import DivergenceError, UserError
from tests.learners.tasks import SMALL, SWITCHES, OneState, Strict, weights

TINY = {"policy_kwargs": {"net_arch": [16]}, **SMALL}


@pytest.mark.parametrize("masked", [False, True])
def test_every_mix_of_switches_trains_saves_and_loads(masked, tmp_path):
    states, masks = np.random.default_rng(0).random((20, 5 if masked else 4)), np.ones((20, 5)) if masked else None
    for *mix, n_steps in itertools.product(*[(False, True)] * len(SWITCHES), (1, 3)):
        env = Strict("method") if masked else gym.make("CartPole-v1")
        model = sb3_lab.DQN("MlpPolicy", env, n_steps=n_steps, **dict(zip(SWITCHES, mix, strict=True)), **TINY)
        before = weights(model)
        model.learn(32).save(tmp_path / "agent")
        loaded = sb3_lab.DQN.load(tmp_path / "agent")
        assert np.isfinite(weights(model)).all() and (weights(model) != before).any()
        np.testing.assert_array_equal(weights(loaded), weights(model))
        predictions = [agent.predict(states, deterministic=True, action_masks=masks)[0] for agent in (model, loaded)]
        np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_steps": 3}, {"target_network": False}, {"tau": 0.2, "loss": "mse"}, dict.fromkeys(SWITCHES, True)],
)
def test_a_time_limit_is_not_learned_as_an_ending(settings):
    settings = {"gamma": 0.9, "train_freq": 1, "target_update_interval": 2, "v_min": 0, "v_max": 20, **settings}
    model = sb3_lab.DQN("MlpPolicy", OneState(spaces.Discrete(1)), lambda left: 0.05 * left, **settings, **TINY)
    assert model.learn(1000).q_net(torch.ones(1, 1)).item() == pytest.approx(10, abs=0.4)


def with_values(online, target, **settings):
    """Networks whose values are their last biases, whatever the state."""
    model = sb3_lab.DQN("MlpPolicy", OneState(spaces.Discrete(2)), 1.0, **{**TINY, **settings}).learn(1)
    for network, values in ((model.q_net, online), (model.q_net_target, target)):
        with torch.no_grad():
            network.q_net[-1].weight.zero_()
            network.q_net[-1].bias.copy_(torch.tensor(values))
    return model


def train_on_two_transitions(model, weights=(1.0, 1.0)):
    """Action 0 pays 1 and goes on at a discount of 0.5; action 1 pays 3 and ends. Returns their new priorities."""
    states, column, priorities = torch.ones(2, 1), lambda *values: torch.tensor(values).view(2, 1), []
    batch = Samples(states, column(0, 1), states, column(0.0, 1.0), column(1.0, 3.0), column(0.5, 0.5))
    batch = batch._replace(weights=column(*weights))
    model.replay_buffer.sample = lambda *_, **__: batch
    model.replay_buffer.update_priorities = lambda _, values: priorities.extend(values)
    model.train(1, 2)
    return priorities


@pytest.mark.parametrize(
    ("settings", "next_value"), [({}, 8.0), ({"double": True}, 4.0), ({"target_network": False}, 2.0)]
)
def test_each_target_rule_by_hand(settings, next_value):
    model = with_values([1.0, 2.0], [8.0, 4.0], prioritized=True, **settings)
    assert train_on_two_transitions(model) == [1 + 0.5 * next_value - 1, 3 - 2]


@pytest.mark.parametrize(("loss", "expected"), [("huber", (3.5 + 0.5) / 2), ("mse", (16 + 1) / 2)])
def test_each_loss_by_hand(loss, expected):
    train_on_two_transitions(model := with_values([1.0, 2.0], [8.0, 4.0], loss=loss))
    assert model.logger.name_to_value["train/loss"] == expected


def test_importance_weights_scale_the_gradient_and_leave_the_priorities():
    plain_descent = {"policy_kwargs": {"net_arch": [], "optimizer_class": torch.optim.SGD}, "loss": "mse"}
    model = with_values([1.0, 2.0], [8.0, 4.0], prioritized=True, **plain_descent)
    assert train_on_two_transitions(model, weights=(1.0, 0.0)) == [4, 1]
    assert model.q_net.q_net[-1].bias.tolist() == [1 + 4, 2]


def test_the_learner_writes_its_errors_back_and_anneals_beta():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", prioritized=True, **TINY).learn(200)
    assert model.replay_buffer.beta == 1
    assert model.replay_buffer.sample(64).weights.std() > 0


def test_the_projection_by_hand_keeps_all_mass():
    atoms = torch.tensor([[0.0, 1.0, 2.0], [-5.0, 0.25, 9.0], [1.5, 1.5, 1.5]])  # on atoms, out of range, terminal
    projected = losses.project(atoms, torch.tensor([[0.5, 0.4, 0.1]]).expand(3, 3), 0.0, 2.0)
    torch.testing.assert_close(projected, torch.tensor([[0.5, 0.4, 0.1], [0.8, 0.1, 0.1], [0.0, 0.5, 0.5]]))


def test_the_projection_keeps_the_mean_of_random_distributions():
    generator = torch.Generator().manual_seed(0)
    atoms, chances = (
        torch.rand(50, 11, generator=generator) * 6 - 3,
        torch.randn(50, 11, generator=generator).softmax(1),
    )
    projected = losses.project(atoms, chances, -3.0, 3.0)
    torch.testing.assert_close(projected @ torch.linspace(-3, 3, 11), (atoms * chances).sum(1))


def test_dueling_values_average_to_the_value_stream():
    network = sb3_lab.DQN("MlpPolicy", "CartPole-v1", dueling=True, **SMALL).q_net
    states = torch.randn(6, 4)
    torch.testing.assert_close(network(states).mean(1), network.value(network.q_net(states)).view(-1))


def test_noisy_layers_explore_at_epsilon_zero_while_deterministic_prediction_repeats():
    no_epsilon = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0, "gradient_steps": 0}
    model = sb3_lab.DQN("MlpPolicy", OneState(spaces.Discrete(4)), noisy=True, **{**TINY, **no_epsilon}).learn(200)
    assert len(set(model.replay_buffer.actions[:200].ravel())) > 1
    assert len({model.predict(np.ones(1), deterministic=True)[0].item() for _ in range(50)}) == 1


def test_each_environment_tosses_its_own_coin():
    actions = Explorer(spaces.Discrete(1000), None).select_actions(
        np.random.default_rng(0), 0.3, 4000, None, lambda: np.full(4000, -1)
    )
    assert (actions >= 0).mean() == pytest.approx(0.3, abs=0.03)


def test_weighted_exploration_follows_its_weights_among_the_legal_actions():
    masks = np.tile([True, True, False], (9000, 1))
    actions = Explorer(spaces.Discrete(3), [9, 1, 50]).select_actions(np.random.default_rng(0), 1.0, 9000, masks, None)
    np.testing.assert_allclose(np.bincount(actions) / 9000, [0.9, 0.1], atol=0.015)


def test_a_lasting_random_action_is_held_for_one_to_the_longest_number_of_steps():
    explorer, rng, held = Explorer(spaces.Discrete(1000), None), np.random.default_rng(0), np.zeros((2, 8000), np.int64)

    def choose(epsilon):
        return explorer.select_repeated_actions(rng, epsilon, held, ActionRepeat(4), None, lambda: np.full(8000, -1))

    steps = np.array([choose(epsilon) for epsilon in (0.5, 0, 0, 0, 0)])
    np.testing.assert_allclose((steps >= 0).mean(axis=1), [0.5, 0.375, 0.25, 0.125, 0], atol=0.02)
    assert ((steps == steps[0]) | (steps == -1)).all()


def test_a_lasting_random_action_ends_with_its_episode_or_when_it_is_illegal():
    settings = {**TINY, "exploration_duration": 10_000, "learning_starts": 200}
    model = sb3_lab.DQN("MlpPolicy", OneState(spaces.Discrete(9)), **settings).learn(100)
    episodes = model.replay_buffer.actions[:100].reshape(20, 5)
    assert (episodes == episodes[:, :1]).all() and len(set(episodes[:, 0])) > 4
    assert sb3_lab.DQN("MlpPolicy", Strict("method"), **settings).learn(300).num_timesteps == 300


def test_the_progress_measure_is_the_mean_largest_value():
    model = with_values([1.0, 2.0], [0.0, 0.0], progress_states=10)
    model.train(1, 2)
    assert model.logger.name_to_value["train/mean_max_q"] == 2


def test_a_seed_repeats_its_weights():
    def run(seed):
        settings = {**TINY, **dict.fromkeys(SWITCHES, True), "seed": seed}
        return weights(sb3_lab.DQN("MlpPolicy", make_vec_env("CartPole-v1", 2), **settings).learn(200))

    np.testing.assert_array_equal(run(1), run(1))
    assert (run(1) != run(2)).any()


@pytest.mark.parametrize("settings", [{}, {"prioritized": True}, {"distributional": True}])
def test_a_non_finite_loss_stops_training(settings):
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **settings, **TINY)
    model.q_net_target.q_net[0].weight.data.fill_(np.nan)
    with pytest.raises(DivergenceError, match=r"step 24: the loss is nan"):
        model.learn(100)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": "MlpPolcy"}, "Did you mean 'MlpPolicy'"),
        ({"policy": "FlappyCnnPolicy"}, "needs images"),
        ({"loss": "l2"}, "'huber' or 'mse'"),
        ({"compile": "yes"}, "True, False or 'auto'"),
        ({"exploration_duration": 0}, "exploration_duration must be an integer"),
        ({"exploration_weights": [1]}, "2 positive numbers"),
        ({"distributional": True, "v_min": 10, "v_max": 10}, "v_min below v_max"),
    ],
)
def test_bad_arguments_are_named(settings, cause):
    with pytest.raises(UserError, match=cause):
        sb3_lab.DQN(**{"policy": "MlpPolicy", "env": "CartPole-v1", **settings})


def test_the_2013_network_has_the_papers_shapes():
    env = gym.wrappers.TransformObservation(
        OneState(spaces.Discrete(6)), None, spaces.Box(0, 255, (4, 84, 84), np.uint8)
    )
    policy = sb3_lab.DQN("Dqn2013Policy", env, buffer_size=10).policy
    shapes = [tuple(weight.shape) for weight in policy.q_net.parameters() if weight.dim() > 1]
    assert shapes == [(16, 4, 8, 8), (32, 16, 4, 4), (256, 32 * 9 * 9), (6, 256)]
    assert type(policy.optimizer) is torch.optim.RMSprop


@pytest.mark.parametrize("policy", ["FlappyCnnPolicy", "Dqn2013Policy"])
def test_pixel_policies_train_on_shared_frames_and_load(policy, tmp_path):
    model = sb3_lab.DQN(policy, gym.make("FlappyBirdPixels-v0"), dueling=True, batch_size=4, **SMALL).learn(28)
    assert model.replay_buffer.nbytes / SMALL["buffer_size"] < 7_200
    model.save(tmp_path / "agent")
    np.testing.assert_array_equal(weights(sb3_lab.DQN.load(tmp_path / "agent")), weights(model))


def test_the_moments_of_a_dead_unit_reach_zero_instead_of_sticking_at_a_subnormal_number():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **TINY).learn(40)
    first = model.q_net.q_net[0]
    first.bias.data.fill_(-1e3)
    model.train(1000, 32)
    assert not model.policy.optimizer.state[first.weight]["exp_avg"].any()
