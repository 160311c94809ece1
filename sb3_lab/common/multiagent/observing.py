"""A game's observations in the form that SB3's policies take, as the wrappers of other environments give them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_lab.common.spaces.nesting import Flattener, needs_flattening
from sb3_lab.common.spaces.observations import get_parts_by_key


class PolicyObservationAdapter:
    """Turns one observation of ``own_space`` into one of ``space``: not nested, and with images' channels first."""

    def __init__(self, env_space: spaces.Space[Any]) -> None:
        self.flatten = Flattener(env_space) if needs_flattening(env_space) else None
        flat = self.flatten.space if self.flatten else env_space
        parts = get_parts_by_key(flat)
        self._images = [key for key, part in parts.items() if _has_channels_last(part)]
        parts |= {key: VecTransposeImage.transpose_space(parts[key]) for key in self._images}
        self.space = parts[None] if None in parts else spaces.Dict(list(parts.items()))

    def __call__(self, observation: Any) -> Any:
        obs = self.flatten(observation) if self.flatten else observation
        for key in self._images:
            obs = np.moveaxis(obs, 2, 0) if key is None else {**obs, key: np.moveaxis(obs[key], 2, 0)}
        return obs


def _has_channels_last(part: Any) -> bool:
    return is_image_space(part) and not is_image_space_channels_first(part)
