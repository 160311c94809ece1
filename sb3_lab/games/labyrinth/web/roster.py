"""The players available for a seat. The page selects a listed id, and can never name a file."""

import functools
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_lab.errors import UserError, as_user_error
from sb3_lab.games.labyrinth.seated_game import Seat, SeatedGame
from sb3_lab.games.labyrinth.seating import SHIPPED_ID, resolve_seating
from sb3_lab.games.labyrinth.web.runs import list_runs
from sb3_lab.playing.request import PlayRequest
from sb3_lab.runs.directory.loading import get_pretrained_directory
from sb3_lab_envs.labyrinth.opponents import BUILT_IN, Player, as_player

if TYPE_CHECKING:
    from sb3_lab.games.labyrinth.advice import Adviser

HERE, GUEST, SHIPPED = "human", "guest", "shipped"
AGENT_CACHE_SIZE = 8


class Offer(NamedTuple):
    group: str
    label: str
    note: str


class _Agent(NamedTuple):
    label: str
    source: Any  # what `labyrinth_player` takes
    mtime_ns: int = 0  # invalidates the cache when the file is rewritten


_BUILT_IN_OFFERS = {
    HERE: Offer("People", "Person at this screen", ""),
    GUEST: Offer("People", "Person invited by a link", "You get a link to send them"),
    "random": Offer("Built-in players", "random", "Very easy: plays any legal move"),
    "greedy": Offer("Built-in players", "greedy", "Easy: heads straight for its treasure"),
    "search": Offer("Built-in players", "search", "Medium: plans a turn ahead"),
    "blocker": Offer("Built-in players", "blocker", "Hard: plans ahead, and gets in your way"),
    SHIPPED: Offer("Trained agents", "The shipped agent", "Very hard: it learned by playing itself"),
}


class Roster:
    def __init__(self, request: PlayRequest, invites: bool) -> None:
        """With ``invites``, the flags' people after the first are taken to be on other devices."""
        self._request, self._log_directory = request, Path(request.log_folder or "logs").expanduser()
        self.loading = threading.RLock()  # so that one thread imports torch, and no model is read twice
        self._player = functools.lru_cache(AGENT_CACHE_SIZE)(self._load)
        self._offers = dict(_BUILT_IN_OFFERS)
        self._agents = {SHIPPED: _Agent("the agent", get_pretrained_directory(SHIPPED_ID).path)}
        self._agent_id = self._register_offer(str(request.agent), request.trained.agent) if request.trained else SHIPPED
        self.size, names = resolve_seating(request)
        self.default_ids = [
            GUEST if invites and name == HERE and HERE in names[:seat] else self._resolve_id(name)
            for seat, name in enumerate(names)
        ]
        if not set(self.default_ids) <= set(_BUILT_IN_OFFERS):  # Report an invalid flag in the terminal.
            self.new_game(self.size, self.default_ids, request.lookahead, None, None)

    def list_offers(self) -> dict[str, Offer]:
        """Rescan the log directory, so that a run appears as soon as it has a model."""
        listed = {}
        for run in list_runs(self._log_directory, self._request.best):
            name = "/".join(run.model_file.parent.relative_to(self._log_directory).parts) or self._log_directory.name
            listed[f"run:{name}"] = Offer("Your runs", name, run.score)
            self._agents[f"run:{name}"] = _Agent(name, run.model_file, run.mtime_ns)
        return self._offers | listed

    def new_game(self, size: int, ids: list[str], lookahead: bool, seed: int | None, cards: int | None) -> SeatedGame:
        seats = [self._create_seat(id_, lookahead) for id_ in ids]
        with as_user_error("Labyrinth"):
            return SeatedGame(size, seats, seed, cards)

    def create_adviser(self, seats: Sequence[Seat]) -> Adviser:
        """The first of ``seats`` with a `MoveNetwork`; otherwise `--agent` or the shipped agent."""
        with self.loading:
            from sb3_lab.games.labyrinth.advice import Adviser

        fallbacks = (self._create_seat(id_, lookahead=False) for id_ in (self._agent_id, SHIPPED))
        seat: Any = next(seat for seat in itertools.chain(seats, fallbacks) if hasattr(seat.player, "network"))
        return Adviser(seat.label, seat.player.network)

    def _resolve_id(self, name: str) -> str:
        if name in (HERE, *BUILT_IN):
            return name
        return self._agent_id if name == "agent" else self._register_offer(name, name)

    def _register_offer(self, name: str, source: Any) -> str:
        """The label is the end of the path, or all of it if another flag's path ends in the same way."""
        parts, paths = Path(name).parts, {*(self._request.seats or ()), str(self._request.agent)} - {name}
        label = name if any(Path(path).parts[-2:] == parts[-2:] for path in paths) else "/".join(parts[-2:])
        self._offers[f"flag:{name}"] = Offer("Trained agents", label, "Named in the command")
        self._agents[f"flag:{name}"] = _Agent(label, source)
        return f"flag:{name}"

    def _create_seat(self, id_: str, lookahead: bool) -> Seat:
        if id_ in (HERE, GUEST):
            return Seat("person", None)
        if id_ in BUILT_IN:
            return Seat(id_, as_player(id_))
        if id_ not in self._agents:
            raise UserError("That player is not on the list. Reload the page and choose again.")
        with self.loading:
            return Seat(self._agents[id_].label, self._player(self._agents[id_], lookahead))

    def _load(self, agent: _Agent, lookahead: bool) -> Player:
        from sb3_lab.games.labyrinth.opponents import labyrinth_player

        return labyrinth_player(agent.source, lookahead, self._request.trust)
