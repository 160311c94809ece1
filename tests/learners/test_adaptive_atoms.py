"""``adaptive_atoms``: the spacing of a distributional critic's atoms follows the policy's rewards."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import sb3_lab
from sb3_lab.common.networks.support import Support
from sb3_lab.common.normalization.returns import ReturnStatistics


class SetPoint(gym.Env):
    """The reward is ``offset - error``. The error is 1 for the first 100 steps, and 0.001 from then on."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0):
        self.offset, self.step_count = offset, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.zeros(1, np.float32), self.offset - (1 if self.step_count <= 100 else 0.001), False, False, {}


def get_concentration(rewards, gamma=0.9):
    statistics = ReturnStatistics()
    for reward in rewards:
        statistics.add(np.array([reward]), np.zeros(1, bool), [{}], gamma)
    center, width = statistics.get_concentration(gamma)
    return center / statistics.reward_scale(), width


@pytest.mark.parametrize(("center", "width"), [(0, 0.02), (2, 0.3), (5, 20)])
def test_a_target_keeps_its_mean_on_concentrated_atoms(center, width):
    support = Support(48)
    support.concentrate(-5, 5, center, width)
    assert support.atoms[[0, -1]].tolist() == pytest.approx([-5, 5])
    returns = torch.cat([torch.linspace(-2, 2, 50), torch.linspace(-0.01, 0.01, 50)])
    means = support.around_concentrated(returns[:, None]) @ support.atoms
    torch.testing.assert_close(means, returns, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("offset", [0, 0.5])
def test_atoms_concentrate_at_the_return_of_the_largest_reward(offset):
    assert get_concentration([offset - 1] * 100 + [offset] * 400) == pytest.approx((10 * offset, 0.02))


def test_atoms_stay_evenly_spaced_while_rewards_are_far_from_the_largest():
    assert get_concentration([-1.0] * 300)[1] > 5
    assert get_concentration(([0.0] * 19 + [1.0]) * 30)[1] > 5


def test_critic_resolves_a_value_far_below_the_even_spacing(tmp_path):
    """The value is -0.001 / (1 - gamma), and evenly spaced atoms are over 30 times as far apart."""
    settings = {"distributional": True, "scale_rewards": True, "n_atoms": 48, "adaptive_atoms": True, "compile": False}
    settings |= {"gamma": 0.5, "tau": 0.5, "buffer_size": 50, "batch_size": 8, "policy_kwargs": {"net_arch": [16]}}
    model = sb3_lab.DDPG("MlpPolicy", SetPoint(), 0.03, learning_starts=200, seed=0, **settings).learn(500)
    model.save(tmp_path / "model")
    observations = torch.zeros(1, 1)
    for agent in (model, sb3_lab.DDPG.load(tmp_path / "model")):
        value = agent.critic(observations, agent.actor(observations))[0].item() / agent.reward_scale
        assert value == pytest.approx(-0.002, abs=2e-4)
