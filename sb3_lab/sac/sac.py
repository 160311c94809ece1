"""``SAC``: SB3's class on the shared buffer and engine (Haarnoja et al. 2018)."""

from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.sac import policies
from torch import Tensor, nn

from sb3_lab.algorithms.base.continuous import ContinuousLearner, reduce_q_values
from sb3_lab.algorithms.base.off_policy_collector import OffPolicyCollector
from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.engine.updater import Updater, UpdateStep
from sb3_lab.errors import UserError
from sb3_lab.sac.policies import (
    CnnPolicy,
    MultiInputPolicy,
    SACPolicy,
    compute_actions,
    is_builtin_actor,
    sample_actions,
)


@inherit_arguments
class SAC(ContinuousLearner, sb3.SAC, OffPolicyCollector):
    """A compiled drop-in for SB3's SAC. With only SB3's arguments it computes the same update.

    :param policy_delay: The number of critic updates per update of the actor and the entropy coefficient.
    :param actor_pessimism: As ``pessimism``, for the Q-value that the actor maximizes.
    """

    traced_methods = (
        *ContinuousLearner.traced_methods,
        "_update_networks",
        "_update_actor",
        "_update_target",
        "entropy_coefficient",
    )
    structural_attributes = (*ContinuousLearner.structural_attributes, "ent_coef_optimizer", "target_update_interval")
    stored_attributes = ("policy_delay", "actor_pessimism")
    policy_replacements: ClassVar[dict[type, type[BasePolicy]]] = {
        policies.SACPolicy: SACPolicy,
        policies.CnnPolicy: CnnPolicy,
        policies.MultiInputPolicy: MultiInputPolicy,
    }

    def __init__(self, *args: Any, policy_delay: int = 1, actor_pessimism: float = 1.0, **kwargs: Any) -> None:
        self.policy_delay, self.actor_pessimism = policy_delay, float(actor_pessimism)
        super().__init__(*args, **kwargs)

    def entropy_coefficient(self) -> Tensor:
        """Return the current entropy coefficient, learned or fixed."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return self.ent_coef_tensor
        return self.log_ent_coef.detach().exp()

    def q_targets(self, batch: Transitions) -> Tensor:
        """Return the soft TD targets, ``[n, 1]``. It runs without gradients."""
        actions, log_densities = sample_actions(self.actor, batch.next_observations)
        values = reduce_q_values(self.critic_target(batch.next_observations, actions), self.pessimism)
        return batch.bootstrap(values - self.entropy_coefficient() * log_densities)

    def q_loss(self, batch: Transitions, values: Tensor, targets: Tensor) -> Tensor:
        """Return the per-sample loss ``[n, 1]``, from the critics' ``values``, ``[n, n_critics]``."""
        return 0.5 * super().q_loss(batch, values, targets)

    def actor_loss(self, batch: Transitions, actions: Tensor, log_densities: Tensor) -> Tensor:
        """Return the scalar actor loss, from reparameterized ``actions`` and their ``log_densities``."""
        values = reduce_q_values(self.critic(batch.observations, actions), self.actor_pessimism)
        return (self.entropy_coefficient() * log_densities - values).mean()

    def _update_networks(self, batch: Transitions, updater: Updater) -> list[Tensor]:
        """The actor draws before the critics do, as in SB3, so that a seed gives both the same noise."""
        sampled = self._sample_batch_actions(batch)
        return [*self._update_critic(batch, updater), *self._update_actor(batch, updater, sampled)]

    def _sample_batch_actions(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        if self.use_sde:
            self.actor.reset_noise()
        return sample_actions(self.actor, batch.observations)

    def _update_actor(self, batch: Transitions, updater: Updater, sampled: Any = None) -> list[Tensor]:
        actions, log_densities = sampled or self._sample_batch_actions(batch)
        metrics = [self.actor_loss(batch, actions, log_densities), self.entropy_coefficient().reshape(())]
        if self._dataset_training:
            metrics[0] = self._dataset_training.constrain_actor_loss(self, batch, metrics[0])
        updater.minimize(self.actor.optimizer, metrics[0], self.max_grad_norm)
        if self.ent_coef_optimizer is not None:
            metrics.append(-(self.log_ent_coef * (log_densities.detach() + self.target_entropy)).mean())  # type: ignore[operator]
            updater.minimize(self.ent_coef_optimizer, metrics[-1])
        return metrics

    def _update_target(self, batch: Transitions, updater: Updater) -> list[Tensor]:
        updater.update_target(self.critic_target, self.tau)
        return []

    def get_update_steps(self) -> list[UpdateStep]:
        actor, critic, *entropy = self._get_optimizers()
        actor_metrics = ("actor_loss", "ent_coef", "ent_coef_loss")[: 2 + len(entropy)]
        update_target = UpdateStep(self._update_target, period=self.target_update_interval, per_call=True)
        if self.policy_delay == 1:
            return [
                UpdateStep(self._update_networks, [critic, actor, *entropy], ("critic_loss", *actor_metrics)),
                update_target,
            ]
        update_actor = UpdateStep(self._update_actor, [actor, *entropy], actor_metrics, self.policy_delay)
        return [UpdateStep(self._update_critic, [critic], ("critic_loss",)), update_target, update_actor]

    def _get_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*super()._get_optimizers(), *([] if self.ent_coef_optimizer is None else [self.ent_coef_optimizer])]

    def get_target_networks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.critic, self.critic_target)]

    def _validate_settings(self) -> None:
        super()._validate_settings()
        if not (isinstance(self.policy_delay, int | np.integer) and self.policy_delay >= 1):
            raise UserError(f"policy_delay must be an integer of at least 1, not {self.policy_delay}.")

    def _allocate_exploration_input(self) -> np.ndarray:
        return np.zeros((self.n_envs, self.action_space.low.size), dtype=np.float32)

    def _sample_policy_actions(self) -> np.ndarray:
        return self.infer(
            "actions",
            self._get_policy_inputs(),
            self._repeat_samples(0, self._rng.standard_normal(self._action_noise_values.shape)),
        )

    def _compute_actions(self, observations: Any, noise: Tensor) -> Tensor:
        return self._predict_actions(observations, deterministic=False, noise=noise)

    def _predict_actions(self, observations: Any, deterministic: bool, noise: Tensor | None = None) -> Tensor:
        if (
            self.actor is self.policy.actor
            and is_builtin_actor(self.actor)
            and not self._engine.is_overridden(self.policy, "_predict")
        ):
            return compute_actions(self.actor, observations, 0.0 if deterministic else noise)
        return super()._predict_actions(observations, deterministic)
