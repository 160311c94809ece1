r"""The maze: how tiles turn and shift, and where a pawn can walk.

A tile is four bits, open to N = 1, E = 2, S = 4, W = 8. Insertions on 7x7, with the fixed tiles as #:

            0   1   2
          # . # . # . #
       9  . . . . . . .  3
          # . # . # . #
      10  . . . . . . .  4
          # . # . # . #
      11  . . . . . . .  5
          # . # . # . #
            6   7   8

A *shift* is `rotation * insertions + insertion`; a flat action is `shift * size * size + destination`.
"""

from typing import NamedTuple

import numpy as np

from sb3_lab_envs.labyrinth.cells import Cells, east, grid, helper, load, north, nothing, some, south, store, west

N, E, S, W = 1, 2, 4, 8
CROSS = N | E | S | W
TOP, RIGHT, BOTTOM, LEFT = range(4)
MOST_SHIFTS = 4 * 24


class Board(NamedTuple):
    """The cells that are open to each side, and the tile in hand."""

    north: Cells
    east: Cells
    south: Cells
    west: Cells
    spare: int
    size: int


class Push(NamedTuple):
    """An insertion: the line that moves, where the spare goes in, where a tile drops out, and the side it is from."""

    line: Cells
    entry: Cells
    exit: Cells
    side: int


@helper
def insertions(size: int) -> int:
    return 4 * (size // 2)


@helper
def get_opposite_insertion(insertion: int, size: int) -> int:
    return (insertion + size - 1) % insertions(size)


@helper
def rotate_tile(tile: int, quarter_turns: int) -> int:
    return ((tile | tile << 4) << quarter_turns >> 4) & CROSS


@helper
def count_distinct_rotations(tile: int) -> int:
    return 1 if rotate_tile(tile, 1) == tile else 2 if rotate_tile(tile, 2) == tile else 4


@helper
def get_push(insertion: int, size: int) -> Push:
    side = insertion // (size // 2)
    across, along = 2 << 2 * (insertion % (size // 2)), (1 << size) - 1
    near, far = (1, 1 << (size - 1)) if side == TOP or side == LEFT else (1 << (size - 1), 1)  # noqa: SIM109
    if side & 1:
        return Push(grid(across, along), grid(across, near), grid(across, far), side)
    return Push(grid(along, across), grid(near, across), grid(far, across), side)


@helper
def slide(cells: Cells, push: Push, on_spare: bool) -> Cells:
    """Where things that lie on tiles end up. What drops out is left out; what lay on the spare comes in."""
    moving = (cells & push.line) - push.exit
    if push.side & 1:
        moved = west(moving) if push.side == RIGHT else east(moving)
    else:
        moved = south(moving) if push.side == TOP else north(moving)
    return (cells - push.line) | moved | (push.entry if on_spare else nothing())


@helper
def carry_pawn(pawn: Cells, push: Push) -> Cells:
    """A pawn that is pushed off lands on the tile just inserted."""
    return slide(pawn, push, some(pawn & push.exit))


@helper
def carry_treasure(treasure: Cells, push: Push) -> Cells:
    """One treasure, where the empty set means that it lies on the spare."""
    return slide(treasure, push, not some(treasure))


@helper
def get_tile(board: Board, cell: Cells) -> int:
    upright = N * some(board.north & cell) | S * some(board.south & cell)
    return upright | E * some(board.east & cell) | W * some(board.west & cell)


@helper
def apply_shift(board: Board, push: Push, tile: int) -> Board:
    """The board after `tile`, the spare as it was turned, goes in."""
    return Board(
        slide(board.north, push, tile & N != 0),
        slide(board.east, push, tile & E != 0),
        slide(board.south, push, tile & S != 0),
        slide(board.west, push, tile & W != 0),
        get_tile(board, push.exit),
        board.size,
    )


@helper
def opened(board: Board, cell: Cells, sides: int) -> Board:
    return Board(
        board.north | cell if sides & N else board.north,
        board.east | cell if sides & E else board.east,
        board.south | cell if sides & S else board.south,
        board.west | cell if sides & W else board.west,
        board.spare,
        board.size,
    )


@helper
def ahead_of(board: Board, cells: Cells) -> Cells:
    """The cells that the openings of `cells` point at."""
    upright = north(cells & board.north) | south(cells & board.south)
    return upright | east(cells & board.east) | west(cells & board.west)


@helper
def reach(board: Board, start: Cells) -> Cells:
    """Every cell that corridors join to `start`."""
    joins_east, joins_south = board.east & west(board.west), board.south & north(board.north)
    region = start
    while True:
        before = region
        for _ in range(2):  # the test below mispredicts, so take two steps for each
            region = region | east(region & joins_east) | (west(region) & joins_east)
            region = region | south(region & joins_south) | (north(region) & joins_south)
        if region == before:
            return region


@helper
def distinct_shifts(board: Board) -> int:
    """Shifts from this number on only repeat an earlier one, since the turned spare looks the same."""
    return count_distinct_rotations(board.spare) * insertions(board.size)


@helper
def preview(board: Board, shift: int) -> tuple[Board, Push]:
    push = get_push(shift % insertions(board.size), board.size)
    return apply_shift(board, push, rotate_tile(board.spare, shift // insertions(board.size))), push


@helper
def store_regions(scratch: np.ndarray, board: Board, pawn: Cells, barred: int) -> None:
    """Store the pawn's region after each shift, in the shifts' order; the barred insertion's are empty.

    The spare first goes in walled up: its rotation matters only if the region then borders it.
    """
    lines = insertions(board.size)
    for insertion in range(lines):
        push = get_push(insertion, board.size)
        walled = apply_shift(board, push, 0)
        region = nothing() if insertion == barred else reach(walled, carry_pawn(pawn, push))
        borders = some((region | ahead_of(walled, region)) & push.entry)
        for rotation in range(4):
            grown = reach(opened(walled, push.entry, rotate_tile(board.spare, rotation)), region) if borders else region
            store(scratch, rotation * lines + insertion, grown)


@helper
def load_board(scratch: np.ndarray, spare: int, size: int) -> Board:
    """From uint16 [4 * 16], as `store_board` leaves it."""
    return Board(load(scratch, 0), load(scratch, 1), load(scratch, 2), load(scratch, 3), spare, size)


@helper
def store_board(scratch: np.ndarray, board: Board) -> None:
    store(scratch, 0, board.north)
    store(scratch, 1, board.east)
    store(scratch, 2, board.south)
    store(scratch, 3, board.west)
