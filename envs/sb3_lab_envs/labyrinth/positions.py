"""Positions that users write down: checking them, and setting a game to one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_lab_envs.labyrinth.cells import STRIDE
from sb3_lab_envs.labyrinth.observations import Observation
from sb3_lab_envs.labyrinth.rules import MOST_PLAYERS
from sb3_lab_envs.labyrinth.tables import Tables, validate_size

REQUIRED = ("tiles", "spare", "pawns", "target")
OBSERVED = ("barred", "homes", "cards_left", "treasures", "unfound", "action_mask", "phase")


class Position(NamedTuple):
    size: int
    openings: np.ndarray  # as in `rules.GAME`
    spare: int
    pawns: np.ndarray
    target: int
    barred: int


def read_position(fields: Any) -> Position:
    _validate_keys(fields)
    tiles = _read_integers(fields, "tiles", 0, 1)
    if tiles.ndim != 3 or tiles.shape[1:] != (len(tiles), 4):
        raise ValueError(f"A position's tiles must have shape (size, size, 4), not {tiles.shape}.")
    size = validate_size(len(tiles))
    openings = np.zeros((4, STRIDE), np.uint16)
    openings[:, :size] = (tiles << np.arange(size)[:, None]).sum(axis=1).T
    pawns = _read_integers(fields, "pawns", 0, size * size - 1).ravel()
    if not 1 <= len(pawns) <= MOST_PLAYERS:
        raise ValueError(f"A position has 1 to {MOST_PLAYERS} pawns, not {len(pawns)}.")
    spare = int((_read_integers(fields, "spare", 0, 1, count=4) << np.arange(4)).sum())
    barred = _read_integers(fields, "barred", -1, 4 * (size // 2) - 1, count=1).item() if "barred" in fields else -1
    return Position(
        size, openings.ravel(), spare, pawns, _read_integers(fields, "target", 0, size * size, 1).item(), barred
    )


def set_position(tables: Tables, env_indices: np.ndarray, fields: Any) -> None:
    """Deal, then lay the position out with seat 0 to move. Nothing changes if it is refused."""
    position = read_position(fields)
    if (position.size, len(position.pawns)) != (tables.size, tables.players):
        found, expected = (
            f"size {position.size} and {len(position.pawns)} pawn(s)",
            f"{tables.size} and {tables.players}",
        )
        raise ValueError(
            f"The position has {found}, but the environment has {expected}: set size= and players= to match."
        )
    extras = _read_extras(fields, position, tables)
    tables.deal(env_indices)
    for env_index in env_indices:
        game = tables.games[env_index]
        game["openings"], game["spare"], game["barred"] = position.openings, position.spare, position.barred
        for key, values in (extras | {"pawns": position.pawns}).items():
            game[key][: len(values)] = values
        _arrange_cards(game, position.target)


def make_tables(observations: Observation, copies: int = 1) -> Tables:
    """Games that look like a batch of observations to seat 0, each `copies` times. Hidden cards are made up."""
    count, size, *_ = observations["tiles"].shape
    tables = Tables(count * copies, size, observations["pawns"].shape[1])
    for row in range(count):
        set_position(tables, np.array([row * copies]), {key: part[row] for key, part in observations.items()})
    tables.games[:] = np.repeat(tables.games[::copies], copies)
    return tables


def _read_extras(fields: Mapping, position: Position, tables: Tables) -> dict[str, np.ndarray]:
    """The public parts of an observation that a position may leave to the deal."""
    spaces: Any = tables.space
    extras = {
        key: _read_integers(fields, key, 0, np.max(getattr(spaces[key], "high", 1)), spaces[key].shape[0])
        for key in ("homes", "cards_left", "treasures", "unfound")
        if key in fields
    }
    cards = extras.get("cards_left", spaces["cards_left"].high)
    if "unfound" in extras and extras["unfound"].sum() < cards.sum():
        raise ValueError("The position has more cards_left than unfound treasures.")
    if cards[0] == 0 and position.target != extras.get("homes", tables.homes)[0]:
        raise ValueError("With no cards_left, the position's target must be the mover's home.")
    return extras


def _arrange_cards(game: Any, target: int) -> None:
    """Deal from the unfound treasures, with the one at `target` on top of seat 0's cards."""
    players, treasures, deck = game["players"], game["treasures"], game["deck"]
    pile = [card for card in deck[: game["treasure_count"]] if game["unfound"][card]]
    if game["cards_left"][0]:
        top = next((card for card in pile if treasures[card] == target), pile[0])
        treasures[treasures == target] = treasures[top]  # a found treasure makes room
        treasures[top] = target
        pile.sort(key=lambda card: card != top)
    held = [depth * players + seat for seat in range(players) for depth in reversed(range(game["cards_left"][seat]))]
    deck[held] = pile[: len(held)]


def _validate_keys(fields: Any) -> None:
    if not isinstance(fields, Mapping) or not all(key in fields for key in REQUIRED):
        raise ValueError(f"A position is a dict of {', '.join(REQUIRED)} and optionally barred.")
    if unknown := [key for key in fields if key not in REQUIRED + OBSERVED]:
        raise ValueError(f"A position has no key {unknown[0]!r}. Its keys are: {', '.join(REQUIRED + OBSERVED)}.")


def _read_integers(fields: Mapping, key: str, low: int, high: int, count: int | None = None) -> np.ndarray:
    values = np.asarray(fields[key])
    if values.dtype.kind not in "iubf" or not ((low <= values) & (values <= high) & (values % 1 == 0)).all():
        raise ValueError(f"A position's {key} must hold whole numbers from {low} to {high}.")
    if count is not None and values.size != count:
        raise ValueError(f"A position's {key} must hold {count} number(s), not {values.size}.")
    return values.astype(np.int64) if count is None else values.astype(np.int64).ravel()
