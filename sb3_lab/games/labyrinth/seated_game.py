"""Turn order, move validation, walking routes and card visibility, shared by the window and the web page."""

from collections.abc import Sequence
from typing import NamedTuple

from sb3_lab.errors import UserError
from sb3_lab_envs.labyrinth.board import insertions
from sb3_lab_envs.labyrinth.opponents import Player
from sb3_lab_envs.labyrinth.scene import Scene
from sb3_lab_envs.labyrinth.table import Table

_STEPS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # north, east, south, west
MAX_TURNS = 2_000  # Two weak agents can repeat a cycle of positions indefinitely.


class IllegalMoveError(UserError):
    """The move was rejected, and the game is unchanged."""


class Seat(NamedTuple):
    label: str
    player: Player | None  # None for a person


class Turn(NamedTuple):
    """A move in a position, whether it was played or only considered."""

    before: Table
    shift: int
    destination: int
    route: list[int]  # empty if the move is illegal, which loses the turn
    found: int | None  # the treasure whose card it turns face up

    @classmethod
    def from_action(cls, table: Table, action: int) -> Turn:
        shift, destination = divmod(action, table.size**2)
        if destination not in table.destinations(shift):
            return cls(table.copy(), shift, destination, [], None)
        scene = table.preview(shift, table.mover)
        found = scene.card if destination == scene.target else None
        return cls(table.copy(), shift, destination, find_route(scene, scene.pawns[table.mover], destination), found)

    @property
    def seat(self) -> int:
        return self.before.mover

    @property
    def action(self) -> int:
        return self.shift * self.before.size**2 + self.destination

    @property
    def rotation(self) -> int:
        return self.shift // insertions(self.before.size)

    @property
    def insertion(self) -> int:
        return self.shift % insertions(self.before.size)


class SeatedGame:
    """A person's turn is `push`, which `take_back` undoes, and then `play` of `walk_to`."""

    def __init__(self, size: int, seats: Sequence[Seat], seed: int | None, cards: int | None = None) -> None:
        self.table, self.seats = Table(size, len(seats), seed, cards), seats
        for player in filter(None, (seat.player for seat in seats)):
            player.check_fits(size, len(seats))
        self.people = [number for number, seat in enumerate(seats) if seat.player is None]
        self.turns: list[Turn] = []
        self.pushed: int | None = None  # the mover's pending shift
        self._card_shown = False

    def restart(self) -> None:
        self.table.deal()
        self.turns, self.pushed, self._card_shown = [], None, False

    @property
    def mover(self) -> int:
        return self.table.mover

    @property
    def over(self) -> bool:
        return self.table.winner is not None or len(self.turns) >= MAX_TURNS

    def viewer(self, people: Sequence[int]) -> int | None:
        """Return the seat whose card a screen shared by ``people`` may show; with no human players, the mover."""
        if self.over:
            return None
        if not self.people:
            return self.mover
        if len(people) == 1:
            return people[0]
        return self.mover if self.mover in people and self._card_shown else None

    def show_card(self) -> None:
        """Reveal the mover's card on a shared screen until this turn ends."""
        self._card_shown = True

    def push(self, rotation: int, insertion: int) -> None:
        """Set the pending shift, replacing any earlier one."""
        gates = insertions(self.table.size)
        if not (0 <= rotation < 4 and 0 <= insertion < gates):
            raise IllegalMoveError(f"This board has no such shift: rotation={rotation}, insertion={insertion}.")
        if not self.table.destinations(rotation * gates + insertion):
            raise IllegalMoveError("That arrow would undo the last shift. Choose another.")
        self.pushed = rotation * gates + insertion

    def take_back(self) -> None:
        if self.pushed is None:
            raise IllegalMoveError("There is no shift to take back.")
        self.pushed = None

    def walk_to(self, cell: int) -> Turn:
        if self.pushed is None:
            raise IllegalMoveError("First shift the maze: choose one of the gold arrows.")
        if cell not in self.table.destinations(self.pushed):
            raise IllegalMoveError("No corridor leads there. Choose a lit tile.")
        return Turn.from_action(self.table, self.pushed * self.table.size**2 + cell)

    def select_computer_turn(self) -> Turn:
        return Turn.from_action(self.table, self.table.choice_of(self.seats[self.mover].player))

    def play(self, turn: Turn) -> None:
        self.table.play(turn.action)
        self.turns.append(turn)
        self.pushed, self._card_shown = None, False

    def scene(self, viewer: int | None) -> Scene:
        """Return the scene with the pending shift applied."""
        return self.table.scene(viewer) if self.pushed is None else self.table.preview(self.pushed, viewer)


def get_neighbor(scene: Scene, cell: int, direction: int) -> int:
    """The neighbour in ``direction`` if a corridor leads there, else ``cell`` itself."""
    row, column = (
        coordinate + step for coordinate, step in zip(divmod(cell, scene.size), _STEPS[direction], strict=True)
    )
    if not (0 <= row < scene.size and 0 <= column < scene.size):
        return cell
    neighbour = row * scene.size + column
    return neighbour if scene.tiles[cell] >> direction & scene.tiles[neighbour] >> (direction ^ 2) & 1 else cell


def find_route(scene: Scene, start: int, end: int) -> list[int]:
    """The cells of a shortest walk, both ends included."""
    return find_routes(scene, start)[end]


def find_routes(scene: Scene, start: int) -> dict[int, list[int]]:
    routes, queue = {start: [start]}, [start]
    for cell in queue:
        for neighbour in (get_neighbor(scene, cell, direction) for direction in range(4)):
            if neighbour not in routes:
                routes[neighbour] = [*routes[cell], neighbour]
                queue.append(neighbour)
    return routes
