"""From the scores of distinct moves back to actions, of which several may turn the spare into the same tile."""

import numpy as np

from sb3_lab.games.labyrinth.features.moves import Moves, ObservationBatch
from sb3_lab_envs.labyrinth.board import count_distinct_rotations
from sb3_lab_envs.labyrinth.cells import helper, kernel
from sb3_lab_envs.labyrinth.observations import get_action_count, read_tile


def pick_best(
    batch: ObservationBatch, moves: Moves, values: np.ndarray, masks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's best move that `masks` allows: its row in `moves`, and its action. Failing any, the first."""
    if masks is None:
        masks = np.ones((len(batch.tiles), get_action_count(batch.tiles.shape[1])), bool)
    rows = moves.starts[:-1].copy()
    actions = moves.actions[rows]
    _pick(batch.spare, moves.starts, moves.actions, values, np.ascontiguousarray(masks), rows, actions)
    return rows, actions


def spread_over_rotations(batch: ObservationBatch, moves: Moves) -> np.ndarray:
    """The row in `moves` of every action, [observations, actions], or -1 where it is illegal."""
    rows = np.full((len(batch.tiles), get_action_count(batch.tiles.shape[1])), -1)
    _spread(batch.spare, moves.starts, moves.actions, rows)
    return rows


@helper
def _get_rotation_period(spare: np.ndarray, actions: int) -> int:
    """The gap between flat actions that are the same move."""
    return actions // 4 * count_distinct_rotations(read_tile(spare))


@kernel
def _pick(
    spares: np.ndarray,
    starts: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    masks: np.ndarray,
    best_rows: np.ndarray,
    best_actions: np.ndarray,
) -> None:
    for state in range(len(spares)):
        best, repeat = -np.inf, _get_rotation_period(spares[state], masks.shape[1])
        for row in range(starts[state], starts[state + 1]):
            action = actions[row]
            while values[row] > best and action < masks.shape[1]:
                if masks[state, action]:
                    best, best_rows[state], best_actions[state] = values[row], row, action
                action += repeat


@kernel
def _spread(spares: np.ndarray, starts: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> None:
    for state in range(len(spares)):
        for row in range(starts[state], starts[state + 1]):
            for action in range(actions[row], rows.shape[1], _get_rotation_period(spares[state], rows.shape[1])):
                rows[state, action] = row
