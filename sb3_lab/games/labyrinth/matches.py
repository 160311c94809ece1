"""Matches between Labyrinth players, with every seed played once from each seat, and the tournament setup."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_lab.config.environments import get_canonical_name
from sb3_lab.errors import UserError, as_user_error
from sb3_lab.games.labyrinth.opponents import labyrinth_player
from sb3_lab.playing.tournament import TournamentRequest, TournamentSetup
from sb3_lab.runs.evaluation.matches import Match
from sb3_lab_envs.labyrinth.opponents import Player
from sb3_lab_envs.labyrinth.rules import NOBODY
from sb3_lab_envs.labyrinth.tables import Tables
from sb3_lab_envs.registry import GAMES, get_game_name
from sb3_lab_envs.simulator import validate_integer

DEFAULT_ENTRANTS = ["Labyrinth-v0", "blocker", "search", "greedy"]
DEAL_BATCH_SIZE = 512


class Rules(NamedTuple):
    size: int = 7
    players: int = 2
    max_turns: int = 200


def play_match(player: Player, rival: Player, games: int, seed: int, rules: Rules = Rules()) -> Match:  # noqa: B008
    """``games`` is rounded up to a multiple of the seats. Matches of one ``seed`` play the same boards."""
    deals = np.random.SeedSequence(seed).generate_state(-(-games // rules.players), np.uint64)
    winners = np.empty((len(deals), rules.players), np.int64)
    for start, seat in itertools.product(range(0, len(deals), DEAL_BATCH_SIZE), range(rules.players)):
        seating = [player if other == seat else rival for other in range(rules.players)]
        rows = slice(start, start + DEAL_BATCH_SIZE)
        winners[rows, seat] = _play_games(seating, deals[rows], rules)
    won = winners == np.arange(rules.players)
    return Match(won, ~won & (winners != NOBODY))


def _play_games(seating: Sequence[Player], deals: np.ndarray, rules: Rules) -> np.ndarray:
    tables = Tables(len(deals), rules.size, rules.players)
    tables.streams[:], env_indices = deals, np.arange(len(deals))
    tables.deal(env_indices)
    for turn in range(rules.max_turns * rules.players):
        tables.play(env_indices, seating[turn % rules.players].moves(tables, env_indices))
        if not len(env_indices := env_indices[tables.games["winner"][env_indices] == NOBODY]):
            break
    return tables.games["winner"]


def prepare_tournament(request: TournamentRequest) -> TournamentSetup:
    if request.opening is not None:
        raise UserError(f"Each game of Labyrinth has its own board, so it needs no --opening, got {request.opening}.")
    board = GAMES[game].defaults if (game := get_game_name(get_canonical_name(request.env or ""))) else {}
    with as_user_error("Labyrinth"):
        rules = Rules(**board | request.env_kwargs)
        Tables(1, rules.size, validate_integer("players", rules.players, least=2))
        validate_integer("max_turns", rules.max_turns, least=1)
    players = {name: labyrinth_player(name, trust=request.trust) for name in request.entrants or DEFAULT_ENTRANTS}
    for name, player in players.items():
        with as_user_error(name):
            player.check_fits(rules.size, rules.players)
    return players, functools.partial(play_match, games=request.games, seed=request.seed, rules=rules)
