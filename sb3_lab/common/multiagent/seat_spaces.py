"""One observation space and one action space for all seats of a PettingZoo ``ParallelEnv``."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab.common.spaces.structure import MASK_KEY
from sb3_lab.errors import UserError

SEAT_INDEX_KEY = "seat_index"


class SeatSpaces:
    """Pads the spaces that differ between seats. ``has_seat_index`` adds a one-hot of the seat to each observation."""

    def __init__(self, env: Any, has_seat_index: bool) -> None:
        self._observation_spaces = [env.observation_space(agent) for agent in env.possible_agents]
        self._action_spaces = [env.action_space(agent) for agent in env.possible_agents]
        self._one_hots = np.eye(len(self._action_spaces), dtype=np.float32) if has_seat_index else None
        self._pads_actions = any(space != self._action_spaces[0] for space in self._action_spaces)
        self.action_space = self._pad_action_spaces() if self._pads_actions else self._action_spaces[0]
        first = self._observation_spaces[0]
        keeps_structure = not has_seat_index or isinstance(first, spaces.Dict) or len(first.shape or ()) > 1
        self._flattens = not keeps_structure or any(space != first for space in self._observation_spaces)
        self._size = max(map(spaces.flatdim, self._observation_spaces)) if self._flattens else 0
        self.observation_space = self._build_observation_space()

    def _pad_action_spaces(self) -> spaces.Space[Any]:
        size = max(map(spaces.flatdim, self._action_spaces))
        if all(isinstance(space, spaces.Discrete) for space in self._action_spaces):
            return spaces.Discrete(size)
        if all(isinstance(s, spaces.Box) and s.is_bounded() and s.low.dtype.kind == "f" for s in self._action_spaces):
            return spaces.Box(-1.0, 1.0, (size,))
        raise UserError(
            f"One policy takes every seat, so action_space(agent) must be equal for all, or all Discrete, or all "
            f"bounded float Boxes. Got {', '.join(dict.fromkeys(map(str, self._action_spaces)))}."
        )

    def _build_observation_space(self) -> spaces.Space[Any]:
        first, index_size = self._observation_spaces[0], 0 if self._one_hots is None else len(self._one_hots)
        if self._flattens:
            boxes: list[Any] = [spaces.flatten_space(space) for space in self._observation_spaces]
            low = np.min([_pad(box.low, self._size + index_size) for box in boxes], axis=0)
            high = np.max([_pad(box.high, self._size + index_size) for box in boxes], axis=0)
            high[self._size :] = 1
            return spaces.Box(low, high)
        if not index_size:
            return first
        parts = dict(first) if isinstance(first, spaces.Dict) else {"observation": first}
        return spaces.Dict(parts | {SEAT_INDEX_KEY: spaces.Box(0.0, 1.0, (index_size,))})

    def encode_observation(self, seat: int, observation: Any) -> Any:
        if self._flattens:
            padded = _pad(spaces.flatten(self._observation_spaces[seat], observation), self._size)
            return padded if self._one_hots is None else np.concatenate([padded, self._one_hots[seat]])
        if self._one_hots is None:
            return observation
        parts = observation if isinstance(observation, dict) else {"observation": observation}
        return parts | {SEAT_INDEX_KEY: self._one_hots[seat]}

    def encode_info(self, seat: int, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        """``info`` with the seat's action mask, in which padded actions are illegal."""
        mask = (observation if isinstance(observation, dict) and MASK_KEY in observation else info).get(MASK_KEY)
        if self._pads_actions and isinstance(self.action_space, spaces.Discrete):
            mask = _pad(np.ones(self._action_spaces[seat].n) if mask is None else mask, int(self.action_space.n)) > 0
        return info if mask is None else info | {MASK_KEY: mask}

    def decode_action(self, seat: int, action: Any) -> Any:
        if not self._pads_actions:
            return action
        space = self._action_spaces[seat]
        if isinstance(space, spaces.Discrete):
            return space.start + min(action, space.n - 1)  # with ignore_masks, a padded action can be chosen
        fractions = (action[: space.low.size].reshape(space.shape) + 1) / 2
        return (space.low + fractions * (space.high - space.low)).clip(space.low, space.high).astype(space.dtype)


def _pad(values: Any, size: int) -> np.ndarray:
    padded = np.zeros(size, np.float32)
    padded[: len(values)] = values
    return padded
