"""The built-in players. Each kernel writes the mover's flat action for each of `env_indices`; ties are random."""

import numpy as np

from sb3_lab_envs.labyrinth.board import (
    MOST_SHIFTS,
    Board,
    Push,
    apply_shift,
    carry_pawn,
    carry_treasure,
    count_distinct_rotations,
    distinct_shifts,
    get_opposite_insertion,
    get_push,
    insertions,
    preview,
    reach,
    rotate_tile,
    slide,
    store_regions,
)
from sb3_lab_envs.labyrinth.cells import (
    STRIDE,
    Cells,
    beside,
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
)
from sb3_lab_envs.labyrinth.rules import Game, can_shift, get_board, get_target
from sb3_lab_envs.streams import random_below

HOME_COVERAGE = 48
TAKES_TARGET, WINS = 1_000, 2_000  # above any other merit
OUT_OF_REACH = 99  # the distance to a target on the spare

Choice = tuple[int, int, int]  # the best merit so far, how many moves share it, and the flat action picked


@helper
def make_empty_choice() -> Choice:
    return -WINS, 0, 0


@helper
def update_choice(choice: Choice, move_score: int, action: int, streams: np.ndarray, env_index: int) -> Choice:
    best, ties, picked = choice
    if move_score != best:
        return (move_score, 1, action) if move_score > best else choice
    return best, ties + 1, action if random_below(streams, env_index, ties + 1) == 0 else picked


@helper
def encode_action(shift: int, destination: Cells, size: int) -> int:
    return shift * size * size + first_cell(destination, size)


@helper
def outlook(game: Game, shift: int) -> tuple[Board, Push, Cells, Cells]:
    """After a shift: the board, the push, the mover's region and the mover's target."""
    board, push = preview(get_board(game), shift)
    region = reach(board, carry_pawn(only(game.pawns[game.mover], game.size), push))
    return board, push, region, carry_treasure(only(get_target(game, game.mover), game.size), push)


@kernel
def choose_random_moves(games: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, actions: np.ndarray) -> None:
    for index, env_index in enumerate(env_indices):
        game, choice = games[env_index], make_empty_choice()
        for shift in range(4 * insertions(game.size)):
            region = outlook(game, shift)[2] if can_shift(game, shift) else nothing()
            while some(region):
                choice = update_choice(choice, 0, encode_action(shift, region, game.size), streams, env_index)
                region = but_first(region)
        actions[index] = choice[2]


@helper
def find_nearest(region: Cells, target: Cells, limit: int) -> tuple[int, Cells]:
    """The cells of `region` at the least Manhattan distance from `target`; none if that is beyond `limit`."""
    if not some(target):
        return OUT_OF_REACH, region if limit >= OUT_OF_REACH else nothing()
    gap, around = 0, target
    while gap < limit and not some(around & region):
        gap, around = gap + 1, around | beside(around)
    return gap, around & region


@kernel
def choose_greedy_moves(games: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, actions: np.ndarray) -> None:
    regions = np.empty(MOST_SHIFTS * STRIDE, np.uint16)
    for index, env_index in enumerate(env_indices):
        game, choice = games[env_index], make_empty_choice()
        size, target = game.size, only(get_target(game, game.mover), game.size)
        store_regions(regions, get_board(game), only(game.pawns[game.mover], size), game.barred)
        for insertion in range(insertions(size)):
            moved_target = carry_treasure(target, get_push(insertion, size))
            for rotation in range(0 if insertion == game.barred else count_distinct_rotations(game.spare)):
                shift = rotation * insertions(size) + insertion
                gap, ends = find_nearest(load(regions, shift), moved_target, -choice[0])
                while some(ends):
                    choice = update_choice(choice, -gap, encode_action(shift, ends, size), streams, env_index)
                    ends = but_first(ends)
        actions[index] = choice[2]


@helper
def reach_by_any_rotation(board: Board, push: Push, start: Cells) -> Cells:
    region = nothing()
    for rotation in range(count_distinct_rotations(board.spare)):
        region = region | reach(apply_shift(board, push, rotate_tile(board.spare, rotation)), start)
    return region


