"""Play a round-robin tournament in a turn-based game, from every seat, and print win rates and Elo ratings."""

import argparse
import json
from collections.abc import Sequence

from sb3_lab.config.cli import (
    MAX_SEED,
    Parser,
    add_gym_packages_flag,
    add_instance_limit_flag,
    add_pairs_flag,
    add_trust_flag,
    make_integer_type,
    run_command,
    run_program,
)
from sb3_lab.errors import UserError

EXAMPLES = """\
  sb3-lab tournament logs/dqn/Labyrinth-v0_1 greedy search blocker
  sb3-lab tournament Labyrinth-v0+lookahead blocker --games 200
  sb3-lab tournament Labyrinth-v0 greedy --players 4 --only-first
  sb3-lab tournament logs/self-play/classic-connect_four-v3_[12] random"""


def make_parser() -> Parser:
    parser = Parser("tournament", __doc__, EXAMPLES)
    add = parser.add_argument
    add(
        "entrants",
        nargs="*",
        metavar="PLAYER",
        help="random, a run or a model file. Labyrinth also has greedy, search, blocker, Labyrinth-v0 (the shipped"
        " agent), and +lookahead after an agent",
    )
    add("--env", metavar="ID", help="default: the game of the first run, or Labyrinth-v0")
    add_pairs_flag(parser, "--env-kwargs", help="keyword arguments of the game")
    add("--games", type=make_integer_type(1, 10**7), default=1000, metavar="N", help="per pairing (default: 1000)")
    add(
        "--seed",
        type=make_integer_type(0, MAX_SEED),
        default=0,
        help="the seed of the games, which every pairing shares (default: 0)",
    )
    add(
        "--opening",
        type=make_integer_type(0),
        metavar="N",
        help="random moves that open a PettingZoo game (default: 2)",
    )
    add("--only-first", action="store_true", help="play only the first player's pairings")
    add("--json", action="store_true", help="print one JSON list and nothing else")
    add_trust_flag(parser)
    add_gym_packages_flag(parser)
    add_instance_limit_flag(parser)
    add = parser.add_argument_group("shorthands for --env-kwargs, if the game has them").add_argument
    add("--size", type=int, choices=range(5, 14, 2), help="Labyrinth's board size (default: 7)")
    add("--players", type=int, choices=(2, 3, 4), help="seats; all but one go to the opponent (default: 2)")
    add("--max-turns", type=make_integer_type(1), metavar="N", help="the turn limit per seat (default: 200)")
    return parser


def run(args: argparse.Namespace) -> None:
    if len(args.entrants) == 1 or len(args.entrants) > len(set(args.entrants)):
        raise UserError(f"Name at least two players, each once. Got: {' '.join(args.entrants)}")
    from sb3_lab.config.values import parse_pairs
    from sb3_lab.playing.tournament import TournamentRequest, play_tournament
    from sb3_lab.runs.reporting.standings import format_standings, standings

    flags = {name: value for name in ("size", "players", "max_turns") if (value := getattr(args, name))}
    kwargs, trust = parse_pairs(args.env_kwargs) | flags, [*args.trust, *args.gym_packages]
    request = TournamentRequest(
        args.entrants, args.env, kwargs, args.games, args.seed, args.opening, trust, args.max_env_instances
    )
    matches = play_tournament(request, args.only_first, args.gym_packages)
    print(json.dumps(standings(matches)) if args.json else format_standings(matches))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
