"""Tiles, pawns and arrows, drawn large in code and shrunk for smooth edges. Sprites are square and cached."""

import functools
import random

from sb3_lab_envs.drawing import Colour, pygame
from sb3_lab_envs.labyrinth.board import E, N, S, W

SEAT_COLOURS: tuple[Colour, ...] = ((220, 56, 50), (48, 116, 224), (44, 162, 80), (244, 200, 40))
INK: Colour = (40, 28, 24)
GOLD: Colour = (255, 204, 64)
_FLOOR, _PAVING = (240, 226, 190), (228, 211, 170)
_BRICKS = {False: (168, 106, 72), True: (112, 104, 116)}  # fixed tiles are of grey stone
SIDE = 240  # of the square that sprites are drawn on
_WALL = 60


def make_canvas() -> pygame.Surface:
    return pygame.Surface((SIDE, SIDE), pygame.SRCALPHA)


def downsample(surface: pygame.Surface, pixels: int) -> pygame.Surface:
    return pygame.transform.smoothscale(surface, (pixels, pixels))


def shade(colour: Colour, factor: float) -> Colour:
    red, green, blue = (min(255, round(part * factor)) for part in colour)
    return red, green, blue


@functools.lru_cache(maxsize=256)
def make_tile_sprite(tile: int, fixed: bool, pixels: int) -> pygame.Surface:
    surface, corridors = _brickwork(_BRICKS[fixed], seed=tile), _corridors(tile)
    for corridor in corridors:
        pygame.draw.rect(surface, shade(_BRICKS[fixed], 0.42), corridor.inflate(14, 14))
    floor = _paving()
    for corridor in corridors:
        surface.blit(floor, corridor, corridor)
    pygame.draw.rect(surface, shade(_BRICKS[fixed], 0.5), surface.get_rect(), 3)
    outline = make_canvas()
    pygame.draw.rect(outline, "white", outline.get_rect(), border_radius=16)
    surface.blit(outline, special_flags=pygame.BLEND_RGBA_MIN)
    return downsample(surface, pixels)


def _corridors(tile: int) -> list[pygame.Rect]:
    middle = pygame.Rect(0, 0, SIDE, SIDE).inflate(-2 * _WALL, -2 * _WALL)
    steps = {N: (0, -_WALL), E: (_WALL, 0), S: (0, _WALL), W: (-_WALL, 0)}
    return [middle, *(middle.move(step) for side, step in steps.items() if tile & side)]


def _brickwork(colour: Colour, seed: int) -> pygame.Surface:
    surface, chance = make_canvas(), random.Random(seed)
    surface.fill(shade(colour, 0.68))
    for course, top in enumerate(range(0, SIDE, 30)):
        for left in range(-30 * (course % 2), SIDE, 60):
            pygame.draw.rect(surface, shade(colour, chance.uniform(0.9, 1.12)), (left + 2, top + 2, 56, 26), 0, 5)
    return surface


def _paving() -> pygame.Surface:
    surface = make_canvas()
    surface.fill(_PAVING)
    for top in range(0, SIDE, 60):
        for left in range(0, SIDE, 60):
            pygame.draw.rect(surface, _FLOOR, (left + 2, top + 2, 56, 56), border_radius=10)
    return surface


@functools.lru_cache(maxsize=64)
def make_pawn_sprite(seat: int, pixels: int) -> pygame.Surface:
    surface, colour = make_canvas(), SEAT_COLOURS[seat]
    for paint, grow in (("white", 20), (INK, 10), (colour, 0)):
        pygame.draw.ellipse(surface, paint, pygame.Rect(56, 168, 128, 48).inflate(2 * grow, 2 * grow))
        pygame.draw.polygon(surface, paint, [(104 - grow, 90), (136 + grow, 90), (172 + grow, 190), (68 - grow, 190)])
        pygame.draw.circle(surface, paint, (120, 66), 42 + grow)
    pygame.draw.line(surface, shade(colour, 0.65), (98, 110), (142, 110), 8)
    pygame.draw.circle(surface, (255, 245, 235), (105, 52), 11)
    return downsample(surface, pixels)


@functools.lru_cache(maxsize=64)
def make_home_sprite(seat: int, pixels: int) -> pygame.Surface:
    surface = make_canvas()
    pygame.draw.circle(surface, shade(SEAT_COLOURS[seat], 0.6), (120, 120), 116)
    pygame.draw.circle(surface, SEAT_COLOURS[seat], (120, 120), 104)
    house = [(120, 48), (192, 120), (168, 120), (168, 180), (136, 180), (136, 136), (104, 136), (104, 180), (72, 180)]
    pygame.draw.polygon(surface, (255, 250, 238), [*house, (72, 120), (48, 120)])
    return downsample(surface, pixels)


@functools.lru_cache(maxsize=64)
def make_ring_sprite(colour: Colour, pixels: int) -> pygame.Surface:
    surface = make_canvas()
    pygame.draw.circle(surface, (255, 255, 255, 150), (120, 120), 118)
    pygame.draw.circle(surface, "white", (120, 120), 118, 30)
    pygame.draw.circle(surface, colour, (120, 120), 111, 18)
    return downsample(surface, pixels)


@functools.lru_cache(maxsize=64)
def make_arrow_sprite(side: int, barred: bool, pixels: int, colour: Colour = GOLD) -> pygame.Surface:
    """It points into the board from `side`; a barred one is grey and crossed out."""
    surface = make_canvas()
    pygame.draw.polygon(surface, (92, 104, 132) if barred else colour, [(20, 45), (220, 45), (120, 205)])
    for left, right in ((50, 190), (190, 50)) if barred else ():
        pygame.draw.line(surface, (240, 76, 64), (left, 40), (right, 180), 36)
    return downsample(pygame.transform.rotate(surface, -90 * side), pixels)
