"""A game of Labyrinth in the window. A generator yields one ``View`` per frame."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from sb3_lab.errors import as_user_error
from sb3_lab.games.labyrinth.seated_game import Seat, SeatedGame, Turn
from sb3_lab.games.labyrinth.seating import create_seat, resolve_seating
from sb3_lab.games.labyrinth.window.turn import ShiftChoice, WalkChoice, rotate_spare
from sb3_lab.games.labyrinth.window.view import DISCARD_BUTTON, HINT_BUTTON, NEW_GAME_BUTTON, View, draw
from sb3_lab.playing.loop import WindowGame, get_key, is_click
from sb3_lab.playing.request import PlayRequest
from sb3_lab_envs.drawing import pygame
from sb3_lab_envs.labyrinth.board import insertions
from sb3_lab_envs.labyrinth.scene import SEAT_NAMES, Scene
from sb3_lab_envs.labyrinth.treasures import get_treasure_name

AIM_FRAMES, SLIDE_FRAMES, STRIDE_FRAMES, MESSAGE_FRAMES = 30, 24, 7, 45
Script = Iterator[View]


def open_window(request: PlayRequest) -> WindowGame:
    size, names = resolve_seating(request)
    seats = {name: create_seat(name, request) for name in dict.fromkeys(names)}
    with as_user_error(request.env):
        return LabyrinthGame(size, [seats[name] for name in names], request.seed)


def _is_activated(event: pygame.Event, key: int, button: pygame.Rect) -> bool:
    return get_key(event) == key or (is_click(event) and button.collidepoint(event.pos))


class LabyrinthGame(WindowGame):
    title = "Labyrinth"
    fps = 60

    def __init__(self, size: int, seats: Sequence[Seat], seed: int | None) -> None:
        self._game = SeatedGame(size, seats, seed)
        self.table, self._people = self._game.table, self._game.people
        self._adviser = next((seat.player for seat in seats if seat.label == "agent"), "blocker")
        self._names = tuple(self._format_seat_name(number) for number in range(len(seats)))
        self._events: deque[pygame.Event] = deque()
        self._script = self._run_game()
        self.view = self._create_view(self.table.scene(None))
        self._surface = draw(self.view)

    def handle(self, event: pygame.Event) -> None:
        if self.is_asking:
            self.is_asking = not (get_key(event) or is_click(event))
            if _is_activated(event, pygame.K_y, DISCARD_BUTTON):
                self._restart()
        elif not _is_activated(event, pygame.K_n, NEW_GAME_BUTTON):
            self._events.append(event)
        elif self._people and self._game.turns and not self._game.over:
            self.is_asking = True
        else:
            self._restart()

    def next_frame(self) -> pygame.Surface:
        view = replace(self.view, asks_to_discard=True) if self.is_asking else next(self._script)
        self._events.clear()  # Clicks during an animation must not be played later.
        if view != self.view:
            self.view, self._surface = view, draw(view)
        return self._surface

    def _restart(self) -> None:
        self._game.restart()
        self._script = self._run_game()

    def _run_game(self) -> Script:
        self._notice = ""
        while not self._game.over:
            yield from self._run_human_turn() if self._game.mover in self._people else self._run_computer_turn()
        winner = self.table.winner
        message = (
            "A draw" if winner is None else "You win!" if self._people == [winner] else f"{SEAT_NAMES[winner]} wins!"
        )
        yield from itertools.repeat(replace(self._create_idle_view(message), over=True))

    def _run_computer_turn(self) -> Script:
        view = self._create_idle_view(f"{self._names[self._game.mover]} is playing.")
        yield view
        turn = self._game.select_computer_turn()
        yield from [replace(view, scene=rotate_spare(view.scene, turn.rotation), aimed=turn.insertion)] * AIM_FRAMES
        if turn.route:
            yield from self._finish_turn(turn, (yield from self._slide(turn.shift, view.message)))
        else:  # Only an agent that ignores its mask gets here.
            self._notice = f"{SEAT_NAMES[turn.seat]} lost a turn to an illegal move. "
            self._game.play(turn)

    def _run_human_turn(self) -> Script:
        if self._get_viewer() is None:
            yield from self._run_handover()
        self._advice: Turn | None = None
        turn = None
        while turn is None:
            shift = yield from self._ask_for_shift()
            shifted = yield from self._slide(shift)
            turn = yield from self._ask_for_walk(shift, shifted)
        yield from self._finish_turn(turn, shifted)

    def _run_handover(self) -> Script:
        view = replace(
            self._create_idle_view(f"{self._notice}{SEAT_NAMES[self._game.mover]}'s turn."),
            keys="Click or press a key to see your card. Others look away: cards are secret.",
        )
        yield view
        while not any(is_click(event) or get_key(event) for event in self._take_events()):
            yield view
        self._game.show_card()

    def _ask_for_shift(self) -> Generator[View, None, int]:
        prompt = _format_prompt(self.table.scene(self._get_viewer()), self._game.mover, is_brief=bool(self._notice))
        choice = ShiftChoice(self._create_idle_view(self._notice + prompt), self._game)
        while self._game.pushed is None:
            yield choice.view
            for event in self._take_events():
                if _is_activated(event, pygame.K_h, HINT_BUTTON):
                    table = self.table.copy()  # so that a hint advances no seat's recurrent state
                    self._advice = self._advice or Turn.from_action(table, table.choice_of(self._adviser))
                    choice.show_hint(self._advice.shift)
                elif self._game.pushed is None:
                    choice.handle(event)
        return self._game.pushed

    def _ask_for_walk(self, shift: int, shifted: View) -> Generator[View, None, Turn | None]:
        choice = WalkChoice(shifted, self._game, self.table.destinations(shift))
        if self._advice and self._advice.shift == shift and self._advice.route:
            choice.show_hint(self._advice.destination)
        while choice.turn is None and self._game.pushed is not None:
            yield choice.view
            for event in self._take_events():
                if _is_activated(event, pygame.K_h, HINT_BUTTON):
                    choice.show_hint(_select_hint_cell(choice.view))
                elif choice.turn is None and self._game.pushed is not None:
                    choice.handle(event)
        return choice.turn

    def _slide(self, shift: int, message: str = "") -> Generator[View, None, View]:
        shifted = self._create_view(self.table.preview(shift, self._get_viewer()), message)
        for frame in range(SLIDE_FRAMES):
            left = 1 - frame / SLIDE_FRAMES
            yield replace(shifted, slide=(shift % insertions(shifted.scene.size), left * left * (3 - 2 * left)))
        return shifted

    def _finish_turn(self, turn: Turn, shifted: View) -> Script:
        for start, end in itertools.pairwise(turn.route):
            yield from (replace(shifted, stride=(start, end, frame / STRIDE_FRAMES)) for frame in range(STRIDE_FRAMES))
        self._game.play(turn)
        self._notice = ""
        if turn.found is not None:
            finder = "You" if self._people == [turn.seat] else SEAT_NAMES[turn.seat]
            self._notice = f"{finder} found the {get_treasure_name(turn.found)}! "
            yield from [self._create_view(self.table.scene(shifted.scene.viewer), self._notice)] * MESSAGE_FRAMES

    def _take_events(self) -> Iterator[pygame.Event]:
        while self._events:
            yield self._events.popleft()

    def _get_viewer(self) -> int | None:
        return self._game.viewer(self._people)

    def _create_view(self, scene: Scene, message: str = "") -> View:
        return View(scene, self._names, message)

    def _create_idle_view(self, message: str) -> View:
        """The board between turns, on which the last move is marked."""
        last_turn = next((turn for turn in self._game.turns[-1:] if turn.route), None)
        return replace(self._create_view(self.table.scene(self._get_viewer()), message), last_turn=last_turn)

    def _format_seat_name(self, seat: int) -> str:
        return f"{SEAT_NAMES[seat]} ({'you' if self._people == [seat] else self._game.seats[seat].label})"


def _format_prompt(scene: Scene, seat: int, is_brief: bool) -> str:
    if scene.target == scene.pawns[seat]:
        return "Push, then stay." if is_brief else "Your target counts only if you end a turn on it. Push, then stay."
    if is_brief:
        return "Your turn: click an arrow."
    if scene.target == scene.size**2:
        return "Your treasure is on the spare tile. Click an arrow to push it in."
    return "Click an arrow to push the spare in, then walk to the ringed tile."


def _select_hint_cell(view: View) -> int:
    """The adviser's cell, or after a shift of the player's own the lit cell nearest to the target."""
    if view.hinted_cell is not None:
        return view.hinted_cell
    size, target = view.scene.size, view.scene.target or 0
    return min(view.lit, key=lambda cell: abs(cell // size - target // size) + abs(cell % size - target % size))
