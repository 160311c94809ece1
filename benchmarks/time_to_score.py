"""CPU seconds of training on one core until an agent is good: our presets beside SB3 and SBX.

Each run is a fresh process, so the first ``learn`` counts. Evaluation does not.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

from benchmarks.timed_run import TASKS

WARM_UP_STEPS = 10_000
SB3, SBX = "stable_baselines3", "sbx"


class Entrant(NamedTuple):
    label: str
    package: str
    settings: str  # "ours", RL Zoo's ("zoo"), or the name of another of our presets
    cold: bool = False


def entrants(env: str) -> list[Entrant]:
    sources = {"zoo": "RL Zoo's", **({"reference": "reference"} if env == "Reacher-v0" else {"ours": "our"})}
    peers = [
        Entrant(f"{name}, {whose} settings", package, settings)
        for settings, whose in sources.items()
        for name, package in (("SB3", SB3), ("SBX", SBX))
    ]
    return [Entrant("sb3_lab", "sb3_lab", "ours"), Entrant("sb3_lab, cold caches", "sb3_lab", "ours", True), *peers]


class Result(NamedTuple):
    seconds: float
    steps: int
    has_scored: bool


def run(env: str, entrant: Entrant, seed: int, peers: str, jax_cache: str, steps: int | None = None) -> Result:
    python = peers if entrant.package == SBX else sys.executable
    arguments = env, entrant.package, entrant.settings, str(seed), str(steps or "")
    variables = {"OMP_NUM_THREADS": "1", "JAX_COMPILATION_CACHE_DIR": jax_cache}
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    with tempfile.TemporaryDirectory() as empty:
        variables |= dict.fromkeys(("SB3_LAB_CACHE", "NUMBA_CACHE_DIR"), empty) if entrant.cold else {}
        command = [python, "-m", "benchmarks.timed_run", *arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | variables)
    seconds, done, has_scored = output.stdout.split()[-3:]
    result = Result(float(seconds), int(done), bool(int(has_scored)))
    print(env, entrant.label, seed, result, sep="; ", file=sys.stderr)
    return result


def race(env: str, racing: list[Entrant], seeds: list[int], peers: str) -> dict[Entrant, list[Result]]:
    """Seed by seed, after a short run that fills the caches. Only the last step of its settings stops a run."""
    results: dict[Entrant, list[Result]] = {entrant: [] for entrant in racing}
    with tempfile.TemporaryDirectory() as jax_cache:
        for entrant in (each for each in racing if each.package != SB3 and not each.cold):
            run(env, entrant, 0, peers, jax_cache, WARM_UP_STEPS)
        for seed in seeds:
            for entrant, own in results.items():
                own.append(run(env, entrant, seed, peers, jax_cache))
    return results


def median(results: list[Result]) -> tuple[float, str]:
    """With ``"over "`` where it is only a lower bound, as a run that never scored would have needed longer."""
    least = statistics.median(each.seconds for each in results)
    most = statistics.median(each.seconds if each.has_scored else math.inf for each in results)
    return (most, "") if most < math.inf else (least, "over ")


def rows(env: str, results: dict[Entrant, list[Result]]) -> list[str]:
    ours, lines = median(next(iter(results.values())))[0], []
    for entrant, own in results.items():
        seconds, over = median(own)
        each = ", ".join(f"{one.seconds:.1f}" if one.has_scored else f"({one.seconds:.0f})" for one in own)
        figures = f"{over}{seconds:.2f} | {over}{seconds / ours:.1f}"
        lines.append(f"| {'' if lines else env} | {entrant.label} | {figures} | {each} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_score", description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[51_000, 52_000, 53_000, 54_000, 55_000])
    parser.add_argument("--without", nargs="+", default=[], metavar="TEXT", help="leave out agents whose label has it")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="an interpreter with SBX and RL Zoo")
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX obeys no thread limit
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Task | Agent | Median seconds | Times ours | Each seed |\n|---|---|---|---|---|")
    for env in arguments.envs:
        racing = [each for each in entrants(env) if not any(text in each.label for text in arguments.without)]
        print(*rows(env, race(env, racing, arguments.seeds, arguments.peers)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