@helper
def count_reaching_insertions(board: Board, barred: int, pawn: Cells, target: Cells) -> int:
    total = 0
    for insertion in range(insertions(board.size)):
        if insertion != barred:
            push = get_push(insertion, board.size)
            total += some(reach_by_any_rotation(board, push, carry_treasure(target, push)) & carry_pawn(pawn, push))
    return total


@helper
def compute_coverage(board: Board, barred: int, pawn: Cells, prizes: Cells, prize_on_spare: bool) -> int:
    """How many of `prizes` some next shift would put in the pawn's reach."""
    covered, spare_covered = nothing(), False
    for insertion in range(insertions(board.size)):
        if insertion != barred:
            push = get_push(insertion, board.size)
            region = reach_by_any_rotation(board, push, carry_pawn(pawn, push))
            covered = covered | slide(
                region, get_push(get_opposite_insertion(insertion, board.size), board.size), False
            )
            spare_covered |= some(region & push.entry)
    return count(covered & prizes) + (prize_on_spare and spare_covered)


@helper
def compute_seat_coverage(game: Game, seat: int, shift: int, pawn: Cells, heading_home: bool) -> int:
    size = game.size
    board, push = preview(get_board(game), shift)
    barred = get_opposite_insertion(shift % insertions(size), size)
    if heading_home:
        return HOME_COVERAGE * compute_coverage(board, barred, pawn, only(game.homes[seat], size), some(nothing()))
    prizes = nothing()
    for treasure in range(game.treasure_count):
        prizes = prizes | carry_treasure(only(game.treasures[treasure], size), push)
    return compute_coverage(board, barred, pawn, prizes, count(prizes) < game.treasure_count)


@helper
def compute_blocking_score(game: Game, shift: int, push: Push, target: Cells) -> int:
    """Twice what the blocker maximises among the shifts that reach its target."""
    seat, rival = game.mover, (game.mover + 1) % game.players
    if game.cards_left[seat] == 0:
        return WINS
    own_coverage = compute_seat_coverage(game, seat, shift, target, game.cards_left[seat] == 1)
    if rival == seat:
        return own_coverage
    rival_pawn = carry_pawn(only(game.pawns[rival], game.size), push)
    return own_coverage - 2 * compute_seat_coverage(game, rival, shift, rival_pawn, game.cards_left[rival] == 0)


@helper
def take_target(game: Game, blocks: bool, streams: np.ndarray, env_index: int) -> Choice:
    choice = make_empty_choice()
    for shift in range(distinct_shifts(get_board(game))):
        _, push, region, target = outlook(game, shift)
        if can_shift(game, shift) and some(region & target):
            move_score = compute_blocking_score(game, shift, push, target) if blocks else 0
            choice = update_choice(
                choice, TAKES_TARGET + move_score, encode_action(shift, target, game.size), streams, env_index
            )
    return choice


@helper
def prepare_next_turn(game: Game, streams: np.ndarray, env_index: int) -> Choice:
    choice = make_empty_choice()
    for shift in range(distinct_shifts(get_board(game))):
        board, _, region, target = outlook(game, shift)
        barred = get_opposite_insertion(shift % insertions(game.size), game.size)
        while can_shift(game, shift) and some(region):
            move_score = count_reaching_insertions(board, barred, single(first(region)), target)
            choice = update_choice(choice, move_score, encode_action(shift, region, game.size), streams, env_index)
            region = but_first(region)
    return choice


@kernel
def choose_search_moves(
    games: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, actions: np.ndarray, blocks: bool
) -> None:
    """The search player, or with `blocks` the blocker."""
    for index, env_index in enumerate(env_indices):
        choice = take_target(games[env_index], blocks, streams, env_index)
        if choice[1] == 0:
            choice = prepare_next_turn(games[env_index], streams, env_index)
        actions[index] = choice[2]
