"""Taking Gymnasium's spaces apart, and putting actions together again. Nothing here imports torch."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_lab.errors import UserError

MASK_KEY = "action_mask"
GOAL_KEYS = ("achieved_goal", "desired_goal")
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MIN_CNN_SIDE = 36  # pixels; SB3's convolutions leave nothing of a smaller image
_NO_FLOAT_BOUND = float(np.finfo(np.float32).max) / 4  # some environments write the largest float for "no bound"
_NO_INTEGER_BOUND = 2**31 - 2

Path = tuple[Any, ...]


class Categories(spaces.Box):
    """Whole numbers that name things, so that a network should get them one-hot."""


class HybridBox(spaces.Box):
    """Discrete and continuous actions in one float32 vector.

    The first ``len(nvec)`` columns hold option indices from 0, and ``continuous_size`` more hold values from -1 to 1.
    """

    def __init__(self, nvec: Iterable[int], continuous_size: int) -> None:
        self.nvec, self.continuous_size = tuple(map(int, nvec)), int(continuous_size)
        low = np.array([0] * len(self.nvec) + [-1] * continuous_size, np.float32)
        high = np.array([count - 1 for count in self.nvec] + [1] * continuous_size, np.float32)
        super().__init__(low, high, dtype=np.float32)

    def sample(self, mask: None = None, probability: None = None) -> np.ndarray:
        action = super().sample(mask, probability)
        action[: len(self.nvec)] = self.np_random.integers(self.nvec)
        return action


class Factors(NamedTuple):
    """The factors of a finite space, in the order of its parts: how many values each has, and the first."""

    counts: np.ndarray
    starts: np.ndarray

    @property
    def combinations(self) -> int:
        return math.prod(self.counts.tolist())


def iterate_leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The spaces within any Dicts and Tuples, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from iterate_leaves(part, (*path, key))
    else:
        yield path, space


def get_part(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def format_part_name(root_name: str, path: Path) -> str:
    return root_name + "".join(f"[{key!r}]" for key in path)


def has_goal_keys(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and all(isinstance(space.get(key), ARRAY_SPACES) for key in GOAL_KEYS)


def is_grid(space: spaces.Space) -> bool:
    """Whether ``space`` is a board or picture with channels that is too small for SB3's convolutions."""
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and sorted(space.shape)[1] < MIN_CNN_SIDE


def get_image_axis(space: spaces.Space) -> int | None:
    """The height axis of an image that is large enough for SB3's convolutions. None if ``space`` is no such image.

    A matrix counts only if all its entries share their bounds, with a finite lower one. Otherwise it is a table.
    """
    if not isinstance(space, spaces.Box) or isinstance(space, Categories) or not 2 <= len(space.shape) <= 4:
        return None
    sides = [min(pair) for pair in itertools.pairwise(space.shape)]
    if max(sides) < MIN_CNN_SIDE:
        return None
    low, high = get_bounds(space)
    is_table = len(space.shape) == 2 and not (np.isfinite(low[0]) and (low == low[0]).all() and (high == high[0]).all())
    return None if is_table else sides.index(max(sides))


def is_large_image(space: spaces.Space) -> bool:
    """Whether the default policy convolves ``space``."""
    return get_image_axis(space) is not None


def get_pixel_range(space: spaces.Box) -> tuple[float, float] | None:
    """None unless all pixels share finite bounds that indicate their scale: a 16-bit sensor seldom uses its range."""
    low, high = get_bounds(space)
    is_uniform = (low == low[0]).all() and (high == high[0]).all()
    return (float(low[0]), float(high[0])) if is_uniform and 0 < high[0] - low[0] <= 255 else None


def is_integer_box(space: spaces.Box) -> bool:
    return not np.issubdtype(space.dtype, np.floating)


