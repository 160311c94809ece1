"""PPO's policies are SB3's and sb3-contrib's own classes. One for hybrid actions gets another output layer."""

import functools
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable import policies as maskable
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from torch import nn

from sb3_lab.common.spaces.structure import HybridBox
from sb3_lab.ppo.distributions import HybridDistribution

MlpPolicy, CnnPolicy, MultiInputPolicy = ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy

# sb3-contrib's have no continuous actions. These have the same layers.
UNMASKED_POLICIES: dict[type, type[BasePolicy]] = {
    maskable.MaskableActorCriticPolicy: MlpPolicy,
    maskable.MaskableActorCriticCnnPolicy: CnnPolicy,
    maskable.MaskableMultiInputActorCriticPolicy: MultiInputPolicy,
}


def attach_hybrid_head(policy: Any, space: HybridBox, learning_rate: float) -> None:
    """Replace the Gaussian head that ``policy`` built for a ``Box``."""
    policy.action_dist = HybridDistribution(space)
    latent_size = policy.mlp_extractor.latent_dim_pi
    policy.action_net, policy.log_std = policy.action_dist.proba_distribution_net(latent_size, policy.log_std_init)
    if policy.ortho_init:
        policy.action_net.apply(functools.partial(policy.init_weights, gain=0.01))
    policy.optimizer = policy.optimizer_class(policy.parameters(), lr=learning_rate, **policy.optimizer_kwargs)


@torch.no_grad()
def initialize_timescales(policy: BasePolicy, max_timescale: int) -> None:
    """Chrono initialisation (Tallec and Ollivier 2018): the cells retain their values for 1 to ``max_timescale`` steps.

    With torch's initial biases a cell halves its value at each step, so no gradient reaches a distant cue.
    """
    for lstm in (module for module in policy.modules() if isinstance(module, nn.LSTM) and module.bias):
        biases = torch.linspace(0, np.log(max_timescale), lstm.hidden_size)
        for layer in range(lstm.num_layers):
            input_gate, forget_gate, _, _ = lstm.get_parameter(f"bias_ih_l{layer}").chunk(4)
            input_gate.copy_(-biases / 2)  # keeps the cell's variance independent of its timescale
            forget_gate.copy_(biases)
