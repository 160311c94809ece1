"""The picture of a game: the board between its arrows, and a panel with the spare, the card and the players."""

from dataclasses import dataclass

import numpy as np

from sb3_lab_envs.drawing import Colour, pygame, render_text, to_array
from sb3_lab_envs.labyrinth.board import BOTTOM, LEFT, RIGHT, TOP
from sb3_lab_envs.labyrinth.scene import SEAT_NAMES, Scene
from sb3_lab_envs.labyrinth.sprites import (
    GOLD,
    INK,
    SEAT_COLOURS,
    make_arrow_sprite,
    make_home_sprite,
    make_pawn_sprite,
    make_ring_sprite,
    make_tile_sprite,
)
from sb3_lab_envs.labyrinth.treasures import get_treasure_name, make_treasure_sprite

WIDTH, HEIGHT = 928, 672
TABLE: Colour = (20, 28, 52)
FRAME: Colour = (34, 56, 108)
PANEL: Colour = (32, 42, 74)
TEXT: Colour = (238, 234, 222)
FAINT: Colour = (160, 170, 198)
_MAZE_PIXELS, _ARROW_PIXELS = 560, 34
INWARDS = {TOP: (0, 1), RIGHT: (-1, 0), BOTTOM: (0, -1), LEFT: (1, 0)}  # (x, y) of a push from each side


