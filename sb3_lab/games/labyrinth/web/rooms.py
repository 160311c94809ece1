"""The games that the server holds, and the secret keys that open them, one for each screen."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from werkzeug.exceptions import Conflict, Forbidden, Gone, NotFound, TooManyRequests

from sb3_lab.games.labyrinth.seated_game import SeatedGame

MAX_GAMES = 100
IDLE_TIMEOUT, UNPLAYED_IDLE_TIMEOUT = 3600, 60  # seconds with no page open


def generate_secret() -> str:
    return secrets.token_urlsafe(18)


@dataclass(eq=False)
class Screen:
    """One client of a room. A guest's key goes only to the first browser that accepts the invitation."""

    room: Room
    people: list[int]  # the seats that it plays
    key: str
    invitation: str | None = None
    claimed_by: str | None = None
    wants_rematch: bool = False
    is_reinvited: bool = False
    revoked: set[str] = field(default_factory=set)  # earlier keys and invitations

    @property
    def is_awaited(self) -> bool:
        return self.invitation is not None and self.claimed_by is None

    def claim(self, browser: str) -> str:
        """Bind the seat to ``browser``, so that the link's sender cannot use it to read the guest's cards."""
        with self.room.lock:
            if not secrets.compare_digest((self.claimed_by or browser).encode(), browser.encode()):
                raise Forbidden("This seat has been taken. If that was you, ask the host to invite you again.")
            if self.is_reinvited and self.is_awaited:
                self.revoked.add(self.key)
                self.key = generate_secret()
            self.claimed_by = browser
        return self.key

    def reinvite(self) -> None:
        """Issue a new link. Accepting it revokes the old key, so the host cannot read the cards undetected."""
        if self.invitation and not self.is_awaited:
            self.revoked.add(self.invitation)
            self.invitation, self.claimed_by, self.is_reinvited = generate_secret(), None, True

    def require_turn(self) -> None:
        if self.room.game.over:
            raise Conflict("The game is over.")
        if self.room.game.mover not in self.people:
            raise Forbidden("It is not your turn.")


class Room:
    """``step`` counts the changes to the game. A move carries the current step, so none is played twice."""

    def __init__(self, game: SeatedGame, guests: Sequence[int]) -> None:
        self.game, self.step, self.round = game, 0, 0
        self.cards = game.scene(None).cards_left[0]
        self.lock, self.last_seen = threading.Lock(), time.monotonic()
        self.host = Screen(self, [seat for seat in game.people if seat not in guests], generate_secret())
        self.screens = [self.host, *(Screen(self, [seat], generate_secret(), generate_secret()) for seat in guests)]

    @property
    def is_evictable(self) -> bool:
        timeout = IDLE_TIMEOUT if self.step else UNPLAYED_IDLE_TIMEOUT
        return self.game.over or time.monotonic() - self.last_seen > timeout

    def require_step(self, step: int) -> None:
        if step != self.step:
            raise Conflict("The game has moved on since then, so that was not played.")

    @contextmanager
    def change(self, step: int) -> Iterator[SeatedGame]:
        self.require_step(step)
        yield self.game
        self.step += 1

    @property
    def voting_screens(self) -> list[Screen]:
        """The screens whose consent a rematch needs."""
        return [screen for screen in self.screens if screen.people] or [self.host]

    def request_rematch(self, screen: Screen) -> None:
        if not self.game.over:
            raise Conflict("A rematch can start once this game is over.")
        screen.wants_rematch = True
        if all(other.wants_rematch for other in self.voting_screens):
            self.game.restart()
            self.step, self.round = self.step + 1, self.round + 1
            for other in self.screens:
                other.wants_rematch = False


class Rooms:
    def __init__(self) -> None:
        self._rooms: list[Room] = []
        self._lock = threading.Lock()

    def add(self, room: Room) -> None:
        with self._lock:
            if len(self._rooms) >= MAX_GAMES:
                self._rooms.remove(self._select_room_to_evict())
            self._rooms.append(room)

    def find_by_key(self, key: str, keep_alive: bool = True) -> Screen:
        return self._find("key", key, keep_alive)

    def find_by_invitation(self, invitation: str) -> Screen:
        return self._find("invitation", invitation, keep_alive=True)

    def _find(self, attribute: str, secret: str, keep_alive: bool) -> Screen:
        with self._lock:
            for screen in (screen for room in self._rooms for screen in room.screens):
                if (expected := getattr(screen, attribute)) and secrets.compare_digest(
                    expected.encode(), secret.encode()
                ):
                    if keep_alive:
                        screen.room.last_seen = time.monotonic()
                    return screen
                if secret in screen.revoked:
                    raise Gone("The host has issued a new link for this seat. If you did not ask for it, ask them why.")
        raise NotFound("There is no such game here. Games end when the server is stopped.")

    def _select_room_to_evict(self) -> Room:
        idle = [room for room in self._rooms if room.is_evictable]
        if not idle:
            raise TooManyRequests(f"{MAX_GAMES} games are in progress, which is the maximum. Finish one first.")
        return min(idle, key=lambda room: room.last_seen)
