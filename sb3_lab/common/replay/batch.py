"""The preallocated arrays that sampling fills."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_lab.common.replay.layout import Field, round_up

CACHE_LINE = 64
CPU = torch.device("cpu")
Observations = np.ndarray | dict[str, np.ndarray]


class Samples(ReplayBufferSamples):
    """SB3's tuple, which unpacks as SB3's does. ``weights``, ``indices`` and ``next_masks`` are attributes beside it.

    As in SB3, ``discounts`` is None for one-step returns: the learner's gamma applies.
    """

    weights: Any = None
    indices: Any = None
    next_masks: torch.Tensor | None = None

    def _replace(self, **changes: Any) -> Samples:
        extras = {name: changes.pop(name, getattr(self, name)) for name in ("weights", "indices", "next_masks")}
        changed = super()._replace(**changes)
        vars(changed).update(extras)
        return changed


class Targets(NamedTuple):
    """The output arrays of the ``gather`` kernel."""

    slots: np.ndarray  # int64 [n]: the first transition of each n-step window
    last_slots: np.ndarray  # int64 [n]
    rewards: np.ndarray  # float32 [n, 1], as are the next two
    dones: np.ndarray
    discounts: np.ndarray
    block: np.ndarray  # uint8: actions, next masks, then each field's observations and next observations
    starts: np.ndarray  # int64: where each of those begins in the block


class Batch:
    """Contiguous arrays of ``size`` rows, which ``ReplayBuffer.draw_into`` refills in place."""

    def __init__(self, size: int, action: Field, mask_size: int, fields: list[Field], normalized: list[Any]) -> None:
        self.fields = fields
        self.window_assembler: Any = None
        self.indices = np.zeros(size, np.int64)
        self.rewards, self.dones, self.discounts = (np.zeros((size, 1), np.float32) for _ in range(3))
        self.weights = np.ones((size, 1), np.float32)
        parts = [(action.shape, action.dtype), ((mask_size,), np.dtype(bool))]
        parts += [(field.shape, field.dtype) for field in fields for _ in range(2)]
        block, starts, (self.actions, masks, *stored) = _allocate_block(size, parts)
        self.next_masks = masks if mask_size else None
        self.targets = Targets(
            self.indices, self.indices.copy(), self.rewards, self.dones, self.discounts, block, starts
        )
        # For each key: (as stored, as given to the learner), for observations and then for next observations.
        self.pairs = {
            field.key: [(array, _make_output(array, field.key in normalized)) for array in stored[2 * i : 2 * i + 2]]
            for i, field in enumerate(fields)
        }
        self.observations, self.next_observations = self._get_observations(0), self._get_observations(1)

    def _get_observations(self, side: int) -> Any:
        by_key = {key: pairs[side][1] for key, pairs in self.pairs.items()}
        return by_key.get(None, by_key)

    def copy_to(self, device: torch.device, with_discounts: bool) -> Samples:
        samples = Samples(
            observations=_to_tensors(self.observations, device),
            actions=_to_tensors(self.actions, device),
            next_observations=_to_tensors(self.next_observations, device),
            dones=_to_tensors(self.dones, device),
            rewards=_to_tensors(self.rewards, device),
            discounts=_to_tensors(self.discounts, device) if with_discounts else None,
        )
        samples.weights, samples.indices = _to_tensors(self.weights, device), self.indices.copy()
        samples.next_masks = None if self.next_masks is None else _to_tensors(self.next_masks, device)
        return samples


def _allocate_block(
    rows: int, parts: list[tuple[tuple[int, ...], np.dtype]]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """One block of bytes, the start of each part in it, and the parts as typed arrays."""
    starts = [0]
    for shape, dtype in parts:
        starts.append(starts[-1] + round_up(rows * math.prod(shape) * dtype.itemsize, CACHE_LINE))
    block = np.zeros(starts.pop(), np.uint8)
    arrays = [np.ndarray((rows, *shape), dtype, block, at) for (shape, dtype), at in zip(parts, starts, strict=True)]
    return block, np.array(starts, np.int64), arrays


def _make_output(stored: np.ndarray, normalized: bool) -> np.ndarray:
    return stored.astype(np.float32, copy=False) if normalized else stored


def _to_tensors(arrays: Observations, device: torch.device) -> Any:
    if isinstance(arrays, dict):
        return {key: _to_tensors(array, device) for key, array in arrays.items()}
    tensor = torch.from_numpy(arrays.copy())
    return tensor if device == CPU else tensor.to(device)
