"""Play Labyrinth or Flappy Bird in a window or a browser, type moves in a PettingZoo game, or watch any agent."""

import argparse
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

EXAMPLES = """\
  sb3-lab play                                       Labyrinth against the shipped agent
  sb3-lab play --web                                 the same in a browser, where you also choose among your runs
  sb3-lab play --seats human human agent blocker     two people, the agent and a built-in player
  sb3-lab play --env FlappyBird-v0                   flap with the space bar
  sb3-lab play --env Reacher-v0                      watch the shipped agent
  sb3-lab play --agent logs/dqn/CartPole-v1_1        watch your own, or play against it if its game is PettingZoo's"""


def make_parser() -> Parser:
    parser = Parser("play", __doc__, EXAMPLES)
    add = parser.add_argument
    add("--env", metavar="ID", help="default: the agent's own, or Labyrinth-v0")
    add("--agent", metavar="RUN", help="a run or its model file: your opponent in a turn-based game, else watched")
    add("--watch", action="store_true", help="let the agent play in your place")
    add(
        "--seats",
        nargs="+",
        metavar="WHO",
        help="the players in turn order: human, agent, random, a run, or Labyrinth's greedy, search and blocker",
    )
    add("--lookahead", action="store_true", help="Labyrinth agents search one reply ahead")
    add("--best", action="store_true", help="use the agent's best model instead of its final one")
    add_pairs_flag(parser, "--env-kwargs", help="keyword arguments of the environment, such as size:9 or gaps:easy")
    add("--seed", type=make_integer_type(0, MAX_SEED), help="default: a new game each time")
    add_trust_flag(parser)
    add_gym_packages_flag(parser)
    add_instance_limit_flag(parser)
    add = parser.add_argument_group("in a browser").add_argument
    add("--web", action="store_true", help="serve the game as a web page, which needs no display here")
    add("--port", type=make_integer_type(0, 65535), metavar="N", help="default: 8642; 0 picks a free one")
    add(
        "--host",
        nargs="?",
        const="0.0.0.0",
        metavar="ADDRESS",
        help="accept other devices, on all interfaces or on ADDRESS",
    )
    add("--no-browser", action="store_true", help="only print the page's URL")
    add("-f", "--log-folder", metavar="DIR", help="the directory whose runs the page lists (default: logs)")
    return parser


def run(args: argparse.Namespace) -> None:
    from sb3_lab.config.values import parse_pairs
    from sb3_lab.playing.launcher import play

    args.env_kwargs = parse_pairs(args.env_kwargs)
    del args.max_env_instances  # a window opens one instance
    play(**vars(args))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
