"""Convolutional networks for games seen as stacks of grey frames. None of them pools: position is what matters."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_lab.common.utils.torch_private import call_without_overhead
from sb3_lab.dqn.policies import DQNPolicy
from sb3_lab.errors import UserError

# Filters, kernel and stride of each layer. The first reads patches that do not overlap, at a third of the usual cost.
LIGHT_LAYERS = ((16, 4, 4), (32, 4, 2), (32, 3, 1))
LAYERS_OF_2013 = ((16, 8, 4), (32, 4, 2))


class ConvStack(BaseFeaturesExtractor):
    """Unpadded convolutions, each followed by ReLU, then flattened. It takes channels-first images."""

    def __init__(self, observation_space: spaces.Box, layers: Sequence[Sequence[int]] = LIGHT_LAYERS) -> None:
        if not is_image_space(observation_space, normalized_image=True):
            raise UserError(f"A convolutional policy needs images, not {observation_space}. Use MlpPolicy.")
        channels, height, width = observation_space.shape
        modules: list[nn.Module] = []
        for filters, kernel, stride in layers:
            modules += [_convolution(channels, filters, kernel, stride), nn.ReLU()]
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            if min(height, width) < 1:
                raise UserError(f"Images of shape {observation_space.shape} are too small for the layers {layers}.")
        super().__init__(observation_space, channels * height * width)
        self.cnn = nn.Sequential(*modules)

    def forward(self, images: Tensor) -> Tensor:
        # Channels last is the order in which the fast kernels leave their result.
        return call_without_overhead(self.cnn, images).permute(0, 2, 3, 1).flatten(1)


def _convolution(channels: int, filters: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(channels, filters, kernel, stride)
    # Torch's default shrinks the signal at each layer, and a mostly empty screen has little to begin with.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    with torch.no_grad():
        layer.bias.zero_()  # type: ignore[union-attr]
    return layer


class Dqn2013Policy(DQNPolicy):
    """The network and optimiser of Mnih et al. 2013, which gives no constants for RMSProp."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = {
            "features_extractor_class": ConvStack,
            "features_extractor_kwargs": {"layers": LAYERS_OF_2013},
            "net_arch": [256],
            "optimizer_class": torch.optim.RMSprop,
            "optimizer_kwargs": {"alpha": 0.95, "eps": 1e-6} if "optimizer_class" not in kwargs else None,
        }
        super().__init__(*args, **{**defaults, **kwargs})
