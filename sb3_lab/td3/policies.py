"""SB3's three policies for TD3 and DDPG, with ``layer_norm``."""

from typing import Any

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.td3 import policies
from torch import Tensor

from sb3_lab.common.networks.critic import ActorCriticLayers
from sb3_lab.common.networks.layers import add_layer_norms
from sb3_lab.common.utils.torch_private import call_without_overhead


class Actor(policies.Actor):
    """SB3's, at less cost for each call."""

    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm = layer_norm
        if layer_norm:
            add_layer_norms(self.mu)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | ({"layer_norm": True} if self.layer_norm else {})

    def forward(self, obs: Tensor) -> Tensor:
        return call_without_overhead(self.mu, self.extract_features(obs, self.features_extractor))


class TD3Policy(ActorCriticLayers, policies.TD3Policy):
    actor_class: type[Actor] = Actor

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        keywords = self._update_features_extractor(self.actor_kwargs, features_extractor)
        return self.actor_class(**keywords, layer_norm=self.layer_norm).to(self.device)


class CnnPolicy(TD3Policy, policies.CnnPolicy):
    """For images."""


class MultiInputPolicy(TD3Policy, policies.MultiInputPolicy):
    """For Dict observations."""


MlpPolicy = TD3Policy
