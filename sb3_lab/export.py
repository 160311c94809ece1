"""Export a trained agent to a file that runs without sb3_lab."""

import argparse
from collections.abc import Sequence

from sb3_lab.config.cli import Parser, add_instance_limit_flag, add_trust_flag, run_command, run_program

EXAMPLES = """\
  sb3-lab export logs/dqn/CartPole-v1_1 agent.onnx
  sb3-lab export logs/sac/Hopper-v5_1 agent.zip --best
  sb3-lab export FlappyBird-v0 bird.pt2"""


def make_parser() -> Parser:
    parser = Parser("export", __doc__, EXAMPLES)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory, a model file, or the id of a game for its shipped agent")
    add("file", metavar="FILE", help=".onnx, .pt2 (torch.export) or .zip (stock SB3); the extension selects the format")
    add("--best", action="store_true", help="use the best model instead of the final one")
    add("--env", help="the environment that verifies the export, for a model file outside a run")
    add_instance_limit_flag(parser)
    add_trust_flag(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from sb3_lab.runs.exporters.exporter import export_agent

    export_agent(
        args.run, args.file, env=args.env, best=args.best, trust=args.trust, max_env_instances=args.max_env_instances
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
