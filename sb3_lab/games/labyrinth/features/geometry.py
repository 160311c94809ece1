"""Nearness in a maze that stands still: corridors, openings that just miss each other, and the ends of lines."""

from typing import NamedTuple

from sb3_lab_envs.labyrinth.board import BOTTOM, LEFT, RIGHT, TOP, Board, count_distinct_rotations, reach
from sb3_lab_envs.labyrinth.cells import Cells, beside, east, grid, helper, north, nothing, south, west

EVEN, ODD = 0x5555, 0xAAAA


class Frame(NamedTuple):
    """The parts of a board that do not depend on its tiles."""

    fixed: Cells
    crossings: Cells  # on a movable row and a movable column
    gates: Cells  # the ends of movable lines
    posts: Cells  # the fixed tiles on the edge, between the gates
    slips_north: Cells  # the lines that are free to move that way
    slips_east: Cells
    slips_south: Cells
    slips_west: Cells


@helper
def build_frame(size: int, barred_line: Cells, barred_side: int) -> Frame:
    every, ends = (1 << size) - 1, 1 | 1 << (size - 1)
    rows, columns, edge = grid(ODD & every, every), grid(every, ODD & every), grid(ends, every) | grid(every, ends)
    fixed = grid(EVEN & every, EVEN & every)
    return Frame(
        fixed,
        rows & columns,
        edge - fixed,
        edge & fixed,
        columns - barred_line if barred_side == BOTTOM else columns,
        rows - barred_line if barred_side == LEFT else rows,
        columns - barred_line if barred_side == TOP else columns,
        rows - barred_line if barred_side == RIGHT else rows,
    )


@helper
def expand_along_row(board: Board, cells: Cells) -> Cells:
    return reach(Board(nothing(), board.east, nothing(), board.west, board.spare, board.size), cells)


@helper
def expand_along_column(board: Board, cells: Cells) -> Cells:
    return reach(Board(board.north, nothing(), board.south, nothing(), board.spare, board.size), cells)


@helper
def find_row_misses(board: Board, frame: Frame, cells: Cells) -> Cells:
    """Cells of the next row that open towards an opening of `cells`, but one cell to the side."""
    up, down = cells & board.north, cells & board.south
    above = north(east(up & frame.slips_east) | west(up & frame.slips_west))
    below = south(east(down & frame.slips_east) | west(down & frame.slips_west))
    above = above | (east(north(up)) & frame.slips_west) | (west(north(up)) & frame.slips_east)
    below = below | (east(south(down)) & frame.slips_west) | (west(south(down)) & frame.slips_east)
    return (above & board.south) | (below & board.north)


@helper
def find_column_misses(board: Board, frame: Frame, cells: Cells) -> Cells:
    left, right = cells & board.west, cells & board.east
    before = west(south(left & frame.slips_south) | north(left & frame.slips_north))
    after = east(south(right & frame.slips_south) | north(right & frame.slips_north))
    before = before | (south(west(left)) & frame.slips_north) | (north(west(left)) & frame.slips_south)
    after = after | (south(east(right)) & frame.slips_north) | (north(east(right)) & frame.slips_south)
    return (before & board.east) | (after & board.west)


@helper
def find_near_misses(board: Board, frame: Frame, cells: Cells) -> Cells:
    return find_row_misses(board, frame, cells) | find_column_misses(board, frame, cells)


@helper
def find_corridor_misses(board: Board, frame: Frame, cells: Cells) -> Cells:
    """Near misses of the straight corridors through `cells`, which no slip along them can cut."""
    along_row = find_row_misses(board, frame, expand_along_row(board, cells))
    return along_row | find_column_misses(board, frame, expand_along_column(board, cells))


@helper
def find_missing_corridors(board: Board, frame: Frame, cells: Cells) -> Cells:
    """The converse: the cells whose straight corridors nearly meet `cells`."""
    along_row = expand_along_row(board, find_row_misses(board, frame, cells))
    return along_row | expand_along_column(board, find_column_misses(board, frame, cells))


@helper
def find_next_posts(frame: Frame, cells: Cells) -> Cells:
    """The fixed edge tiles that are one gate away from those in `cells`."""
    return beside(beside(cells & frame.posts) & frame.gates) & frame.posts


@helper
def find_opposite_gates(board: Board, frame: Frame, cells: Cells) -> Cells:
    """The other end of each line that ends in `cells`."""
    gates, far, last = cells & frame.gates, nothing(), board.size - 1
    if gates == far:
        return far
    for line in range(1, board.size, 2):
        for near, other in ((1, 1 << last), (1 << last, 1)):
            far = far if gates & grid(1 << line, near) == nothing() else far | grid(1 << line, other)
            far = far if gates & grid(near, 1 << line) == nothing() else far | grid(other, 1 << line)
    return far


@helper
def find_entrances(board: Board, frame: Frame, gates: Cells) -> Cells:
    """The posts beside `gates`, and those of `gates` that open off the board."""
    inside = grid((1 << board.size) - 1, (1 << board.size) - 1)
    outwards = (board.north - south(inside)) | (board.south - north(inside))
    outwards = outwards | (board.east - west(inside)) | (board.west - east(inside))
    return (beside(gates) & frame.posts) | (gates & outwards)


@helper
def is_corner_tile(tile: int) -> bool:
    return count_distinct_rotations(tile) == 4 and (tile & 1) + (tile >> 1 & 1) + (tile >> 2 & 1) + (tile >> 3) == 2
