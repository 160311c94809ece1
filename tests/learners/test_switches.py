"""The switches that the off-policy learners share."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import sb3_lab
from sb3_lab.algorithms.base.continuous import reduce_q_values
from sb3_lab.common.collection.action_repeat import ActionRepeat
from sb3_lab.common.networks.support import Support
from sb3_lab.common.normalization.returns import ReturnStatistics
from tests.learners.tasks import SMALL, OneState, weights

BOX = spaces.Box(-1, 1, (1,))
TINY = {**SMALL, "policy_kwargs": {"net_arch": [16]}, "batch_size": 16}


def test_the_reward_scale_and_the_span_by_hand():
    returns = ReturnStatistics()
    for reward, done in [(4.0, False), (-6.0, True), (2.0, False)]:  # sums of 4, -4 and 2
        returns.add(np.array([reward]), np.array([done]), [{}], gamma=0.5)
    assert returns.reward_scale() == pytest.approx(1 / np.std([4, -4, 2]))
    assert returns.span() == (1.25 * -6, 1.25 * 4)
    for reward in [0.0] * 100 + [100.0]:
        returns.add(np.array([reward]), np.array([True]), [{}], gamma=0.5)
    assert returns.reward_scale() == pytest.approx(5 / 100)


@pytest.mark.parametrize("reward", [300.0, -1e-4])
def test_the_support_follows_returns_of_any_size_through_time_limits(reward, tmp_path):
    env = gym.wrappers.TransformReward(OneState(spaces.Discrete(1)), lambda _: reward)
    settings = {"gamma": 0.9, "train_freq": 1, "target_update_interval": 2, "distributional": True, **TINY}
    sb3_lab.DQN("MlpPolicy", env, lambda left: 0.05 * left, **settings).learn(600).save(tmp_path / "agent")
    assert sb3_lab.load(tmp_path / "agent").q_net(torch.ones(1, 1)).item() == pytest.approx(10 * reward, rel=0.05)


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
def test_a_distributional_critic_learns_the_scaled_return(name):
    settings = {"gamma": 0.8, "tau": 0.5, "distributional": True, "scale_rewards": True, **TINY}
    model = getattr(sb3_lab, name)("MlpPolicy", OneState(BOX), lambda left: 0.03 * left, v_max=8, **settings).learn(400)
    state = torch.ones(1, 1)
    assert model.critic(state, model.actor(state))[0].item() / model.reward_scale == pytest.approx(5, rel=0.05)


def test_a_target_spread_over_the_atoms_keeps_its_mean():
    support = Support(21)
    support.span(-5, 5)
    returns = torch.linspace(-3, 3, 50)[:, None]
    torch.testing.assert_close(support.around(returns) @ support.atoms, returns[:, 0], atol=1e-3, rtol=0)


def test_pessimism_runs_from_the_mean_to_the_least():
    values = tuple(torch.tensor([[value]]) for value in (1.0, 2.0, 6.0))
    assert [reduce_q_values(values, pessimism).item() for pessimism in (0, 0.5, 1)] == [3, 2, 1]


def test_held_lengths_follow_the_power_law_in_their_share_of_the_environments():
    lengths = ActionRepeat(3, power=2, env_fraction=0.25).sample_durations(
        np.random.default_rng(0), np.arange(40_000), 40_000
    )
    np.testing.assert_allclose(np.bincount(lengths[:10_000])[1:] / 10_000, np.array([36, 9, 4]) / 49, atol=0.01)
    assert set(lengths[10_000:]) == {1}


@pytest.mark.parametrize("learning_starts", [0, 1000])
def test_sac_holds_its_noise_within_an_episode_only(learning_starts):
    settings = TINY | {"learning_starts": learning_starts, "gradient_steps": 0, "exploration_duration": 10_000}
    episodes = sb3_lab.SAC("MlpPolicy", OneState(BOX), **settings).learn(50).replay_buffer.actions[:50].reshape(10, 5)
    assert (episodes == episodes[:, :1]).all() and len(set(episodes[:, 0])) == 10


def test_recency_draws_half_from_the_newest_quarter_of_a_buffer_that_has_wrapped():
    buffer = sb3_lab.ReplayBuffer(100, spaces.Box(0, 999, (1,)), BOX, recency=1, seed=0)
    for step in np.arange(130.0).reshape(-1, 1, 1):
        buffer.add(step, step + 1, np.zeros((1, 1)), np.zeros(1), np.zeros(1), [{}])
    drawn = buffer.sample(20_000).observations
    assert (drawn >= 105).float().mean() == pytest.approx(0.5, abs=0.02) and drawn.min() == 30


@pytest.mark.parametrize(("name", "count"), [("DQN", 4), ("TD3", 12), ("SAC", 10)])
def test_layer_norm_reaches_every_hidden_layer_and_survives_saving(name, count, tmp_path):
    env = OneState(spaces.Discrete(2) if name == "DQN" else BOX)
    settings = SMALL | {"policy_kwargs": {"net_arch": [8, 8]}, "layer_norm": True, "distributional": True}
    model = getattr(sb3_lab, name)("MlpPolicy", env, **settings).learn(24)
    assert sum(isinstance(module, nn.LayerNorm) for module in model.policy.modules()) == count
    model.save(tmp_path / "agent")
    np.testing.assert_array_equal(weights(sb3_lab.load(tmp_path / "agent")), weights(model))


def test_dueling_and_noisy_reach_the_dense_layer_of_the_nature_cnn():
    env = gym.make("FlappyBirdPixels-v0")
    network = sb3_lab.DQN("CnnPolicy", env, dueling=True, **SMALL).q_net
    assert [stream[0].out_features for stream in (network.value, network.advantage)] == [512, 512]
    network = sb3_lab.DQN("CnnPolicy", env, noisy=True, **SMALL).q_net
    assert all(hasattr(layer, "weight_sigma") for layer in network.modules() if isinstance(layer, nn.Linear))
