"""Observations that SB3's policies cannot read. Their values stay as they are, and the network is made to fit."""

import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from torch import Tensor, nn

from sb3_lab.common.spaces.images import ImageCNN
from sb3_lab.common.spaces.structure import MIN_CNN_SIDE, Categories, get_finite_factors, is_grid, is_large_image
from sb3_lab.common.utils.signatures import get_signature


def get_parts_by_key(space: spaces.Space) -> dict[Any, Any]:
    """The key of a space that is no Dict is None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def get_policy_space(space: spaces.Space) -> spaces.Space:
    """``space``, with `Categories` for each part that SB3 would encode wrongly."""
    parts = get_parts_by_key(space)
    changed = {key: _as_categories(part) for key, part in parts.items() if _needs_categories(part)}
    if not changed:
        return space
    return spaces.Dict(list((parts | changed).items())) if isinstance(space, spaces.Dict) else changed[None]


def _needs_categories(part: spaces.Space) -> bool:
    if isinstance(part, spaces.MultiDiscrete):
        overflows = sum(part.nvec.ravel().tolist()) > np.iinfo(part.nvec.dtype).max
        return part.nvec.ndim != 1 or bool(part.start.any()) or overflows
    return isinstance(part, spaces.Discrete) and part.start != 0


def _as_categories(part: Any) -> Categories:
    counts, starts = (array.reshape(part.shape) for array in get_finite_factors(part) or ())
    return Categories(starts, np.asarray(starts + counts - 1), part.shape, np.int64)


def add_scalar_axis(buffer: Any) -> None:
    """SB3 cannot sample a Box of shape () from replay. So it is stored as a Discrete is, with an axis more."""
    if not isinstance(buffer, ReplayBuffer) or any(
        cls.__module__.startswith("sb3_lab.") for cls in type(buffer).__mro__
    ):
        return
    space, fields = buffer.observation_space, vars(buffer)
    scalars = [key for key, part in get_parts_by_key(space).items() if _is_scalar_box(part)]
    arrays = fields.keys() & {"observations", "next_observations"}
    if scalars == [None]:
        fields.update({name: fields[name][..., None] for name in arrays}, obs_shape=(1,))
        buffer.observation_space = spaces.Discrete(1)
    elif scalars:
        for name in arrays:
            fields[name].update({key: fields[name][key][..., None] for key in scalars})
        fields["obs_shape"].update(dict.fromkeys(scalars, (1,)))
        buffer.observation_space = spaces.Dict(get_parts_by_key(space) | dict.fromkeys(scalars, spaces.Discrete(1)))


def get_extractor_kwargs(
    policy_class: type,
    standard_policies: Collection[type],
    space: spaces.Space,
    policy_kwargs: dict[str, Any],
    convolves_images: bool,
) -> dict[str, Any]:
    """What to add to the ``policy_kwargs`` of a policy whose features extractor would fail on ``space``.

    Without ``convolves_images``, an image that SB3 does not recognize is flattened, as in older models.
    """
    default = policy_kwargs.get("features_extractor_class") or _get_default_extractor(policy_class, *standard_policies)
    parts, is_keyed = get_parts_by_key(space), isinstance(space, spaces.Dict)
    has_unsupported_part = any(isinstance(part, Categories) or _is_scalar_box(part) for part in parts.values())
    if issubclass(policy_class, RecurrentActorCriticPolicy):  # torch's LSTM refuses the numpy integer of SB3's count
        has_unsupported_part |= any(isinstance(part, spaces.MultiDiscrete) for part in parts.values())
    extractor_kwargs = dict(policy_kwargs.get("features_extractor_kwargs") or {})
    if default is NatureCNN and is_grid(space):
        return {"features_extractor_class": GridCNN}
    is_normalized = extractor_kwargs.get("normalized_image", False) or not policy_kwargs.get("normalize_images", True)
    has_other_image = any(_needs_image_cnn(part, is_normalized) for part in parts.values())
    if default is NatureCNN and not is_keyed and has_other_image:
        return {"features_extractor_class": ImageCNN if convolves_images else FlattenExtractor}
    if default is CombinedExtractor and has_other_image and convolves_images:
        arguments = extractor_kwargs | {"convolves_images": True}
        return {"features_extractor_class": PartsExtractor, "features_extractor_kwargs": arguments}
    if default is FlattenExtractor and not is_keyed and has_unsupported_part:
        return {"features_extractor_class": PartsExtractor}
    if default is CombinedExtractor:
        has_grid = any(_is_image(part, extractor_kwargs) and is_grid(part) for part in parts.values())
        if has_unsupported_part or has_grid or not (is_keyed and all(map(_is_valid_module_name, parts))):
            return {"features_extractor_class": PartsExtractor}
    return {}


@functools.lru_cache(maxsize=64)
def _get_default_extractor(policy_class: type, *standard_policies: type) -> type | None:
    """None for a policy with a constructor of its own, which may choose one."""
    for cls in policy_class.__mro__:
        if "__init__" in vars(cls):
            if parameter := get_signature(vars(cls)["__init__"]).parameters.get("features_extractor_class"):
                return parameter.default
            if not any(issubclass(standard, cls) for standard in standard_policies):
                break
    return None


def _is_scalar_box(part: spaces.Space) -> bool:
    return isinstance(part, spaces.Box) and not part.shape


def _is_image(part: spaces.Space, extractor_kwargs: dict[str, Any]) -> bool:
    is_image = is_image_space(part, normalized_image=extractor_kwargs.get("normalized_image", False))
    return is_image and not isinstance(part, Categories)


def _needs_image_cnn(part: spaces.Space, normalized_image: bool) -> bool:
    """With ``normalized_image``, SB3 takes floats too, but only with their channels first."""
    is_stock_image = is_image_space(part) or (
        normalized_image and len(part.shape or ()) == 3 and _is_channels_first(part)
    )
    return is_large_image(part) and not is_stock_image


def _is_channels_first(part: Any) -> bool:
    return min(part.shape[1:]) >= MIN_CNN_SIDE


def _is_valid_module_name(key: str) -> bool:
    return bool(key) and "." not in key and not hasattr(nn.ModuleDict, key) and key != "training"


class PartsExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor`` for any space: categories are one-hot, and only large images are convolved."""

    def __init__(
        self,
        space: spaces.Space,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        convolves_images: bool = False,
    ) -> None:
        parts, encoders = get_parts_by_key(space), list[Any]()
        for part in parts.values():
            if isinstance(part, Categories):
                encoders.append(OneHot(part))
            elif convolves_images and _needs_image_cnn(part, normalized_image):
                encoders.append(ImageCNN(part, cnn_output_dim, normalized_image))
            elif is_image_space(part, normalized_image=normalized_image) and not is_grid(part):
                encoders.append(NatureCNN(part, cnn_output_dim, normalized_image))
            else:
                encoders.append(Rows(int(get_flattened_obs_dim(part))))
        super().__init__(space, sum(encoder.features_dim for encoder in encoders))
        self.keys, self.encoders = list(parts), nn.ModuleList(encoders)

    def forward(self, observations: Any) -> Tensor:
        parts = observations if isinstance(observations, dict) else {None: observations}
        return torch.cat([encoder(parts[key]) for key, encoder in zip(self.keys, self.encoders, strict=True)], dim=1)


