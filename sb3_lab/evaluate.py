"""Evaluate a trained agent on new episodes, and optionally record a video."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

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
  sb3-lab evaluate logs/dqn/Labyrinth-v0_1 --episodes 2000 --env-kwargs opponent:search
  sb3-lab evaluate logs/ddpg/Reacher-v0_1 --best --video reacher.mp4
  sb3-lab evaluate FlappyBird-v0 --json
  sb3-lab evaluate model.zip --env my_module:Shop --info-keywords profit"""


def make_parser() -> Parser:
    parser = Parser("evaluate", __doc__, EXAMPLES)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory, a model file, or the id of a game for its shipped agent")
    add("--env", help="the environment of a model file outside a run, or one to replace the run's")
    add("--episodes", type=make_integer_type(1), metavar="N", help="default: the run's final_episodes")
    add("--seed", type=make_integer_type(0, MAX_SEED), help="default: one that training never used")
    add_pairs_flag(parser, "--env-kwargs", help="override keyword arguments of the environment")
    add("--info-keywords", nargs="+", metavar="KEY", help="also report the mean of info[KEY] at each episode's end")
    add("--reference", metavar="MODULE:NAME", help="your controller, evaluated on the same episodes as the agent")
    add("--best", action="store_true", help="use the best model instead of the final one")
    add("--video", type=Path, metavar="FILE", help="record one episode, as .gif, .mp4, .mov or .mkv")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add_instance_limit_flag(parser)
    add_trust_flag(parser)
    add_gym_packages_flag(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):  # An environment that prints must not spoil the JSON.
        summary, lines = _evaluate(args)
    print(json.dumps(summary) if args.json else "\n".join(lines))


def _evaluate(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from sb3_lab.config.values import parse_pairs
    from sb3_lab.runs.evaluation.budget import EvaluationBudget
    from sb3_lab.runs.evaluation.reference import score_reference, score_within_budget, summarize_reference
    from sb3_lab.runs.evaluation.scoring import get_final_seed, score
    from sb3_lab.runs.factory.open_run import open_run
    from sb3_lab.runs.reporting.verdict import format_comparison
    from sb3_lab.runs.reporting.video import record_game
    from sb3_lab.runs.training.setup import use_torch_threads
    from sb3_lab.runs.training.summary import format_score_lines

    env_kwargs = parse_pairs(args.env_kwargs)
    agent, config, file = open_run(args.run, args.best, args.trust, env_kwargs, args.env, args.gym_packages)
    if args.info_keywords:
        config = config.changed({"monitor_kwargs.info_keywords": args.info_keywords})
    if args.max_env_instances:
        config = config.changed(max_env_instances=args.max_env_instances)
    if args.reference:
        config = config.changed(reference=args.reference)
    seed = get_final_seed(config) if args.seed is None else args.seed
    with use_torch_threads(config.num_threads):
        if args.video:
            record_game(agent, config, args.video, seed)
        budget = EvaluationBudget.from_config(config) if config.has_costly_steps and not args.episodes else None
        if budget and (scores := score_within_budget(agent, budget, seed, budget.total_steps)):
            evaluation, reference = scores
        else:
            reference = score_reference(config, args.episodes, seed) if config.reference else None
            evaluation = score(agent, config, args.episodes, seed)
    metadata = {"algo": config.algo, "env": config.env, "model": str(file), "seed": seed}
    summary, lines = evaluation.as_json() | metadata, format_score_lines(str(file), config, evaluation)
    if reference:
        summary["reference"] = {"name": config.reference} | summarize_reference(evaluation, reference)
        lines += format_comparison(evaluation, reference)
    return summary, [*lines, *([f"Recorded one episode to {args.video}"] if args.video else [])]


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
