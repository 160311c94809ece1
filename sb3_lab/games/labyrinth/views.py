"""Index tables for windows of the board, centred on a cell and oriented by an insertion. They encode no game rule."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

SIDES = 4


class Facing(NamedTuple):
    """One of the board's eight symmetries, chosen so that an insertion pushes down from the top."""

    cells: np.ndarray  # [size, size]: the board's own number for each cell
    sides: np.ndarray  # the board's own side for up, right, down and left
    line: int  # the pushed column

    def locate(self, centre: int) -> tuple[int, int]:
        """Return the row and column of ``centre``; for the spare tile, those of the board's middle."""
        size = len(self.cells)
        return divmod(int((self.cells == centre).argmax()), size) if centre < size * size else (size // 2, size // 2)


def _iter_facings(size: int, insertion: int) -> Iterator[Facing]:
    side, k = divmod(insertion, size // 2)
    cells, line = np.rot90(np.arange(size * size).reshape(size, size), side), 1 + 2 * k
    line = line if side < 2 else size - 1 - line
    yield Facing(cells, (side + np.arange(SIDES)) % SIDES, line)
    yield Facing(cells[:, ::-1], (side - np.arange(SIDES)) % SIDES, size - 1 - line)


class Views(nn.Module):
    """A view is a square window, mirrored so that the pushed line is not left of its centre.

    Each table has a row for each view, ``centre * insertions + insertion``. The index after the last stands for what
    is off the board, or out of the window.
    """

    cells: Tensor  # [views, window]: the cell at each point of the window
    openings: Tensor  # [views, inputs]: each point's four sides in the flattened tiles, then the pushed line's again
    inputs: Tensor  # [inputs]: the indices, out of 2 * window * 4, that are not zero in every view
    spare: Tensor  # [views, rotations * 4]: the spare's sides as each rotation shows them
    points: Tensor  # [views, cells]: the point of the window that each cell has
    kind: Tensor  # [views]: the same for views that a symmetry makes alike
    cell_kinds: Tensor  # [views, cells]: likewise for a view with one cell marked

    def __init__(self, size: int, radius: int) -> None:
        super().__init__()
        self.insertions, self.window = SIDES * (size // 2), (2 * radius + 1) ** 2
        views = itertools.product(range(size * size + 1), range(self.insertions))
        rows = [_build_view(size, radius, centre, insertion) for centre, insertion in views]
        tables = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        kinds, tables["kind"] = np.unique(tables["kind"], return_inverse=True)
        tables["cell_kinds"] += tables["kind"][:, None] * size * size
        self.kinds = len(kinds)
        tables["inputs"] = np.flatnonzero((tables["openings"] < SIDES * size * size).any(axis=0))
        tables["openings"] = tables["openings"][:, tables["inputs"]]
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table.astype(np.int32, order="C")), persistent=False)

    def around(self, centres: Tensor, insertions: Tensor) -> Tensor:
        return centres.long() * self.insertions + insertions


def _build_view(size: int, radius: int, centre: int, insertion: int) -> dict[str, np.ndarray]:
    facing = max(_iter_facings(size, insertion), key=lambda view: (view.line - view.locate(centre)[1], view.line))
    (row, column), width, outside = facing.locate(centre), 2 * radius + 1, size * size
    cells = np.pad(facing.cells, radius, constant_values=outside)[row : row + width, column : column + width].ravel()
    points = np.full(outside + 1, width * width)
    points[cells] = np.arange(width * width)
    is_pushed = np.arange(width * width) % width - radius == facing.line - column
    return {
        "cells": cells,
        "openings": (SIDES * np.append(cells, np.where(is_pushed, cells, outside))[:, None] + facing.sides).ravel(),
        "spare": ((facing.sides - np.arange(SIDES)[:, None]) % SIDES).ravel(),
        "points": points[:outside],
        "kind": np.array((row * size + column if centre < outside else outside) * size + facing.line),
        "cell_kinds": facing.cells.ravel().argsort(),
    }
