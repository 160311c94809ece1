"""The layer that standardises observations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor, nn

from sb3_lab.common.normalization import moments
from sb3_lab.common.spaces.images import ImageCNN
from sb3_lab.common.spaces.structure import Categories, get_pixel_range, is_grid, is_large_image
from sb3_lab.common.utils.torch_private import get_buffer_table
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.masks import MASK_KEY

_OPTIONS = ("clip", "epsilon", "keys")


class Standardizer(nn.Module):
    """``clamp((x - origin - center) * scale, -clip, clip)`` for one Box. The buffers are overwritten in place.

    ``origin`` exists only for a dtype that is more precise than float32, and is subtracted in that precision. It is 0
    for every input whose variation survives rounding to float32.
    """

    origin: Tensor | None
    center: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box, clip: float, epsilon: float, unit: float = 1.0) -> None:
        """``unit`` is what the policy divides observations by before this layer gets them."""
        super().__init__()
        self.space, self.clip, self.unit = space, float(clip), unit
        self.register_buffer("center", torch.zeros(space.shape))
        self.register_buffer("scale", torch.ones(space.shape))
        origin_dtype = torch.float64 if space.dtype == np.float64 else torch.int64
        is_precise = not np.can_cast(space.dtype, np.float32)
        self.register_buffer("origin", torch.zeros(space.shape, dtype=origin_dtype) if is_precise else None, False)
        # Not a buffer: it stays in float64 on the CPU wherever the network goes, and the forward pass never reads it.
        self.table = moments.create_table(space.low, space.high, epsilon)

    def forward(self, values: Tensor) -> Tensor:
        if (origin := get_buffer_table(self)["origin"]) is not None:
            if not (values.is_floating_point() or origin.is_floating_point()):
                values = values.long()
            values = (values - origin.to(values.dtype if values.is_floating_point() else origin.dtype)).float()
        return ((values - self.center) * self.scale).clamp(-self.clip, self.clip)

    def accumulate(self, values: np.ndarray) -> None:
        values = values.astype(np.float32) if values.dtype == np.float16 else values  # which numba lacks
        has_origin = get_buffer_table(self)["origin"] is not None
        moments.accumulate(self.table, values.reshape(-1, self.table.shape[1]), has_origin)

    def publish(self) -> None:
        """Make the forward pass use all that has been accumulated."""
        center, scale = get_buffer_table(self)["center"], get_buffer_table(self)["scale"]
        if center.is_cpu and self.unit == 1:
            moments.write_center_and_scale(self.table, center.numpy().ravel(), scale.numpy().ravel())
        elif self.table[moments.COUNT].any():
            arrays = np.zeros((2, self.table.shape[1]))
            moments.write_center_and_scale(self.table, *arrays)
            self._write(*arrays)
        self._write_origin()

    def start_from_bounds(self) -> None:
        """With no data yet, go by the space. An input without bounds is left out, as any scale would be a guess."""
        if self.table[moments.COUNT].any():
            return
        low, high = self.space.low.astype(np.float64), self.space.high.astype(np.float64)
        largest = np.finfo(np.float32).max / 4  # some environments write the largest float for "no bound"
        usable = self.space.bounded_below & self.space.bounded_above & (low < high)
        usable &= (-largest < low) & (high < largest)
        low, high = np.where(usable, low, 0), np.where(usable, high, 0)
        is_unit = (low == 0) & (high == 1)
        scale = np.divide(2, high - low, out=np.zeros_like(low), where=usable)
        self._write(np.where(is_unit, 0, (low + high) / 2), np.where(is_unit, 1, scale))

    def take(self, source: RunningMeanStd, epsilon: float) -> None:
        """Compute what a ``VecNormalize`` with these statistics does, and go on from them."""
        self.table[moments.COUNT], self.table[moments.MEAN] = source.count, np.ravel(source.mean)
        self.table[moments.SQUARES] = np.ravel(source.var) * source.count
        self.table[moments.HAS_THIRD_VALUE], self.table[moments.EPSILON] = 1, epsilon
        moments.discard_sample(self.table)
        self.publish()

    def get_absolute_center(self) -> np.ndarray:
        """In float64, with the origin."""
        return self.center.cpu().double().numpy() + (0 if self.origin is None else self.origin.cpu().numpy())

    def _write_origin(self) -> None:
        if (origin := get_buffer_table(self)["origin"]) is None:
            return
        if origin.is_cpu:
            origin.numpy().ravel()[:] = self.table[moments.PUBLISHED_ORIGIN]
        else:
            origin.copy_(torch.from_numpy(self.table[moments.PUBLISHED_ORIGIN]).view_as(origin))

    def _write(self, center: np.ndarray, scale: np.ndarray) -> None:
        self.center.copy_(torch.as_tensor(center / self.unit).view_as(self.center))
        self.scale.copy_(torch.as_tensor(scale * self.unit).view_as(self.scale))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.table)

    def set_extra_state(self, state: Tensor) -> None:
        if len(state) == moments.ORIGIN:  # an older file
            self.table[: moments.ORIGIN] = state.cpu().numpy()
            moments.discard_sample(self.table)
        else:
            self.table[...] = state.cpu().numpy()
        self._write_origin()


class ObservationNormalizer(nn.Module):
    """A `Standardizer` for a Box, or for each of the ``keys`` of a Dict. The key of a plain Box is None."""

    def __init__(self, parts: Mapping[str | None, Standardizer]) -> None:
        super().__init__()
        self.by_key = dict(parts)
        self.parts = nn.ModuleList(parts.values())  # a key of an observation need not be a valid name for a module
        self.precise_keys = tuple(key for key, part in parts.items() if part.origin is not None)

    def forward(self, observations: Any) -> Any:
        if not isinstance(observations, dict):
            return self.by_key[None].forward(observations)
        return observations | {key: part.forward(observations[key]) for key, part in self.by_key.items()}

    def accumulate(self, observations: Any) -> None:
        """Count a batch of observations, as arrays, without yet changing what the network computes."""
        for key, part in self.by_key.items():
            part.accumulate(observations if key is None else observations[key])

    def publish(self) -> None:
        for part in self.by_key.values():
            part.publish()

    def update(self, observations: Any) -> None:
        self.accumulate(observations)
        self.publish()

    def start_from_bounds(self) -> None:
        for part in self.by_key.values():
            part.start_from_bounds()


def build_normalizer(setting: Any, policy: Any, space: spaces.Space) -> ObservationNormalizer | None:
    """The normalizer that ``normalize_observations=setting`` gives to ``policy``."""
    if not setting or not isinstance(policy, BaseModel):
        return None
    if not (set(setting) <= set(_OPTIONS) if isinstance(setting, Mapping) else setting == True):  # noqa: E712
        raise UserError(f"normalize_observations is True, False or a dict of {_OPTIONS}, not {setting!r}.")
    scales_images = any(isinstance(module, ImageCNN) for module in policy.modules())
    options = setting if isinstance(setting, Mapping) else {}
    return make_normalizer(space, policy.normalize_images, scales_images, **options)


def make_normalizer(
    space: spaces.Space,
    divides_images: bool,
    scales_images: bool = False,
    *,
    clip: float = 10.0,
    epsilon: float = 0.0,
    keys: Sequence[str | None] | None = None,
) -> ObservationNormalizer | None:
    """None if there is nothing to rescale. Without ``keys``, that is every Box but large images, masks and flags.

    :param divides_images: The policy divides SB3's images by 255.
    :param scales_images: It has an `ImageCNN`, which scales other images by their bounds.
    """
    parts: Mapping[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if not (clip > 0 and epsilon >= 0):
        raise UserError(f"normalize_observations needs clip > 0 and epsilon >= 0, got {clip=} and {epsilon=}.")
    if keys is None:
        keys = [key for key, part in parts.items() if key != MASK_KEY and _needs_normalization(part, scales_images)]
    for key in keys:
        _check_key(key, parts)
    units = {key: 255.0 if divides_images and is_image_space(parts[key]) else 1.0 for key in keys}
    standardizers = {key: Standardizer(part, clip, epsilon, units[key]) for key, part in parts.items() if key in keys}
    return ObservationNormalizer(standardizers) if standardizers else None


def _needs_normalization(space: spaces.Space, scales_images: bool) -> bool:
    if not isinstance(space, spaces.Box) or isinstance(space, Categories) or not space.low.size:
        return False
    if is_image_space(space):
        return is_grid(space)  # it may claim values up to 255 and hold a few small ones, as MiniGrid's does
    if scales_images and is_large_image(space) and get_pixel_range(space):
        return False
    within_0_and_1 = bool((space.low >= 0).all() and (space.high <= 1).all())
    has_planes = len(space.shape) == 3  # an image in floats, or planes of flags
    return not (within_0_and_1 and (has_planes or not np.issubdtype(space.dtype, np.floating)))


def _check_key(key: str | None, parts: Mapping[Any, Any]) -> None:
    if key not in parts:
        hint = format_suggestion(str(key), [name for name in parts if name is not None])
        raise UserError(f"normalize_observations lists {key!r} in keys, but the observations have no such key.{hint}")
    if key == MASK_KEY or not isinstance(parts[key], spaces.Box):
        raise UserError(f"Only a Box that is no action mask can be normalised. Leave {key!r} out of the keys.")