def get_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Flat and in float64, and infinite where the space has none to speak of."""
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    largest = _NO_INTEGER_BOUND if is_integer_box(space) else _NO_FLOAT_BOUND
    has_low, has_high = space.bounded_below.ravel() & (low >= -largest), space.bounded_above.ravel() & (high <= largest)
    return np.where(has_low, low, -np.inf), np.where(has_high, high, np.inf)


def get_finite_factors(space: spaces.Space) -> Factors | None:
    """None unless every part takes finitely many values."""
    counts, starts = [], []
    for _, part in iterate_leaves(space):
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            count, start = part.n if isinstance(part, spaces.Discrete) else part.nvec, part.start
        elif isinstance(part, spaces.MultiBinary):
            count, start = np.full(part.shape, 2), np.zeros(part.shape)
        elif isinstance(part, spaces.Box) and is_integer_box(part) and np.isfinite(limits := get_bounds(part)).all():
            count, start = limits[1] - limits[0] + 1, limits[0]
        else:
            return None
        counts += np.ravel(count).tolist()
        starts += np.ravel(start).tolist()
    return Factors(np.array(counts, np.int64), np.array(starts, np.int64)) if counts else None


def is_all_boxes(space: spaces.Space) -> bool:
    return all(isinstance(part, spaces.Box) for _, part in iterate_leaves(space))


def is_hybrid(space: spaces.Space) -> bool:
    """Whether an action space has both discrete and continuous parts."""
    return isinstance(space, HybridBox) or not (is_all_boxes(space) or get_finite_factors(space))


def get_discrete_factors(space: spaces.Space) -> Factors | None:
    """The factors that an action mask covers. In a hybrid space every Box is continuous, and has no mask."""
    if isinstance(space, HybridBox):
        return get_finite_factors(spaces.MultiDiscrete(list(space.nvec)))
    return get_finite_factors(space) or get_finite_factors(
        spaces.Tuple(p for _, p in iterate_leaves(space) if not isinstance(p, spaces.Box))
    )


def get_box_columns(space: spaces.Space) -> np.ndarray:
    """For each number of an element of ``space``, whether it belongs to a Box."""
    return np.concatenate([np.full(math.prod(p.shape), isinstance(p, spaces.Box)) for _, p in iterate_leaves(space)])


def get_action_space_types(space: spaces.Space) -> list[type[spaces.Space]]:
    """The kinds of space as which a learner can be given these actions."""
    finite: list[type[spaces.Space]] = [spaces.Discrete, spaces.MultiDiscrete] if get_finite_factors(space) else []
    return [type(space), *finite, *[spaces.Box] * is_all_boxes(space)]


def assemble_batch(space: spaces.Space, columns: np.ndarray) -> np.ndarray:
    """Rows of numbers as a batch of elements of ``space``. As ``VecEnv.step`` wants it, ``batch[i]`` is one element."""
    if space.shape is not None:
        return columns.astype(space.dtype, copy=False).reshape(len(columns), *space.shape)
    parts = [part for _, part in iterate_leaves(space)]
    ends = np.cumsum([math.prod(part.shape) for part in parts])
    arrays = [
        assemble_batch(part, rows) for part, rows in zip(parts, np.split(columns, ends[:-1], axis=1), strict=True)
    ]
    batch = np.empty(len(columns), dtype=object)
    for row in range(len(columns)):
        batch[row] = _build_element(space, iter(arrays), row)
    return batch


def _build_element(space: spaces.Space, arrays: Iterator[np.ndarray], row: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build_element(part, arrays, row) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_element(part, arrays, row) for part in space.spaces)
    return next(arrays)[row] if isinstance(space, spaces.Discrete) else next(arrays)[row, ...]


def check_observations(space: spaces.Space) -> None:
    for path, part in iterate_leaves(space):
        if not isinstance(part, ARRAY_SPACES):
            raise UserError(
                f"{_describe_part('observation', path, part)}, which no learner takes. {_format_hint(path, part)}"
            )
    if not any(math.prod(part.shape) for _, part in iterate_leaves(space)):
        raise UserError(f"The observation space {space} holds no number. Give it one, such as Discrete(1).")


def check_actions(space: spaces.Space) -> None:
    parts = list(iterate_leaves(space))
    for path, part in parts:
        if not isinstance(part, ARRAY_SPACES):
            raise UserError(
                f"{_describe_part('action', path, part)}, which no learner takes."
                " Make it a Box, Discrete, MultiDiscrete or MultiBinary, with a gymnasium.ActionWrapper if need be."
            )
    if not any(math.prod(part.shape) for _, part in parts):
        raise UserError(f"The action space {space} holds no number. Give it something to choose.")


def reject_hybrid_actions(space: spaces.Space) -> None:
    if is_hybrid(space):
        finite = next(
            format_part_name("action", path) for path, part in iterate_leaves(space) if not isinstance(part, spaces.Box)
        )
        continuous = next(
            format_part_name("action", path) for path, part in iterate_leaves(space) if not get_finite_factors(part)
        )
        raise UserError(
            f"{finite} is discrete and {continuous} is continuous, and this algorithm does not take both at once. "
            "Use --algo ppo (sb3_lab.PPO), or make the first a Box of integers."
        )


def _describe_part(root_name: str, path: Path, part: spaces.Space) -> str:
    return f"{format_part_name(root_name, path) if path else f'The {root_name}'} is a {type(part).__name__} space"


def _format_hint(path: Path, part: spaces.Space) -> str:
    if isinstance(part, spaces.OneOf):
        return "Wrap the environment in gymnasium.wrappers.FlattenObservation."
    if isinstance(part, spaces.Sequence | spaces.Graph):
        hint = "Pad it to a Box of fixed size with a gymnasium.ObservationWrapper"
    else:
        hint = "Turn it into numbers with a gymnasium.ObservationWrapper"
    return f"{hint}, or leave it out with gymnasium.wrappers.FilterObservation." if path else f"{hint}."
