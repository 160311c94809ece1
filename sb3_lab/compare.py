"""Train algorithms or variants on several seeds, or read existing runs, and report a ranking and learning curves."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sb3_lab.config.cli import (
    MAX_SEED,
    Parser,
    add_cluster_flag,
    add_gym_packages_flag,
    add_instance_limit_flag,
    add_pairs_flag,
    add_trust_flag,
    add_warm_start_flags,
    get_overrides,
    make_integer_type,
    run_command,
    run_program,
)
from sb3_lab.errors import UserError

if TYPE_CHECKING:
    from sb3_lab.studies.comparison.variants import Variant

EXAMPLES = """\
  sb3-lab compare --env CartPole-v1 --algo dqn tabular random
  sb3-lab compare --env CartPole-v1 --vary double False True --vary n_steps 1 3 --seeds 10
  sb3-lab compare --env FlappyBird-v0 --variant plain --variant noisy noisy:True exploration_initial_eps:0
  sb3-lab compare logs/dqn/CartPole-v1_* logs/ppo"""
_READ_FLAGS = {"runs", "log_folder", "output", "by_return", "verbose", "reference", "max_cost", "trust"}


def make_parser() -> Parser:
    parser = Parser("compare", __doc__, EXAMPLES)
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="existing runs, or their parent directories; nothing is trained"
    )
    _add_variants(parser.add_argument_group("variants (every combination is trained)"))
    _add_shared(parser.add_argument_group("shared settings"))
    _add_outputs(parser.add_argument_group("output and machine"))
    return parser


def _add_variants(group: Any) -> None:
    add, many = group.add_argument, {"nargs": "+", "default": []}
    add("--algo", action="extend", **many, help="one or more, as for train (default: auto)")
    add("--vary", action="append", **many, metavar=("KEY", "VALUE"), help="a setting, or env_kwargs.KEY, and values")
    add("--variant", action="append", **many, metavar=("NAME", "KEY:VALUE"), help="a named set of overrides")
    add("--seeds", type=make_integer_type(1, 1000), metavar="N", help="the number of seeds (default: 5)")
    add("--seed", type=make_integer_type(0, MAX_SEED // 2 - 10**8), help="the first seed (default: 0)")


def _add_shared(group: Any) -> None:
    add = group.add_argument
    add("--env", help="an id, or module:Name of an Env class or a function (default: Labyrinth-v0)")
    add(
        "-n", "--n-timesteps", type=make_integer_type(1), metavar="N", help="steps per run (default: each preset's own)"
    )
    add("--preset", metavar="NAME", help="a named preset of the environment")
    add("-conf", "--conf-file", metavar="FILE", help="YAML whose entry replaces the preset")
    add_pairs_flag(group, "-params", "--hyperparams", help="override individual settings")
    add_pairs_flag(group, "--env-kwargs", help="keyword arguments of the environment")
    add("--eval-freq", type=make_integer_type(-1), metavar="N", help="steps between evaluations (default: ten per run)")
    add(
        "--eval-episodes",
        type=make_integer_type(1),
        metavar="N",
        help="episodes per evaluation and for the final score",
    )
    add("--reference", metavar="MODULE:NAME", help="your controller, evaluated on the same episodes as each run")
    add("--max-cost", type=float, metavar="C", help="the limit on the mean episode sum of info['cost']; it ranks first")
    add_trust_flag(group)
    add_gym_packages_flag(group)
    add_instance_limit_flag(group)
    add_warm_start_flags(group)


def _add_outputs(group: Any) -> None:
    add = group.add_argument
    add("-f", "--log-folder", default="logs", metavar="DIR", help="results go to DIR/compare/ENV (default: logs)")
    add("-o", "--output", metavar="DIR", help="a separate output directory for the two CSV files and the plot")
    add("--by-return", action="store_true", help="rank by return even if the game has a metric, such as win rate")
    add(
        "--workers",
        type=make_integer_type(1, 1024),
        metavar="N",
        help="parallel runs (default: one per core or Dask thread)",
    )
    add_cluster_flag(group, "the seeds")
    add("--verbose", type=make_integer_type(0, 2), default=1, help="0: only the table")


def run(args: argparse.Namespace) -> None:
    from sb3_lab.studies.comparison.compare_runs import compare_runs

    subject = _get_read_arguments(args) if args.runs else _get_train_arguments(args)
    options = {name: getattr(args, name) for name in _READ_FLAGS - {"runs", "verbose"}}
    result = compare_runs(**subject, **options)
    *names, last = (path.name for path in result.files.values())
    print("", result, f"Wrote {', '.join(names)} and {last} to {result.folder}", sep="\n", flush=True)


def _get_read_arguments(args: argparse.Namespace) -> dict[str, Any]:
    for name in sorted(vars(args).keys() - _READ_FLAGS):
        if getattr(args, name) not in (None, []):
            flag = f"--{name.replace('_', '-')}"
            raise UserError(f"{flag} is for training, but {args.runs[0]!r} was taken as a run to read. Drop one.")
    return {"variants": args.runs}


def _get_train_arguments(args: argparse.Namespace) -> dict[str, Any]:
    if not (args.algo or args.vary or args.variant or args.env or args.conf_file):
        raise UserError("Say what to compare: --algo A B, --vary KEY A B, --variant NAME KEY:VALUE, or run folders.")
    variants = _build_variants(args)
    provided = {
        name: value
        for name in ("seeds", "seed", "workers", "verbose", "cluster")
        if (value := getattr(args, name)) is not None
    }
    return provided | {
        "variants": {variant.label: variant.config for variant in variants},
        "warm_start": {variant.label: variant.start.file for variant in variants if variant.start},
        "layers": {
            variant.label: variant.start.layers for variant in variants if variant.start and variant.start.layers
        },
    }


def _build_variants(args: argparse.Namespace) -> list[Variant]:
    from sb3_lab.studies.comparison.variants import combine_variants

    shared = get_overrides(args, {name: getattr(args, name) for name in ("n_timesteps", "trained_agent", "layers")})
    source = {"env": args.env, "name": args.preset, "conf": args.conf_file, "gym_packages": args.gym_packages}
    return combine_variants(args.algo, args.vary, args.variant, shared, source)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


if __name__ == "__main__":
    run_program(main)
