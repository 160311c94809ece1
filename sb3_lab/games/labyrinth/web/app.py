"""The server's routes. A page authenticates with a key in the Authorization header, so tabs share no session."""

import functools
import itertools
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from flask import Blueprint, Flask, Response, request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from werkzeug.exceptions import BadRequest, Conflict, Forbidden, HTTPException

from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.seated_game import SeatedGame
from sb3_lab.games.labyrinth.web import art, messages
from sb3_lab.games.labyrinth.web.guard import Guard, add_security_headers, get_bearer_key
from sb3_lab.games.labyrinth.web.messages import Json
from sb3_lab.games.labyrinth.web.rooms import Room, Rooms, Screen
from sb3_lab.games.labyrinth.web.roster import GUEST, Roster
from sb3_lab.playing.request import PlayRequest
from sb3_lab_envs.labyrinth.layout import SIZES
from sb3_lab_envs.labyrinth.rules import MOST_PLAYERS, MOST_TREASURES
from sb3_lab_envs.labyrinth.scene import SEAT_NAMES
from sb3_lab_envs.labyrinth.tables import Tables

MAX_REQUEST_BYTES = 8192


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _NewGame(_Body):
    size: int
    seats: Annotated[list[str], Field(min_length=1, max_length=MOST_PLAYERS)]
    cards: Annotated[int, Field(ge=1, le=MOST_TREASURES)] | None = None
    lookahead: bool = False


class _Claim(_Body):
    browser: Annotated[str, Field(min_length=16, max_length=64)]


class _Move(_Body):
    step: int


class _Push(_Move):
    rotation: int
    insertion: int


class _Walk(_Move):
    cell: int


class _Reinvite(_Move):
    seat: int


def make_app(flags: PlayRequest, roster: Roster, guard: Guard, shared_at: str | None = None) -> Flask:
    """``shared_at`` is the address at which other devices reach the server, if they can."""
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers will not run.
    app, rooms = Flask(__name__, static_folder="page"), Rooms()
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.extensions["rooms"] = rooms
    app.before_request(guard.validate_origin)
    app.after_request(add_security_headers)
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 422))
    app.add_url_rule("/", "page", lambda: app.send_static_file("index.html"))
    app.add_url_rule("/art.css", "art", _serve_style_sheet)
    app.register_blueprint(_create_lobby_routes(flags, roster, guard, rooms), url_prefix="/api")
    app.register_blueprint(_create_game_routes(roster, rooms, shared_at), url_prefix="/api/game")
    return app


def _serve_style_sheet() -> Response:
    response = Response(art.build_style_sheet(), mimetype="text/css", headers={"Cache-Control": "no-cache"})
    response.add_etag()
    response.make_conditional(request)
    return response


@functools.cache
def _get_card_counts(size: int) -> list[int]:
    spaces: Any = (Tables(1, size, players).space for players in range(1, MOST_PLAYERS + 1))
    return [int(space["cards_left"].high[0]) for space in spaces]


def _parse_body[Body: _Body](body_class: type[Body]) -> Body:
    try:
        return body_class.model_validate_json(request.get_data())
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRequest(f"The request is malformed: {' '.join([*map(str, first['loc']), first['msg']])}.") from None


def _create_lobby_routes(flags: PlayRequest, roster: Roster, guard: Guard, rooms: Rooms) -> Blueprint:
    routes = Blueprint("lobby", __name__)
    # Two games with one deal would let a player read, in the second, the cards of the first.
    seeds = itertools.repeat(None) if flags.seed is None else itertools.count(flags.seed)

    @routes.get("/lobby")
    def get_lobby() -> Json:
        guard.require_host()
        return {
            "sizes": [{"size": size, "cards": _get_card_counts(size)} for size in SIZES],
            "seatNames": SEAT_NAMES,
            "offers": [{"id": id_, **offer._asdict()} for id_, offer in roster.list_offers().items()],
            "usual": {"size": roster.size, "seats": roster.default_ids, "lookahead": flags.lookahead},
        }

    @routes.post("/games")
    def start_game() -> Json:
        guard.require_host()
        body = _parse_body(_NewGame)
        game = roster.new_game(body.size, body.seats, body.lookahead, next(seeds), body.cards)
        room = Room(game, [seat for seat, id_ in enumerate(body.seats) if id_ == GUEST])
        rooms.add(room)
        return {"key": room.host.key}

    @routes.get("/invitation")
    def get_invitation() -> Json:
        screen = rooms.find_by_invitation(get_bearer_key())
        return {"seat": screen.people[0], "name": SEAT_NAMES[screen.people[0]], "isTaken": not screen.is_awaited}

    @routes.post("/invitation")
    def accept_invitation() -> Json:
        return {"key": rooms.find_by_invitation(get_bearer_key()).claim(_parse_body(_Claim).browser)}

    return routes


