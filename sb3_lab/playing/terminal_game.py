"""Any PettingZoo game in the terminal, where a person types the numbers of their moves."""

import inspect
import secrets
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from sb3_lab.algorithms.selfplay.config import BOARD_KEY, get_board_shape
from sb3_lab.common.multiagent.game import EnvFactory, Game
from sb3_lab.common.multiagent.probing import has_observable_moves
from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY
from sb3_lab.playing.aec_players import load_player
from sb3_lab.playing.request import PlayRequest
from sb3_lab.runs.evaluation.aec_matches import Player, make_agent_player
from sb3_lab.runs.evaluation.matches import RANDOM
from sb3_lab.runs.reporting.tables import align_columns

HUMAN, AGENT = "human", "agent"


class _Quit(Exception):
    pass


def play_in_terminal(request: PlayRequest, make_game: EnvFactory) -> None:
    if request.lookahead:
        raise UserError(f"{request.env} has no look-ahead. Leave out --lookahead.")
    with closing(_make_text_env(make_game)) as env:
        game = Game(env)
        is_open = has_observable_moves(game)
        names = request.seats or [HUMAN, *[AGENT if request.trained else RANDOM] * (len(game.names) - 1)]
        if len(names) != len(game.names):
            raise UserError(f"{request.env} has {len(game.names)} seats, so --seats takes as many, not {len(names)}.")
        players = [_create_player(name, game, request) for name in names]
        rng = np.random.default_rng(secrets.randbits(32) if request.seed is None else request.seed)
        game.start(int(rng.integers(2**31)))
        try:
            _run_game(game, players, names, rng, is_open)
        except _Quit:
            print("You left the game.")


def _make_text_env(make_game: EnvFactory) -> Any:
    with closing(make_game()) as env:
        has_text = "ansi" in env.metadata.get("render_modes", ())
    has_keyword = any(name in inspect.signature(make_game).parameters for name in ("render_mode", "kwargs"))
    return make_game(render_mode="ansi") if has_text and has_keyword else make_game()


def _create_player(name: str, game: Game, request: PlayRequest) -> Player:
    if name.lower() == HUMAN:
        return _prompt_for_action
    if name.lower() != AGENT:
        return load_player(name, game, request.trust)
    if request.trained is None:
        raise UserError(f"No agent ships for {request.env}. Train one with --algo self-play, and give --agent RUN.")
    return make_agent_player(request.trained.agent, request.trained.config, game, str(request.agent))


def _run_game(game: Game, players: list[Player], names: list[str], rng: np.random.Generator, is_open: bool) -> None:
    """Unless moves are observable (``is_open``), print an opponent's move only after the human has moved."""
    titles = [f"{seat} ({name})" for seat, name in zip(game.names, names, strict=True)]
    viewer = players.index(_prompt_for_action) if _prompt_for_action in players else 0
    pending_messages, last_observation = list[str](), None
    while game.turn:
        seat = game.turn.seat
        [action] = players[seat]([game], rng)
        game.play_or_forfeit(action)
        pending_messages += [f"{titles[seat]} played {action}."] * (players[seat] is not _prompt_for_action)
        if players[seat] is _prompt_for_action or game.turn is None or is_open:
            print(*pending_messages, sep="\n", end="\n" * bool(pending_messages))
            pending_messages.clear()
        last_observation = next((view.observation for view in game.endings if view.seat == viewer), last_observation)
    if last_observation is not None:
        print(f"\n{_format_observation(game, last_observation)}")
    best = [title for title, total in zip(titles, game.returns, strict=True) if total == max(game.returns)]
    totals = ", ".join(f"{title} {total:g}" for title, total in zip(titles, game.returns, strict=True))
    print(f"{f'{best[0]} wins' if len(best) == 1 else 'It is a draw'}. Returns: {totals}.")


def _prompt_for_action(games: Sequence[Game], rng: np.random.Generator) -> list[int]:
    [game] = games
    assert game.turn
    legal = game.legal_actions().tolist()
    print(f"\n{_format_observation(game, game.turn.observation)}")
    ranges = _format_ranges(legal)
    while True:
        try:
            typed = input(f"Your move as {game.names[game.turn.seat]} ({ranges}; q quits): ").strip().lower()
        except EOFError:
            raise _Quit from None
        if typed in ("q", "quit", "exit"):
            raise _Quit
        if typed in map(str, legal):
            return [int(typed)]
        print(f"{typed[:20]!r} is not a legal move.")


def _format_ranges(numbers: list[int]) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def _format_observation(game: Game, observation: Any) -> str:
    """The game's own text; else its first two planes as a board; else the numbers."""
    if getattr(game.env, "render_mode", None) == "ansi" and isinstance(text := game.env.render(), str):
        return text
    parts = observation if isinstance(observation, dict) else {BOARD_KEY: observation}
    if (shape := get_board_shape(game.observation_space)) and shape[2] >= 2 and np.isin(parts[BOARD_KEY], (0, 1)).all():
        return _format_board(np.asarray(parts[BOARD_KEY], bool), game)
    return "\n".join(f"{key}: {value}" for key, value in parts.items() if key != MASK_KEY)


def _format_board(planes: np.ndarray, game: Game) -> str:
    """Where an action is a cell, the empty cells show their numbers. Where it is a column, so does the last line."""
    rows, columns = planes.shape[:2]
    numbers = (np.arange(rows * columns) + game.first_action).astype(str).reshape(rows, columns)
    empty = numbers if game.n_actions - rows * columns in (0, 1) else "."
    cells = np.where(planes[..., 0], "X", np.where(planes[..., 1], "O", empty)).tolist()
    return "\n".join(align_columns(cells + [numbers[0].tolist()] * (game.n_actions == columns), ">" * columns, gap=1))
