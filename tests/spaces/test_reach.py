"""The range of an action without bounds grows when the policy needs it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import sb3_lab


class Throttle(gym.Env):
    """The reward is the action, up to ``limit``."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low, limit):
        self.action_space, self.limit, self.actions = spaces.Box(low, np.inf, (1,)), limit, []

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action[0])
        return self.reset()[0], float(min(action[0], self.limit)), True, False, {}


def run_saturated_agent(env):
    """After its warm-up, the actor always gives the largest action."""
    settings = {"learning_starts": 100, "gradient_steps": 0, "buffer_size": 999, "policy_kwargs": {"net_arch": []}}
    agent = sb3_lab.TD3("MlpPolicy", env, seed=0, compile=False, **settings)
    agent.actor.mu[0].bias.data.fill_(20)
    return agent.learn(550)


@pytest.mark.parametrize("low", [-np.inf, 0])
def test_reach_doubles_while_the_reward_improves(low, tmp_path):
    agent = run_saturated_agent(env := Throttle(low, np.inf))
    np.testing.assert_allclose(env.actions[150::100], [100, 200, 400, 800], rtol=1e-5)
    replayed = agent._action_adapter(agent.replay_buffer.actions[:550, 0])
    np.testing.assert_allclose(replayed[:, 0], env.actions, rtol=1e-3, atol=1e-3)
    agent.save(tmp_path / "agent")
    assert sb3_lab.load(tmp_path / "agent").predict(np.zeros(1))[0].item() == pytest.approx(1600)


def test_reach_stops_growing_if_the_environment_clips_the_action():
    run_saturated_agent(env := Throttle(-np.inf, 2))
    assert max(env.actions) == pytest.approx(200)
