"""A name and a picture for every treasure: twelve shapes in eight colours. Outlines are on a 24 x 24 grid."""

import functools
import math

from sb3_lab_envs.drawing import Colour, pygame
from sb3_lab_envs.labyrinth.sprites import INK, SIDE, downsample, make_canvas, shade

Outline = list[tuple[float, float]]


def _make_arc(x: float, y: float, radius: float, start: int = 0, stop: int = 360) -> Outline:
    angles = (math.radians(start + (stop - start) * step / 24) for step in range(25))
    return [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]


def _mirror_points(*half: tuple[float, float]) -> Outline:
    return [*half, *((24 - x, y) for x, y in reversed(half))]


def _make_box(left: float, top: float, right: float, bottom: float) -> Outline:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _make_star() -> Outline:
    radii, turn = (11, 4.8) * 5, math.pi / 5
    return [
        (12 + radius * math.sin(turn * tip), 13 - radius * math.cos(turn * tip)) for tip, radius in enumerate(radii)
    ]


# Each shape is painted part by part; every second part is lighter.
_SHAPES: dict[str, list[Outline]] = {
    "gem": [_mirror_points((7, 4), (2, 10), (12, 22)), _mirror_points((10, 4), (7.5, 10), (12, 22))],
    "key": [[(9, 10), (23, 10), (23, 18), (20, 18), (20, 14), (18, 14), (18, 17), (15, 17), (15, 14), (9, 14)],
            _make_arc(7, 12, 6), _make_arc(6.5, 12, 2)],
    "crown": [_mirror_points((12, 3), (8, 12), (2, 6), (4, 19)), _make_box(4, 17, 20, 21)],
    "star": [_make_star()],
    "ring": [_make_arc(12, 15, 8), _make_arc(12, 15, 4.4), _mirror_points((9, 1.5), (7, 4.5), (12, 10))],
    "heart": [[*_make_arc(7.2, 9, 5.4, 140, 330), *_make_arc(16.8, 9, 5.4, 210, 400), (12, 22)]],
    "moon": [[*_make_arc(13, 12, 10, 60, 300), *_make_arc(19, 12, 8.7, 263, 97)]],
    "chest": [_make_box(2.5, 11, 21.5, 21), _mirror_points((6, 4), (3.5, 6), (2.5, 11)), _make_box(10, 9, 14, 15)],
    "sword": [_make_box(10.3, 17, 13.7, 23), _mirror_points((12, 1), (9, 5), (9, 16)), _make_box(5, 15, 19, 18.5)],
    "potion": [[(9.5, 4), (14.5, 4), *_make_arc(12, 15, 7.5, -70, 250)], _make_box(8, 1.5, 16, 5)],
    "shield": [_mirror_points((12, 2), (3, 5), (4, 15), (12, 23)), [(12, 2), (21, 5), (20, 15), (12, 23)]],
    "bell": [_make_arc(12, 20, 2.8), [*_make_arc(12, 9, 6.5, 180, 360), (19, 15), (22, 19), (2, 19), (5, 15)]],
}  # fmt: skip
_COLOURS: dict[str, Colour] = {
    "golden": (240, 176, 24),
    "purple": (150, 78, 210),
    "teal": (20, 170, 170),
    "pink": (236, 96, 160),
    "orange": (240, 116, 36),
    "silver": (160, 170, 186),
    "lime": (130, 190, 40),
    "black": (84, 80, 96),
}


def _get_appearance(treasure: int) -> tuple[str, str]:
    series, shape = divmod(treasure, len(_SHAPES))
    return list(_COLOURS)[(shape + 3 * series) % len(_COLOURS)], list(_SHAPES)[shape]


def get_treasure_name(treasure: int) -> str:
    return " ".join(_get_appearance(treasure))


@functools.lru_cache(maxsize=512)
def make_treasure_sprite(treasure: int, pixels: int) -> pygame.Surface:
    colour, shape = _get_appearance(treasure)
    surface = make_canvas()
    for part, outline in enumerate(_SHAPES[shape]):
        points = [(x * SIDE / 24, y * SIDE / 24) for x, y in outline]
        pygame.draw.polygon(surface, shade(_COLOURS[colour], 1.3 if part % 2 else 1.0), points)
        pygame.draw.lines(surface, INK, True, points, 11)
        for point in points:
            pygame.draw.circle(surface, INK, point, 5)
    return downsample(surface, pixels)
