"""Tune hyperparameters with Optuna, confirm the winner on new seeds, and write it as best.yml.

With no arguments this tunes DQN on Labyrinth for about ten minutes. Running the same command again continues the study.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sb3_lab.config.cli import (
    MAX_SEED,
    Parser,
    add_cluster_flag,
    add_gym_packages_flag,
    add_instance_limit_flag,
    add_pairs_flag,
    make_integer_type,
    run_command,
    run_program,
)
from sb3_lab.errors import UserError

if TYPE_CHECKING:
    from sb3_lab.config.settings import Config

_FORWARDED_FLAGS = (
    *("n_trials", "timeout", "workers", "log_folder", "space", "objective", "target", "sampler", "pruner", "seed"),
    *("finalists", "selection_seeds", "report_seeds", "storage", "grace", "allow_code_change", "reference", "cluster"),
)
EXAMPLES = """\
  sb3-lab tune
  sb3-lab tune --algo dqn --env CartPole-v1 --timeout 300
  sb3-lab tune --env Acrobot-v1 --objective time --target -100 --n-trials 60
  sb3-lab tune --n-trials 500 --storage postgresql://me@server/studies    # on each machine"""


class _RedactingParser(Parser):
    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """A URL typed in the wrong place is not repeated, since it may hold a password."""
        words = list(sys.argv[1:] if argv is None else argv)
        for before, word in zip(["", *words], words, strict=False):
            if re.search(r"://.*(@|password=)", word) and "--storage" not in (before, word.partition("=")[0]):
                raise UserError("A database URL goes directly after --storage.")
        return super().parse(words)


def make_parser() -> Parser:
    parser = _RedactingParser("tune", __doc__, EXAMPLES)
    _add_start_flags(parser)
    _add_search_flags(parser.add_argument_group("search").add_argument)
    _add_confirmation_flags(parser.add_argument_group("confirmation").add_argument)
    _add_study_flags(parser.add_argument_group("study").add_argument)
    return parser


def _add_start_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--algo", help="a name as for train, or module:Class (default: auto, by the action space)")
    add("--env", help="an id, or module:Name of an Env class or a function (default: Labyrinth-v0)")
    add("-n", "--n-timesteps", type=make_integer_type(1), metavar="N", help="steps in each trial")
    add("-conf", "--conf-file", metavar="FILE", help="starting settings, in place of the preset")
    add("--preset", metavar="NAME", help="start from a named preset of the environment")
    add_pairs_flag(parser, "-params", "--hyperparams", help="settings to fix; they are not searched")
    add_pairs_flag(parser, "--env-kwargs", help="keyword arguments of the environment")
    add_gym_packages_flag(parser)
    add_instance_limit_flag(parser)
    add("--eval-freq", type=make_integer_type(1), metavar="N", help="steps between a trial's evaluations")
    add("--eval-episodes", type=make_integer_type(1), metavar="N", help="episodes in each evaluation")
    add("--max-cost", type=float, metavar="C", help="the limit on the mean episode sum of info['cost']")
    add("--reference", metavar="MODULE:NAME", help="your controller; the summary compares the best settings with it")
    add_cluster_flag(parser, "the trials")
    add("--device", help="auto, cpu or cuda")


def _add_search_flags(add: Any) -> None:
    add("--space", metavar="FILE", help="a YAML file with a custom search space")
    add("--n-trials", type=make_integer_type(1), metavar="N", help="the study's total of completed and pruned trials")
    add("--timeout", type=float, metavar="SECONDS", help="the command's time budget (default: 600 if no --n-trials)")
    add(
        "--workers",
        type=make_integer_type(1, 1024),
        metavar="N",
        help="single-threaded processes (default: one per core or Dask thread)",
    )
    add("--sampler", type=str.lower, choices=["tpe", "random"], default="tpe", help="default: multivariate tpe")
    add("--pruner", type=str.lower, choices=["gentle", "median", "halving", "none"], default="gentle")
    add("--objective", type=str.lower, choices=["score", "time", "steps"], help="time, steps: minimize until --target")
    add("--target", type=float, metavar="SCORE", help="the mean return to reach")
    add(
        "--seed",
        type=make_integer_type(0, MAX_SEED // 2),
        metavar="N",
        help="the seed of a new study (default: the settings', else random)",
    )


def _add_confirmation_flags(add: Any) -> None:
    add(
        "--finalists",
        type=make_integer_type(0, 100),
        default=3,
        metavar="N",
        help="best trials to retrain on new seeds (default: 3)",
    )
    add(
        "--selection-seeds",
        type=make_integer_type(1, 100),
        metavar="N",
        help="seeds that select the winner (default: 3; 1 for a one-step task)",
    )
    add(
        "--report-seeds",
        type=make_integer_type(2, 100),
        metavar="N",
        help="seeds that evaluate the winner (default: 5; 3 for a one-step task)",
    )


def _add_study_flags(add: Any) -> None:
    add("-f", "--log-folder", default="logs", metavar="DIR", help="results go to DIR/studies/NAME (default: logs)")
    add("--study-name", metavar="NAME", help="default: ALGO-ENV")
    add("--storage", metavar="URL", help="postgresql://... or a SQLite file (default: study.db with the results)")
    add("--grace", type=make_integer_type(3), default=20, metavar="SECONDS", help="heartbeat timeout (default: 20)")
    add("--allow-code-change", action="store_true", help="continue although your code or data files have changed")


def run(args: argparse.Namespace) -> int:
    from sb3_lab.runs.training.signals import Stopped
    from sb3_lab.studies.tuning.tune_run import get_default_name, tune_run

    start, fixed = _build_start(args)
    try:
        result = tune_run(
            start,
            fixed=fixed,
            short_trials=not args.conf_file,  # a user's own settings say how long to train
            study_name=args.study_name or "-".join(filter(None, [get_default_name(start), args.preset])),
            **{name: getattr(args, name) for name in _FORWARDED_FLAGS},
        )
    except KeyboardInterrupt as stop:
        print("Stopped. Run the same command again to continue the study.", file=sys.stderr)
        return stop.status if isinstance(stop, Stopped) else 130
    print(result, result.next_steps, sep="\n", flush=True)
    return 0


def _build_start(args: argparse.Namespace) -> tuple[Config, tuple[str, ...]]:
    from sb3_lab.config.presets import preset
    from sb3_lab.config.values import parse_pairs

    flags = {
        key: value
        for key in ("n_timesteps", "eval_freq", "eval_episodes", "device", "max_env_instances")
        if (value := getattr(args, key))
    }
    flags |= {} if args.max_cost is None else {"max_cost": args.max_cost}
    fixed, keywords = parse_pairs(args.hyperparams) | flags, parse_pairs(args.env_kwargs)
    start = preset(
        args.algo,
        args.env,
        args.preset,
        conf=args.conf_file,
        params=fixed,
        env_kwargs=keywords,
        gym_packages=args.gym_packages,
    )
    return start, (*fixed, *(f"env_kwargs.{key}" for key in keywords))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
