"""Lists the distinct legal moves of a batch of observations, with their features.

Moves that share a shift share most features, so these are written once for each *outcome*: a shift, and whether the
move takes the target. What is left for each move is a few facts about its destination.
An outcome is described once for each rival, as if the two played alone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.features.geometry import Frame, build_frame, find_opposite_gates, is_corner_tile
from sb3_lab.games.labyrinth.features.passages import PASSAGE_SETS, find_passages, write_overlaps, write_passages
from sb3_lab.games.labyrinth.features.pawn_features import (
    DESTINATION_FEATURES,
    PROSPECT_FEATURES,
    Goals,
    compute_landmarks,
    write_destination,
    write_prospect,
)
from sb3_lab_envs.labyrinth.board import (
    Board,
    Push,
    carry_pawn,
    carry_treasure,
    count_distinct_rotations,
    distinct_shifts,
    get_push,
    insertions,
    preview,
    reach,
    slide,
    store_regions,
)
from sb3_lab_envs.labyrinth.cells import (
    STRIDE,
    Cells,
    but_first,
    count,
    first,
    first_cell,
    helper,
    kernel,
    load,
    nothing,
    only,
    single,
    some,
    store,
)
from sb3_lab_envs.labyrinth.layout import SIZES
from sb3_lab_envs.labyrinth.observations import read_board

RACE_FEATURES = 16
OUTCOME_FEATURES = RACE_FEATURES + 2 * PROSPECT_FEATURES
# The features of passages come last: the mover's after a find, the rival's, and the target's short of a find.
MOVERS_PASSAGES, RIVALS_PASSAGES, TARGETS_PASSAGES = (OUTCOME_FEATURES + 2 * PASSAGE_SETS * each for each in range(3))
NOT_BARRED = -1


def get_feature_counts(with_passages: bool) -> tuple[int, int]:
    """Return the number of outcome features and of destination features."""
    if with_passages:
        return TARGETS_PASSAGES + PASSAGE_SETS, DESTINATION_FEATURES + PASSAGE_SETS
    return OUTCOME_FEATURES, DESTINATION_FEATURES


class ObservationBatch(NamedTuple):
    """A batch of observations, in the array types that the kernels are compiled for."""

    tiles: np.ndarray
    spare: np.ndarray
    unfound: np.ndarray
    pawns: np.ndarray
    target: np.ndarray
    barred: np.ndarray
    homes: np.ndarray
    cards_left: np.ndarray
    treasures: np.ndarray


class Moves(NamedTuple):
    outcomes: np.ndarray  # float32 [rivals, outcomes, features]; a solo game has one rival, all zeros
    destinations: np.ndarray  # float32 [moves, features]
    outcome_of: np.ndarray  # int64 [moves]
    actions: np.ndarray  # int64 [moves], flat
    starts: np.ndarray  # int64 [batch + 1]: observation i has moves starts[i] to starts[i + 1]


def parse_observations(observations: Mapping[str, Any]) -> ObservationBatch:
    treasures = np.asarray(observations["treasures"])
    if treasures.dtype.kind == "f" and (treasures % 1).any():
        raise UserError("LabyrinthPolicy's observations must not be normalised. Set normalize_observations=False.")
    bits = (np.ascontiguousarray(observations[key], np.int8) for key in ObservationBatch._fields[:3])
    cells = (np.ascontiguousarray(observations[key], np.int64) for key in ObservationBatch._fields[3:])
    batch = ObservationBatch(*bits, *cells)
    _check_shapes(batch)
    return batch


def _check_shapes(batch: ObservationBatch) -> None:
    """Validate the shapes, since the kernels do no bounds checking."""
    count, size, players, treasures = (
        len(batch.tiles),
        batch.tiles.shape[-2],
        batch.pawns.shape[-1],
        batch.unfound.shape[-1],
    )
    shapes = (size, size, 4), (4,), (treasures,), (players,), (1,), (1,), (players,), (players,), (treasures,)
    for key, part, shape in zip(ObservationBatch._fields, batch, shapes, strict=True):
        if part.shape != (count, *shape) or size not in SIZES or not players:
            raise UserError(f"Observation {key} has shape {part.shape}, expected {(count, *shape)}.")


def describe_legal_moves(batch: ObservationBatch, with_passages: bool = False) -> Moves:
    """Each legal move once: of the rotations that give the same tile, the first."""
    regions = _allocate_regions(batch)
    outcomes, moves = _find_regions(batch, regions, np.empty(4 * STRIDE, np.uint16))
    return _describe(batch, regions, outcomes, moves, with_passages)


def describe_actions(batch: ObservationBatch, actions: np.ndarray, with_passages: bool = False) -> Moves:
    """One move for each observation."""
    regions, size = _allocate_regions(batch), batch.tiles.shape[1]
    shift, row, column = np.unravel_index(actions, (regions.shape[1], size, size))
    regions[np.arange(len(actions)), shift, row] = 1 << column
    return _describe(batch, regions, len(actions), len(actions), with_passages)


def _allocate_regions(batch: ObservationBatch) -> np.ndarray:
    """For each observation and shift, the set of destinations to describe."""
    return np.zeros((len(batch.tiles), 16 * (batch.tiles.shape[1] // 2), STRIDE), np.uint16)


def _describe(batch: ObservationBatch, regions: np.ndarray, outcomes: int, moves: int, with_passages: bool) -> Moves:
    of_outcome, of_destination = get_feature_counts(with_passages)
    rivals = range(1, batch.pawns.shape[1]) or range(1)
    result = Moves(
        np.zeros((len(rivals), outcomes, of_outcome), np.float32),
        np.zeros((moves, of_destination), np.float32),
        np.empty(moves, np.int64),
        np.empty(moves, np.int64),
        np.zeros(len(regions) + 1, np.int64),
    )
    for rival in rivals:
        _write_moves(batch, regions, result, rival, np.empty(4 * STRIDE, np.uint16))
    return result


@kernel
def _find_regions(batch: ObservationBatch, regions: np.ndarray, scratch: np.ndarray) -> tuple[int, int]:
    """Fill `regions`, and count the outcomes and the moves."""
    outcomes = moves = 0
    for row in range(len(regions)):
        before = read_board(batch.tiles[row], batch.spare[row], scratch)
        pawn, target = only(batch.pawns[row, 0], before.size), only(batch.target[row, 0], before.size)
        store_regions(regions[row], before, pawn, batch.barred[row, 0])
        for shift in range(regions.shape[1]):
            region = load(regions[row], shift) if shift < distinct_shifts(before) else nothing()
            moved_target = carry_treasure(target, get_push(shift % insertions(before.size), before.size))
            store(regions[row], shift, region)
            outcomes += some(region & moved_target) + some(region - moved_target)
            moves += count(region)
    return outcomes, moves


class RaceState(NamedTuple):
    """What an observation says of the mover and one rival, before the shift."""

    pawn: Cells
    target: Cells
    home: Cells
    cards: int
    rival: int  # turns after the mover; 0 in a solo game
    rival_pawn: Cells
    rival_home: Cells
    rival_cards: int
    min_rival_cards: int
    hidden: Goals  # the treasures that any card face down may show


@helper
def _read_race_state(batch: ObservationBatch, row: int, rival: int, size: int) -> RaceState:
    players, cards = batch.pawns.shape[1], batch.cards_left[row, 0]
    hidden, total = nothing(), 0
    for treasure in range(batch.treasures.shape[1]):
        if batch.unfound[row, treasure] and (cards == 0 or batch.treasures[row, treasure] != batch.target[row, 0]):
            hidden, total = hidden | only(batch.treasures[row, treasure], size), total + 1
    min_cards = batch.cards_left[row, rival]
    for seat in range(1, players):
        min_cards = min(min_cards, batch.cards_left[row, seat])
    return RaceState(
        only(batch.pawns[row, 0], size),
        only(batch.target[row, 0], size),
        only(batch.homes[row, 0], size),
        cards,
        rival,
        only(batch.pawns[row, rival], size),
        only(batch.homes[row, rival], size),
        batch.cards_left[row, rival],
        min_cards,
        Goals(hidden, max(total, 1)),
    )


@helper
def _write_race(out: np.ndarray, race: RaceState, takes_target: bool, spare: int) -> None:
    cards, rival, leader = race.cards - takes_target, race.rival_cards, race.min_rival_cards
    lead = (leader - cards) / np.sqrt(leader + cards + 3.0)
    features = (
        *(1.0 * takes_target, 1.0 * (cards < 0), 1.0 * (cards == 0), 1.0 * (cards == 1), 2 / (2 + cards)),
        *(1.0 * (rival == 0), 1.0 * (rival == 1), 2 / (2 + rival), 1.0 * (leader == 0), 2 / (2 + leader)),
        *(lead / (1 + abs(lead)), 1.0 * (cards < leader), 1.0 * (cards > leader), 2 / (1 + race.hidden.total)),
        *(1.0 * (count_distinct_rotations(spare) == 2), 1.0 * is_corner_tile(spare)),
    )
    for index in range(len(features)):
        out[index] = features[index]


@helper
def _get_hidden_goals(race: RaceState, push: Push) -> Goals:
    hidden = race.hidden
    return Goals(slide(hidden.cells, push, count(hidden.cells) < hidden.total), hidden.total)


@helper
def _write_rival(out: np.ndarray, race: RaceState, board: Board, push: Push) -> None:
    """The next player may not undo this shift, so its line cannot slip back."""
    frame = build_frame(board.size, push.line, push.side ^ 2 if race.rival == 1 else NOT_BARRED)
    pawn = carry_pawn(race.rival_pawn, push)
    goals = _get_hidden_goals(race, push) if race.rival_cards else Goals(race.rival_home, 1)
    region = reach(board, pawn)
    write_prospect(out, RACE_FEATURES + PROSPECT_FEATURES, board, frame, pawn, region, goals)
    _write_passages(out, RIVALS_PASSAGES, board, frame, pawn, region, goals)


@helper
def _write_passages(
    out: np.ndarray, at: int, board: Board, frame: Frame, pawn: Cells, region: Cells, goals: Goals
) -> None:
    if at < len(out):
        landing = find_opposite_gates(board, frame, pawn)
        write_passages(out, at, find_passages(board, frame, pawn, region, landing), goals)


@helper
def _write_shift(
    result: Moves, outcome: int, move: int, race: RaceState, before: Board, shift: int, cells: Cells
) -> Any:
    """Describe the moves to `cells` from row `outcome` and row `move` on, and return the next free rows."""
    board, push = preview(before, shift)
    target, region = carry_treasure(race.target, push), reach(board, cells)
    frame = build_frame(board.size, push.line, NOT_BARRED if race.rival else push.side ^ 2)
    for takes_target in (True, False):
        ends = cells & target if takes_target else cells - target
        if not some(ends):
            continue
        out = result.outcomes[max(race.rival - 1, 0), outcome]
        _write_race(out, race, takes_target, board.spare)
        if not (takes_target and race.cards == 0):  # after a win the board no longer matters
            next_goals = _get_hidden_goals(race, push) if race.cards > 1 else Goals(race.home, 1)
            goals = next_goals if takes_target else Goals(target, 1)
            write_prospect(out, RACE_FEATURES, board, frame, ends & target, region, goals)
            if takes_target:
                _write_passages(out, MOVERS_PASSAGES, board, frame, target, region, goals)
            if race.rival:
                _write_rival(out, race, board, push)
        if not takes_target and race.rival <= 1:
            _write_destinations(result.destinations, move, ends, target, compute_landmarks(board, frame, target))
        if not takes_target and len(out) > TARGETS_PASSAGES:
            _write_approaches(out, result.destinations[move:], board, frame, region, ends, target)
        while some(ends):
            result.outcome_of[move] = outcome
            result.actions[move] = shift * board.size**2 + first_cell(ends, board.size)
            ends, move = but_first(ends), move + 1
        outcome += 1
    return outcome, move


@helper
def _write_destinations(out: np.ndarray, move: int, ends: Cells, target: Cells, marks: tuple[Cells, ...]) -> None:
    while some(ends):
        write_destination(out[move], single(first(ends)), target, marks)
        ends, move = but_first(ends), move + 1


@helper
def _write_approaches(
    out: np.ndarray, destinations: np.ndarray, board: Board, frame: Frame, region: Cells, ends: Cells, target: Cells
) -> None:
    """A passage leads both ways, so the target's own show where to wait for it."""
    result = find_passages(board, frame, target, reach(board, target), nothing())
    write_overlaps(out, TARGETS_PASSAGES, result, region - target)
    for move in range(count(ends)):
        write_overlaps(destinations[move], DESTINATION_FEATURES, result, single(first(ends)))
        ends = but_first(ends)


@kernel
def _write_moves(batch: ObservationBatch, regions: np.ndarray, result: Moves, rival: int, scratch: np.ndarray) -> None:
    outcome = move = 0
    for row in range(len(regions)):
        before = read_board(batch.tiles[row], batch.spare[row], scratch)
        race = _read_race_state(batch, row, rival, before.size)
        for shift in range(regions.shape[1]):
            cells = load(regions[row], shift)
            if some(cells):
                outcome, move = _write_shift(result, outcome, move, race, before, shift, cells)
        result.starts[row + 1] = move
