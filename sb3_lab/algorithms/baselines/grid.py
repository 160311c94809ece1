"""Numbering observations: each chosen column is cut into equal bins, and each combination of bins is a state."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_lab.algorithms.baselines.observations import get_subspaces, to_rows
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab_envs.jit import njit

Bins = int | Sequence[int | None] | None
Bounds = Sequence[Sequence[float] | None] | None

# Without `bins`, continuous columns get as many as keep the table near this many states.
DEFAULT_STATES, MIN_BINS, MAX_BINS = 20_000, 3, 32
UNBOUNDED_THRESHOLD = 1e9


class Column(NamedTuple):
    low: float
    high: float
    values: int | None  # how many, if they are whole numbers
    ordered: bool  # whether neighbouring values may share a bin


def _get_columns(space: spaces.Space) -> list[Column]:
    if isinstance(space, spaces.Box):
        limits = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        is_integer = space.dtype is not None and space.dtype.kind != "f"
        return [
            _make_integer_column(low, high - low + 1, True) if is_integer else Column(low, high, None, True)
            for low, high in limits
        ]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        return [
            _make_integer_column(start, n, False)
            for start, n in zip(np.ravel(space.start).tolist(), counts, strict=True)
        ]
    if isinstance(space, spaces.MultiBinary):
        return [_make_integer_column(0, 2, False)] * math.prod(space.shape)
    raise UserError(f"A table cannot hold observations of {space}. Use --algo dqn, or flatten them with a wrapper.")


def _make_integer_column(first: int, values: int, ordered: bool) -> Column:
    return Column(first - 0.5, first + values - 0.5, values, ordered)


class Grid:
    """``limits`` is [2, columns]: each column's low and high. Values beyond them fall into the outer bins."""

    def __init__(self, space: spaces.Space, columns: Sequence[int] | None, bins: Bins, bounds: Bounds) -> None:
        self.space = space
        all_columns = [column for part in get_subspaces(space).values() for column in _get_columns(part)]
        self._width, self._is_flat = len(all_columns), space.shape is not None and len(space.shape) <= 1
        self.columns = _select_columns(columns, len(all_columns))
        selected = [all_columns[index] for index in self.columns]
        self.bins = _get_bin_counts(selected, bins)
        provided = _validate_per_column("bounds", bounds, len(selected))
        self.limits = np.array([_get_limits(*pair) for pair in zip(selected, provided, strict=True)]).T.copy()
        self.learned = np.isinf(self.limits[0])

    @property
    def log10_states(self) -> float:
        return float(np.log10(self.bins).sum())

    @property
    def states(self) -> int:
        return math.prod(self.bins.tolist())

    def widen(self, observations: Any) -> None:
        """Stretch the limits that are learned to take in ``observations``."""
        rows = to_rows(observations, self.space)[:, self.columns[self.learned]]
        self.limits[0, self.learned] = np.minimum(self.limits[0, self.learned], rows.min(axis=0))
        self.limits[1, self.learned] = np.maximum(self.limits[1, self.learned], rows.max(axis=0))

    def states_of(self, observations: Any) -> np.ndarray:
        rows = observations if self._is_flat else to_rows(observations, self.space)
        rows = np.ascontiguousarray(rows, np.float64).reshape(-1, self._width)
        states = np.zeros(len(rows), np.int64)
        if (env_index := _encode_states(rows, self.columns, self.limits, self.bins, states)) >= 0:
            raise DivergenceError(f"Environment {env_index} gave a non-finite observation.")
        return states


def _select_columns(columns: Sequence[int] | None, count: int) -> np.ndarray:
    if columns is None:
        return np.arange(count, dtype=np.int64)
    if len(columns) == 0 or not all(column in range(count) for column in columns):
        raise UserError(f"columns must list some of the observation's columns, 0 to {count - 1}, not {list(columns)}.")
    return np.array(columns, np.int64)


def _validate_per_column(name: str, entries: Sequence[Any] | None, count: int) -> Sequence[Any]:
    if entries is not None and len(entries) != count:
        raise UserError(f"{name} has {len(entries)} entries for {count} columns. Give one for each, or null for any.")
    return [None] * count if entries is None else entries


def _get_bin_counts(columns: list[Column], bins: Any) -> np.ndarray:
    if bins is None or np.ndim(bins):
        provided = _validate_per_column("bins", bins, len(columns))
    else:
        provided = [min(bins, column.values or bins) if column.ordered else None for column in columns]
    if not all(count is None or (1 <= count < 2**62 and count == int(count)) for count in provided):
        raise UserError(f"bins must be whole numbers of at least 1, not {bins}.")
    exact = [count or _get_exact_bins(column) for count, column in zip(provided, columns, strict=True)]
    default = int(min(max(DEFAULT_STATES ** (1 / max(exact.count(None), 1)), MIN_BINS), MAX_BINS))
    return np.array([count or default for count in exact], np.int64)


def _get_exact_bins(column: Column) -> int | None:
    return None if column.ordered and (column.values or math.inf) > DEFAULT_STATES else column.values


def _get_limits(column: Column, provided: Sequence[float] | None) -> tuple[float, float]:
    if provided is None:
        bounded = not column.ordered or max(abs(column.low), abs(column.high)) < UNBOUNDED_THRESHOLD
        return (column.low, column.high) if bounded else (math.inf, -math.inf)
    if np.shape(provided) != (2,) or not -math.inf < provided[0] < provided[1] < math.inf:
        raise UserError(f"Each entry of bounds must be [low, high] with low below high, not {provided}.")
    return float(provided[0]), float(provided[1])


@njit(error_model="numpy")
def _encode_states(
    rows: np.ndarray, columns: np.ndarray, limits: np.ndarray, bins: np.ndarray, states: np.ndarray
) -> int:
    """Fill ``states``, the last column fastest. Returns a row that is not finite, or -1."""
    for index in range(len(columns)):
        low, high, count = limits[0, index], limits[1, index], bins[index]
        low, scale = (low, count / (high - low)) if low < high else (0.0, 0.0)
        for row in range(len(rows)):
            value = rows[row, columns[index]]
            if not math.isfinite(value):
                return row
            position = (value - low) * scale
            states[row] = states[row] * count + (int(min(position, count - 1.0)) if position > 0 else 0)
    return -1
