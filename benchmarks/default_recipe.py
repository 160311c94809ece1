"""The figures in docs/explanation/scores.md.

python -m benchmarks.default_recipe scores [ENV ...]   # the train command, once for each seed
python -m benchmarks.default_recipe peers ENV SECONDS  # SB3's PPO and SBX's SAC with RL Zoo's settings
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.tasks import GOOD_SCORES

EPISODES = 20


def command(*arguments: object, python: str = sys.executable, **variables: str) -> str:
    words = [python, "-m", *map(str, arguments)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables).stdout


def train(env: str, seed: int, flags: list[str], is_cold: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("SB3_LAB_CACHE", "NUMBA_CACHE_DIR"), folder) if is_cold else {}
        began = time.perf_counter()
        command("sb3_lab.train", "--env", env, "--preset", "default", "--seed", seed, "-f", folder, *flags, **caches)
        seconds, [config] = time.perf_counter() - began, Path(folder).glob("*/*/config.yml")
        with np.load(config.with_name("evaluations.npz")) as evaluations:
            curve, times = evaluations["results"].mean(axis=1), evaluations["seconds"]
        trust = "--trust", "benchmarks.tasks"
        final = json.loads(command("sb3_lab.evaluate", config.parent, "--episodes", EPISODES, "--json", *trust))
    reached = [f"{each:.0f} s" for each in times[curve >= GOOD_SCORES.get(env, np.inf)]] or ["never"]
    timing = f"whole command {seconds:.0f} s{', cold' if is_cold else ''}; first good at {reached[0]}"
    return f"{env}, seed {seed}: {final['mean_return']:.5g}; {timing}; {' '.join(f'{each:.4g}' for each in curve)}"


def scores(args: argparse.Namespace) -> None:
    for env in args.envs or GOOD_SCORES:
        for seed in args.seeds:
            print(train(env, seed, args.flags, args.cold), flush=True)


def peers(args: argparse.Namespace) -> None:
    for package, algo, python in (("stable_baselines3", "ppo", sys.executable), ("sbx", "sac", args.peers)):
        for seed in args.seeds:
            output = command("benchmarks.peer_curve", args.env, package, algo, seed, args.seconds, python=python)
            print(f"{args.env}, {package}'s {algo}, seed {seed}: {output.splitlines()[-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    ours, theirs = parts.add_parser("scores"), parts.add_parser("peers")
    ours.add_argument("envs", nargs="*")
    ours.add_argument("--cold", action="store_true", help="give each run empty caches")
    ours.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest goes to the train command")
    theirs.add_argument("env")
    theirs.add_argument("seconds", type=float)
    theirs.add_argument("--peers", default=".venv-peers/bin/python", help="an interpreter with SBX and RL Zoo")
    for part, run, seeds in ((ours, scores, [201, 202, 203, 204, 205]), (theirs, peers, [201])):
        part.add_argument("--seeds", type=int, nargs="+", default=seeds)
        part.set_defaults(run=run)
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX obeys no thread limit
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    args.run(args)


if __name__ == "__main__":
    main()
