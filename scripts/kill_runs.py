"""Kill short runs with SIGKILL, resume them, and check that each ends exactly as an unbroken run does.

python -m scripts.kill_runs [--kills 24] [--seed 0]
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from sb3_lab import train
from sb3_lab.runs.directory.monitor import read_monitor
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from sb3_lab.storage.archive import read_archive, write_archive

# Each buffer wraps around, and each run takes six checkpoints and three evaluations.
SETUPS = {
    "flappy": "--env FlappyBird-v0 -n 6000 --save-freq 1000 --eval-freq 2000 -params n_envs:16 buffer_size:2000 "
    "learning_starts:500 batch_size:32 target_update_interval:500 n_steps:3 double:True dueling:True noisy:True "
    "distributional:True prioritized:True",
    "labyrinth": "--env Labyrinth-v0 -n 1200 --save-freq 200 --eval-freq 400 -params n_envs:8 buffer_size:500 "
    "learning_starts:100 batch_size:16 target_update_interval:100",
    "reacher": "--algo ddpg --env Reacher-v0 -n 4800 --save-freq 800 --eval-freq 1600 -params n_envs:4 train_freq:8 "
    "buffer_size:2000 learning_starts:400 batch_size:32 noise_type:ornstein-uhlenbeck",
}
QUIET = ["--no-gif", "--verbose", "0"]
SAVES = 6

# Children are forked from a second interpreter: they share no state with the unbroken run, yet import nothing anew.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["sb3_lab.runs.training.resuming", "sb3_lab.runs.reporting.curve", "sb3_lab.stock", "torch._dynamo"]
)


@dataclass(frozen=True)
class Baseline:
    setup: str
    outcome: bytes
    seconds_between_saves: float


@dataclass(frozen=True)
class KillResult:
    killed: bool
    in_a_save: bool
    checkpoint_step: int
    equal: bool


def run_quietly(flags: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := train.main([*flags, *QUIET]):
            sys.exit(status)


def get_start_flags(setup: str, logs: Path) -> list[str]:
    return [*SETUPS[setup].split(), "--seed", "7", "--eval-episodes", "2", "-f", str(logs)]


def find_only_run(logs: Path) -> RunDirectory:
    (config,) = logs.glob("*/*/config.yml")
    return RunDirectory(config.parent)


def outcome(run: RunDirectory) -> bytes:
    """The weights and optimiser states of both models, and the logs without their clocks."""
    models = [read_archive(path, "model")["parameters"] for path in (run.final_model, run.best_model)]
    episodes = {column: values for column, values in read_monitor(run.monitor).items() if column != "t"}
    scores = [(result.timesteps, result.returns) for result in read_evaluations(run.evaluations)]
    write_archive(file := io.BytesIO(), "outcome", [models, episodes, scores])
    return file.getvalue()


def run_uninterrupted(setup: str, logs: Path) -> Baseline:
    run_quietly(get_start_flags(setup, logs))
    run = find_only_run(logs)
    saved_at = sorted(path.stat().st_mtime for path in list_snapshots(logs))
    return Baseline(setup, outcome(run), statistics.median(b - a for a, b in itertools.pairwise(saved_at)))


def list_snapshots(logs: Path) -> list[Path]:
    return list(logs.glob("*/*/rl_model_*"))


def list_temporary_files(logs: Path) -> list[Path]:
    return list(logs.glob("*/*/.unfinished-*.zip"))


def wait_until(condition: Callable[[], object], child: BaseProcess, pause: float) -> None:
    while child.is_alive() and not condition():
        time.sleep(pause)


def kill_and_resume(baseline: Baseline, logs: Path, moment: float, during_save: bool) -> KillResult:
    """Kill at the share ``moment`` of the run, or with ``during_save`` in the first save after that."""
    stage, fraction = divmod(moment * SAVES, 1)
    child = PROCESSES.Process(target=run_quietly, args=(get_start_flags(baseline.setup, logs),))
    child.start()
    wait_until(lambda: any(logs.glob("*/*/config.yml")) and len(list_snapshots(logs)) >= stage, child, pause=0.005)
    child.join(fraction * baseline.seconds_between_saves)
    wait_until(lambda: not during_save or list_temporary_files(logs), child, pause=0.0005)
    child.kill()
    child.join()
    return resume(baseline, logs, killed=child.exitcode != 0)


def resume(baseline: Baseline, logs: Path, killed: bool) -> KillResult:
    run, in_a_save = find_only_run(logs), bool(list_temporary_files(logs))
    step = read_archive(run.checkpoint, "checkpoint")["timesteps"] if run.checkpoint.exists() else 0
    run_quietly(["--resume", str(run)])
    return KillResult(killed, in_a_save, step, outcome(run) == baseline.outcome and not list_temporary_files(logs))


def generate_kills(
    baseline: Baseline, directory: Path, rng: random.Random, save_first: bool = False
) -> Iterator[KillResult]:
    """Kills without end, every other one aimed at a save. A run that finishes before its kill does not count."""
    aims, logs = (
        itertools.cycle([save_first, not save_first]),
        (directory / str(number) for number in itertools.count()),
    )
    for during_save in aims:
        attempts = (kill_and_resume(baseline, next(logs), rng.random(), during_save) for _ in itertools.count())
        yield next(verdict for verdict in attempts if verdict.killed or not verdict.equal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, verdicts = random.Random(args.seed), []
    for setup in SETUPS:
        with tempfile.TemporaryDirectory() as directory:
            baseline = run_uninterrupted(setup, Path(directory, "unbroken"))
            for verdict in itertools.islice(
                generate_kills(baseline, Path(directory), rng), args.generate_kills // len(SETUPS)
            ):
                print(setup, verdict, flush=True)
                verdicts.append(verdict)
    equal, in_saves = sum(result.equal for result in verdicts), sum(result.in_a_save for result in verdicts)
    print(f"{equal} of {len(verdicts)} killed runs equal the unbroken one; {in_saves} died in the middle of a save.")
    return int(equal < len(verdicts))


if __name__ == "__main__":
    sys.exit(main())
