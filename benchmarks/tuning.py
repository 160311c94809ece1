"""Whole studies on two cores, which should be otherwise idle.

python -m benchmarks.tuning scores    # five minutes each on CartPole and Acrobot, from SB3's default settings
python -m benchmarks.tuning speed --peers PYTHON    # trials a minute; PYTHON has RL Zoo installed
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import optuna

from sb3_lab.runs.evaluation.measures import compute_mean_interval

CORES = 2
SCORE_STEPS = 60_000
SPEED_STEPS, EVALUATIONS, EPISODES = 20_000, 2, 5
# Both tuners draw at random from this space and prune nothing. No setting in it changes what a step costs.
SPEED_SPACE = {
    "learning_rate": {"low": 1e-4, "high": 5e-3, "log": True},
    "gamma": {"low": 0.97, "high": 0.999},
    "target_update_interval": {"low": 50, "high": 10_000, "log": True},
    "exploration_fraction": {"low": 0.02, "high": 0.5},
    "exploration_final_eps": {"low": 0.005, "high": 0.2},
}
# RL Zoo's spaces are Python functions, so ours takes the place of its own.
ZOO_LAUNCHER = f"""
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.train import train

def sample(trial, *_):
    draw = {{int: trial.suggest_int, float: trial.suggest_float}}
    return {{name: draw[type(span["low"])](name, **span) for name, span in {SPEED_SPACE!r}.items()}}

HYPERPARAMS_SAMPLER["dqn"] = sample
train()
"""


def entry_file(path: Path, entry: dict) -> Path:
    path.write_text(json.dumps({"default": entry}))  # JSON is YAML
    return path


def tune_command(folder: Path, env: str, steps: int, *flags: object) -> list[object]:
    defaults = entry_file(folder / "defaults.yml", {"policy": "MlpPolicy", "n_timesteps": steps})
    return ["--algo", "dqn", "--env", env, "-conf", defaults, "-f", folder, *flags]


def run_together(commands: list[list[object]], folder: Path) -> float:
    """Return the seconds until all have ended. Their output is added to ``folder/output.txt``."""
    began = time.perf_counter()
    with (folder / "output.txt").open("a") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        processes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
        statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit(f"A command failed; see {log.name}")
    return time.perf_counter() - began


def ours(*flags: object) -> list[object]:
    return [sys.executable, "-m", "sb3_lab.tune", *flags]


def scores(args: argparse.Namespace, folder: Path) -> None:
    print("| Environment | Seconds | Trials | Start | Tuned (95% t interval) | Needed |\n|---|---|---|---|---|---|")
    for env in args.envs:
        flags = "--timeout", args.seconds, "--workers", CORES, "--seed", args.seed, "--eval-freq", SCORE_STEPS // 5
        seconds = run_together([ours(*tune_command(folder, env, SCORE_STEPS, *flags))], folder)
        study = folder / "studies" / f"dqn-{env}"
        trials = sum(row["state"] in ("complete", "pruned") for row in rows(study / "trials.csv"))
        reported = reported_values(study / "confirmation.csv")
        start, tuned = (summarised(values) for values in (reported[0], reported[-1]))
        print(
            f"| {env} | {seconds:.0f} | {trials} | {start} | {tuned} | {gym.spec(env).reward_threshold:g} |", flush=True
        )


def rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def reported_values(path: Path) -> list[list[float]]:
    """The scores on untouched seeds: the starting settings' first, the chosen trial's last."""
    by_trial: dict[str, list[float]] = {}
    for row in rows(path):
        if row["stage"] == "report":
            by_trial.setdefault(row["trial"], []).append(float(row["value"] or "nan"))
    return list(by_trial.values()) or [[]]


def summarised(values: list[float]) -> str:
    if interval := compute_mean_interval(values):
        return f"{statistics.fmean(values):.1f} ({interval[0]:.1f} to {interval[1]:.1f}, {len(values)} seeds)"
    return "not confirmed in time"


def speed(args: argparse.Namespace, folder: Path) -> None:
    each = args.trials
    run_together([our_study(folder, "warm-up", 1, 1)], folder)  # builds the compiled update, which is then cached
    arms = {
        "sb3_lab, 1 worker": [our_study(folder, "one", 1, each)],
        "sb3_lab, 2 workers": [our_study(folder, "two", CORES, CORES * each)],
        "sb3_lab, 2 independent studies": [our_study(folder, name, 1, each) for name in ("left", "right")],
        "RL Zoo, 2 processes on one study": [zoo_study(folder, args.peers, max(each // 4, 1))] * CORES,
    }
    print("| Tuner | Trials | Trials a minute | With start-up and results |\n|---|---|---|---|")
    for label, commands in arms.items():
        seconds = run_together(commands, folder)
        trials = [trial for url in {command[-1] for command in commands} for trial in completed_trials(url)]
        span = max(trial.datetime_complete for trial in trials) - min(trial.datetime_start for trial in trials)
        rates = (60 * len(trials) / taken for taken in (span.total_seconds(), seconds))
        print(f"| {label} | {len(trials)} | {' | '.join(f'{rate:.1f}' for rate in rates)} |", flush=True)


def shared_flags(folder: Path, name: str) -> list[object]:
    search = "--sampler", "random", "--pruner", "none", "--eval-episodes", EPISODES, "--study-name", "speed"
    return tune_command(folder, "CartPole-v1", SPEED_STEPS, *search, "--storage", f"sqlite:///{folder / name}.db")


def our_study(folder: Path, name: str, workers: int, trials: int) -> list[object]:
    space = entry_file(folder / "space.yml", SPEED_SPACE)
    budget = "--n-trials", trials, "--workers", workers, "--finalists", 0, "--eval-freq", SPEED_STEPS // EVALUATIONS
    compiled = ("-params", "compile:true") if name == "warm-up" else ()
    return ours("--space", space, *budget, *compiled, *shared_flags(folder, name))


def zoo_study(folder: Path, python: str, trials: int) -> list[object]:
    flags = shared_flags(folder, "zoo")
    optuna.create_study(storage=flags[-1], study_name="speed", direction="maximize")  # its processes would race to
    budget = "--n-trials", trials, "--n-evaluations", EVALUATIONS, "--n-eval-envs", EPISODES, "--num-threads", 1
    return [python, "-c", ZOO_LAUNCHER, "-optimize", "--no-optim-plots", *budget, *flags]


def completed_trials(url: str) -> list[optuna.trial.FrozenTrial]:
    return optuna.load_study(study_name="speed", storage=url).get_trials(states=[optuna.trial.TrialState.COMPLETE])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("scores")
    part.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"])
    part.add_argument("--seconds", type=float, default=300)
    part.add_argument("--seed", type=int, default=0)
    part.set_defaults(run=scores)
    part = parts.add_parser("speed")
    part.add_argument("--peers", default=sys.executable, help="a Python that has rl_zoo3 with its dependencies")
    part.add_argument("--trials", type=int, default=20, help="for each of our workers; RL Zoo's get a quarter")
    part.set_defaults(run=speed)
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    folder = Path(tempfile.mkdtemp(prefix="sb3-lab-tuning-"))
    print(f"Studies and their output are kept in {folder}\n", flush=True)
    args.run(args, folder)


if __name__ == "__main__":
    main()