@dataclass(frozen=True)
class Geometry:
    """Where things are, in pixels."""

    size: int

    @property
    def pitch(self) -> int:
        return _MAZE_PIXELS // self.size

    @property
    def maze_rect(self) -> pygame.Rect:
        return pygame.Rect(0, 0, self.pitch * self.size, self.pitch * self.size).move_to(center=(336, 336))

    @property
    def spare_rect(self) -> pygame.Rect:
        return pygame.Rect(738, 52, 112, 112)

    @property
    def card_rect(self) -> pygame.Rect:
        return pygame.Rect(724, 226, 140, 176)

    def seat_rect(self, seat: int) -> pygame.Rect:
        return pygame.Rect(672, 428 + 58 * seat, 244, 52)

    def cell_rect(self, cell: int) -> pygame.Rect:
        """The spare's cell gives its place in the panel."""
        if cell == self.size**2:
            return self.spare_rect
        row, column = divmod(cell, self.size)
        return pygame.Rect(self.maze_rect.topleft, (self.pitch, self.pitch)).move(column * self.pitch, row * self.pitch)

    def line_cells(self, insertion: int) -> list[int]:
        """The cells that an insertion moves, from where the spare goes in."""
        side, line = insertion // (self.size // 2), 2 * (insertion % (self.size // 2)) + 1
        cells = [line * self.size + step if side & 1 else step * self.size + line for step in range(self.size)]
        return cells if side in (TOP, LEFT) else cells[::-1]

    def arrow_rect(self, insertion: int) -> pygame.Rect:
        (x, y), gap = INWARDS[insertion // (self.size // 2)], (self.pitch + _ARROW_PIXELS) // 2 + 4
        gate = self.cell_rect(self.line_cells(insertion)[0])
        return pygame.Rect(0, 0, _ARROW_PIXELS, _ARROW_PIXELS).move_to(center=gate.move(-x * gap, -y * gap).center)


def picture(scene: Scene) -> np.ndarray:
    surface = pygame.Surface((WIDTH, HEIGHT))
    draw_scene(surface, scene)
    return to_array(surface)


def draw_scene(surface: pygame.Surface, scene: Scene) -> None:
    geometry = Geometry(scene.size)
    draw_backdrop(surface, scene)
    for cell in range(scene.size**2 + 1):
        draw_cell(surface, scene, cell, geometry.cell_rect(cell))
    for seat, cell in enumerate(scene.pawns):
        draw_pawn(surface, scene, seat, geometry.cell_rect(cell))
    draw_panel(surface, scene)


def draw_backdrop(surface: pygame.Surface, scene: Scene) -> None:
    """The table, the empty board and its arrows."""
    geometry = Geometry(scene.size)
    surface.fill(TABLE)
    pygame.draw.rect(surface, FRAME, (12, 12, 648, 648), border_radius=22)
    pygame.draw.rect(surface, INK, geometry.maze_rect.inflate(6, 6), border_radius=8)
    for insertion in range(4 * (scene.size // 2)):
        arrow = make_arrow_sprite(insertion // (scene.size // 2), insertion == scene.barred, _ARROW_PIXELS)
        surface.blit(arrow, geometry.arrow_rect(insertion))


def draw_cell(surface: pygame.Surface, scene: Scene, cell: int, rect: pygame.Rect) -> None:
    """A tile and what is printed on it, in any square `rect`."""
    row, column = divmod(cell, scene.size)
    surface.blit(make_tile_sprite(scene.tiles[cell], row % 2 == column % 2 == 0, rect.width), rect)
    if cell == scene.target and scene.viewer is not None:
        centred(surface, make_ring_sprite(SEAT_COLOURS[scene.viewer], rect.width * 7 // 8), rect.center)
    if cell in scene.homes:
        centred(surface, make_home_sprite(scene.homes.index(cell), rect.width * 9 // 16), rect.center)
    if cell in scene.treasures:
        centred(surface, make_treasure_sprite(scene.treasures[cell], rect.width // 2), rect.center)


def draw_pawn(surface: pygame.Surface, scene: Scene, seat: int, rect: pygame.Rect) -> None:
    """On the tile drawn in `rect`; pawns that share a cell stand side by side."""
    sharing = [other for other, cell in enumerate(scene.pawns) if cell == scene.pawns[seat]]
    aside = round((sharing.index(seat) - (len(sharing) - 1) / 2) * rect.width * 0.6 / len(sharing))
    centred(
        surface, make_pawn_sprite(seat, rect.width * 11 // 16), (rect.centerx + aside, rect.centery - rect.width // 16)
    )


def draw_panel(surface: pygame.Surface, scene: Scene, names: tuple[str, ...] = SEAT_NAMES) -> None:
    """All of the panel but the spare tile, which `draw_cell` draws."""
    geometry = Geometry(scene.size)
    centred(surface, render_text("Spare tile", 26, FAINT), geometry.spare_rect.move(0, -20).midtop)
    if scene.viewer is not None:
        heading = f"{SEAT_NAMES[scene.viewer]} is looking for"
        centred(surface, render_text(heading, 26, FAINT), geometry.card_rect.move(0, -20).midtop)
        _draw_card(surface, scene.card, scene.viewer, geometry.card_rect)
    for seat in range(len(scene.pawns)):
        _draw_seat(surface, scene, seat, names[seat], geometry.seat_rect(seat))


def _draw_card(surface: pygame.Surface, card: int | None, seat: int, rect: pygame.Rect) -> None:
    pygame.draw.rect(surface, (250, 244, 226), rect, border_radius=14)
    pygame.draw.rect(surface, SEAT_COLOURS[seat], rect.inflate(-10, -10), 4, border_radius=10)
    centred(
        surface,
        make_home_sprite(seat, 96) if card is None else make_treasure_sprite(card, 96),
        rect.move(0, -14).center,
    )
    name = "the way home" if card is None else get_treasure_name(card)
    centred(surface, render_text(name, 22, INK), rect.move(0, -28).midbottom)


def _draw_seat(surface: pygame.Surface, scene: Scene, seat: int, name: str, rect: pygame.Rect) -> None:
    won = seat == scene.winner
    pygame.draw.rect(surface, GOLD if won else PANEL, rect, border_radius=12)
    if seat == scene.mover and scene.winner is None:
        pygame.draw.rect(surface, SEAT_COLOURS[seat], rect, 3, border_radius=12)
    centred(surface, make_pawn_sprite(seat, 40), (rect.left + 28, rect.centery))
    surface.blit(render_text(name, 25, INK if won else TEXT), rect.move(56, 8))
    surface.blit(render_text(_format_progress(scene, seat), 22, INK if won else FAINT), rect.move(56, 29))


def _format_progress(scene: Scene, seat: int) -> str:
    cards = scene.cards_left[seat]
    if seat == scene.winner:
        return "wins the game!"
    return f"{cards} card{'s' * (cards > 1)} left" if cards else "heading home"


def centred(surface: pygame.Surface, sprite: pygame.Surface, centre: tuple[int, int]) -> None:
    surface.blit(sprite, sprite.get_rect(center=centre))
