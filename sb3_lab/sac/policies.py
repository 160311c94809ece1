"""SB3's three policies for SAC, with ``layer_norm``, and its actor's sampling as a pure function."""

import math
from typing import Any

import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac import policies
from torch import Tensor, nn

from sb3_lab.common.networks.critic import ActorCriticLayers
from sb3_lab.common.networks.layers import add_layer_norms, shrink_initial_weights
from sb3_lab.engine.guards.user_code import is_unmodified

Actor = policies.Actor
_FIRST_LOG_DEVIATION = -1.5


def is_builtin_actor(actor: Any) -> bool:
    """Whether the functions below do what the actor's own methods would. Those keep their results in Python."""
    is_gaussian = type(actor.action_dist) is SquashedDiagGaussianDistribution
    return is_gaussian and is_unmodified(actor, "forward", "action_log_prob", "_predict")


def compute_actions(actor: policies.Actor, observations: Any, noise: Tensor | float | None) -> Tensor:
    """The actions that standard normal ``noise`` stands for. ``None`` draws it."""
    means, log_deviations, _ = actor.get_action_dist_params(observations)
    return (means + (torch.randn_like(means) if noise is None else noise) * log_deviations.exp()).tanh()


def sample_actions(actor: Any, observations: Any) -> tuple[Tensor, Tensor]:
    """Random actions through which gradients flow, and the logarithms of their densities, ``[n, 1]``."""
    if not is_builtin_actor(actor):
        actions, log_densities = actor.action_log_prob(observations)
        return actions, log_densities.reshape(-1, 1)
    means, log_deviations, _ = actor.get_action_dist_params(observations)
    noise = torch.randn_like(means)
    actions = (means + noise * log_deviations.exp()).tanh()
    squashing = (1 - actions.square() + actor.action_dist.epsilon).log()
    log_densities = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_deviations - squashing
    return actions, log_densities.sum(dim=1, keepdim=True)


class LayerNormActor(policies.Actor):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        add_layer_norms(self.latent_pi, has_output=False)
        if not self.use_sde:
            shrink_initial_weights(self.mu)
            shrink_initial_weights(self.log_std)  # type: ignore[arg-type]
            nn.init.constant_(self.log_std.bias, _FIRST_LOG_DEVIATION)  # type: ignore[attr-defined]


class SACPolicy(ActorCriticLayers, policies.SACPolicy):
    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> policies.Actor:
        if not self.layer_norm:
            return super().make_actor(features_extractor)
        return LayerNormActor(**self._update_features_extractor(self.actor_kwargs, features_extractor)).to(self.device)


class CnnPolicy(SACPolicy, policies.CnnPolicy):
    """For images."""


class MultiInputPolicy(SACPolicy, policies.MultiInputPolicy):
    """For Dict observations."""


MlpPolicy = SACPolicy
