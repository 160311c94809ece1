"""One frame of the Labyrinth window: the game's own picture, what moves on it, and what the player may click."""

import functools
import itertools
from dataclasses import dataclass

from sb3_lab.games.labyrinth.seated_game import Turn
from sb3_lab_envs.drawing import Colour, pygame, render_text
from sb3_lab_envs.labyrinth import render
from sb3_lab_envs.labyrinth.render import FAINT, INWARDS, TEXT, Geometry, centred
from sb3_lab_envs.labyrinth.scene import Scene
from sb3_lab_envs.labyrinth.sprites import GOLD, SEAT_COLOURS, make_pawn_sprite

SIZE = (render.WIDTH, render.HEIGHT + 64)
HINT_BUTTON, NEW_GAME_BUTTON = pygame.Rect(672, 682, 100, 38), pygame.Rect(780, 682, 136, 38)
DISCARD_BUTTON, KEEP_BUTTON = pygame.Rect(168, 346, 160, 38), pygame.Rect(344, 346, 160, 38)
BANNER = pygame.Rect(12, 664, 648, 66)  # over the status bar, so that the last move stays visible
HOW_TO_WIN = "To win, find the treasure on each of your cards, then be first back to your home corner."
WHITE, HINT = (255, 255, 255), (0, 200, 110)


@dataclass(frozen=True)
class View:
    scene: Scene
    names: tuple[str, ...]
    message: str = ""
    keys: str = ""
    aimed: int | None = None  # the insertion under the pointer
    slide: tuple[int, float] | None = None  # an insertion that ``scene`` shows done, and the fraction remaining
    stride: tuple[int, int, float] | None = None  # the mover between two cells, and the fraction walked
    lit: tuple[int, ...] = ()
    cursor: int | None = None
    hinted_arrow: int | None = None
    hinted_cell: int | None = None
    last_turn: Turn | None = None
    over: bool = False
    asks_to_discard: bool = False


def draw(view: View) -> pygame.Surface:
    surface, geometry = pygame.Surface(SIZE), Geometry(view.scene.size)
    render.draw_backdrop(surface, view.scene)
    render.draw_panel(surface, view.scene, view.names)
    _draw_maze(surface, view, geometry)
    if view.slide is None:
        render.draw_cell(surface, view.scene, view.scene.size**2, geometry.spare_rect)
    _draw_arrow_marks(surface, view, geometry)
    _draw_bar(surface, view)
    if view.asks_to_discard:
        _draw_question(surface)
    elif view.over:
        colour = FAINT if view.scene.winner is None else SEAT_COLOURS[view.scene.winner]
        _draw_banner(surface, view.message, colour)
    return surface


def _draw_maze(surface: pygame.Surface, view: View, geometry: Geometry) -> None:
    cell_rects = _compute_cell_rects(view, geometry)
    surface.set_clip(geometry.maze_rect)
    for cell, rect in cell_rects.items():
        render.draw_cell(surface, view.scene, cell, rect)
    _draw_cell_marks(surface, view, geometry)
    if view.last_turn is not None:
        _draw_trail(surface, view.last_turn, geometry)
    for seat, cell in enumerate(view.scene.pawns):
        walking = view.stride if seat == view.scene.mover else None
        render.draw_pawn(surface, view.scene, seat, _lerp_rect(geometry, *walking) if walking else cell_rects[cell])
    surface.set_clip(None)