def _create_game_routes(roster: Roster, rooms: Rooms, shared_at: str | None) -> Blueprint:
    routes = Blueprint("game", __name__)

    @contextmanager
    def lock_screen() -> Iterator[Screen]:
        screen = rooms.find_by_key(get_bearer_key())
        with screen.room.lock:
            yield screen

    def serialize_state(screen: Screen) -> Json:
        """Send only the turns after the ``round`` and ``turns`` given in the query."""
        known_count = request.args.get("turns", 0, int) * (request.args.get("round", type=int) == screen.room.round)
        since = min(max(known_count, 0), len(screen.room.game.turns))
        return messages.serialize_state(screen, since) | {"sharedAt": shared_at}

    @routes.get("")
    def get_state() -> Json:
        with lock_screen() as screen:
            return serialize_state(screen)

    @routes.get("/summary")
    def get_summary() -> Json:
        """For the list of unfinished games, which must not keep an abandoned one from expiring."""
        screen = rooms.find_by_key(get_bearer_key(), keep_alive=False)
        with screen.room.lock:
            return messages.serialize_summary(screen)

    @routes.post("/reinvite")
    def reinvite() -> Json:
        seat = _parse_body(_Reinvite).seat
        with lock_screen() as screen:
            if screen is not screen.room.host:
                raise Forbidden("Only the host can invite a guest again.")
            guest = next((other for other in screen.room.screens if other.invitation and seat in other.people), None)
            if guest is None:
                raise UserError(f"seat={seat} is not a guest's seat.")
            guest.reinvite()
            return serialize_state(screen)

    def apply_move(move: _Move, act: Callable[[SeatedGame], None]) -> Json:
        with lock_screen() as screen:
            with screen.room.change(move.step) as game:
                screen.require_turn()
                act(game)
            return serialize_state(screen)

    @routes.post("/show-card")
    def show_card() -> Json:
        return apply_move(_parse_body(_Move), SeatedGame.show_card)

    @routes.post("/push")
    def push() -> Json:
        move = _parse_body(_Push)
        return apply_move(move, lambda game: game.push(move.rotation, move.insertion))

    @routes.post("/take-back")
    def take_back() -> Json:
        return apply_move(_parse_body(_Move), SeatedGame.take_back)

    @routes.post("/walk")
    def walk() -> Json:
        move = _parse_body(_Walk)
        return apply_move(move, lambda game: game.play(game.walk_to(move.cell)))

    @routes.post("/advance")
    def advance() -> Json:
        """Play a computer's turn on request only, so that games can be paused and idle ones use no CPU."""
        with lock_screen() as screen:
            with screen.room.change(_parse_body(_Move).step) as game:
                if game.over or game.mover in game.people:
                    raise Conflict("It is not a computer's turn.")
                game.play(game.select_computer_turn())
            return serialize_state(screen)

    @routes.post("/rematch")
    def request_rematch() -> Json:
        with lock_screen() as screen:
            screen.room.require_step(_parse_body(_Move).step)
            screen.room.request_rematch(screen)
            return serialize_state(screen)

    @routes.get("/advice")
    def get_advice() -> Json:
        with lock_screen() as screen:
            game = screen.room.game
            if game.viewer(screen.people) != game.mover:
                raise Forbidden("The agent advises only the player whose turn it is.")
            adviser = roster.create_adviser([game.seats[game.mover], *game.seats])
            return messages.serialize_advice(game, adviser) | {"step": screen.room.step}

    @routes.get("/review")
    def get_review() -> Json:
        with lock_screen() as screen:
            if not screen.room.game.over:
                raise Conflict("The review comes once the game is over.")
            return messages.serialize_review(screen, roster.create_adviser(screen.room.game.seats))

    return routes
