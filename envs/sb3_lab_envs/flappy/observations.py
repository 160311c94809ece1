"""What an agent sees of Flappy Bird, six numbers or four grey frames, and the kernels that play and then look."""

import numpy as np

from sb3_lab_envs.flappy import rules
from sb3_lab_envs.flappy.rules import AFTER_NEXT, BIRD_HEIGHT, BIRD_WIDTH, BIRD_X, GAP_HEIGHT, NEXT, Game
from sb3_lab_envs.jit import njit
from sb3_lab_envs.simulator import RUNNING

STATE_LOW = np.array([-0.6, -6.0, -0.9, -1.5, -1.0, -1.5], np.float32)
STATE_HIGH = np.array([4.4, 7.1, 1.0, 1.5, 1.0, 1.0], np.float32)

FRAMES, SIDE = 4, 80
PIPE_SHADE, BIRD_SHADE = 128.0, 255.0
X_SCALE, Y_SCALE = SIDE / rules.SCREEN_WIDTH, SIDE / rules.GROUND_Y


@njit()
def write_first_frames(games: np.ndarray, env_indices: np.ndarray, observations: np.ndarray) -> None:
    """``observations`` is ``[n_envs, 6]`` or ``[n_envs, 4, 80, 80]``; numba compiles only the branch that fits."""
    for env_index in env_indices:
        if observations.ndim == 2:
            _write_features(games[env_index], observations, env_index)
        else:
            for frame in range(FRAMES):
                _rasterize(games[env_index], observations[env_index, frame])


@njit()
def step_and_observe(
    games: np.ndarray,
    actions: np.ndarray,
    streams: np.ndarray,
    scores: np.ndarray,
    endings: np.ndarray,
    rewards: np.ndarray,
    observations: np.ndarray,
) -> None:
    for env_index in range(len(games)):
        rewards[env_index] = 0.0
        if endings[env_index] != RUNNING:
            continue
        rewards[env_index] = rules.play_frame(
            games[env_index], actions[env_index] == 1, env_index, streams, scores, endings
        )
        if observations.ndim == 2:
            _write_features(games[env_index], observations, env_index)
        else:
            _drop_oldest_frame(observations[env_index].reshape(-1))
            _rasterize(games[env_index], observations[env_index, FRAMES - 1])


@njit(inline="always")
def _write_features(game: Game, states: np.ndarray, env_index: int) -> None:
    centre_y = game.y + BIRD_HEIGHT / 2
    states[env_index, 0] = (game.pipe_x[NEXT] - BIRD_X) * 0.01
    states[env_index, 1] = (game.gap_top[NEXT] + GAP_HEIGHT / 2 - centre_y) * 0.02
    states[env_index, 2] = game.velocity * 0.1
    states[env_index, 3] = (game.gap_top[AFTER_NEXT] - game.gap_top[NEXT]) * 0.01
    states[env_index, 4] = (game.pipe_x[AFTER_NEXT] - game.pipe_x[NEXT] - 148) * 0.25
    states[env_index, 5] = (centre_y - 200) * 0.005


@njit()
def _drop_oldest_frame(pixels: np.ndarray) -> None:
    # A slice assignment would see the overlap and go through a temporary copy.
    for pixel in range((FRAMES - 1) * SIDE * SIDE):
        pixels[pixel] = pixels[pixel + SIDE * SIDE]


@njit()
def _rasterize(game: Game, frame: np.ndarray) -> None:
    frame.reshape(-1)[:] = 0
    for pipe in range(3):
        left, gap_top = float(game.pipe_x[pipe]), float(game.gap_top[pipe])
        _paint(frame, left, left + rules.PIPE_WIDTH, 0.0, gap_top, PIPE_SHADE)
        _paint(frame, left, left + rules.PIPE_WIDTH, gap_top + GAP_HEIGHT, rules.GROUND_Y, PIPE_SHADE)
    left, top = float(BIRD_X), float(game.y)
    _paint(frame, left, left + BIRD_WIDTH, top, top + BIRD_HEIGHT, BIRD_SHADE)


@njit()
def _paint(frame: np.ndarray, left: float, right: float, top: float, bottom: float, shade: float) -> None:
    """Add a box. A pixel takes the shade in proportion to its covered area, so one-pixel moves on the screen show."""
    left, right = max(left * X_SCALE, 0.0), min(right * X_SCALE, SIDE)
    top, bottom = max(top * Y_SCALE, 0.0), min(bottom * Y_SCALE, SIDE)
    if left >= right or top >= bottom:
        return
    first, last = int(left), int(np.ceil(right)) - 1
    for row in range(int(top), int(np.ceil(bottom))):
        tone = shade * (min(bottom, row + 1.0) - max(top, row))
        _brighten(frame, row, first, int(tone * (min(right, first + 1.0) - left) + 0.5))
        for column in range(first + 1, last):
            _brighten(frame, row, column, int(tone + 0.5))
        if last > first:
            _brighten(frame, row, last, int(tone * (right - last) + 0.5))


@njit()
def _brighten(frame: np.ndarray, row: int, column: int, tone: int) -> None:
    index = np.uint64(row), np.uint64(column)  # Unsigned indices need no check for counting from the end.
    frame[index] = min(frame[index] + tone, 255)
