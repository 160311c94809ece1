"""Convolutions for the images that SB3's ``NatureCNN`` rejects: floats, and layouts other than channels first."""

import math

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import Tensor

from sb3_lab.common.spaces.structure import get_image_axis, get_pixel_range


class ImageCNN(BaseFeaturesExtractor):
    """``NatureCNN`` for any dtype and layout. Bounded pixels are scaled to [0, 1], and every other axis is channels."""

    def __init__(self, space: spaces.Box, features_dim: int = 512, normalized_image: bool = False) -> None:
        super().__init__(space, features_dim)
        axis = get_image_axis(space)
        assert axis is not None
        self.sides, self.pixel_range = (
            space.shape[axis : axis + 2],
            None if normalized_image else get_pixel_range(space),
        )
        self.leading_channels, self.trailing_channels = (
            math.prod(space.shape[:axis]),
            math.prod(space.shape[axis + 2 :]),
        )
        planes = spaces.Box(0, 1, (self.leading_channels * self.trailing_channels, *self.sides), np.float32)
        self.network = NatureCNN(planes, features_dim, normalized_image=True)

    def forward(self, images: Tensor) -> Tensor:
        if self.pixel_range not in (None, (0, 1)):
            low, high = self.pixel_range
            images = (images - low) / (high - low)
        images = images.reshape(images.shape[0], self.leading_channels, *self.sides, self.trailing_channels)
        return self.network(images.permute(0, 1, 4, 2, 3).flatten(1, 2))
