"""The game on top of the maze: the deal, a turn, finding a treasure, and winning."""

from typing import Any

import numpy as np

from sb3_lab_envs.labyrinth.board import (
    Board,
    carry_pawn,
    carry_treasure,
    get_opposite_insertion,
    insertions,
    load_board,
    preview,
    reach,
    rotate_tile,
    store_board,
)
from sb3_lab_envs.labyrinth.cells import STRIDE, first_cell, helper, kernel, only, some
from sb3_lab_envs.streams import random_below, shuffle

MOST_PLAYERS, MOST_TREASURES = 4, 87
NOBODY = -1

type Game = Any  # one record of GAME
GAME = np.dtype(
    [
        ("openings", np.uint16, 4 * STRIDE),  # the rows of cells open to N, E, S and W
        ("size", np.int64),
        ("players", np.int64),
        ("treasure_count", np.int64),
        ("spare", np.int64),
        ("barred", np.int64),
        ("mover", np.int64),
        ("winner", np.int64),
        ("walking", np.int64),  # 1 between the shift and the move
        ("pawns", np.int64, MOST_PLAYERS),
        ("homes", np.int64, MOST_PLAYERS),
        ("cards_left", np.int64, MOST_PLAYERS),
        ("finds", np.int64, MOST_PLAYERS),  # targets reached, home included
        ("treasures", np.int16, MOST_TREASURES),  # cells
        ("unfound", np.int16, MOST_TREASURES),
        ("deck", np.int16, MOST_TREASURES + 1),  # seat s holds cards s, s + players, ...; the last is on top
    ],
    align=True,
)


@helper
def get_board(game: Game) -> Board:
    return load_board(game.openings, game.spare, game.size)


@helper
def get_top_card(game: Game, seat: int) -> int:
    return game.deck[(game.cards_left[seat] - 1) * game.players + seat]


@helper
def get_target(game: Game, seat: int) -> int:
    return game.treasures[get_top_card(game, seat)] if game.cards_left[seat] else game.homes[seat]


@helper
def can_shift(game: Game, shift: int) -> bool:
    return shift < 4 * insertions(game.size) and shift % insertions(game.size) != game.barred


@helper
def can_play(game: Game, shift: int, destination: int) -> bool:
    board, push = preview(get_board(game), shift)
    region = reach(board, carry_pawn(only(game.pawns[game.mover], game.size), push))
    return can_shift(game, shift) and some(region & only(destination, game.size))


@helper
def can_walk(game: Game, destination: int) -> bool:
    return some(reach(get_board(game), only(game.pawns[game.mover], game.size)) & only(destination, game.size))


@helper
def insert(game: Game, shift: int) -> None:
    size = game.size
    board, push = preview(get_board(game), shift)
    store_board(game.openings, board)
    game.spare, game.barred, game.walking = board.spare, get_opposite_insertion(shift % insertions(size), size), 1
    for seat in range(game.players):
        game.pawns[seat] = first_cell(carry_pawn(only(game.pawns[seat], size), push), size)
    for treasure in range(game.treasure_count):
        game.treasures[treasure] = first_cell(carry_treasure(only(game.treasures[treasure], size), push), size)


@helper
def walk(game: Game, destination: int) -> None:
    seat = game.mover
    game.pawns[seat] = destination
    if destination != get_target(game, seat):
        return
    game.finds[seat] += 1
    if game.cards_left[seat]:
        game.unfound[get_top_card(game, seat)] = 0
        game.cards_left[seat] -= 1
    else:
        game.winner = seat


@helper
def end_turn(game: Game) -> None:
    game.mover, game.walking = (game.mover + 1) % game.players, 0


@kernel
def play_turns(games: np.ndarray, env_indices: np.ndarray, actions: np.ndarray, legal: np.ndarray) -> None:
    """Play a flat action in each of `env_indices`, and record it in `legal`. An illegal one loses the turn."""
    for index in range(len(env_indices)):
        game = games[env_indices[index]]
        shift, destination = divmod(actions[index], game.size * game.size)
        legal[index] = can_play(game, shift, destination)
        if legal[index]:
            insert(game, shift)
            walk(game, destination)
        end_turn(game)


@kernel
def play_phases(games: np.ndarray, env_indices: np.ndarray, actions: np.ndarray, legal: np.ndarray) -> None:
    """As `play_turns`, for half a turn: a shift, or after one a destination."""
    for index in range(len(env_indices)):
        game, action = games[env_indices[index]], actions[index]
        legal[index] = can_walk(game, action) if game.walking else can_shift(game, action)
        if legal[index] and not game.walking:
            insert(game, action)
            continue
        if legal[index]:
            walk(game, action)
        end_turn(game)


@helper
def lay_tile(game: Game, cell: int, tile: int) -> None:
    row, column = divmod(cell, game.size)
    if row == game.size:
        game.spare = tile
        return
    for side in range(4):
        game.openings[side * STRIDE + row] |= (tile >> side & 1) << column


@helper
def lay_maze(game: Game, layout: Any, indices: np.ndarray, streams: np.ndarray, env_index: int) -> None:
    """`places` is scratch, for the cell that each tile of the layout goes to."""
    for cell in range(len(indices)):
        indices[cell] = cell
    for last in range(len(layout.movable) - 1, 0, -1):
        a, b = layout.movable[last], layout.movable[random_below(streams, env_index, last + 1)]
        indices[a], indices[b] = indices[b], indices[a]
    for row in range(len(game.openings)):
        game.openings[row] = 0
    for cell in range(len(indices)):
        row, column = divmod(cell, game.size)
        fixed = row % 2 == 0 and column % 2 == 0
        lay_tile(
            game, indices[cell], rotate_tile(layout.tiles[cell], 0 if fixed else random_below(streams, env_index, 4))
        )
    for treasure in range(game.treasure_count):
        game.treasures[treasure] = indices[layout.treasures[treasure]]


@helper
def deal_cards(game: Game, streams: np.ndarray, env_index: int) -> None:
    for treasure in range(game.treasure_count):
        game.deck[treasure], game.unfound[treasure] = treasure, 1
    shuffle(streams, env_index, game.deck[: game.treasure_count])
    for seat in range(game.players):
        game.cards_left[seat], game.finds[seat] = game.treasure_count // max(game.players, 2), 0


@kernel
def start_games(
    games: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, layout: Any, homes: np.ndarray, indices: np.ndarray
) -> None:
    for env_index in env_indices:
        game = games[env_index]
        lay_maze(game, layout, indices, streams, env_index)
        deal_cards(game, streams, env_index)
        for seat in range(game.players):
            game.pawns[seat] = game.homes[seat] = homes[seat]
        game.barred, game.mover, game.winner, game.walking = -1, 0, NOBODY, 0


@helper
def score(game: Game, seat: int) -> float:
    """All that a seat has earned so far; a reward is the change in this."""
    rivals = 0
    for other in range(game.players):
        rivals += game.finds[other] * (other != seat)
    outcome = 0 if game.winner == NOBODY else 1 if game.winner == seat else -1
    return game.finds[seat] - rivals / max(game.players - 1, 1) + outcome


@kernel
def write_scores(games: np.ndarray, scores: np.ndarray) -> None:
    """Fill float64 [n_envs, players]."""
    for env_index in range(len(games)):
        for seat in range(games[env_index].players):
            scores[env_index, seat] = score(games[env_index], seat)
