"""SB3's three DQN policies over our Q-network."""

from typing import Any

from stable_baselines3.dqn import policies

from sb3_lab.dqn.layers import HeadSpec
from sb3_lab.dqn.networks import QNetwork


class DQNPolicy(policies.DQNPolicy):
    """Takes SB3's arguments, and ``head``, which the learner makes from its switches."""

    q_net: QNetwork
    q_net_target: QNetwork

    def __init__(self, *args: Any, head: HeadSpec | None = None, **kwargs: Any) -> None:
        self.head = head or HeadSpec()
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> QNetwork:
        return QNetwork(**self._update_features_extractor(self.net_args), head=self.head).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.head.to_kwargs()


class CnnPolicy(DQNPolicy, policies.CnnPolicy):
    """For images, through the convolutional network of Mnih et al. 2015."""


class MultiInputPolicy(DQNPolicy, policies.MultiInputPolicy):
    """For Dict observations."""


MlpPolicy = DQNPolicy
