"""A plain snapshot of a game, for drawing."""

from dataclasses import dataclass

import numpy as np

from sb3_lab_envs.labyrinth.cells import STRIDE
from sb3_lab_envs.labyrinth.rules import NOBODY, Game

SEAT_NAMES = ("Red", "Blue", "Green", "Yellow")


@dataclass(frozen=True)
class Scene:
    """Lists run by seat, not from the mover. Cell `size * size` is the spare."""

    size: int
    tiles: list[int]  # by cell, the spare last; N = 1, E = 2, S = 4, W = 8
    treasures: dict[int, int]  # cell to treasure number, for those not yet found
    pawns: list[int]
    homes: list[int]
    cards_left: list[int]
    barred: int
    mover: int
    winner: int | None
    viewer: int | None  # the seat whose card is shown
    card: int | None  # the viewer's treasure; None when heading home
    target: int | None  # the viewer's target cell


def make_scene(game: Game, viewer: int | None) -> Scene:
    size, players = int(game["size"]), int(game["players"])
    sides = game["openings"].reshape(4, STRIDE, 1)[:, :size] >> np.arange(size) & 1
    tiles = (sides << np.arange(4).reshape(4, 1, 1)).sum(axis=0).ravel()
    card, target = (None, None) if viewer is None else _aim(game, viewer)
    return Scene(
        size=size,
        tiles=[*tiles.tolist(), int(game["spare"])],
        treasures={int(game["treasures"][number]): number for number in game["unfound"].nonzero()[0].tolist()},
        pawns=game["pawns"][:players].tolist(),
        homes=game["homes"][:players].tolist(),
        cards_left=game["cards_left"][:players].tolist(),
        barred=int(game["barred"]),
        mover=int(game["mover"]),
        winner=None if game["winner"] == NOBODY else int(game["winner"]),
        viewer=None if viewer is None else int(viewer),
        card=card,
        target=target,
    )


def _aim(game: Game, seat: int) -> tuple[int | None, int]:
    if not game["cards_left"][seat]:
        return None, int(game["homes"][seat])
    card = int(game["deck"][(game["cards_left"][seat] - 1) * game["players"] + seat])
    return card, int(game["treasures"][card])
