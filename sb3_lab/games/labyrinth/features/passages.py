"""Ways that lead through a movable line, in by one opening that is a cell out of place and out by another.

All the lines that slip the same way are read together, on the board as it stands. So this estimates what a next shift
could open without trying any, and errs where a way crosses the same line twice.
"""

from typing import NamedTuple

import numpy as np

from sb3_lab.games.labyrinth.features.geometry import Frame, expand_along_column, expand_along_row, is_corner_tile
from sb3_lab.games.labyrinth.features.pawn_features import Goals, squash_count
from sb3_lab_envs.labyrinth.board import BOTTOM, LEFT, RIGHT, TOP, Board, count_distinct_rotations, reach
from sb3_lab_envs.labyrinth.cells import Cells, count, east, first, grid, helper, north, nothing, some, south, west

PASSAGE_SETS = 4


class Passages(NamedTuple):
    """The cells that a spot's passages lead to. Each set holds the spot's own region."""

    direct: Cells  # with no step back towards the line
    direct_twice: Cells  # by slips in two of the four directions
    winding: Cells
    winding_twice: Cells


@helper
def _shift(cells: Cells, side: int) -> Cells:
    if side & 1:
        return east(cells) if side == RIGHT else west(cells)
    return north(cells) if side == TOP else south(cells)


@helper
def _get_open(board: Board, side: int) -> Cells:
    if side & 1:
        return board.east if side == RIGHT else board.west
    return board.north if side == TOP else board.south


@helper
def _get_half_plane(spot: Cells, side: int) -> Cells:
    index = first(spot) & 15 if side & 1 else first(spot) >> 4
    lines = -1 << index if side == RIGHT or side == BOTTOM else (2 << index) - 1  # noqa: SIM109
    return grid(-1, lines) if side & 1 else grid(lines, -1)


@helper
def _reach_forward(board: Board, cells: Cells, side: int) -> Cells:
    """As `reach`, but never against `side`."""
    up, right = board.north & south(board.south), board.east & west(board.west)
    down, left = north(up), east(right)
    up, down = nothing() if side == BOTTOM else up, nothing() if side == TOP else down
    right, left = nothing() if side == LEFT else right, nothing() if side == RIGHT else left
    while True:
        before = cells
        for _ in range(2):
            cells = cells | north(cells & up) | south(cells & down)
            cells = cells | east(cells & right) | west(cells & left)
        if cells == before:
            return cells


@helper
def _expand_line(board: Board, cells: Cells, side: int) -> Cells:
    return expand_along_row(board, cells) if side & 1 else expand_along_column(board, cells)


@helper
def _find_slip_passages(
    board: Board, lines: Cells, side: int, spot: Cells, region: Cells, landing: Cells
) -> tuple[Cells, Cells]:
    """Where `lines`, slipping towards `side`, lead directly and at all. `one` and `other` are the sides beside them."""
    back, one, other = side ^ 2, side ^ 1, side ^ 3
    gates, dropped = lines - _shift(lines, side), lines - _shift(lines, back)
    spare_bends, spare_runs = count_distinct_rotations(board.spare) != 2, not is_corner_tile(board.spare)
    # A cell of the region that faces back towards the spot was reached across the very line that would slip.
    on_one, on_other = region & _get_half_plane(spot, other), region & _get_half_plane(spot, one)
    while True:  # a way may leave the line, run beside it, and come back in
        from_one = _shift(on_one & _get_open(board, other), other) & lines
        from_other = _shift(on_other & _get_open(board, one), one) & lines
        at_spare, to_spare = (from_one | from_other) & gates, gates & _get_open(board, back)
        doors = (_shift(from_one, back) & _get_open(board, one)) | (_shift(from_other, back) & _get_open(board, other))
        doors = doors | ((spot & lines) - dropped) | (to_spare & (landing | at_spare if spare_bends else landing))
        inside = _expand_line(board, doors, side) - dropped
        by_spare = (landing & gates) | (at_spare if spare_runs else nothing())
        by_spare = by_spare | (inside & to_spare) if spare_bends else by_spare
        to_one = _shift(_shift(inside & _get_open(board, one), side) | by_spare, one) & _get_open(board, other)
        to_other = _shift(_shift(inside & _get_open(board, other), side) | by_spare, other) & _get_open(board, one)
        if not some((to_one - on_one) | (to_other - on_other)):
            direct = _reach_forward(board, to_one, one) | _reach_forward(board, to_other, other)
            return inside | direct, inside | reach(board, to_one | to_other)
        on_one, on_other = (on_one | _expand_line(board, to_one, side), on_other | _expand_line(board, to_other, side))


@helper
def find_passages(board: Board, frame: Frame, spot: Cells, region: Cells, landing: Cells) -> Passages:
    """`landing` is where a pawn at `spot` lands if it is pushed off, and empty for a treasure."""
    direct = direct_twice = winding = winding_twice = region
    for side, lines in enumerate((frame.slips_north, frame.slips_east, frame.slips_south, frame.slips_west)):
        straight, any_way = _find_slip_passages(board, lines, side, spot, region, landing)
        direct, direct_twice = direct | straight, direct_twice | (direct & straight)
        winding, winding_twice = winding | any_way, winding_twice | (winding & any_way)
    return Passages(direct, direct_twice, winding, winding_twice)


@helper
def write_passages(out: np.ndarray, at: int, found: Passages, goals: Goals) -> None:
    """For each set, the share of the goals in it, and its size."""
    for index in range(PASSAGE_SETS):
        out[at + index] = 2 * count(found[index] & goals.cells) / goals.total
        out[at + PASSAGE_SETS + index] = 2 * squash_count(found[index], 16.0)


@helper
def write_overlaps(out: np.ndarray, at: int, found: Passages, cells: Cells) -> None:
    for index in range(PASSAGE_SETS):
        out[at + index] = 2 * squash_count(found[index] & cells, 1.0)
