"""Seconds of the whole ``train`` command on one core and on two, and with and without worker processes.

Run it on an idle machine with at least two cores, after a first run has filled the caches.
"""

import argparse
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gymnasium.envs.classic_control import PendulumEnv


class SlowPendulum(PendulumEnv):
    def __init__(self, compute_seconds: float = 0.0, sleep_seconds: float = 0.0, render_mode: str | None = None):
        super().__init__(render_mode)
        self.compute_seconds, self.sleep_seconds = compute_seconds, sleep_seconds

    def step(self, action):
        end_time = time.process_time() + self.compute_seconds
        while time.process_time() < end_time:
            pass
        time.sleep(self.sleep_seconds)
        return super().step(action)


SLICE_SECONDS = 4.5, 3.0  # in about the expected ratio, so that both commands end at a similar time
ONE_AND_TWO_CORES = ("one core", 1, []), ("two cores", 2, [])
_SLOW_PENDULUM = "--env benchmarks.workers:SlowPendulum -n 20000 --env-kwargs max_episode_steps:200"
# For each case: its flags, then the label, core count and further flags of the baseline and of the default.
CASES = {
    "compute": (f"{_SLOW_PENDULUM} compute_seconds:0.005", *ONE_AND_TWO_CORES),
    "sleep": (f"{_SLOW_PENDULUM} sleep_seconds:0.02", ("dummy", 2, ["--vec-env", "dummy"]), ("default", 2, [])),
    "sac-256": ("--env Hopper-v5 -n 12000 -params batch_size:256 policy_kwargs.net_arch:[256,256]", *ONE_AND_TWO_CORES),
    **{name: (f"--env {name}", *ONE_AND_TWO_CORES) for name in ("Hopper-v5", "HalfCheetah-v5", "Ant-v5")},
}


class Command:
    """A ``train`` command that runs only inside `run_slice`."""

    def __init__(self, core_count: int, flags: list[str], log_directory: str) -> None:
        self._cores = sorted(os.sched_getaffinity(0))[:core_count]
        self._arguments = [sys.executable, "-m", "sb3_lab.train", "-f", log_directory, *flags]
        self._output = Path(log_directory, "output.txt")
        self._process: subprocess.Popen[bytes] | None = None
        self.seconds, self.is_finished = 0.0, False

    def run_slice(self, seconds: float) -> None:
        start_time = time.perf_counter()
        if self._process:
            os.killpg(self._process.pid, signal.SIGCONT)
        else:
            with self._output.open("w") as output:
                set_affinity = functools.partial(os.sched_setaffinity, 0, self._cores)
                self._process = subprocess.Popen(
                    self._arguments, stdout=output, process_group=0, preexec_fn=set_affinity
                )
        try:
            if status := self._process.wait(seconds):
                raise subprocess.CalledProcessError(status, self._arguments)
            self.is_finished = True
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - start_time

    def get_score(self) -> str:
        return next((line.strip() for line in self._output.read_text().splitlines() if line.startswith("  mean")), "")


def time_case(case: str, extra_flags: list[str]) -> None:
    """The commands take turns, so that a change in the machine's speed affects both."""
    case_flags, *variants = CASES[case]
    with tempfile.TemporaryDirectory() as first_directory, tempfile.TemporaryDirectory() as second_directory:
        commands = [
            Command(core_count, ["--seed", "0", *case_flags.split(), *extra_flags, *flags], directory)
            for (_, core_count, flags), directory in zip(variants, (first_directory, second_directory), strict=True)
        ]
        while not all(command.is_finished for command in commands):
            for command, seconds in zip(commands, SLICE_SECONDS, strict=True):
                if not command.is_finished:
                    command.run_slice(seconds)
        for (label, _, _), command in zip(variants, commands, strict=True):
            speedup = commands[0].seconds / command.seconds
            print(f"| {case} | {label} | {command.seconds:.1f} | {speedup:.2f} | {command.get_score()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.workers", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest goes to the train command")
    arguments = parser.parse_args()
    print("| Case | Run | Seconds | Speedup | Score |\n|---|---|---|---|---|")
    for case in arguments.cases:
        time_case(case, arguments.flags)


if __name__ == "__main__":
    main()
