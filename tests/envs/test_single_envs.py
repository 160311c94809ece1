"""Reaching one environment of a ``VecEnv``, and environments that reuse what they return."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

import sb3_lab
from sb3_lab.common.envs import stepping
from sb3_lab.errors import UserError
from tests.storage.agents import AllLegal, assert_same


def test_our_wrappers_do_not_hide_the_users():
    venv = sb3_lab.make_vec_env("CartPole-v1", wrapper_class=AllLegal)
    venv.envs[0].level = 3
    assert venv.envs[0].level == vars(venv.envs[0].env)["level"] == 3
    assert venv.envs[0].action_masks().tolist() == [True, True]
    assert not hasattr(venv.envs[0], "absent")


def test_a_batched_game_answers_as_its_single_environments_do():
    batched, single = (sb3_lab.make_vec_env("Labyrinth-v0", 2, 0, vec_env_cls=cls) for cls in (None, DummyVecEnv))
    for venv in (batched, single):
        venv.reset()
    for one, other in zip(ReusingVecEnv(batched).envs, single.envs, strict=True):
        assert (one.observation_space, one.spec.id) == (other.observation_space, other.spec.id)
        np.testing.assert_array_equal(one.unwrapped.action_masks(), other.unwrapped.action_masks())
        np.testing.assert_array_equal(one.get_wrapper_attr("action_masks")(), other.unwrapped.action_masks())
    with pytest.raises(UserError, match="DummyVecEnv"):
        batched.envs[0].level = 3
    with pytest.raises(AttributeError, match="DummyVecEnv"):
        batched.envs[0].step(0)


def test_a_batched_game_keeps_each_environments_episodes_as_monitor_does():
    batched, single = (sb3_lab.make_vec_env("FlappyBird-v0", 2, 0, vec_env_cls=cls) for cls in (None, DummyVecEnv))
    for venv in (batched, single):
        venv.reset()
        for _ in range(150):
            venv.step(np.array([0, 1]))
    for one, other in zip(batched.envs, single.envs, strict=True):
        assert one.get_episode_lengths() == other.get_episode_lengths() != []
        assert one.get_episode_rewards() == pytest.approx(other.get_episode_rewards(), abs=1e-4)


class Reusing(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = np.zeros(4, np.float32)
        self.info = {"seen": self.seen, "nested": {"steps": 0}}

    def reset(self, **kwargs):
        self.seen[:] = self.env.reset(**kwargs)[0]
        return self.seen, {}

    def step(self, action):
        self.seen[:], *outcome, _ = self.env.step(action)
        self.info["nested"]["steps"] += 1
        return self.seen, *outcome, self.info


def test_what_a_step_returned_never_changes():
    def steps(venv):
        venv.reset()
        return [stepping.step(venv, np.array([0])) for _ in range(25)]

    extras = steps(sb3_lab.make_vec_env("CartPole-v1", 1, 0, wrapper_class=Reusing))
    assert [infos[0]["nested"]["steps"] for *_, infos in extras] == list(range(1, 26))
    plain = steps(sb3_lab.make_vec_env("CartPole-v1", 1, 0))
    for (seen, _, dones, infos), (expected, _, _, expected_infos) in zip(extras, plain, strict=True):
        assert_same(seen, expected)
        assert_same(infos[0]["seen"], expected_infos[0]["terminal_observation"] if dones[0] else expected[0])
        assert_same(infos[0].get("terminal_observation"), expected_infos[0].get("terminal_observation"))


class ReusingVecEnv(VecEnvWrapper):
    def reset(self):
        self.seen = self.venv.reset()
        return self.seen

    def step_async(self, actions):
        self.venv.step_async(actions.copy())
        actions[:] = 0

    def step_wait(self):
        self.seen[:], *rest = self.venv.step_wait()
        return self.seen, *rest


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "CartPole-v1"])
def test_a_table_learns_the_same_from_an_environment_that_reuses_its_arrays(env_id):
    def learned(wrap):
        venv = wrap(sb3_lab.make_vec_env(env_id, 2, 0))
        return sb3_lab.TabularQ("MlpPolicy", venv, seed=0).learn(3000).q_values

    expected = learned(lambda venv: venv)
    assert expected.any()
    np.testing.assert_array_equal(learned(ReusingVecEnv), expected)
