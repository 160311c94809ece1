"""What a seat sees: everything that is public at a real table, and its own top card."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab_envs.labyrinth.board import MOST_SHIFTS, Board, insertions, load_board, reach, store_regions
from sb3_lab_envs.labyrinth.cells import STRIDE, Cells, helper, kernel, load, only, row_bits, unpack_row
from sb3_lab_envs.labyrinth.rules import can_shift, get_board, get_target

Observation = dict[str, np.ndarray]


def get_action_count(size: int, phased: bool = False) -> int:
    shifts, cells = 16 * (size // 2), size * size
    return max(shifts, cells) if phased else shifts * cells


def action_space(size: int, mode: str) -> spaces.Space:
    if mode == "factored":
        return spaces.MultiDiscrete([4, 4 * (size // 2), size * size])
    return spaces.Discrete(get_action_count(size, mode == "phased"))


def observation_space(size: int, players: int, treasures: int, phased: bool) -> spaces.Dict:
    cells = size * size
    parts: dict[str, spaces.Space] = {
        "tiles": spaces.MultiBinary((size, size, 4)),
        "spare": spaces.MultiBinary(4),
        "pawns": spaces.MultiDiscrete([cells] * players),
        "target": spaces.MultiDiscrete([cells + 1]),
        "barred": spaces.Box(-1, 4 * (size // 2) - 1, (1,), np.int64),
        "homes": spaces.Box(0, cells - 1, (players,), np.int64),
        "cards_left": spaces.Box(0, treasures // max(players, 2), (players,), np.int64),
        "treasures": spaces.Box(0, cells, (treasures,), np.int64),
        "unfound": spaces.MultiBinary(treasures),
        "action_mask": spaces.MultiBinary(get_action_count(size, phased)),
    }
    return spaces.Dict(parts | ({"phase": spaces.MultiBinary(1)} if phased else {}))


def observe(games: np.ndarray, env_indices: np.ndarray, seats: np.ndarray, rows: np.ndarray, out: Observation) -> None:
    """Write what `seats[i]` sees of `games[env_indices[i]]` into row `rows[i]` of the batch `out`."""
    _write_maze(games, env_indices, rows, out["tiles"], out["spare"], out["barred"], out["treasures"], out["unfound"])
    _write_seats(games, env_indices, seats, rows, out["pawns"], out["homes"], out["cards_left"], out["target"])
    if "phase" in out:
        _write_phase_masks(games, env_indices, seats, rows, out["action_mask"], out["phase"])
    else:
        _write_masks(games, env_indices, seats, rows, out["action_mask"])


@helper
def read_tile(sides: np.ndarray) -> int:
    return (sides[0] != 0) | (sides[1] != 0) << 1 | (sides[2] != 0) << 2 | (sides[3] != 0) << 3


@helper
def read_board(tiles: np.ndarray, spare: np.ndarray, scratch: np.ndarray) -> Board:
    """The board of one observation. `scratch` is uint16 [4 * 16]."""
    size = len(tiles)
    for side in range(4):
        for row in range(STRIDE):
            bits = 0
            for column in range(size if row < size else 0):
                bits |= (tiles[row, column, side] != 0) << column
            scratch[side * STRIDE + row] = bits
    return load_board(scratch, read_tile(spare), size)


@kernel
def _write_maze(
    games: np.ndarray, env_indices: Any, rows: Any, tiles: Any, spare: Any, barred: Any, treasures: Any, unfound: Any
) -> None:
    for index in range(len(env_indices)):
        game, out = games[env_indices[index]], rows[index]
        for side in range(4):
            spare[out, side] = game.spare >> side & 1
            for row in range(game.size):
                for column in range(game.size):
                    tiles[out, row, column, side] = game.openings[side * STRIDE + row] >> column & 1
        for treasure in range(game.treasure_count):
            treasures[out, treasure], unfound[out, treasure] = game.treasures[treasure], game.unfound[treasure]
        barred[out, 0] = game.barred


@kernel
def _write_seats(
    games: np.ndarray, env_indices: Any, seats: Any, rows: Any, pawns: Any, homes: Any, cards_left: Any, target: Any
) -> None:
    for index in range(len(env_indices)):
        game, out = games[env_indices[index]], rows[index]
        for order in range(game.players):
            seat = (seats[index] + order) % game.players
            pawns[out, order], homes[out, order] = game.pawns[seat], game.homes[seat]
            cards_left[out, order] = game.cards_left[seat]
        target[out, 0] = get_target(game, seats[index])


@helper
def _write_region(mask: np.ndarray, offset: int, region: Cells, size: int) -> None:
    """Zeros spill over the next few entries, so regions must be written in rising order."""
    for row in range(size):
        start, bits = offset + row * size, row_bits(region, row)
        if start + STRIDE <= len(mask):
            unpack_row(mask, start, bits)
        else:
            for column in range(size):
                mask[start + column] = bits >> column & 1


@kernel
def _write_masks(games: np.ndarray, env_indices: Any, seats: Any, rows: Any, masks: Any) -> None:
    regions = np.empty(MOST_SHIFTS * STRIDE, np.uint16)
    for index in range(len(env_indices)):
        game, mask = games[env_indices[index]], masks[rows[index]]
        store_regions(regions, get_board(game), only(game.pawns[seats[index]], game.size), game.barred)
        for shift in range(4 * insertions(game.size)):
            _write_region(mask, shift * game.size * game.size, load(regions, shift), game.size)


@kernel
def _write_phase_masks(games: np.ndarray, env_indices: Any, seats: Any, rows: Any, masks: Any, phase: Any) -> None:
    for index in range(len(env_indices)):
        game, mask = games[env_indices[index]], masks[rows[index]]
        phase[rows[index], 0] = game.walking
        for shift in range(len(mask)):
            mask[shift] = can_shift(game, shift) and not game.walking
        if game.walking:
            _write_region(mask, 0, reach(get_board(game), only(game.pawns[seats[index]], game.size)), game.size)
