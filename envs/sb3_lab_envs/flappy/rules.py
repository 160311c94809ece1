"""The rules of Flappy Bird. Units are pixels and frames, y grows downwards, positions are top-left corners.

    PASSED      NEXT      AFTER_NEXT
     |  |       |  |        |  |
     |__|       |  |        |__|  <- gap_top
           o>   |__|
      __                     __
     |  |        __         |  |
_____|__|_______|__|________|__|_____ GROUND_Y
"""

from typing import Any

import numpy as np

from sb3_lab_envs.jit import njit
from sb3_lab_envs.simulator import RUNNING, TERMINATED, TRUNCATED
from sb3_lab_envs.streams import random_unit

SCREEN_WIDTH, SCREEN_HEIGHT, GROUND_Y = 288, 512, 404.48
BIRD_X, BIRD_WIDTH, BIRD_HEIGHT, START_Y = 57, 34, 24, 244
FLAP_VELOCITY, FASTEST_FALL, FLAP_CEILING = -9, 10, -48
LANDED_Y = 380
PIPE_WIDTH, PIPE_SPEED, GAP_HEIGHT = 52, 4, 100
FIRST_PIPE_X, SECOND_PIPE_X, NEW_PIPE_X = 488, 632, 298
PASSED, NEXT, AFTER_NEXT = 0, 1, 2
CRASH_REWARD, POINT_REWARD, FLIGHT_REWARD = -1.0, 1.0, 0.1
GAP_TOPS = {"hard": range(80, 222), "easy": range(100, 171, 10)}

GAME = np.dtype(
    [
        ("frame", np.int64),
        ("y", np.int32),
        ("velocity", np.int32),
        ("pipe_x", np.int32, 3),
        ("gap_top", np.int32, 3),
        ("first_gap_top", np.int32),
        ("gap_top_step", np.int32),
        ("gap_top_choices", np.int32),
        ("steep", np.int32),  # 1 where the highest and lowest gaps come more often
        ("score_limit", np.int64),
    ]
)
Game = Any  # One record of GAME.


@njit()
def start(games: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, scores: np.ndarray) -> None:
    for env_index in env_indices:
        game = games[env_index]
        game.frame, game.y, game.velocity = 0, START_Y, FLAP_VELOCITY
        game.pipe_x[NEXT], game.gap_top[NEXT] = -SCREEN_WIDTH, 0
        game.pipe_x[AFTER_NEXT], game.gap_top[AFTER_NEXT] = FIRST_PIPE_X, _draw_gap_top(game, streams, env_index)
        _add_pipe(game, SECOND_PIPE_X, _draw_gap_top(game, streams, env_index))
        scores[env_index] = 0


@njit(inline="always")
def play_frame(
    game: Game, flap: bool, env_index: int, streams: np.ndarray, scores: np.ndarray, endings: np.ndarray
) -> float:
    """Advance one running game, and return its reward."""
    _fly(game, flap)
    _scroll(game)
    if game.pipe_x[NEXT] + PIPE_WIDTH < BIRD_X:
        _add_pipe(game, NEW_PIPE_X, _draw_gap_top(game, streams, env_index))
    if _has_crashed(game):
        endings[env_index] = TERMINATED
        return CRASH_REWARD
    if not _is_passing_center(game):
        return FLIGHT_REWARD
    scores[env_index] += 1
    endings[env_index] = TRUNCATED if scores[env_index] >= game.score_limit else RUNNING
    return POINT_REWARD


@njit(inline="always")
def _fly(game: Game, flap: bool) -> None:
    game.velocity = FLAP_VELOCITY if flap and game.y > FLAP_CEILING else min(game.velocity + 1, FASTEST_FALL)
    game.y = min(game.y + game.velocity, LANDED_Y)


@njit(inline="always")
def _scroll(game: Game) -> None:
    game.frame += 1
    for pipe in range(3):
        game.pipe_x[pipe] -= PIPE_SPEED


@njit(inline="always")
def _add_pipe(game: Game, x: int, gap_top: int) -> None:
    for pipe in (PASSED, NEXT):
        game.pipe_x[pipe], game.gap_top[pipe] = game.pipe_x[pipe + 1], game.gap_top[pipe + 1]
    game.pipe_x[AFTER_NEXT], game.gap_top[AFTER_NEXT] = x, gap_top


@njit(inline="always")
def _draw_gap_top(game: Game, streams: np.ndarray, env_index: int) -> int:
    share = random_unit(streams, env_index)
    share = share * share * (3 - 2 * share) if game.steep else share
    return game.first_gap_top + game.gap_top_step * min(int(share * game.gap_top_choices), game.gap_top_choices - 1)


@njit(inline="always")
def _has_crashed(game: Game) -> bool:
    level_with_pipe = BIRD_X - PIPE_WIDTH < game.pipe_x[NEXT] < BIRD_X + BIRD_WIDTH
    inside_gap = game.gap_top[NEXT] <= game.y <= game.gap_top[NEXT] + GAP_HEIGHT - BIRD_HEIGHT
    return game.y >= LANDED_Y or (level_with_pipe and not inside_gap)


@njit(inline="always")
def _is_passing_center(game: Game) -> bool:
    return 0 < (BIRD_X + BIRD_WIDTH // 2) - (game.pipe_x[NEXT] + PIPE_WIDTH // 2) <= PIPE_SPEED
