"""Resolves a command's PettingZoo game and its players."""

from pathlib import Path
from typing import Any

from sb3_lab.common.multiagent.game import EnvFactory, Game
from sb3_lab.config.environments import get_canonical_name
from sb3_lab.config.presets import build_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.loading import find_model_file, load
from sb3_lab.runs.evaluation.aec_matches import Player, choose_random_actions, get_game_factory, make_agent_player
from sb3_lab.runs.evaluation.matches import RANDOM
from sb3_lab.runs.factory.open_run import has_settings, open_run


def resolve_game_factory(env: str | None, trained: Config | None, kwargs: dict[str, Any]) -> EnvFactory | None:
    """The game of a run, or else the one that ``env`` names. None if that is no AEC game."""
    if trained and get_canonical_name(env or trained.env) == get_canonical_name(trained.env):
        return get_game_factory(trained.changed(eval_env_kwargs=trained.eval_env_kwargs | kwargs))
    return get_game_factory(build_config(None, "random", get_canonical_name(str(env)), {"env_kwargs": kwargs}))


def load_player(name: str, game: Game, trust: list[str]) -> Player:
    if name.lower() == RANDOM:
        return choose_random_actions
    if not (Path(name).expanduser().exists() or Path(f"{name}.zip").expanduser().exists()):
        raise UserError(f"No player or run is called {name!r}. Use random, a run directory or a model file.")
    if not has_settings(file := find_model_file(name)):
        return make_agent_player(load(file, trust=trust, device="cpu"), None, game, name)
    agent, config, _ = open_run(file, trust=trust)
    return make_agent_player(agent, config, game, name)
