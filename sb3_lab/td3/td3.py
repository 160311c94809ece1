"""``TD3``: SB3's class on the shared buffer and engine (Fujimoto et al. 2018)."""

from typing import Any, ClassVar

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.td3 import policies
from torch import Tensor, nn

from sb3_lab.algorithms.base.continuous import ContinuousLearner, reduce_q_values
from sb3_lab.algorithms.base.off_policy_collector import OffPolicyCollector
from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.engine.updater import Updater, UpdateStep
from sb3_lab.td3.policies import CnnPolicy, MultiInputPolicy, TD3Policy


@inherit_arguments
class TD3(ContinuousLearner, sb3.TD3, OffPolicyCollector):
    """A compiled drop-in for SB3's TD3. With only SB3's arguments it computes the same update."""

    traced_methods = (*ContinuousLearner.traced_methods, "_update_actor")
    structural_attributes = (*ContinuousLearner.structural_attributes, "actor_target")
    transient_attributes: ClassVar[tuple[str, ...]] = ("_smooths_targets",)
    policy_replacements: ClassVar[dict[type, type[BasePolicy]]] = {
        policies.TD3Policy: TD3Policy,
        policies.CnnPolicy: CnnPolicy,
        policies.MultiInputPolicy: MultiInputPolicy,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def q_targets(self, batch: Transitions) -> Tensor:
        """Return the TD targets, ``[n, 1]``, with target policy smoothing. It runs without gradients."""
        actions = self.actor_target(batch.next_observations)
        if self._smooths_targets:
            noise, clip = torch.randn_like(actions) * self.target_policy_noise, self.target_noise_clip
            actions = actions + noise.clamp(-clip, clip)
        values = self.critic_target(batch.next_observations, actions.clamp(-1, 1))
        return batch.bootstrap(reduce_q_values(values, self.pessimism))

    def actor_loss(self, batch: Transitions) -> Tensor:
        """Return the scalar actor loss: the negated mean Q-value of the actor's actions."""
        return -self.critic.q1_forward(batch.observations, self.actor(batch.observations)).mean()

    def _update_actor(self, batch: Transitions, updater: Updater) -> list[Tensor]:
        loss = self.actor_loss(batch)
        if self._dataset_training:
            loss = self._dataset_training.constrain_actor_loss(self, batch, loss)
        updater.minimize(self.actor.optimizer, loss, self.max_grad_norm)
        updater.update_target(self.critic_target, self.tau)
        updater.update_target(self.actor_target, self.tau)
        return [loss]

    def get_update_steps(self) -> list[UpdateStep]:
        return [
            UpdateStep(self._update_critic, [self.critic.optimizer], ("critic_loss",)),
            UpdateStep(self._update_actor, [self.actor.optimizer], ("actor_loss",), self.policy_delay),
        ]

    def get_target_networks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.actor, self.actor_target), (self.critic, self.critic_target)]

    def _compute_actions(self, observations: Any, exploration_input: None) -> Tensor:
        return self.policy._predict(observations).flatten(1)

    def apply_settings(self) -> None:
        super().apply_settings()
        self._smooths_targets = bool(self.target_noise_clip)  # a graph cannot branch on a float, which is its input
