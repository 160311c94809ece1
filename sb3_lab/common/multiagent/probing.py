"""Tests by random play whether a game is two-player, zero-sum, deterministic and fully observable."""

import math

import numpy as np
from gymnasium import spaces

from sb3_lab.common.multiagent.game import Game

PROBE_GAME_COUNT, MAX_PROBE_MOVES = 30, 3_000


def is_open_duel(game: Game) -> bool:
    """Two seats, rewards that cancel, no chance, and no move that the other seat does not see.

    Chance may deal hidden cards, so any counts against a game. The probe's own moves are the same every time.
    """
    rng, moves = np.random.default_rng(0), 0
    for seed in range(PROBE_GAME_COUNT):
        if len(game.names) != 2 or not _is_deterministic_zero_sum(game, seed, rng):
            return False
        if (moves := moves + len(game.moves)) > MAX_PROBE_MOVES:
            break
    return has_observable_moves(game)


def has_observable_moves(game: Game) -> bool:
    """Whether different moves give the next seat different observations, in every sampled position."""
    rng = np.random.default_rng(0)
    for seed in range(PROBE_GAME_COUNT):
        game.start(seed)
        while game.turn and len(game.moves) < seed:
            game.play(game.random_action(rng))
        if not _is_move_observable(game, seed, game.moves[: rng.integers(len(game.moves) + 1)], rng):
            return False
    return True


def _is_deterministic_zero_sum(game: Game, seed: int, rng: np.random.Generator) -> bool:
    game.start(seed)
    positions = []
    while game.turn:
        positions.append(_encode_position(game))
        game.play(game.random_action(rng))
    moves, returns = game.moves, game.returns
    return (
        math.isclose(returns[0], -returns[1], abs_tol=1e-9)
        and _is_replay_identical(game, seed + PROBE_GAME_COUNT, moves, positions)
        and game.returns == returns
    )


def _is_replay_identical(game: Game, seed: int, moves: list[int], positions: list[tuple[int, bytes]]) -> bool:
    game.start(seed)
    for action, position in zip(moves, positions, strict=True):
        if not (game.turn and _encode_position(game) == position and action in game.legal_actions()):
            return False
        game.play(action)
    return game.turn is None


def _is_move_observable(game: Game, seed: int, opening: list[int], rng: np.random.Generator) -> bool:
    game.replay(seed, opening)
    next_positions = []
    for action in rng.permutation(game.legal_actions())[:4] if game.turn else ():
        game.replay(seed, [*opening, action])
        next_positions += [_encode_position(game)] if game.turn else []
    return len(next_positions) < 2 or len(set(next_positions)) > 1


def _encode_position(game: Game) -> tuple[int, bytes]:
    assert game.turn
    return game.turn.seat, np.asarray(spaces.flatten(game.observation_space, game.turn.observation)).tobytes()
