"""Noise and blur. In a Dict observation they change the parts that they suit, and never a mask."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY
from sb3_lab.wrappers.arguments import validate_non_negative
from sb3_lab.wrappers.base import ObservationWrapper, RandomObservationWrapper
from sb3_lab.wrappers.frames import get_channel_axis


class ObservationNoise(RandomObservationWrapper):
    """Adds Gaussian noise of ``std``, in the observation's own units (grey levels for an image), within its bounds."""

    def __init__(self, venv: VecEnv, std: float, seed: int | None = None) -> None:
        super().__init__(venv, seed)
        self._std = validate_non_negative("ObservationNoise's std", std)
        self._parts = _Parts(venv.observation_space, _is_continuous, "ObservationNoise needs real numbers or an image")

    def transform(self, observations: Any) -> Any:
        return self._parts.changed(observations, self._add_noise)

    def _add_noise(self, batch: np.ndarray) -> np.ndarray:
        return batch + self._std * self._rng.standard_normal(batch.shape, np.float32)


class Blur(ObservationWrapper):
    """Blurs each frame and channel of an image with a Gaussian of ``sigma`` pixels."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_sigma", "_parts")

    def __init__(self, venv: VecEnv, sigma: float) -> None:
        super().__init__(venv)
        self._sigma = validate_non_negative("Blur's sigma", sigma)
        self._parts = _Parts(venv.observation_space, _is_image, "Blur needs an image")

    def transform(self, observations: Any) -> Any:
        return self._parts.changed(observations, self._blur)

    def _blur(self, batch: np.ndarray) -> np.ndarray:
        from scipy.ndimage import gaussian_filter

        axes = (2, 3) if get_channel_axis(batch.shape[1:]) == 0 else (1, 2)
        return gaussian_filter(batch, self._sigma, output=np.float32, axes=axes)


def _is_image(box: spaces.Box) -> bool:
    return len(box.shape) in (2, 3) and (box.dtype.kind == "f" or box.high.max() == 255)


def _is_continuous(box: spaces.Box) -> bool:
    return box.dtype.kind == "f" or box.high.max() == 255


class _Parts:
    """The Box, or the Boxes of a Dict, that a change suits."""

    def __init__(self, space: spaces.Space, suits: Callable[[spaces.Box], bool], need: str) -> None:
        named: dict[Any, spaces.Space] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        named.pop(MASK_KEY, None)
        self._boxes = {key: part for key, part in named.items() if isinstance(part, spaces.Box) and suits(part)}
        if not self._boxes:
            raise UserError(f"{need} in the observation, and this environment has none. Remove the wrapper.")

    def changed(self, observations: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
        if None in self._boxes:
            return _clip_to_box(change(observations), self._boxes[None])
        return observations | {key: _clip_to_box(change(observations[key]), box) for key, box in self._boxes.items()}


def _clip_to_box(values: np.ndarray, box: spaces.Box) -> np.ndarray:
    return np.clip(values if box.dtype.kind == "f" else np.rint(values), box.low, box.high).astype(box.dtype)
