"""Flappy Bird's picture for people. Sprites are drawn once, large, and shrunk for smooth edges."""

import functools
import math

import numpy as np

from sb3_lab_envs.drawing import make_vertical_gradient, pygame, render_outlined_text, to_array
from sb3_lab_envs.flappy import rules
from sb3_lab_envs.flappy.rules import GAP_HEIGHT, PIPE_WIDTH, SCREEN_HEIGHT, SCREEN_WIDTH, Game

ZOOM = 4
GROUND = int(rules.GROUND_Y)
INK, WHITE = (38, 44, 66), (255, 255, 255)
SKY_TOP, SKY_BOTTOM = (86, 164, 232), (214, 238, 247)
PIPE_DARK, PIPE_LIGHT, LIP_HEIGHT = (28, 108, 84), (126, 214, 150), 20
FEATHERS, WING, BELLY, BEAK = (238, 88, 72), (178, 48, 56), (255, 226, 196), (255, 196, 48)


def picture(game: Game, score: int) -> np.ndarray:
    screen, travelled = _make_sky().copy(), int(game["frame"]) * rules.PIPE_SPEED
    _scroll(screen, _make_clouds(), travelled // 12, top=30)
    _scroll(screen, _make_hills(), travelled // 4, top=GROUND - _make_hills().get_height())
    for x, gap_top in zip(game["pipe_x"].tolist(), game["gap_top"].tolist(), strict=True):
        screen.blit(_make_pipe(upper=True), (x, gap_top - GROUND))
        screen.blit(_make_pipe(upper=False), (x, gap_top + GAP_HEIGHT))
    _scroll(screen, _make_ground(), travelled, top=GROUND)
    _get_center(
        screen,
        _make_bird(int(game["velocity"])),
        rules.BIRD_X + rules.BIRD_WIDTH // 2,
        game["y"] + rules.BIRD_HEIGHT // 2,
    )
    _get_center(screen, render_outlined_text(str(score), 60, WHITE, INK), SCREEN_WIDTH // 2, 44)
    return to_array(screen)


def _get_center(screen: pygame.Surface, sprite: pygame.Surface, x: int, y: int) -> None:
    screen.blit(sprite, sprite.get_rect(center=(x, int(y))))


def _scroll(screen: pygame.Surface, strip: pygame.Surface, distance: int, top: int) -> None:
    left = -(distance % SCREEN_WIDTH)
    screen.blits([(strip, (left, top)), (strip, (left + SCREEN_WIDTH, top))])


def _make_canvas(width: int, height: int, clear: tuple[int, int, int]) -> pygame.Surface:
    """Transparent pixels get the colour of the sprite's edge, which shrinking blends them with."""
    canvas = pygame.Surface((width * ZOOM, height * ZOOM), pygame.SRCALPHA)
    canvas.fill((*clear, 0))
    return canvas


def _draw_oval(canvas: pygame.Surface, colour: tuple[int, int, int], *box: float) -> None:
    pygame.draw.ellipse(canvas, colour, [side * ZOOM for side in box])


def _draw_polygon(canvas: pygame.Surface, colour: tuple[int, int, int], *corners: tuple[float, float]) -> None:
    pygame.draw.polygon(canvas, colour, [(x * ZOOM, y * ZOOM) for x, y in corners])


def _downsample(canvas: pygame.Surface) -> pygame.Surface:
    return pygame.transform.smoothscale_by(canvas, 1 / ZOOM)


@functools.cache
def _make_sky() -> pygame.Surface:
    sky = pygame.Surface((SCREEN_WIDTH, SCREEN_HEIGHT))
    sky.blit(make_vertical_gradient((SCREEN_WIDTH, GROUND), SKY_TOP, SKY_BOTTOM))
    return sky


@functools.cache
def _make_clouds() -> pygame.Surface:
    canvas = _make_canvas(SCREEN_WIDTH, 200, WHITE)
    for x, y, size in ((12, 52, 1.0), (178, 14, 0.8), (130, 140, 1.2)):
        for dx, dy, width, height in ((0, 14, 78, 20), (12, 4, 30, 26), (30, -3, 34, 32)):
            _draw_oval(canvas, WHITE, x + dx * size, y + dy * size, width * size, height * size)
    clouds = _downsample(canvas)
    clouds.set_alpha(200)
    return clouds


@functools.cache
def _make_hills() -> pygame.Surface:
    canvas, turn = _make_canvas(SCREEN_WIDTH, 100, SKY_BOTTOM), 2 * math.pi / SCREEN_WIDTH
    for colour, level, phase in (((170, 208, 214), 34, 0.0), ((142, 198, 172), 66, 2.4)):
        ridge = [(x, level + 16 * math.sin(2 * turn * x + phase) + 8 * math.sin(3 * turn * x)) for x in range(289)]
        _draw_polygon(canvas, colour, *ridge, (SCREEN_WIDTH, 100), (0, 100))
    return _downsample(canvas)


@functools.cache
def _make_ground() -> pygame.Surface:
    canvas = _make_canvas(SCREEN_WIDTH, SCREEN_HEIGHT - GROUND, INK)
    canvas.blit(make_vertical_gradient(canvas.get_size(), (196, 150, 104), (150, 106, 74)))
    for index, x in enumerate(range(0, SCREEN_WIDTH, 24)):
        _draw_oval(canvas, (214, 176, 130), x + 6, 34 + index * 37 % 60, 9, 5)
        _draw_oval(canvas, (92, 168, 78), x, 2, 24, 18)
    canvas.fill((92, 168, 78), (0, 0, canvas.get_width(), 11 * ZOOM))
    canvas.fill((52, 116, 60), (0, 0, canvas.get_width(), 2 * ZOOM))
    return _downsample(canvas)


@functools.cache
def _make_pipe(upper: bool) -> pygame.Surface:
    """The lip is the pipe's true width, and the shaft is within a pixel of it, so the picture is fair."""
    pipe = pygame.Surface((PIPE_WIDTH, GROUND), pygame.SRCALPHA)
    for box in (pygame.Rect(1, 0, PIPE_WIDTH - 2, GROUND + 2), pygame.Rect(0, 0, PIPE_WIDTH, LIP_HEIGHT)):
        for x in range(box.left, box.right):
            shine = math.exp(-(((x - 16) / 20) ** 2))
            pipe.fill(pygame.Color(PIPE_DARK).lerp(PIPE_LIGHT, shine), (x, 0, 1, box.height))
        pygame.draw.rect(pipe, INK, box, width=2)
    return pygame.transform.flip(pipe, False, upper)


@functools.cache
def _make_bird(velocity: int) -> pygame.Surface:
    canvas = _make_canvas(38, 28, INK)
    _draw_polygon(canvas, INK, (0, 7), (10, 10), (10, 19), (1, 18))
    _draw_polygon(canvas, WING, (1.6, 9), (10, 11.5), (10, 17.5), (2.4, 16.6))
    _draw_oval(canvas, INK, 4, 2, 28, 24)
    _draw_oval(canvas, FEATHERS, 5.3, 3.3, 25.4, 21.4)
    _draw_oval(canvas, BELLY, 13, 15.5, 14.5, 8.2)
    _draw_face(canvas)
    beat = min(max(-velocity, -3), 5)  # The wing is down just after a flap, and up in a fall.
    _draw_polygon(canvas, WING, (18, 12), (17, 16), (12, 16.5 + beat / 2), (6.5, 13 + beat * 1.3), (11, 10.5))
    return _downsample(pygame.transform.rotate(canvas, min(25, 10 - 5 * velocity)))


def _draw_face(canvas: pygame.Surface) -> None:
    _draw_polygon(canvas, INK, (28, 10.5), (38, 14.5), (28, 18.5))
    _draw_polygon(canvas, BEAK, (29, 12.2), (35, 14.5), (29, 16.8))
    _draw_oval(canvas, WHITE, 20, 6, 8, 8)
    _draw_oval(canvas, INK, 23.4, 8, 3.8, 4.2)
