"""The critic of DDPG, TD3 and SAC, and the part of their policies that builds it."""

from typing import Any

import torch
from stable_baselines3.common import policies
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_lab.common.networks.layers import add_layer_norms
from sb3_lab.common.networks.support import Support
from sb3_lab.common.utils.torch_private import call_without_overhead


class Critic(policies.ContinuousCritic):
    """SB3's, at less cost for each call. With several ``atoms``, each value is the mean of a distribution."""

    def __init__(self, *args: Any, atoms: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.support = Support(atoms) if atoms > 1 else None
        network: Any
        for network in self.q_networks if self.support else ():
            network[-1] = nn.Linear(network[-1].in_features, atoms)

    def logits(self, obs: Tensor, actions: Tensor) -> list[Tensor]:
        """Each network's last layer, ``[n, atoms]``."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.share_features_extractor):
            features = self.extract_features(obs, self.features_extractor)
        inputs = torch.cat([features, actions], dim=1)
        return [call_without_overhead(network, inputs) for network in self.q_networks]

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self._value, self.logits(obs, actions)))

    def q1_forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        with torch.no_grad():
            features = self.extract_features(obs, self.features_extractor)
        return self._value(call_without_overhead(self.q_networks[0], torch.cat([features, actions], dim=1)))

    def _value(self, outputs: Tensor) -> Tensor:
        return outputs if self.support is None else self.support.mean(outputs).unsqueeze(1)


class ActorCriticLayers(policies.BasePolicy):
    """Goes before SB3's policy among the bases. The learner gives it ``layer_norm`` and ``atoms``."""

    critic_class: type[Critic] = Critic
    critic_kwargs: dict[str, Any]

    def __init__(self, *args: Any, layer_norm: bool = False, atoms: int = 1, **kwargs: Any) -> None:
        self.layer_norm, self.atoms = layer_norm, atoms
        super().__init__(*args, **kwargs)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        critic = self.critic_class(
            **self._update_features_extractor(self.critic_kwargs, features_extractor), atoms=self.atoms
        )
        for network in critic.q_networks if self.layer_norm else ():
            add_layer_norms(network)  # type: ignore[arg-type]
        return critic.to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"layer_norm": self.layer_norm, "atoms": self.atoms}
        return super()._get_constructor_parameters() | (own if self.layer_norm or self.atoms > 1 else {})
