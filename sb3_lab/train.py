"""Train an agent, or resume a run. With no flags: DQN on Labyrinth-v0."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sb3_lab.common.utils.cores import get_core_budget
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
from sb3_lab.registry import AUTO, DEFAULT_ENV, get_algorithm_names

if TYPE_CHECKING:
    from sb3_lab.runs.training.outcome import Outcome

EXAMPLES = """\
  sb3-lab train --algo dqn --env Labyrinth-v0
  sb3-lab train --algo ddpg --env Reacher-v0 --seed 1 -tb tensorboard
  sb3-lab train --env CartPole-v1 -n 50000 -params learning_rate:1e-3 double:True
  sb3-lab train --resume logs/dqn/CartPole-v1_1 -n 100000"""


def make_parser() -> Parser:
    parser = Parser("train", __doc__, EXAMPLES)
    _add_settings(parser.add_argument_group("task and settings"))
    _add_logged_data(parser.add_argument_group("logged data"))
    _add_outputs(parser.add_argument_group("evaluation and output"))
    _add_tracking(parser.add_argument_group("Weights & Biases"))
    _add_resuming(parser.add_argument_group("resuming and warm starts"))
    _add_machine(parser.add_argument_group("machine"))
    return parser


def _add_settings(group: Any) -> None:
    add = group.add_argument
    add("--algo", help=f"{', '.join(get_algorithm_names())}, or module:Class (default: auto, by the action space)")
    add("--env", help=f"an id, or module:Name of an Env class or a function (default: {DEFAULT_ENV})")
    add("-n", "--n-timesteps", type=make_integer_type(-1), metavar="N", help="total steps (default: the preset's)")
    add("--max-time", metavar="TIME", help="the command's wall-clock budget, such as 90s, 10m or 8h")
    add("--seed", type=make_integer_type(-1, MAX_SEED), help="default: random, and recorded")
    add("--target", type=float, metavar="SCORE", help="stop at the first evaluation with at least this mean return")
    add("--max-cost", type=float, metavar="C", help="the limit on the mean episode sum of info['cost']")
    add("--preset", metavar="NAME", help="a named preset, such as Labyrinth's `raw`, or `default` for the recipe")
    add("-conf", "--conf-file", metavar="FILE", help="YAML whose entry replaces the preset, such as a run's config.yml")
    add_pairs_flag(group, "-params", "--hyperparams", help="override individual settings")
    add_pairs_flag(group, "--env-kwargs", help="keyword arguments of the environment")
    add_gym_packages_flag(group)


def _add_logged_data(group: Any) -> None:
    add = group.add_argument
    add("--dataset", metavar="SOURCE", help="a CSV, Parquet or .npz file, a Minari id or directory, or an earlier run")
    add(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="ROLE:NAMES",
        help="as in observation:a,b action:u reward:r; optionally episode, next_observation, terminated, truncated",
    )
    add("--offline", action="store_true", help="train on the dataset only; -n counts updates, and --env is optional")
    add("--demonstrations", type=make_integer_type(1), metavar="N", help="pretrain on N episodes of --reference")


def _add_outputs(group: Any) -> None:
    add = group.add_argument
    add("-f", "--log-folder", default="logs", metavar="DIR", help="the run directory is DIR/ALGO/ENV_N (default: logs)")
    add("--eval-freq", type=make_integer_type(-1), metavar="N", help="steps between evaluations; 0 or -1 for none")
    add(
        "--eval-episodes",
        type=make_integer_type(1),
        metavar="N",
        help="episodes per evaluation and for the final score",
    )
    add("--reference", metavar="MODULE:NAME", help="your controller, evaluated on the same episodes as the agent")
    add(
        "--n-eval-envs",
        type=make_integer_type(1),
        metavar="N",
        help="the maximum number of parallel evaluation environments",
    )
    add_pairs_flag(group, "--eval-env-kwargs", help="keyword arguments that differ in evaluation")
    add("--save-freq", type=make_integer_type(-1), metavar="N", help="also checkpoint and keep a model every N steps")
    add("--save-replay-buffer", action="store_true", help="save the replay buffer at the end, whatever its size")
    add("-uuid", "--uuid", action="store_true", help="append a UUID to the directory name")
    add(
        "--log-interval",
        type=make_integer_type(-2),
        metavar="N",
        help="log and print SB3's table every N episodes (PPO: rollouts)",
    )
    add("-P", "--progress", action="store_true", help="show progress even if the output is not a terminal")
    add("-tb", "--tensorboard-log", metavar="DIR", help="write TensorBoard logs into DIR/ENV/ALGO_N")
    add("--no-gif", action="store_true", help="do not record game.gif, which only the built-in games get")
    add(
        "--verbose",
        type=make_integer_type(0, 2),
        default=1,
        help="0: errors only; 1: progress (default); 2: SB3's tables",
    )


def _add_tracking(group: Any) -> None:
    add = group.add_argument
    add("--track", action="store_true", help="log metrics and settings; needs the extra `wandb`")
    add("--wandb-project-name", default="sb3", metavar="NAME", help="default: sb3")
    add("--wandb-entity", metavar="NAME", help="the team or user")
    add("--wandb-group", metavar="NAME", help="a group of runs")
    add("-tags", "--wandb-tags", nargs="+", action="extend", default=[], metavar="TAG", help="tags of the run")


def _add_resuming(group: Any) -> None:
    add = group.add_argument
    add("--resume", metavar="RUN", help="continue from the run's checkpoint; with a larger -n, extend it")
    add(
        "--keep-checkpoint",
        action="store_true",
        help="keep the checkpoint after finishing, so that an extension is exact",
    )
    add_warm_start_flags(group)
    add_trust_flag(group)


def _add_machine(group: Any) -> None:
    add = group.add_argument
    add("--device", help="auto (default), cpu, cuda, ...")
    add(
        "--workers",
        type=make_integer_type(1, 1024),
        metavar="N",
        help="CPU cores to use; by default all that are available",
    )
    add(
        "--num-threads",
        type=make_integer_type(-1),
        metavar="N",
        help="torch's thread count (default: the preset's, else 1)",
    )
    add(
        "--vec-env",
        metavar="KIND",
        help="dummy: one process; pool: one per core; subproc: one per instance (default: by the step's cost)",
    )
    add_instance_limit_flag(group)
    add_cluster_flag(group, "the instances of a slow environment")


def run(args: argparse.Namespace, flags: Sequence[str]) -> None:
    outcome = _start(args, flags) if args.resume is None else _resume(args, flags)
    if outcome:
        from sb3_lab.runs.cluster.environments import use_cluster
        from sb3_lab.runs.training.summary import summarize_run

        with use_cluster(args.cluster, outcome.config):
            summarize_run(outcome, gif=not args.no_gif, verbose=args.verbose)


def _start(args: argparse.Namespace, flags: Sequence[str]) -> Outcome:
    start_time = time.perf_counter()
    from sb3_lab.config.presets import preset

    provided = {"conf": args.conf_file, "params": _collect_settings(args), "gym_packages": args.gym_packages}
    config = preset(args.algo, args.env, args.preset, **provided)

    if "mujoco" in sys.modules and (config.core_budget or get_core_budget()) > 1:
        from sb3_lab.common.envs.channels import start_fork_server

        start_fork_server()  # its imports then run beside this process's

    # Only now, so that a mistake in the settings does not wait for torch.
    from sb3_lab.runs.directory.record import Outputs
    from sb3_lab.runs.training.training import train_run

    if config.max_time:  # the imports count too
        config = config.changed(max_time=max(config.max_time - (time.perf_counter() - start_time), 0.001))
    return train_run(
        config,
        log_folder=args.log_folder,
        verbose=args.verbose,
        outputs=Outputs(**_collect_outputs(args)),
        warm_start=args.trained_agent,
        layers=args.layers,
        cluster=args.cluster,
        flags=flags,
    )


def _resume(args: argparse.Namespace, flags: Sequence[str]) -> Outcome | None:
    from sb3_lab.config.environments import get_env_module
    from sb3_lab.runs.directory.run_directory import RunDirectory

    new_run_flags = {
        "-conf": args.conf_file,
        "--preset": args.preset,
        "-i": args.trained_agent,
        "--layers": args.layers,
    }
    for flag, value in new_run_flags.items():
        if value:
            raise UserError(f"--resume takes its settings and weights from the run, so drop {flag} {value}.")
    directory = RunDirectory.existing(args.resume)
    with directory.locked():
        pass  # so that a run in use is refused at once, not after the imports

    from sb3_lab.runs.training.resuming import resume_run

    named_modules = filter(None, (get_env_module(name or "") for name in (args.algo, args.env, args.reference)))
    changes, trust = _resolve_names(args) | _collect_settings(args), [*args.trust, *args.gym_packages, *named_modules]
    return resume_run(
        directory,
        changes=changes,
        outputs=_collect_outputs(args),
        trust=trust,
        cluster=args.cluster,
        verbose=args.verbose,
        flags=flags,
    )


def _resolve_names(args: argparse.Namespace) -> dict[str, str]:
    from sb3_lab.config.algorithms import algorithm
    from sb3_lab.config.environments import get_canonical_name, import_package

    for package in args.gym_packages:
        import_package(package)
    algo = None if args.algo == AUTO else args.algo
    names = {"algo": algo and algorithm(algo).name, "env": args.env and get_canonical_name(args.env)}
    return {key: name for key, name in names.items() if name}


def _collect_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that are settings of a config. As in RL Zoo, -1 leaves a count or the seed to the default."""
    provided = {
        name: getattr(args, name)
        for name in ("n_timesteps", "seed", "workers", "num_threads", "device", "vec_env", "n_eval_envs")
    }
    provided = {name: value for name, value in provided.items() if value != -1} | {"max_time": args.max_time}
    columns = {role.strip().lower(): names for role, _, names in (pair.partition(":") for pair in args.columns)}
    if len(columns) < len(args.columns) or not all(columns.values()):
        raise UserError(f"--columns takes one ROLE:NAME,NAME for each role, not {' '.join(args.columns)!r}.")
    provided |= {name: getattr(args, name) or None for name in ("dataset", "offline", "demonstrations")}
    provided["columns"] = columns or None
    return get_overrides(
        args, provided | {"target_score": args.target, "max_cost": args.max_cost, "reference": args.reference}
    )


def _collect_outputs(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Outputs` that the flags give. In RL Zoo, a log interval of -1 is the default and -2 is none."""
    provided = {
        name: getattr(args, name) for name in ("keep_checkpoint", "tensorboard_log", "save_replay_buffer", "uuid")
    }
    destination = {"entity": args.wandb_entity, "group": args.wandb_group, "tags": args.wandb_tags}
    provided |= {
        "progress_bar": args.progress,
        "tracking": args.track and {"project": args.wandb_project_name, **destination},
    }
    counts = {"save_freq": args.save_freq, "log_interval": None if args.log_interval == -1 else args.log_interval}
    outputs = {name: value for name, value in provided.items() if value}
    return outputs | {name: max(count, 0) for name, count in counts.items() if count is not None}


def main(argv: Sequence[str] | None = None) -> int:
    flags = sys.argv[1:] if argv is None else list(argv)
    return run_command(make_parser(), lambda args: run(args, flags), flags)


if __name__ == "__main__":
    run_program(main)
