import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)

import sb3_lab
from sb3_lab.dqn.pixels import ConvStack
from tests.learners.tasks import SMALL, OneState, Spot

ACTIONS = spaces.Box(-2, 2, (1,), np.float32)


def small(env, **settings):
    return sb3_lab.DDPG(
        "MlpPolicy", env, **{"batch_size": 16, "policy_kwargs": {"net_arch": [16]}, **SMALL, **settings}
    )


@pytest.mark.parametrize("settings", [{}, {"n_steps": 3, "prioritized": True, "max_grad_norm": 5.0}])
def test_a_time_limit_is_not_learned_as_an_ending(settings):
    model = small(OneState(ACTIONS), learning_rate=0.02, gamma=0.9, tau=0.5, **settings).learn(600)
    assert model.critic(torch.ones(1, 1), model.actor(torch.ones(1, 1)))[0].item() == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_targets_take_one_reward_until_n_steps_starts(is_compiled):
    def critic(steps, **settings):
        return small("Pendulum-v1", **settings | {"compile": is_compiled}).learn(steps).critic.parameters_to_vector()

    np.testing.assert_array_equal(critic(150, n_steps=3, n_steps_starts=151), critic(150))
    assert not np.array_equal(critic(150, n_steps=3, n_steps_starts=150), critic(150))
    np.testing.assert_array_equal(critic(150, n_steps=3, n_steps_starts=1), critic(150, n_steps=3))


def test_the_horizon_grows_geometrically_over_the_run():
    model, horizons = small("Pendulum-v1", initial_gamma=0.9, gamma=0.999, learning_starts=400), []

    def note(*_):
        horizons.append(1 / (1 - model.current_gamma))
        return True

    model.learn(400, note)
    assert [horizons[0], horizons[200]] == pytest.approx([10, 100]) and model.current_gamma == 0.999
    model = small("Pendulum-v1", initial_gamma=0.9, gamma=0.5)
    assert model.current_gamma == 0.5


@pytest.mark.parametrize("is_compiled", [False, True])
def test_values_are_learned_with_the_discount_of_the_moment(is_compiled):
    """Early in a very long run the horizon is 2 steps, where it will be 10."""
    settings = {"learning_rate": 0.02, "initial_gamma": 0.5, "gamma": 0.9, "tau": 0.5, "compile": is_compiled}
    model = small(OneState(ACTIONS), **settings)
    model.learn(10**9, lambda *_: model.num_timesteps < 300)
    assert model.critic(torch.ones(1, 1), model.actor(torch.ones(1, 1)))[0].item() == pytest.approx(2, abs=0.2)


def test_actor_and_critic_have_their_own_rates_and_only_the_critic_decays():
    model = small("Pendulum-v1", learning_rate=0.01, critic_learning_rate=0.03, weight_decay=0.1).learn(20)
    before = [network.parameters_to_vector() for network in (model.actor, model.critic)]
    model.train(1, 16)
    steps = [
        np.abs(net.parameters_to_vector() - old).max()
        for net, old in zip((model.actor, model.critic), before, strict=True)
    ]
    np.testing.assert_allclose(steps, [0.01, 0.03], rtol=1e-3)  # Adam's first step is its rate
    assert [net.optimizer.param_groups[0]["weight_decay"] for net in (model.actor, model.critic)] == [0, 0.1]


@pytest.mark.parametrize(("given", "expected"), [({}, 0.1), ({"weight_decay": 0.3}, 0.3), ({"weight_decay": 0}, 0)])
def test_a_weight_decay_given_to_load_replaces_the_saved_one(tmp_path, given, expected):
    small("Pendulum-v1", weight_decay=0.1).save(tmp_path / "model.zip")
    model = sb3_lab.DDPG.load(tmp_path / "model.zip", **given)
    assert [net.optimizer.param_groups[0]["weight_decay"] for net in (model.actor, model.critic)] == [0, expected]


def added_noise(noise):
    """``[episodes, 5 steps, 40 lanes]`` of what was added to a constant actor's action."""
    env = make_vec_env(lambda: OneState(ACTIONS), 40)
    model = small(env, action_noise=noise, learning_starts=0, gradient_steps=0, buffer_size=4000).learn(4000)
    return model.replay_buffer.actions.reshape(20, 5, 40) - model.predict(np.ones(1))[0] / 2


@pytest.mark.parametrize("vectorised", [False, True])
def test_gaussian_noise_is_independent_in_each_environment(vectorised):
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    added = added_noise(VectorizedActionNoise(noise, 40) if vectorised else noise)
    assert added.std(axis=2).mean() == pytest.approx(0.1, rel=0.05)


def test_ornstein_uhlenbeck_noise_builds_up_and_restarts_with_each_episode():
    added = added_noise(OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.05), theta=0.2, dt=1.0))
    variances = 0.05**2 * np.cumsum(0.8 ** (2 * np.arange(5)))
    np.testing.assert_allclose(added.var(axis=(0, 2)), variances, rtol=0.15)


def test_it_learns_from_images():
    policy_kwargs = {"features_extractor_class": ConvStack, "net_arch": [32]}
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.3))
    settings = {"critic_learning_rate": 3e-3, "batch_size": 16, "action_noise": noise, "policy_kwargs": policy_kwargs}
    model = sb3_lab.DDPG("CnnPolicy", Spot(), 1e-4, **settings, **SMALL).learn(500)
    actions, _ = model.predict(np.stack([Spot.picture(-1), Spot.picture(1)]))
    np.testing.assert_allclose(actions.ravel(), [-0.5, 0.5], atol=0.3)


def test_noise_may_have_the_shape_of_actions_with_several_axes():
    noise = NormalActionNoise(np.array([[9.0, -9.0], [-9.0, -9.0]]), np.full((2, 2), 0.1))
    model = small(OneState(spaces.Box(-1, 1, (2, 2))), action_noise=noise).learn(24)
    assert (model.replay_buffer.actions[:24, 0] == [1, -1, -1, -1]).all()


def test_in_one_environment_the_users_own_noise_stays_the_object_that_a_callback_can_change():
    class Counting(ActionNoise):
        calls = resets = 0

        def __call__(self):
            self.calls += 1
            return np.zeros(1)

        def reset(self):
            self.resets += 1

    noise = Counting()
    assert small(OneState(ACTIONS), action_noise=noise).learn(10).action_noise is noise
    assert (noise.calls, noise.resets) == (10, 3)  # at the start and after each of two episodes
