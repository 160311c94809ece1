"""Labyrinth by the rulebook, in plain Python: tiles are objects in lists, with their treasures and pawns on them."""

from dataclasses import dataclass, field

import numpy as np

STEPS = {"N": (-1, 0), "E": (0, 1), "S": (1, 0), "W": (0, -1)}
FACING = dict(zip("NESW", "SWNE", strict=True))
CLOCKWISE = dict(zip("NESW", "ESWN", strict=True))


@dataclass
class Tile:
    sides: set
    things: set = field(default_factory=set)

    def copy(self):
        return Tile(set(self.sides), set(self.things))


def get_open_sides(flags):
    return {side for side, flag in zip("NESW", flags, strict=True) if flag}


class Maze:
    def __init__(self, position):
        self.size = len(position["tiles"])
        self.tiles = [Tile(get_open_sides(flags)) for row in position["tiles"] for flags in row]
        self.tiles.append(Tile(get_open_sides(position["spare"])))
        self.barred = int(np.ravel(position.get("barred", -1))[0])
        self.tiles[int(np.ravel(position["target"])[0])].things.add("target")
        for piece_type, key in (("pawn", "pawns"), ("treasure", "treasures")):
            for number, cell in enumerate(position.get(key, ())):
                self.tiles[cell].things.add((piece_type, number))

    def where(self, thing):
        return next(cell for cell, tile in enumerate(self.tiles) if thing in tile.things)

    def shifts(self):
        insertions = [insertion for insertion in range(4 * (self.size // 2)) if insertion != self.barred]
        return [(rotation, insertion) for rotation in range(4) for insertion in insertions]

    def after(self, rotation, insertion):
        maze = object.__new__(Maze)
        maze.size, maze.tiles = self.size, list(self.tiles)
        side, k = divmod(insertion, self.size // 2)
        maze.barred = (side + 2) % 4 * (self.size // 2) + k
        column, row = range(2 * k + 1, self.size**2, self.size), range((2 * k + 1) * self.size, (2 * k + 2) * self.size)
        line = [column, row[::-1], column[::-1], row][side]
        spare, dropped = self.tiles[-1].copy(), self.tiles[line[-1]].copy()
        for _ in range(rotation):
            spare.sides = {CLOCKWISE[opening] for opening in spare.sides}
        riders = {thing for thing in dropped.things if thing[0] == "pawn"}
        spare.things, dropped.things = spare.things | riders, dropped.things - riders
        for cell, tile in zip([*line, -1], [spare, *(self.tiles[cell] for cell in line[:-1]), dropped], strict=True):
            maze.tiles[cell] = tile
        return maze

    def reachable(self, pawn=0):
        visited = [self.where(("pawn", pawn))]
        for cell in visited:
            for side in self.tiles[cell].sides:
                row, column = cell // self.size + STEPS[side][0], cell % self.size + STEPS[side][1]
                beyond, inside = row * self.size + column, 0 <= row < self.size and 0 <= column < self.size
                if inside and FACING[side] in self.tiles[beyond].sides and beyond not in visited:
                    visited.append(beyond)
        return visited

    def walk(self, cell):
        start = self.where(("pawn", 0))
        self.tiles[start], self.tiles[cell] = self.tiles[start].copy(), self.tiles[cell].copy()
        self.tiles[start].things.remove(("pawn", 0))
        self.tiles[cell].things.add(("pawn", 0))
        return self

    def played(self, action):
        rotation, insertion, cell = np.unravel_index(action, (4, 4 * (self.size // 2), self.size**2))
        return self.after(rotation, insertion).walk(cell)

    def mask(self):
        mask = np.zeros((4, 4 * (self.size // 2), self.size**2), np.int8)
        for rotation, insertion in self.shifts():
            mask[rotation, insertion, self.after(rotation, insertion).reachable()] = 1
        return mask.ravel()

    def flags(self):
        return np.array([[side in tile.sides for side in "NESW"] for tile in self.tiles])

    def is_target_reachable(self):
        return self.where("target") in self.reachable()

    def is_solvable_in(self, turns):
        mazes = (self.after(*shift) for shift in self.shifts())
        if turns == 1:
            return any(maze.is_target_reachable() for maze in mazes)
        return any(maze.walk(cell).is_solvable_in(turns - 1) for maze in mazes for cell in maze.reachable())


def drawn(rows, spare="│", **extra_fields):
    """A position from rows of box-drawing characters."""

    def flags(glyph):
        return ["·╵╶└╷│┌├╴┘─┴┐┤┬┼".index(glyph) >> side & 1 for side in range(4)]

    return {"tiles": [[flags(glyph) for glyph in row] for row in rows], "spare": flags(spare), **extra_fields}


def flat(rotation, insertion, destination, size=5):
    return (rotation * 4 * (size // 2) + insertion) * size * size + destination
