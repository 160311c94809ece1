"""The `ansi` picture: corridors in box-drawing characters, each cell five columns wide."""

from sb3_lab_envs.labyrinth.board import BOTTOM, LEFT, RIGHT, TOP, E, W
from sb3_lab_envs.labyrinth.scene import SEAT_NAMES, Scene

JUNCTIONS = "·╵╶└╷│┌├╴┘─┴┐┤┬┼"  # by tile
ARROWS = {TOP: "v", RIGHT: "<", BOTTOM: "^", LEFT: ">"}


def describe(scene: Scene) -> str:
    rows = [_format_row(scene, row) for row in range(scene.size)]
    return "\n".join([_format_edge(scene, TOP), *rows, _format_edge(scene, BOTTOM), *_format_status(scene)]) + "\n"


def _format_arrow(scene: Scene, side: int, line: int) -> str:
    if line % 2 == 0:
        return " "
    return "x" if side * (scene.size // 2) + line // 2 == scene.barred else ARROWS[side]


def _format_edge(scene: Scene, side: int) -> str:
    return ("  " + "".join(_format_arrow(scene, side, column).center(5) for column in range(scene.size))).rstrip()


def _format_row(scene: Scene, row: int) -> str:
    cells = "".join(_format_cell(scene, row * scene.size + column) for column in range(scene.size))
    return f"{_format_arrow(scene, LEFT, row)} {cells} {_format_arrow(scene, RIGHT, row)}".rstrip()


def _format_cell(scene: Scene, cell: int) -> str:
    """A pawn's initial goes left of the junction, and the target's star right of it."""
    tile = scene.tiles[cell]
    west, east = ("─" if tile & side else " " for side in (W, E))
    pawn = SEAT_NAMES[scene.pawns.index(cell)][0] if cell in scene.pawns else west
    return west + pawn + JUNCTIONS[tile] + ("*" if cell == scene.target else east) + east


def _format_status(scene: Scene) -> list[str]:
    lines = [f"Spare: {_format_cell(scene, scene.size**2)}   * target   x barred"]
    for seat, (pawn, cards) in enumerate(zip(scene.pawns, scene.cards_left, strict=True)):
        name = SEAT_NAMES[seat] + (" (agent)" if seat == scene.viewer else "")
        progress = "has won" if seat == scene.winner else f"cards left: {cards}" if cards else "heading home"
        lines.append(f"{name} at {divmod(pawn, scene.size)}, {progress}")
    return lines
