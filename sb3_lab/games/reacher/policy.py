"""A DDPG policy for Reacher that sees and acts as if the goal were always straight ahead.

The task looks almost the same from every compass direction, so what is learned at one bearing serves them all.
"""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from sb3_lab.common.networks.critic import Critic
from sb3_lab.common.normalization.extractors import apply_normalizer
from sb3_lab.errors import UserError
from sb3_lab.td3.policies import Actor, TD3Policy

OBSERVATIONS = 33
GOAL_X, GOAL_Z, GOAL_SPEED = 26, 28, 32
GOAL_RADIUS = 8.0
# Where each vector starts (centre, angular and linear velocity of both limbs), and its usual length.
VECTOR_LENGTHS = {0: 2.0, 7: 3.0, 10: 8.0, 13: 4.0, 20: 3.0, 23: 12.0}


def _rotate(x: Tensor, z: Tensor, observations: Tensor, back: bool = False) -> tuple[Tensor, Tensor]:
    """Horizontal components ``[n, k]``, turned about the vertical so that the goal lies along +z, or back again."""
    sine, cosine = observations[:, GOAL_X, None] / GOAL_RADIUS, observations[:, GOAL_Z, None] / GOAL_RADIUS
    sine = -sine if back else sine
    return cosine * x - sine * z, sine * x + cosine * z


def _rotate_torques(torques: Tensor, observations: Tensor, back: bool = False) -> Tensor:
    return torch.stack(_rotate(torques[:, 0::2], torques[:, 1::2], observations, back), dim=2).flatten(1)


class GoalFrame(BaseFeaturesExtractor):
    """The limbs' centres and velocities in the goal's frame, and the goal's speed. It needs raw observations."""

    def __init__(self, observation_space: spaces.Box) -> None:
        if observation_space.shape != (OBSERVATIONS,):
            raise UserError(f"ReacherPolicy needs Reacher-v0's observations, not {observation_space}. Use MlpPolicy.")
        super().__init__(observation_space, 3 * len(VECTOR_LENGTHS) + 1)

    def forward(self, observations: Tensor) -> Tensor:
        vectors = [observations[:, start : start + 3] / length for start, length in VECTOR_LENGTHS.items()]
        x, y, z = torch.stack(vectors, dim=1).unbind(dim=2)
        return torch.cat([*_rotate(x, z, observations), y, observations[:, GOAL_SPEED, None]], dim=1)


class _Actor(Actor):
    def forward(self, obs: Tensor) -> Tensor:
        normalized_obs = apply_normalizer(self.features_extractor, obs.float())
        return _rotate_torques(super().forward(obs), normalized_obs, back=True).clamp(-1, 1)


class _Critic(Critic):
    def logits(self, obs: Tensor, actions: Tensor) -> list[Tensor]:
        return super().logits(obs, _rotate_torques(actions, apply_normalizer(self.features_extractor, obs)))

    def q1_forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        return super().q1_forward(obs, _rotate_torques(actions, apply_normalizer(self.features_extractor, obs)))


class ReacherPolicy(TD3Policy):
    """SB3's actor and critic over `GoalFrame`, with the torques turned to match."""

    actor_class, critic_class = _Actor, _Critic

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"features_extractor_class": GoalFrame, "net_arch": [128, 128], **kwargs})
