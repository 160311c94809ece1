"""``max_warmup_steps``: random actions continue only while the reward is a function of the action."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import sb3_lab


class ScriptedReward(gym.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, compute_reward, episode_ends):
        self.compute_reward, self.episode_ends, self.step_count = compute_reward, episode_ends, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        reward = self.compute_reward(self.step_count, action.item())
        return np.zeros(1, np.float32), reward, self.step_count in self.episode_ends, False, {}


EQUAL_EPISODES = range(0, 1_000, 20)


@pytest.mark.parametrize(
    ("compute_reward", "episode_ends", "expected_steps"),
    [
        pytest.param(lambda step, action: -1.0, EQUAL_EPISODES, 400, id="constant"),
        pytest.param(lambda step, action: -(action**2), EQUAL_EPISODES, 400, id="action cost"),
        pytest.param(lambda step, action: 10 * (step == 161) - action**2, EQUAL_EPISODES, 321, id="late goal"),
        pytest.param(lambda step, action: 10 * (step == 141) - action**2, EQUAL_EPISODES, 150, id="early goal"),
        pytest.param(lambda step, action: 100 * (step > 105 and step % 10 == 0) - action**2, (), 270, id="outliers"),
        pytest.param(lambda step, action: 1e-3 * step - action**2, EQUAL_EPISODES, 150, id="dense"),
        pytest.param(lambda step, action: 1.0, (7, 20), 150, id="survival"),
        pytest.param(lambda step, action: 0.0, (7, 20), 400, id="terminations without reward"),
        pytest.param(lambda step, action: action, range(1_000), 150, id="one-step episodes"),
    ],
)
def test_random_actions_end_at_the_expected_step(compute_reward, episode_ends, expected_steps):
    settings = {"learning_starts": 150, "max_warmup_steps": 400, "warmup_duration": 4, "gradient_steps": 0}
    settings |= {"buffer_size": 500, "compile": False, "seed": 0, "policy_kwargs": {"net_arch": []}}
    agent = sb3_lab.TD3("MlpPolicy", ScriptedReward(compute_reward, episode_ends), **settings).learn(410)
    actions = agent.replay_buffer.actions[:410].ravel()
    assert np.flatnonzero(actions == actions[-1])[0] == expected_steps  # the policy's action is a constant
