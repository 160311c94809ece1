"""Opens the window, web server or terminal game that `play`'s flags select."""

from pathlib import Path
from typing import Any

from sb3_lab.common.multiagent.registry import SeatEnvCreator, find_game_creator
from sb3_lab.config.environments import find_spec, get_canonical_name, get_env_module
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.playing import loop
from sb3_lab.playing.request import PlayRequest, open_agent, open_shipped_agent
from sb3_lab.registry import DEFAULT_ENV, get_game_spec, get_game_specs
from sb3_lab.runs.reporting.hints import format_command


def play(env: str | None, agent: str | None, gym_packages: list[str], **flags: Any) -> None:
    if agent and agent.isalpha() and not (Path(agent).exists() or Path(f"{agent}.zip").exists()):
        raise UserError(f"There is no run at --agent {agent}. For a built-in player, use --seats human {agent}.")
    trained = open_agent(agent, flags["best"], flags["trust"]) if agent else None
    trained_env_id = get_canonical_name(trained.config.env) if trained else None
    request = PlayRequest(get_canonical_name(env or trained_env_id or DEFAULT_ENV), agent, trained, **flags)
    packages = [*gym_packages, *(trained.config.gym_packages if trained else ())]  # `open_agent` checked their trust
    if packages or get_env_module(request.env):
        find_spec(request.env, packages)  # Importing them may register a game.
    is_builtin = get_game_spec(request.env).name in [game.name for game in get_game_specs()]
    if not (is_builtin or request.web or request.watch) and _try_terminal_game(request, packages):
        return
    known_env_ids = [env_id for game in get_game_specs() for env_id in game.envs]
    if trained_env_id and get_game_spec(trained_env_id).name != get_game_spec(request.env).name:
        raise _build_env_mismatch_error(request, trained_env_id)
    if not (trained_env_id or is_builtin):
        hint = format_suggestion(request.env, known_env_ids)
        raise UserError(f"--env {request.env!r} is not one of our games.{hint} For others, give --agent RUN.")
    (_serve if request.web else _open_window)(request)


def _try_terminal_game(request: PlayRequest, packages: list[str]) -> bool:
    if not (request.trained or get_env_module(request.env) or find_game_creator(request.env)):
        return False
    if not isinstance(find_spec(request.env, packages).entry_point, SeatEnvCreator):
        return False
    from sb3_lab.playing.aec_players import resolve_game_factory  # needs torch
    from sb3_lab.playing.terminal_game import play_in_terminal

    config = request.trained.config if request.trained else None
    if make_game := resolve_game_factory(request.env, config, request.env_kwargs):
        play_in_terminal(request, make_game)
    return make_game is not None


def _serve(request: PlayRequest) -> None:
    if (serve := get_game_spec(request.env).web) is None:
        served = " and ".join(game.name for game in get_game_specs() if game.web)
        raise UserError(f"{request.env} has no web page; {served} has one. Leave out --web for a window.")
    serve(request)


def _open_window(request: PlayRequest) -> None:
    if request.host or request.port is not None or request.no_browser or request.log_folder:
        raise UserError("--host, --port, --no-browser and --log-folder are for the web page. Add --web.")
    spec = get_game_spec(request.env)
    # First, since a task that draws nothing cannot be recorded either.
    game = (spec.window and spec.window(request)) or _create_viewer(request)
    if not loop.has_display():
        recording = format_command("evaluate", request.agent or request.env, "--video", "game.gif", trust=request.trust)
        browsing = "Add --web to play in a browser. " if spec.web else ""
        raise UserError(f"There is no display to open a window on. {browsing}To record a game, run: {recording}")
    loop.run_window(game)


def _create_viewer(request: PlayRequest) -> loop.WindowGame:
    from sb3_lab.playing.episode_viewer import EpisodeViewer  # needs torch

    request.validate_no_seats()
    trained = request.trained or open_shipped_agent(request.env)
    if (trained_env_id := get_canonical_name(trained.config.env)) != request.env:
        raise _build_env_mismatch_error(request, trained_env_id)
    config = trained.config.changed(eval_env_kwargs=trained.config.eval_env_kwargs | request.env_kwargs)
    return EpisodeViewer(trained.agent, config, request.seed)


def _build_env_mismatch_error(request: PlayRequest, trained_env_id: str) -> UserError:
    return UserError(f"{request.agent} was trained on {trained_env_id}, not {request.env}. Leave out --env.")