def _compute_cell_rects(view: View, geometry: Geometry) -> dict[int, pygame.Rect]:
    spare = geometry.size**2
    cell_rects = {cell: geometry.cell_rect(cell) for cell in range(spare)}
    if view.slide is not None:
        insertion, to_go = view.slide
        line, push = geometry.line_cells(insertion), pygame.Vector2(INWARDS[insertion // (geometry.size // 2)])
        cell_rects[spare] = cell_rects[line[-1]].move(push * geometry.pitch)
        cell_rects |= {cell: cell_rects[cell].move(push * -round(to_go * geometry.pitch)) for cell in (*line, spare)}
    return cell_rects


def _lerp_rect(geometry: Geometry, start: int, end: int, fraction: float) -> pygame.Rect:
    rect = geometry.cell_rect(start)
    return rect.move((pygame.Vector2(geometry.cell_rect(end).topleft) - rect.topleft) * fraction)


def _draw_cell_marks(surface: pygame.Surface, view: View, geometry: Geometry) -> None:
    for cell in range(geometry.size**2) if view.lit else ():
        if cell in view.lit:
            surface.fill((26, 22, 0), geometry.cell_rect(cell), pygame.BLEND_RGB_ADD)
        else:
            surface.blit(_create_overlay(geometry.pitch), geometry.cell_rect(cell))
    if view.hinted_cell is not None:
        pygame.draw.rect(surface, HINT, geometry.cell_rect(view.hinted_cell), 8, border_radius=8)
    if view.cursor is not None:
        pygame.draw.rect(surface, WHITE, geometry.cell_rect(view.cursor), 3, border_radius=8)


def _draw_trail(surface: pygame.Surface, turn: Turn, geometry: Geometry) -> None:
    """The line that was shifted, and footprints that keep clear of the treasures."""
    colour = SEAT_COLOURS[turn.seat]
    pygame.draw.rect(surface, colour, _get_line_rect(turn.insertion, geometry), 4, border_radius=6)
    for start, end in itertools.pairwise(turn.route):
        for fraction in (0.33, 0.5, 0.67):
            pygame.draw.aacircle(
                surface, colour, _lerp_rect(geometry, start, end, fraction).center, geometry.pitch / 18
            )


def _get_line_rect(insertion: int, geometry: Geometry) -> pygame.Rect:
    first, *_, last = map(geometry.cell_rect, geometry.line_cells(insertion))
    return first.union(last)


@functools.cache
def _create_overlay(side: int) -> pygame.Surface:
    veil = pygame.Surface((side, side), pygame.SRCALPHA)
    veil.fill((*render.TABLE, 125))
    return veil


def _draw_arrow_marks(surface: pygame.Surface, view: View, geometry: Geometry) -> None:
    if view.last_turn is not None:
        arrow = geometry.arrow_rect(view.last_turn.insertion)
        beside = arrow.move((0, 32) if view.last_turn.insertion // (geometry.size // 2) & 1 else (32, 0))
        centred(surface, make_pawn_sprite(view.last_turn.seat, 28), beside.center)
    if view.aimed is not None:
        pygame.draw.rect(surface, GOLD, _get_line_rect(view.aimed, geometry), 3, border_radius=6)
        render.draw_cell(surface, view.scene, geometry.size**2, geometry.arrow_rect(view.aimed).inflate(8, 8))
    if view.hinted_arrow is not None:
        pygame.draw.rect(surface, HINT, geometry.arrow_rect(view.hinted_arrow).inflate(16, 16), 4, border_radius=10)


def _draw_bar(surface: pygame.Surface, view: View) -> None:
    surface.blit(render_text(view.message, 26, TEXT), (18, 668))
    surface.blit(render_text(view.keys, 20, FAINT), (18, 693))
    surface.blit(render_text(HOW_TO_WIN, 20, GOLD), (18, 713))
    _draw_button(surface, "Hint (H)", HINT_BUTTON)
    _draw_button(surface, "New game (N)", NEW_GAME_BUTTON)


def _draw_button(surface: pygame.Surface, label: str, rect: pygame.Rect) -> None:
    pygame.draw.rect(surface, render.FRAME, rect, border_radius=10)
    centred(surface, render_text(label, 23, TEXT), rect.center)


def _draw_question(surface: pygame.Surface) -> None:
    box = DISCARD_BUTTON.union(KEEP_BUTTON).inflate(56, 106).move(0, -29)
    pygame.draw.rect(surface, render.TABLE, box, border_radius=18)
    pygame.draw.rect(surface, GOLD, box, 5, border_radius=18)
    centred(surface, render_text("Discard this game?", 44, TEXT), box.move(0, -28).center)
    _draw_button(surface, "Discard it (Y)", DISCARD_BUTTON)
    _draw_button(surface, "Play on (Esc)", KEEP_BUTTON)


def _draw_banner(surface: pygame.Surface, text: str, colour: Colour) -> None:
    pygame.draw.rect(surface, render.TABLE, BANNER)
    pygame.draw.rect(surface, colour, BANNER, 5, border_radius=18)
    centred(surface, render_text(text, 56, TEXT), BANNER.center)
