"""How well a pawn is placed for its goals, as numbers that depend on neither the board's size nor its orientation."""

from typing import NamedTuple

import numpy as np

from sb3_lab.games.labyrinth.features.geometry import (
    Frame,
    find_column_misses,
    find_corridor_misses,
    find_entrances,
    find_missing_corridors,
    find_near_misses,
    find_next_posts,
    find_opposite_gates,
    find_row_misses,
    is_corner_tile,
)
from sb3_lab_envs.labyrinth.board import Board, ahead_of, reach
from sb3_lab_envs.labyrinth.cells import Cells, beside, count, distance, helper, nothing, some

PROSPECT_FEATURES = 32
DESTINATION_FEATURES = 16


class Goals(NamedTuple):
    """The places that a pawn may be heading for, all equally likely."""

    cells: Cells
    total: int  # may be one more than `cells`, when a treasure lies on the spare


class Surroundings(NamedTuple):
    """Ever looser senses of "next to" a pawn or a treasure. Each is made of whole regions."""

    region: Cells
    close: Cells  # a straight corridor through the spot itself nearly meets them
    wrapped: Cells  # at the far end of the line whose end the spot is
    by_rows: Cells  # they nearly meet the region, in the next row
    by_columns: Cells
    by_edge: Cells  # one gate along the edge
    near: Cells  # all of the above


@helper
def compute_surroundings(board: Board, frame: Frame, spot: Cells, region: Cells) -> Surroundings:
    wrapped = reach(board, find_entrances(board, frame, find_opposite_gates(board, frame, spot)))
    by_rows = reach(board, find_row_misses(board, frame, region))
    by_columns = reach(board, find_column_misses(board, frame, region))
    by_edge = nothing() if is_corner_tile(board.spare) else reach(board, find_next_posts(frame, region))
    close = reach(board, find_corridor_misses(board, frame, spot))
    near = region | wrapped | by_rows | by_columns | by_edge
    return Surroundings(region, close, wrapped, by_rows, by_columns, by_edge, near)


@helper
def squash_count(cells: Cells, half: float) -> float:
    """A count squashed into [0, 1), with `half` cells giving 0.5."""
    number = count(cells)
    return number / (number + half)


@helper
def write_prospect(
    out: np.ndarray, at: int, board: Board, frame: Frame, pawn: Cells, region: Cells, goals: Goals
) -> None:
    """`pawn` is empty where the destination is left open."""
    around, goal_cell = compute_surroundings(board, frame, pawn, region), 1.0 / goals.total
    misses = find_near_misses(board, frame, region)
    farther = around.near | reach(board, find_near_misses(board, frame, around.near))
    on_spare = (goals.total - count(goals.cells)) * goal_cell
    has_gate = some(ahead_of(board, region) & frame.gates) or some(pawn & frame.gates)
    features = (
        goal_cell * count(goals.cells & region),
        goal_cell * count(goals.cells & (region | around.close | around.wrapped)),
        goal_cell * count(goals.cells & around.near),
        goal_cell * count(goals.cells & farther),
        goal_cell * count(goals.cells & (region | around.by_rows | around.by_columns)),
        goal_cell * count(goals.cells & (region | (around.by_rows & around.by_columns))),
        goal_cell * count(goals.cells & (region | around.wrapped | around.by_edge)),
        goal_cell * count(goals.cells & (region | misses)),
        goal_cell * count(goals.cells & reach(board, region | beside(region))),
        goal_cell
        * count(goals.cells & (region | reach(board, find_near_misses(board, frame, misses) & beside(beside(region))))),
        on_spare,
        on_spare * has_gate,
        squash_count(region, 6.0),
        squash_count(around.near, 16.0),
        squash_count(region | around.close | around.wrapped, 12.0),
        squash_count(farther, 28.0),
        squash_count(misses - region, 4.0),
        squash_count(region & frame.fixed, 2.0),
        squash_count(region & frame.posts, 2.0),
        squash_count(region & frame.gates, 2.0),
        1.0 * some(pawn & frame.fixed),
        1.0 * some(pawn & frame.gates),
        1.0 * some(pawn & frame.crossings),
    )
    for index in range(len(features)):
        out[at + index] = 2 * features[index]
    if goals.total == 1 and some(goals.cells):
        _write_known_goal(out, at + len(features), board, frame, pawn, region, goals.cells)


@helper
def _write_known_goal(
    out: np.ndarray, at: int, board: Board, frame: Frame, pawn: Cells, region: Cells, goal: Cells
) -> None:
    goal_region = reach(board, goal)
    corridor, misses = find_corridor_misses(board, frame, goal), find_near_misses(board, frame, goal_region)
    features = (
        1.0,
        squash_count(goal_region, 6.0),
        squash_count(misses & region, 1.0),
        squash_count(corridor & region, 1.0),
        1.0 * some(find_corridor_misses(board, frame, pawn) & goal_region),
        squash_count(reach(board, misses) & find_near_misses(board, frame, region), 2.0),
        squash_count(goal_region & frame.posts, 1.0),
        1.0 * some(goal & frame.fixed),
        1.0 * some(goal & frame.gates),
    )
    for index in range(len(features)):
        out[at + index] = features[index]


@helper
def compute_landmarks(board: Board, frame: Frame, target: Cells) -> tuple[Cells, ...]:
    """The sets that describe a destination short of the target: it is in each or not."""
    region = reach(board, target)
    around = compute_surroundings(board, frame, target, region)
    line_ends = frame.gates & (beside(region & frame.posts) | find_entrances(board, frame, region & frame.gates))
    return (
        frame.fixed,
        frame.crossings,
        frame.gates,
        frame.posts,
        find_opposite_gates(board, frame, line_ends),
        find_opposite_gates(board, frame, beside(around.near & frame.posts)),
        find_opposite_gates(board, frame, target),
        find_missing_corridors(board, frame, region),
        find_missing_corridors(board, frame, around.near),
        find_missing_corridors(board, frame, target),
        find_near_misses(board, frame, region),
        beside(region),
        (board.north & board.south) | (board.east & board.west),
        (board.north | board.south) & (board.east | board.west),
    )


@helper
def write_destination(out: np.ndarray, cell: Cells, target: Cells, marks: tuple[Cells, ...]) -> None:
    for index in range(len(marks)):
        out[index] = some(cell & marks[index])
    gap = distance(cell, target) if some(target) else 0
    out[len(marks)], out[len(marks) + 1] = gap / (gap + 4), 1 / max(gap, 1)
