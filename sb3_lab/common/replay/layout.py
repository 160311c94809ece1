"""How an observation is cut into frames of bytes.

A frame holds one time slice of every stacked field, then the fields that are not stacked, which count only in the
newest frame of a stack. Without stacking, an observation is one frame.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from sb3_lab.errors import UserError

# The exponent's bits within a float's top 16, by item size: all set means NaN or infinity.
EXPONENT_BITS = {2: 0x7C00, 4: 0x7F80, 8: 0x7FF0}
# The columns of FrameLayout.table, which describes the fields to kernels.
OFFSET, DEPTH, RUNS, RUN_BYTES, ITEM_BYTES, EXPONENT = range(6)


class Field(NamedTuple):
    """One array of an observation, seen as [runs, depth, run_items]."""

    key: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    depth: int
    runs: int

    @property
    def run_items(self) -> int:
        return math.prod(self.shape) // (self.depth * self.runs)

    @property
    def run_bytes(self) -> int:
        return self.run_items * self.dtype.itemsize


def _make_field(key: str | None, space: spaces.Space, frame_stack: int) -> Field:
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UserError(f"Replay cannot store {space}: wrap the environment in gymnasium.wrappers.FlattenObservation.")
    shape: Any = get_obs_shape(space) if isinstance(space, spaces.Discrete) else space.shape
    axis = _get_stacking_axis(space, shape, frame_stack)
    if axis is None:
        return Field(key, shape, np.dtype(space.dtype), depth=1, runs=1)
    return Field(key, shape, np.dtype(space.dtype), depth=frame_stack, runs=math.prod(shape[:axis]))


def _get_stacking_axis(space: spaces.Space, shape: tuple[int, ...], frame_stack: int) -> int | None:
    """The first axis for Gymnasium's stacks and channels-first images, else the last, as in SB3's VecFrameStack."""
    if frame_stack == 1 or not isinstance(space, spaces.Box) or not shape:
        return None
    channels_first = is_image_space(space) and shape[0] == min(shape)
    axis = 0 if channels_first or shape[0] == frame_stack else len(shape) - 1
    return axis if shape[axis] % frame_stack == 0 else None


class FrameLayout:
    def __init__(self, space: spaces.Space, frame_stack: int) -> None:
        parts: Any = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self.fields = [_make_field(key, part, frame_stack) for key, part in parts.items()]
        self.depth = max(field.depth for field in self.fields)
        self.offsets: dict[str | None, int] = {}
        self.stacked_bytes = self._assign_offsets([field for field in self.fields if field.depth > 1], 0)
        end = self._assign_offsets([field for field in self.fields if field.depth == 1], self.stacked_bytes)
        self.frame_bytes = round_up(end, max(field.dtype.itemsize for field in self.fields))
        self.table = np.array([self._make_table_row(field) for field in self.fields], dtype=np.int64)

    def _assign_offsets(self, fields: list[Field], end: int) -> int:
        for field in fields:
            self.offsets[field.key] = round_up(end, field.dtype.itemsize)
            end = self.offsets[field.key] + field.runs * field.run_bytes
        return end

    def _make_table_row(self, field: Field) -> tuple[int, ...]:
        exponent = EXPONENT_BITS[field.dtype.itemsize] if field.dtype.kind == "f" else 0
        return self.offsets[field.key], field.depth, field.runs, field.run_bytes, field.dtype.itemsize, exponent

    def view(self, stacks: np.ndarray, field: Field) -> np.ndarray:
        """``field`` in ``stacks``, [n_envs, depth, frame_bytes]. Stacked, it is [n_envs, runs, depth, run_items]."""
        start = self.offsets[field.key]
        items = stacks[:, -field.depth :, start : start + field.runs * field.run_bytes].view(field.dtype)
        if field.depth == 1:
            return items.reshape(len(stacks), *field.shape)
        return items.reshape(len(stacks), field.depth, field.runs, field.run_items).swapaxes(1, 2)

    def describe(self) -> str:
        names = [f"{field.key or 'observation'} {field.dtype}{list(field.shape)}" for field in self.fields]
        return f"{', '.join(names)} in stacks of {self.depth}"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
