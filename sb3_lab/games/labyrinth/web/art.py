"""The game's own sprites as one style sheet, with a class for each."""

import base64
import functools
import io
from collections.abc import Iterator

from sb3_lab_envs.drawing import pygame
from sb3_lab_envs.labyrinth.board import CROSS
from sb3_lab_envs.labyrinth.rules import MOST_TREASURES
from sb3_lab_envs.labyrinth.sprites import (
    SEAT_COLOURS,
    make_arrow_sprite,
    make_home_sprite,
    make_pawn_sprite,
    make_ring_sprite,
    make_tile_sprite,
)
from sb3_lab_envs.labyrinth.treasures import make_treasure_sprite

TILE_PIXELS, PIECE_PIXELS = 160, 120


@functools.cache
def build_style_sheet() -> str:
    colours = [f".seat-{seat}{{--seat:rgb{colour}}}" for seat, colour in enumerate(SEAT_COLOURS)]
    pictures = [f".{name}{{background-image:url({_encode_data_url(sprite)})}}" for name, sprite in _iter_sprites()]
    return "\n".join(colours + pictures)


def _iter_sprites() -> Iterator[tuple[str, pygame.Surface]]:
    for tile in (tile for tile in range(CROSS + 1) if tile.bit_count() > 1):
        yield f"tile-{tile}", make_tile_sprite(tile, False, TILE_PIXELS)
        yield f"fixed-{tile}", make_tile_sprite(tile, True, TILE_PIXELS)
    for treasure in range(MOST_TREASURES):
        yield f"treasure-{treasure}", make_treasure_sprite(treasure, PIECE_PIXELS)
    for seat, colour in enumerate(SEAT_COLOURS):
        yield f"pawn-{seat}", make_pawn_sprite(seat, TILE_PIXELS)
        yield f"home-{seat}", make_home_sprite(seat, PIECE_PIXELS)
        yield f"ring-{seat}", make_ring_sprite(colour, TILE_PIXELS)
    for side in range(4):
        yield f"arrow-{side}", make_arrow_sprite(side, False, PIECE_PIXELS)
        yield f"barred-{side}", make_arrow_sprite(side, True, PIECE_PIXELS)


def _encode_data_url(sprite: pygame.Surface) -> str:
    file = io.BytesIO()
    pygame.image.save(sprite, file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
