"""The exact number of turns that a lone pawn needs to reach a target.

The pawn is tracked as the set of all cells where it could be, so only shifts branch. Each sequence of insertions is
first tried with the spare open on all four sides; only the few that then succeed are tried with real rotations.
"""

from typing import Any

import numpy as np

from sb3_lab_envs.labyrinth.board import (
    CROSS,
    apply_shift,
    carry_pawn,
    carry_treasure,
    count_distinct_rotations,
    get_opposite_insertion,
    get_push,
    insertions,
    load_board,
    reach,
    rotate_tile,
    store_board,
)
from sb3_lab_envs.labyrinth.cells import STRIDE, helper, kernel, load, only, some, store
from sb3_lab_envs.labyrinth.positions import read_position
from sb3_lab_envs.simulator import validate_integer

# The deepest search that takes seconds, by size.
DEFAULT_LIMITS = {5: 10, 7: 8, 9: 7, 11: 6, 13: 6}
LONGEST_LIMIT = 32
PAWN, TARGET = 4, 5  # a level of the search holds the four sets of a board, then these


def fewest_turns(position: dict[str, Any], limit: int | None = None) -> int:
    """The fewest turns, at least 1, in which the first pawn can end a turn on the target with nobody else playing.

    Raises ValueError if that is more than `limit`, which defaults to 10 on 5x5, falling to 6 on 13x13.
    """
    start = read_position(position)
    limit = (
        DEFAULT_LIMITS[start.size] if limit is None else min(validate_integer("limit", limit, least=1), LONGEST_LIMIT)
    )
    for turns in range(1, limit + 1):
        levels, counters = np.zeros((2, turns + 1, 6 * STRIDE), np.uint16), np.zeros((3, turns + 1), np.int64)
        levels[:, 0, : len(start.openings)], counters[0, 0] = start.openings, start.spare
        if _is_solvable(levels, counters, start.size, start.pawns[0], start.target, start.barred):
            return turns
    raise ValueError(f"The target cannot be reached in {limit} turns. Pass a larger limit= to search further.")


@helper
def _play(levels: np.ndarray, depth: int, insertion: int, tile: int, size: int) -> int:
    """Fill level `depth + 1`, and return the tile that dropped out."""
    before, after, push = levels[depth], levels[depth + 1], get_push(insertion, size)
    board = apply_shift(load_board(before, tile, size), push, tile)
    store_board(after, board)
    store(after, PAWN, reach(board, carry_pawn(load(before, PAWN), push)))
    store(after, TARGET, carry_treasure(load(before, TARGET), push))
    return board.spare


@helper
def _has_arrived(levels: np.ndarray) -> bool:
    return some(load(levels[-1], PAWN) & load(levels[-1], TARGET))


@helper
def _some_rotations_work(
    levels: np.ndarray, plan: np.ndarray, spares: np.ndarray, tried: np.ndarray, size: int
) -> bool:
    """Depth-first over the rotations of one sequence of insertions."""
    depth, tried[0] = 0, 0
    while depth >= 0:
        if depth == len(levels) - 1 and _has_arrived(levels):
            return True
        if depth == len(levels) - 1 or tried[depth] == count_distinct_rotations(spares[depth]):
            depth -= 1
            continue
        spares[depth + 1] = _play(levels, depth, plan[depth], rotate_tile(spares[depth], tried[depth]), size)
        tried[depth] += 1
        depth, tried[depth] = depth + 1, 0
    return False


@kernel
def _is_solvable(levels: np.ndarray, counters: np.ndarray, size: int, pawn: int, target: int, barred: int) -> bool:
    """Depth-first over sequences of insertions, as long as `levels` is deep."""
    hopeful, exact, spares, rotations, plan = levels[0], levels[1], counters[0], counters[1], counters[2]
    for root in (hopeful[0], exact[0]):
        store(root, PAWN, only(pawn, size))
        store(root, TARGET, only(target, size))
    depth, plan[0] = 0, -1
    while depth >= 0:
        plan[depth] += 1
        if plan[depth] == insertions(size):
            depth -= 1
        elif plan[depth] != (get_opposite_insertion(plan[depth - 1], size) if depth else barred):
            _play(hopeful, depth, plan[depth], CROSS, size)
            if depth < len(hopeful) - 2:
                depth, plan[depth] = depth + 1, -1
            elif _has_arrived(hopeful) and _some_rotations_work(exact, plan, spares, rotations, size):
                return True
    return False
