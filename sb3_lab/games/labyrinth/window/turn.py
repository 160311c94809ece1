"""Mouse and keyboard input for a turn: the shift, then the walk. `SeatedGame` validates both."""

from dataclasses import replace

from sb3_lab.games.labyrinth.seated_game import IllegalMoveError, SeatedGame, Turn, get_neighbor
from sb3_lab.games.labyrinth.window.view import View
from sb3_lab.playing.loop import get_key, is_click
from sb3_lab_envs.drawing import pygame
from sb3_lab_envs.labyrinth.board import insertions, rotate_tile
from sb3_lab_envs.labyrinth.render import Geometry
from sb3_lab_envs.labyrinth.scene import Scene

ENTER = (pygame.K_RETURN, pygame.K_KP_ENTER)
DIRECTIONS = (pygame.K_UP, pygame.K_RIGHT, pygame.K_DOWN, pygame.K_LEFT)  # in `get_neighbor`'s order
ARROW_HIT_MARGIN = 14  # pixels around an arrow that still count as a click on it


def rotate_spare(scene: Scene, quarter_turns: int) -> Scene:
    *board, spare = scene.tiles
    return replace(scene, tiles=[*board, rotate_tile(spare, quarter_turns)])


def _get_pointer_position(event: pygame.Event) -> tuple[int, int] | None:
    return event.pos if event.type == pygame.MOUSEMOTION or is_click(event) else None


class ShiftChoice:
    """Handles input until the game has a ``pushed`` shift."""

    KEYS = "Click the spare or press R to turn it.    Left/Right choose an arrow, Enter pushes."

    def __init__(self, view: View, game: SeatedGame) -> None:
        self.view, self._scene, self._geometry = replace(view, keys=self.KEYS), view.scene, Geometry(view.scene.size)
        self._game, self._insertions, self._rotation = game, insertions(view.scene.size), 0

    def handle(self, event: pygame.Event) -> None:
        key = get_key(event)
        if self._is_rotate_event(event):
            self._set_rotation(self._rotation + 1)
        elif (point := _get_pointer_position(event)) is not None:
            self._point_at(point, is_click(event))
        elif key in DIRECTIONS:
            self._aim_next(1 if key in (pygame.K_RIGHT, pygame.K_DOWN) else -1)
        elif key in ENTER:
            self._push(self.view.aimed if self.view.aimed is not None else self.view.hinted_arrow)

    def show_hint(self, shift: int) -> None:
        rotation, insertion = divmod(shift, self._insertions)
        self._set_rotation(rotation)
        message = "Hint: push the spare in at the marked arrow, turned as it is now."
        self.view = replace(self.view, aimed=insertion, hinted_arrow=insertion, message=message)

    def _is_rotate_event(self, event: pygame.Event) -> bool:
        right_click = event.type == pygame.MOUSEBUTTONDOWN and event.button == pygame.BUTTON_RIGHT
        on_spare = is_click(event) and self._geometry.spare_rect.collidepoint(event.pos)
        return right_click or on_spare or get_key(event) in (pygame.K_r, pygame.K_SPACE)

    def _set_rotation(self, rotation: int) -> None:
        self._rotation = rotation % 4
        self.view = replace(self.view, scene=rotate_spare(self._scene, self._rotation))

    def _point_at(self, point: tuple[int, int], clicked: bool) -> None:
        boxes = [
            self._geometry.arrow_rect(n).inflate(2 * ARROW_HIT_MARGIN, 2 * ARROW_HIT_MARGIN)
            for n in range(self._insertions)
        ]
        arrow = next((number for number, box in enumerate(boxes) if box.collidepoint(point)), None)
        self.view = replace(self.view, aimed=None if arrow == self._scene.barred else arrow)
        if clicked:
            self._push(arrow)

    def _aim_next(self, step: int) -> None:
        centre = pygame.Vector2(self._geometry.maze_rect.center)
        allowed = [number for number in range(self._insertions) if number != self._scene.barred]
        clockwise = sorted(
            allowed, key=lambda n: ((self._geometry.arrow_rect(n).center - centre).as_polar()[1] + 135) % 360
        )
        index = 0 if self.view.aimed is None else clockwise.index(self.view.aimed) + step
        self.view = replace(self.view, aimed=clockwise[index % len(clockwise)])

    def _push(self, insertion: int | None) -> None:
        if insertion is None:
            self.view = replace(self.view, message="First shift the maze: click one of the gold arrows.")
            return
        try:
            self._game.push(self._rotation, insertion)
        except IllegalMoveError as error:
            self.view = replace(self.view, message=str(error))


class WalkChoice:
    """``turn`` becomes a walk to one of the lit cells, unless the player takes the shift back."""

    KEYS = "Or use the arrow keys and Enter.    Backspace takes the shift back."

    def __init__(self, view: View, game: SeatedGame, reachable: list[int]) -> None:
        self._game, self._geometry, self._cursor = game, Geometry(view.scene.size), view.scene.pawns[view.scene.mover]
        message = "Click a lit tile to walk there, or your pawn to stay."
        if len(reachable) == 1:
            message = "You are walled in. Click your pawn to stay."
        self.view = replace(view, lit=tuple(reachable), cursor=self._cursor, message=message, keys=self.KEYS)
        self.turn: Turn | None = None

    def handle(self, event: pygame.Event) -> None:
        key = get_key(event)
        if (point := _get_pointer_position(event)) is not None:
            self._point_at(point, is_click(event))
        elif key in DIRECTIONS:
            self._move_cursor(get_neighbor(self.view.scene, self._cursor, DIRECTIONS.index(key)))
        elif key in ENTER:
            self._walk_to(self._cursor)
        elif key == pygame.K_BACKSPACE:
            self._game.take_back()

    def show_hint(self, cell: int) -> None:
        self.view = replace(self.view, hinted_cell=cell, message="Hint: end your turn on the marked tile.")
        self._move_cursor(cell)

    def _point_at(self, point: tuple[int, int], clicked: bool) -> None:
        cell = next((cell for cell in self.view.lit if self._geometry.cell_rect(cell).collidepoint(point)), -1)
        if cell in self.view.lit:
            self._move_cursor(cell)
        if clicked:
            self._walk_to(cell)

    def _walk_to(self, cell: int) -> None:
        try:
            self.turn = self._game.walk_to(cell)
        except IllegalMoveError as error:
            self.view = replace(self.view, message=str(error))

    def _move_cursor(self, cell: int) -> None:
        self._cursor, self.view = cell, replace(self.view, cursor=cell)
