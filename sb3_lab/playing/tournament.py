"""Resolves a tournament's game and players, and plays its matches."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sb3_lab.config.environments import get_canonical_name, import_package
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.playing.aec_players import load_player, resolve_game_factory
from sb3_lab.registry import DEFAULT_ENV, get_game_spec
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.aec_matches import RANDOM_OPENING, Arena
from sb3_lab.runs.evaluation.matches import Match, Matches, play_round_robin
from sb3_lab.runs.training.setup import use_torch_threads


class TournamentRequest(NamedTuple):
    entrants: list[str]  # empty for the game's defaults
    env: str | None  # None unless the user named it
    env_kwargs: dict[str, Any]
    games: int
    seed: int
    opening: int | None
    trust: list[str]
    max_env_instances: int | None


TournamentSetup = tuple[dict[str, Any], Callable[[Any, Any], Match]]
"""The players by name, and what plays a match between two of them."""


def play_tournament(request: TournamentRequest, only_first: bool, gym_packages: Sequence[str]) -> Matches:
    for package in gym_packages:
        import_package(package)
    configs = (run.config for name in request.entrants for run in map(RunDirectory, (Path(name), Path(name).parent)))
    saved = next((path for path in configs if path.is_file() and path.parent != Path()), None)
    env = get_canonical_name(request.env or (read_config(saved, None).env if saved else DEFAULT_ENV))
    enter = get_game_spec(env).tournament
    with use_torch_threads(1):
        players, play_match = enter(request) if enter else _prepare_aec_tournament(request, saved)
        return play_round_robin(players, play_match, only_first)


def _prepare_aec_tournament(request: TournamentRequest, saved: Path | None) -> TournamentSetup:
    if not request.entrants:
        raise UserError(f"{request.env} has no players of its own. Name at least two: runs, model files or random.")
    config = read_config(saved, request.trust, for_playing=True) if saved and not request.env else None
    if (make_game := resolve_game_factory(request.env, config, request.env_kwargs)) is None:
        name = config.env if config else request.env
        raise UserError(f"{name} is not a turn-based game for several players. To rank runs on it, use compare.")
    opening = RANDOM_OPENING if request.opening is None else request.opening
    arena = Arena(make_game, request.games, request.seed, opening, request.max_env_instances)
    players = {name: load_player(name, arena.games[0], request.trust) for name in request.entrants}
    return players, arena.play
