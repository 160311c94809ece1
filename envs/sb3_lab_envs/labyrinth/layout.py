"""What is in the box for each size of board: the fixed tiles, the movable ones, and which carry treasures."""

import functools
from typing import NamedTuple

import numpy as np

from sb3_lab_envs.labyrinth.board import CROSS, E, N, S, W

SIZES = range(5, 14, 2)
L_TILE, T_TILE, I_TILE = N | E, N | E | S, N | S


class Layout(NamedTuple):
    """A board before shuffling. Arrays are int64, and the last cell is the spare."""

    tiles: np.ndarray  # [cells + 1]
    movable: np.ndarray  # the cells whose tiles are shuffled
    treasures: np.ndarray  # the cell of each treasure


@functools.cache
def get_layout(size: int) -> Layout:
    fixed = [row * size + column for row in range(0, size, 2) for column in range(0, size, 2)]
    movable = sorted(set(range(size * size + 1)) - set(fixed))
    prized, plain = _get_movable_tiles(len(movable))
    tiles = np.zeros(size * size + 1, np.int64)
    tiles[fixed] = [_get_fixed_tile(*divmod(cell, size), size - 1) for cell in fixed]
    tiles[movable] = prized + plain
    treasures = [cell for cell in fixed if cell not in get_corners(size)] + movable[: len(prized)]
    return Layout(tiles, np.array(movable, np.int64), np.array(treasures, np.int64))


def get_corners(size: int) -> list[int]:
    """Clockwise from the top left."""
    return [0, size - 1, size * size - 1, size * (size - 1)]


def get_homes(size: int, players: int) -> list[int]:
    return get_corners(size)[::2] if players == 2 else get_corners(size)[:players]


def _get_fixed_tile(row: int, column: int, last: int) -> int:
    """Closed towards the nearest edge; on a diagonal, towards the one that makes a pinwheel."""
    gaps = {N: row, E: last - column, S: last - row, W: column}
    nearest = sum(side for side, gap in gaps.items() if gap == min(gaps.values()))
    if nearest == CROSS:
        return CROSS
    pinwheel = {N | W: W, N | E: N, S | E: E, S | W: S}
    return CROSS ^ (nearest if min(gaps.values()) == 0 else pinwheel.get(nearest, nearest))


def _get_movable_tiles(count: int) -> tuple[list[int], list[int]]:
    """Those with a treasure and those without, in the proportions of the 34 on 7x7."""
    if count == 17:
        return [L_TILE] * 4 + [T_TILE] * 3, [L_TILE] * 4 + [I_TILE] * 6
    prized, plain_corners = round(count * 6 / 34), round(count * 9 / 34)
    return [L_TILE, T_TILE] * prized, [L_TILE] * plain_corners + [I_TILE] * (count - 2 * prized - plain_corners)
