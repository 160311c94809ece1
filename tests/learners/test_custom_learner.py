"""An on-policy algorithm that is defined outside the package, with batch fields of its own, runs on the engine."""

from typing import NamedTuple

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import sb3_lab
from tests.learners.tasks import is_compiled, weights
from tests.learners.test_ppo import Noise


class Outcomes(NamedTuple):
    observations: torch.Tensor
    choices: torch.Tensor
    gains: torch.Tensor


class Reinforce(sb3_lab.Learner, sb3.A2C):
    """One-step REINFORCE (Williams 1992)."""

    compilable = True
    traced_methods = (*sb3_lab.Learner.traced_methods, "update_policy")
    batch_size = 16

    def make_batch(self, batch_size):
        observations, choices = sb3_lab.BatchField(self.observation_space.shape), sb3_lab.BatchField([1], np.int64)
        return sb3_lab.Batch.allocate(Outcomes(observations, choices, sb3_lab.BatchField([1])), batch_size)

    def get_update_steps(self):
        return [sb3_lab.UpdateStep(self.update_policy, [self.policy.optimizer], ("loss",))]

    def update_policy(self, batch, updater):
        logits = self.policy.action_net(self.policy.mlp_extractor.forward_actor(batch.observations))
        loss = -(logits.log_softmax(1).gather(1, batch.choices) * (batch.gains - batch.gains.mean())).mean()
        updater.minimize(self.policy.optimizer, loss)
        return [loss]

    def train(self):
        buffer, updater = self.rollout_buffer, self.get_updater(self.batch_size)
        rows = [buffer.swap_and_flatten(array) for array in (buffer.observations, buffer.actions, buffer.rewards)]
        updater.batch.gather(rows, np.arange(self.batch_size))
        updater.begin()
        updater.run()
        self.logger.record("train/loss", updater.get_mean_metrics()["loss"])


def test_it_trains_compiled_as_it_does_eagerly():
    settings = {"n_steps": 16, "seed": 0, "use_rms_prop": False, "policy_kwargs": {"net_arch": [8]}}
    compiled, eager = (
        Reinforce("MlpPolicy", Noise(spaces.Discrete(3)), 0.05, compile=mode, **settings).learn(240)
        for mode in (True, False)
    )
    assert is_compiled(compiled) and not is_compiled(eager)
    np.testing.assert_allclose(weights(compiled), weights(eager), atol=1e-4)
    assert compiled.predict(np.zeros(3), deterministic=True)[0] == 2  # the reward is the action
