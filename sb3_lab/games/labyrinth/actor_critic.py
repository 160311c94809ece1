"""``LabyrinthActorCriticPolicy``: the network of ``LabyrinthPassagePolicy`` as PPO's actor and critic."""

from typing import Any

import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_lab.dqn.layers import HeadSpec
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.policy import MoveNetwork, require_unphased_actions


class MoveExtractor(BaseFeaturesExtractor):
    """The score of each flat action, or minus infinity. With a dueling head, their mean is a separate output."""

    def __init__(self, policy: MaskableActorCriticPolicy) -> None:
        spaces, layers = (policy.observation_space, policy.action_space), (policy.net_arch, policy.activation_fn)
        super().__init__(policy.observation_space, int(policy.action_space.n))  # type: ignore[attr-defined]
        self.network = MoveNetwork(*spaces, nn.Identity(), 0, *layers, head=HeadSpec(dueling=True), passages=True)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """SB3 has converted ``observations`` to floats, and one-hot encoded ``pawns`` and ``target``."""
        pawns = observations["pawns"].reshape(*observations["homes"].shape, -1).argmax(2)
        target = observations["target"].flatten(1).argmax(1, keepdim=True)
        return self.network(observations | {"pawns": pawns, "target": target})


class ScoreHeads(nn.Module):
    """The scores are the logits, and their mean over the legal actions is the state value."""

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(scores), self.forward_critic(scores)

    def forward_actor(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=-1e8)

    def forward_critic(self, scores: Tensor) -> Tensor:
        is_legal = scores != -torch.inf
        return torch.where(is_legal, scores, 0).sum(1, keepdim=True) / is_legal.sum(1, keepdim=True)


class LabyrinthActorCriticPolicy(MaskableActorCriticPolicy):
    """For flat actions. ``net_arch`` is one list, since the actor and the critic share the trunk."""

    reads_raw_observations = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"net_arch": [64, 64], "activation_fn": nn.ReLU, **kwargs})

    def make_features_extractor(self) -> MoveExtractor:
        require_unphased_actions(self, type(self).__name__)
        if self.action_space.shape or isinstance(self.net_arch, dict):
            raise UserError(
                f"{type(self).__name__} needs action_mode='flat' and a list as net_arch, "
                f"got action_space={self.action_space}, net_arch={self.net_arch}."
            )
        return MoveExtractor(self)

    def _build(self, lr_schedule: Any) -> None:
        self.mlp_extractor, self.action_net, self.value_net = ScoreHeads(), nn.Identity(), nn.Identity()  # type: ignore[assignment]
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