class Rows(nn.Module):
    """``nn.Flatten``, which refuses a batch of scalars."""

    def __init__(self, features_dim: int) -> None:
        super().__init__()
        self.features_dim = features_dim

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], self.features_dim)


class OneHot(nn.Module):
    """A feature for each value that each number may have."""

    columns: Tensor
    values: Tensor

    def __init__(self, space: Categories) -> None:
        super().__init__()
        ranges = [range(int(low), int(high) + 1) for low, high in zip(space.low.flat, space.high.flat, strict=True)]
        self.inputs, self.features_dim = len(ranges), sum(map(len, ranges))
        columns = [column for column, values in enumerate(ranges) for _ in values]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("values", torch.tensor([value for array in ranges for value in array]).float(), False)

    def forward(self, numbers: Tensor) -> Tensor:
        return (numbers.reshape(numbers.shape[0], self.inputs).index_select(1, self.columns) == self.values).float()


class GridCNN(BaseFeaturesExtractor):
    """``CnnPolicy`` on a small grid: one 3x3 convolution and a dense layer, as in MinAtar (Young and Tian 2019)."""

    def __init__(self, space: spaces.Box, features_dim: int = 128, normalized_image: bool = False) -> None:
        super().__init__(space, features_dim)
        first, middle, last = space.shape
        self.channels_last = not is_image_space(space) and (first == middle or (middle != last and last < first))
        channels, *sides = (last, first, middle) if self.channels_last else space.shape
        self.cnn = nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU(), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(16 * math.prod(sides), features_dim), nn.ReLU())

    def forward(self, grids: Tensor) -> Tensor:
        return self.linear(self.cnn(grids.permute(0, 3, 1, 2) if self.channels_last else grids))
