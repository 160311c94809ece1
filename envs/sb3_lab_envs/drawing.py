"""Off-screen drawing that the games' pictures share. None of it needs a display."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np

# Without this pygame greets on standard output, which spoils `--json`.
os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import pygame as pygame

Colour = tuple[int, int, int]
LARGEST_GRID = (1440, 960)


def to_array(surface: pygame.Surface) -> np.ndarray:
    """A surface as uint8 ``[height, width, 3]``."""
    pixels = bytearray(pygame.image.tobytes(surface, "RGB"))
    return np.frombuffer(pixels, np.uint8).reshape(surface.get_height(), surface.get_width(), 3)


def to_surface(picture: np.ndarray) -> pygame.Surface:
    return pygame.image.frombytes(picture.tobytes(), (picture.shape[1], picture.shape[0]), "RGB")


@functools.lru_cache(maxsize=512)
def render_text(text: str, size: int, colour: Colour) -> pygame.Surface:
    """Text in pygame's own font. Surfaces are cached, not fonts, which die at any ``pygame.quit()``."""
    pygame.font.init()
    return pygame.font.Font(None, size).render(text, True, colour)


@functools.lru_cache(maxsize=64)
def render_outlined_text(text: str, size: int, colour: Colour, edge: Colour) -> pygame.Surface:
    """Lettering that can be read on any background."""
    shadow = render_text(text, size, edge)
    surface = pygame.Surface(shadow.get_rect().inflate(4, 4).size, pygame.SRCALPHA)
    surface.blits([(shadow, (x, y)) for x in (0, 2, 4) for y in (0, 2, 4)])
    surface.blit(render_text(text, size, colour), (2, 2))
    return surface


def make_vertical_gradient(size: tuple[int, int], top: Colour, bottom: Colour) -> pygame.Surface:
    column = np.linspace(top, bottom, size[1]).round().astype(np.uint8)
    surface = pygame.Surface(size)
    surface.blit(to_surface(np.repeat(column[:, None], size[0], axis=1)))
    return surface


def grid(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Equal pictures in rows, shrunk if need be to fit ``LARGEST_GRID``."""
    if len(pictures) == 1:
        return pictures[0]
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    height, width, _ = pictures[0].shape
    scale = min(1.0, LARGEST_GRID[0] / (columns * width), LARGEST_GRID[1] / (rows * height))
    width, height = (2 * int(side * scale / 2) for side in (width, height))  # Video codecs need even sides.
    sheet = pygame.Surface((columns * width, rows * height))
    for index, picture in enumerate(pictures):
        cell = pygame.transform.smoothscale(to_surface(picture), (width - 2, height - 2))
        sheet.blit(cell, (index % columns * width + 1, index // columns * height + 1))
    return to_array(sheet)
