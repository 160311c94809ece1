"""The default presets, on tasks that have none of their own."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.dqn.policies import DQNPolicy

import sb3_lab


class Thermostat(gym.Env):
    """One step: set a heater's watts to ten times the kelvins above 300. The reward is in any unit."""

    observation_space = spaces.Box(0, 1e6, (1,))

    def __init__(self, discrete=False, unit=1.0):
        self.action_space = spaces.Discrete(5) if discrete else spaces.Box(0, 1000, (1,))
        self.watts_a_step, self.unit = 250 if discrete else 1, unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kelvin = 300 + 25 * self.np_random.integers(5)
        return np.float32([self.kelvin]), {}

    def step(self, action):
        miss = abs(float(np.sum(action)) * self.watts_a_step - 10 * (self.kelvin - 300)) / 1000
        return np.float32([self.kelvin]), -miss * self.unit, True, False, {}


@pytest.mark.parametrize(
    ("algo", "discrete", "unit", "steps"),
    [
        ("auto", True, 1e-4, 1500),
        ("auto", False, 1e4, 1500),
        ("rainbow", True, 1e4, 1500),
        ("td3", False, 1e-4, 1500),
        ("ddpg", False, 1e4, 1500),
        ("ppo", False, 1e4, 20_000),
    ],
)
def test_the_defaults_learn_in_raw_units(algo, discrete, unit, steps):
    config = sb3_lab.preset(algo, Thermostat, env_kwargs={"discrete": discrete, "unit": unit})
    outcome = sb3_lab.train_run(config.changed(n_timesteps=steps, seed=0, eval_freq=steps, eval_episodes=50))
    assert outcome.evaluations[-1].mean_return / unit > -0.12  # the best constant action scores -0.3


def updates_a_step(config):
    return config.gradient_steps / config.train_freq / config.n_envs


@pytest.mark.parametrize("discrete", [False, True])
def test_fewer_steps_get_more_updates_each_and_more_steps_no_fewer(discrete):
    usual = sb3_lab.preset("auto", Thermostat, env_kwargs={"discrete": discrete})
    fewer, more = (usual.changed(n_timesteps=int(usual.n_timesteps * factor)) for factor in (0.25, 10))
    assert updates_a_step(fewer) == 4 * updates_a_step(usual) == 4 * updates_a_step(more)
    assert usual.algo == ("dqn" if discrete else "sac")


def test_gamma_follows_the_episode_limit():
    limits = [{"max_episode_steps": limit} for limit in (5, 100, 10_000)]
    assert [sb3_lab.preset("sac", Thermostat, env_kwargs=each).gamma for each in limits] == [0.95, 0.98, 0.993]


@pytest.mark.parametrize(("inputs", "rate"), [(1, 1.5e-3), (100, 1.5e-3), (200, 8e-4), (400, 4e-4)])
def test_many_inputs_get_a_lower_learning_rate(inputs, rate):
    class Sensors(Thermostat):
        observation_space = spaces.Box(0, 1, (inputs,))

    assert sb3_lab.build(sb3_lab.preset("auto", Sensors, params={"n_envs": 1})).lr_schedule(1.0) == pytest.approx(rate)


def test_longer_returns_wait_unless_the_user_chose_them():
    config = sb3_lab.preset("auto", Thermostat, params={"n_timesteps": 5_000})
    assert (config.n_steps_starts, config.changed(n_steps=4).n_steps_starts) == (1_000, 0)


def test_gamma_rises_for_many_inputs_and_long_episodes_unless_the_user_chose_it():
    class Sensors(Thermostat):
        observation_space = spaces.Box(0, 1, (64,))

    def preset(env, limit):
        return sb3_lab.preset("auto", env, env_kwargs={"max_episode_steps": limit})

    assert preset(Sensors, 1_000).initial_gamma == 0.967
    for config in (preset(Sensors, 1_000).changed(gamma=0.99), preset(Sensors, 50), preset(Thermostat, 1_000)):
        assert config.initial_gamma is None


def test_the_default_can_be_asked_for_where_a_task_has_its_own_preset():
    asked = sb3_lab.preset("dqn", "CartPole-v1", "Default")
    without_a_name = sb3_lab.preset(
        "dqn", "gymnasium.envs.classic_control:CartPoleEnv", env_kwargs={"max_episode_steps": 500}
    )
    assert asked.get_learner_arguments() == without_a_name.get_learner_arguments()
    assert asked.n_timesteps != sb3_lab.preset("dqn", "CartPole-v1").n_timesteps


def test_a_buffer_of_images_fits_a_laptop():
    class Camera(Thermostat):
        observation_space = spaces.Box(0, 255, (200, 200, 3), np.uint8)

    assert sb3_lab.preset("auto", Camera).buffer_size * 200 * 200 * 3 <= 2e9


class OwnPolicy(DQNPolicy):
    pass


@pytest.mark.parametrize(
    ("algo", "env", "changes"),
    [
        ("dqn", lambda: Thermostat(True), {"policy": OwnPolicy}),
        ("sac", lambda: BitFlippingEnv(3, True, 3), {"replay_buffer_class": "HerReplayBuffer", "learning_starts": 50}),
        ("td3", Thermostat, {"train_freq": [1, "episode"]}),
        (sb3.SAC, Thermostat, {}),
    ],
)
def test_the_recipe_gives_way_to_the_users_choices(algo, env, changes):
    config = sb3_lab.preset(algo, env).changed(changes, n_timesteps=60, eval_freq=0)
    assert sb3_lab.train_run(config).agent._n_updates > 0


def test_another_optimiser_does_not_get_the_keywords_of_the_presets_own():
    changes = {"policy_kwargs.optimizer_class": "torch.optim.RMSprop", "n_envs": 1, "buffer_size": 10}
    optimizer = sb3_lab.build(sb3_lab.preset("dqn", "Taxi-v4", params=changes)).policy.optimizer
    assert (type(optimizer).__name__, optimizer.defaults["weight_decay"]) == ("RMSprop", 0)
