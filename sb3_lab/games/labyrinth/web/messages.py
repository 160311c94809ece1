"""Serializes a game as JSON for one page.

Boards and turns are drawn from scenes that have no viewer, so they are public. Only `_serialize_card` reads a card.
"""

from typing import TYPE_CHECKING, Any

from sb3_lab.games.labyrinth.seated_game import SeatedGame, Turn, find_routes, get_neighbor
from sb3_lab.games.labyrinth.web.rooms import Screen
from sb3_lab_envs.labyrinth.board import insertions, rotate_tile
from sb3_lab_envs.labyrinth.render import Geometry
from sb3_lab_envs.labyrinth.scene import SEAT_NAMES, Scene
from sb3_lab_envs.labyrinth.table import Table
from sb3_lab_envs.labyrinth.treasures import get_treasure_name

if TYPE_CHECKING:
    from sb3_lab.games.labyrinth.advice import Adviser, ScoredTurn

Json = dict[str, Any]
ADVICE_COUNT, MISTAKE_COUNT = 3, 3


def serialize_state(screen: Screen, since: int) -> Json:
    """The game as ``screen`` may see it, with the turns from number ``since`` on."""
    room, game = screen.room, screen.room.game
    size, phase, viewer = game.table.size, _get_phase(screen), game.viewer(screen.people)
    board, animated_from = game.table.scene(None), len(game.turns) - len(game.seats)
    return {
        "step": room.step,
        "round": room.round,
        "phase": phase,
        "isHost": screen is room.host,
        "size": size,
        "cards": room.cards,
        "arrows": [_serialize_arrow(size, insertion) for insertion in range(insertions(size))],
        "seats": [_serialize_seat(screen, seat) for seat in range(len(game.seats))],
        "mover": game.mover,
        "winner": game.table.winner,
        "board": _serialize_board(board),
        "spares": [rotate_tile(board.tiles[-1], rotation) for rotation in range(4)],
        "card": None if viewer is None else _serialize_card(game.table, viewer),
        "reach": _get_reachable_cells(game.table) if phase == "shift" else None,
        "pushed": _serialize_pushed(game) if phase == "walk" else None,
        "since": since,
        "turns": [_serialize_turn(turn, n >= animated_from) for n, turn in enumerate(game.turns[since:], since)],
    }


def serialize_summary(screen: Screen) -> Json:
    game = screen.room.game
    return {
        "phase": _get_phase(screen),
        "size": game.table.size,
        "seats": [_serialize_seat(screen, seat) for seat in range(len(game.seats))],
        "turnCount": len(game.turns),
    }


def serialize_advice(game: SeatedGame, adviser: Adviser) -> Json:
    """Private to the mover: the best moves, and the value of each walk after the pending shift."""
    moves = [_serialize_scored_turn(move) for move in adviser.get_best_moves(game.table, ADVICE_COUNT)]
    walks = {}
    if game.pushed is not None:
        values = adviser.values(game.table)[game.pushed]
        walks = {cell: round(float(values[cell]), 2) for cell in game.table.destinations(game.pushed)}
    return {"adviser": adviser.label, "moves": moves, "walks": walks}


def serialize_review(screen: Screen, adviser: Adviser) -> Json:
    """Review only ``screen``'s turns, since another seat's best move would reveal its target."""
    game = screen.room.game
    mistakes = [
        {
            "number": mistake.number,
            "loss": round(mistake.loss, 2),
            "card": _serialize_card(mistake.played.turn.before, seat),
            "played": _serialize_scored_turn(mistake.played),
            "best": _serialize_scored_turn(mistake.best),
        }
        for seat in screen.people
        for mistake in adviser.find_mistakes(game.turns, seat, MISTAKE_COUNT)
    ]
    return {"adviser": adviser.label, "mistakes": mistakes}


def _get_phase(screen: Screen) -> str:
    game = screen.room.game
    if game.over:
        return "over"
    if game.mover not in screen.people:
        return "waiting" if game.mover in game.people else "computer"
    if game.viewer(screen.people) is None:
        return "handover"
    return "shift" if game.pushed is None else "walk"


def _serialize_seat(screen: Screen, seat: int) -> Json:
    owner = next((other for other in screen.room.screens if seat in other.people), None)
    is_awaited = owner is not None and owner.is_awaited
    return {
        "name": SEAT_NAMES[seat],
        "label": screen.room.game.seats[seat].label,
        "isPerson": owner is not None,
        "isHere": owner is screen,
        "isAwaited": is_awaited,
        "isReinvited": owner is not None and owner.is_reinvited,
        "wantsRematch": owner is not None and owner.wants_rematch,
        "invitation": owner.invitation if owner and is_awaited and screen is screen.room.host else None,
    }


def _serialize_card(table: Table, seat: int) -> Json:
    card = table.scene(seat).card
    return {"seat": seat, "treasure": card, "name": "the way home" if card is None else get_treasure_name(card)}


def _serialize_board(scene: Scene) -> Json:
    return {
        "tiles": scene.tiles,
        "treasures": {cell: [number, get_treasure_name(number)] for cell, number in scene.treasures.items()},
        "pawns": scene.pawns,
        "homes": scene.homes,
        "cardsLeft": scene.cards_left,
        "barred": scene.barred,
    }


def _serialize_arrow(size: int, insertion: int) -> Json:
    side, index = divmod(insertion, size // 2)
    name = f"{'row' if side & 1 else 'column'} {2 * index + 2} {('down', 'left', 'up', 'right')[side]}"
    return {"side": side, "name": name, "line": Geometry(size).line_cells(insertion)}


def _get_reachable_cells(table: Table) -> list[list[int]]:
    """By shift, the cells that the mover could walk to after it."""
    return [cells.nonzero()[0].tolist() for cells in table.observation()["action_mask"].reshape(-1, table.size**2)]


def _serialize_pushed(game: SeatedGame) -> Json:
    assert game.pushed is not None
    scene = game.scene(None)
    rotation, insertion = divmod(game.pushed, insertions(scene.size))
    walks = {
        cell: {"route": route, "next": [get_neighbor(scene, cell, direction) for direction in range(4)]}
        for cell, route in find_routes(scene, scene.pawns[game.mover]).items()
    }
    return {"rotation": rotation, "insertion": insertion, "shifted": _serialize_board(scene), "walks": walks}


def _serialize_turn(turn: Turn, with_board: bool) -> Json:
    return {
        "seat": turn.seat,
        "rotation": turn.rotation,
        "insertion": turn.insertion,
        "route": turn.route,
        "found": None if turn.found is None else [turn.found, get_treasure_name(turn.found)],
        "shifted": _serialize_board(turn.before.preview(turn.shift, None)) if with_board and turn.route else None,
    }


def _serialize_scored_turn(move: ScoredTurn) -> Json:
    return _serialize_turn(move.turn, with_board=True) | {"value": round(move.value, 2)}
