"""``hindsight``: relabeled samples against a naive model, and what it refuses."""

import copy
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_lab
from sb3_lab.errors import UserError

SETTINGS = {"buffer_size": 60, "learning_starts": 1_000, "gamma": 0.5, "compile": False, "seed": 0, "hindsight": True}


class Counter(gym.Env):
    """The achieved goal is ``[episode, step]``, and the desired one is never reached in an episode's five steps."""

    goal_space = spaces.Box(-1, 100, (2,), np.float32)
    observation_space = spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)
    action_space = spaces.Discrete(2)
    episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.step_count = self.episode + 1, 0
        return self.get_observation(), {}

    def get_observation(self):
        return {"achieved_goal": np.float32([self.episode, self.step_count]), "desired_goal": np.float32([-1, -1])}

    def get_state(self):
        return [self.episode, self.step_count]

    def set_state(self, state):
        self.episode, self.step_count = state

    def step(self, action):
        self.step_count += 1
        observation, info = self.get_observation(), {"effort": 0.25 * action}
        return observation, float(self.compute_reward(*observation.values(), info)), False, self.step_count == 5, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(axis=-1).astype(float)


class UnvectorizedCounter(Counter):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0)


class EffortCounter(Counter):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["effort"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("env_class", [Counter, UnvectorizedCounter, EffortCounter])
def test_samples_match_a_naive_relabeling(env_class, prioritized):
    agent = sb3_lab.DQN("MultiInputPolicy", make_vec_env(env_class, 2), n_steps=2, prioritized=prioritized, **SETTINGS)
    samples = agent.learn(88).replay_buffer.sample(2_000)  # the ring has wrapped, and episode 9 is at step 4
    observations, next_observations = samples.observations, samples.next_observations
    assert torch.equal(observations["desired_goal"], next_observations["desired_goal"])
    is_relabeled = observations["desired_goal"][:, 0] >= 0
    assert is_relabeled.sum() == 1_600
    starts, goals = observations["achieved_goal"][is_relabeled], observations["desired_goal"][is_relabeled]
    expected_pairs = {
        (episode, step, episode, goal)
        for episode, step in (divmod(index + 5, 5) for index in range(14, 44))
        for goal in range(step + 1, 5 if episode == 9 else 6)
    }
    assert set(map(tuple, torch.cat([starts, goals], dim=1).tolist())) == expected_pairs
    is_success = (goals[:, 1] == starts[:, 1] + 1).float()
    efforts = 0.25 * samples.actions[is_relabeled, 0] * (env_class is EffortCounter)
    assert torch.equal(samples.rewards[is_relabeled, 0], is_success - 1 - efforts)
    assert torch.equal(samples.dones[is_relabeled, 0], is_success)
    assert samples.discounts[is_relabeled].unique().tolist() == [0.5]
    assert samples.discounts[~is_relabeled].unique().tolist() == [0.25, 0.5]


def test_half_of_the_relabeled_goals_are_unreached_where_the_achieved_goal_rarely_changes():
    """It changes in the last step of one episode in two, so uniform draws would give 23% of unreached goals."""

    class StaticCounter(Counter):
        def get_observation(self):
            has_moved = self.episode % 2 and self.step_count == 5
            return super().get_observation() | {"achieved_goal": np.float32([self.episode, has_moved])}

    samples = sb3_lab.DQN("MultiInputPolicy", StaticCounter(), **SETTINGS).learn(60).replay_buffer.sample(500)
    starts, goals = (samples.observations[key][:400] for key in ("achieved_goal", "desired_goal"))
    assert torch.equal(starts[:, 0], goals[:, 0]) and (starts != goals).any(dim=1).sum() == 200
    is_success = (samples.next_observations["achieved_goal"][:400] == goals).all(dim=1)
    assert torch.equal(samples.rewards[:400, 0], is_success.float() - 1)


def test_a_goal_does_not_terminate_once_an_episode_has_continued_after_a_success():
    class ReachedCounter(Counter):
        def get_observation(self):
            return super().get_observation() | {"desired_goal": np.float32([self.episode, 2])}

    samples = sb3_lab.DQN("MultiInputPolicy", ReachedCounter(), **SETTINGS).learn(20).replay_buffer.sample(100)
    assert (samples.rewards == 0).any() and not samples.dones.any()


def test_a_reward_wrapper_is_refused_or_turns_relabeling_off():
    def build_agent(hindsight):
        env = gym.wrappers.TransformReward(Counter(), lambda reward: 2 * reward)
        return sb3_lab.DQN("MultiInputPolicy", env, **SETTINGS | {"hindsight": hindsight})

    with pytest.raises(UserError, match="did not give the reward"):
        build_agent(True).learn(20)
    with pytest.warns(UserWarning, match="does not relabel"):
        samples = build_agent("auto").learn(20).replay_buffer.sample(50)
    assert (samples.rewards == -2).all()
    with pytest.raises(UserError, match="needs Dict observations"):
        sb3_lab.DQN("MlpPolicy", "CartPole-v1", **SETTINGS)


def test_subprocess_gives_the_same_samples():
    def sample_rewards(vec_env):
        settings = {"vec_env": vec_env, "n_envs": 1, "learning_starts": 100, "compile": False, "seed": 0}
        agent = sb3_lab.build(sb3_lab.preset("dqn", "stable_baselines3.common.envs:BitFlippingEnv", params=settings))
        with closing(agent.env):
            return agent.learn(20).replay_buffer.sample(50).rewards

    assert torch.equal(rewards := sample_rewards("subproc"), sample_rewards("dummy"))
    assert rewards.unique().tolist() == [-1, 0]


def test_resume_is_exact():
    def build_agent():
        return sb3_lab.DQN("MultiInputPolicy", EffortCounter(), **SETTINGS | {"learning_starts": 8})

    original = build_agent().learn(72)
    state = copy.deepcopy(original.get_state())
    original.learn(24, reset_num_timesteps=False)
    resumed = build_agent()
    assert resumed.set_state(state)
    resumed.learn(24, reset_num_timesteps=False)
    torch.testing.assert_close(resumed.policy.state_dict(), original.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bit_count", "params", "expected"),
    [
        (4, {}, ([128, 128], 1)),
        (8, {}, ([128, 128, 128], 0)),
        (8, {"policy_kwargs.net_arch": [16], "replay_recency": 2}, ([16], 2)),
    ],
)
def test_a_goal_task_with_many_inputs_gets_a_third_layer_and_uniform_replay(bit_count, params, expected):
    config = sb3_lab.preset("sac", lambda: BitFlippingEnv(bit_count, continuous=True), params=params)
    assert (config.policy_kwargs["net_arch"], config.replay_recency) == expected
    assert config.policy_kwargs["optimizer_kwargs"]["weight_decay"] == 0.1


def test_default_preset_solves_bit_flipping():
    """Random play reaches one of the 1,024 states too rarely to learn from."""
    settings = {
        "n_timesteps": 4_000,
        "n_envs": 16,
        "gradient_steps": 4,
        "train_freq": 1,
        "eval_freq": 4_000,
        "eval_episodes": 20,
    }
    settings |= {"seed": 0, "compile": False, "batch_size": 64, "policy_kwargs.net_arch": [64], "history_length": 0}
    config = sb3_lab.preset("dqn", lambda: BitFlippingEnv(10), params=settings)
    assert config.hindsight == "auto"
    assert sb3_lab.train_run(config).evaluations[-1].mean_return > -6  # the optimum is -4, and failure -10
