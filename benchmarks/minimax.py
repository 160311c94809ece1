"""Connect Four's judge: minimax that counts single moves, sees only wins and losses, and breaks ties at random.

A position is two bit sets, the mover's discs and the other's, with seven bits a column and the lowest at the bottom.
"""

from collections.abc import Callable

import numpy as np
from numba import njit

ROWS, COLUMNS = 6, 7
Observations = dict[str, np.ndarray]
_BITS = np.arange(COLUMNS) * 7 + np.arange(ROWS)[::-1, None]  # PettingZoo's row 0 is the top


@njit
def _landing(taken: int, column: int) -> int:
    """The bit that a disc would fall to, or 0 in a full column."""
    return (taken + (1 << 7 * column)) & (63 << 7 * column)


@njit
def _has_four(discs: int) -> bool:
    for step in (1, 6, 7, 8):
        pairs = discs & discs >> step
        if pairs & pairs >> 2 * step:
            return True
    return False


@njit
def _value(mover: int, other: int, depth: int, alpha: int, beta: int) -> int:
    if _has_four(other):
        return -1
    if depth == 0:
        return 0
    best = -2
    for column in range(COLUMNS):
        disc = _landing(mover | other, column)
        if disc and best < beta:
            best = max(best, -_value(other, mover | disc, depth - 1, -beta, -max(alpha, best)))
    return 0 if best == -2 else best


def _minimax(mover: np.ndarray, other: np.ndarray, depth: int, rng: np.random.Generator) -> np.ndarray:
    values = np.full((len(mover), COLUMNS), -2.0)
    for game, (own, rival) in enumerate(zip(mover.tolist(), other.tolist(), strict=True)):
        for column in range(COLUMNS):
            if disc := _landing(own | rival, column):
                values[game, column] = -_value(rival, own | disc, depth - 1, -1, 1)
    return (values + rng.random(values.shape) / 2).argmax(axis=1)


def _observe(mover: np.ndarray, other: np.ndarray) -> Observations:
    planes = np.stack([discs[:, None, None] >> _BITS & 1 for discs in (mover, other)], axis=-1).astype(np.int8)
    return {"observation": planes, "action_mask": 1 - planes[:, 0].max(axis=-1)}


def play(choose: Callable[[Observations], np.ndarray], depth: int, games: int, seed: int) -> np.ndarray:
    """The result of each game for ``choose``, which opens half of them: 1, 0 or -1."""
    rng, results = np.random.default_rng(seed), np.zeros((2, games // 2), np.int64)
    for seat, result in enumerate(results):
        going, (mover, other) = np.arange(games // 2), np.zeros((2, games // 2), np.int64)
        for turn in range(ROWS * COLUMNS):
            is_own = turn % 2 == seat
            columns = choose(_observe(mover, other)) if is_own else _minimax(mover, other, depth, rng)
            discs = np.array(list(map(_landing, (mover | other).tolist(), columns.tolist(), strict=False)))
            assert discs.all(), "a disc was dropped into a full column"
            won = np.array(list(map(_has_four, (mover | discs).tolist())))
            result[going[won]] = 1 if is_own else -1
            going, mover, other = going[~won], other[~won], (mover | discs)[~won]
            if not len(going):
                break
    return results.ravel()
