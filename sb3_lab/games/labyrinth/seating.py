"""Resolves `play`'s flags to a board size and the players in its seats."""

from pathlib import Path
from typing import NamedTuple

from sb3_lab.config.environments import get_canonical_name
from sb3_lab.errors import UserError, as_user_error, format_suggestion
from sb3_lab.games.labyrinth.seated_game import Seat
from sb3_lab.playing.request import PlayRequest, open_shipped_agent
from sb3_lab_envs.labyrinth.opponents import BUILT_IN, as_player
from sb3_lab_envs.labyrinth.tables import Tables
from sb3_lab_envs.registry import GAMES

SHIPPED_ID = "Labyrinth-v0"


class Seating(NamedTuple):
    size: int
    names: list[str]  # in turn order: human, agent, a built-in player or a run


def resolve_seating(request: PlayRequest) -> Seating:
    for name in request.env_kwargs.keys() - {"size", "players", "opponent"}:
        raise UserError(f"In `play`, Labyrinth's --env-kwargs are size, players and opponent, not {name!r}.")
    trained = request.trained
    as_trained = trained.config.env_kwargs if trained and request.env == get_canonical_name(trained.config.env) else {}
    rules = {"players": 2, **GAMES[request.env].defaults, **as_trained, **request.env_kwargs}
    with as_user_error(request.env):
        tables = Tables(1, rules["size"], len(request.seats) if request.seats else rules["players"])
    names = request.seats or _get_default_names(tables.players, request)
    return Seating(tables.size, [_validate_name(name) for name in names])


def create_seat(name: str, request: PlayRequest) -> Seat:
    if name == "human" or name in BUILT_IN:
        return Seat(name, None if name == "human" else as_player(name))
    from sb3_lab.games.labyrinth.opponents import labyrinth_player  # needs torch

    who = (request.trained or open_shipped_agent(SHIPPED_ID)).agent if name == "agent" else name
    return Seat("agent", labyrinth_player(who, request.lookahead, request.trust))


def _get_default_names(players: int, request: PlayRequest) -> list[str]:
    watching = request.watch or (request.trained is not None and players == 1)
    opponent = str(request.env_kwargs.get("opponent", "greedy" if watching else "agent"))
    return ["agent" if watching else "human"] + [opponent] * (players - 1)


def _validate_name(name: str) -> str:
    if name.lower() in ("human", "agent", *BUILT_IN):
        return name.lower()
    if hint := "" if Path(name).exists() else format_suggestion(name, ("human", "agent")):
        raise UserError(f"--seats has no player called {name!r}.{hint}")
    return name
