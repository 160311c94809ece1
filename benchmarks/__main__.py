"""Runs the suites on one core, contenders interleaved, and writes docs/explanation/speed.md. Use an idle machine."""

import argparse
import contextlib
import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.case import Case

ROOT = Path(__file__).parent.parent
SUITES = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks" / "suites")])]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "SDL_VIDEODRIVER": "dummy", "JAX_PLATFORMS": "cpu"}


class Workers(contextlib.ExitStack):
    """One process for each interpreter, started on first use."""

    def __init__(self, interpreters: dict[str, str]) -> None:
        super().__init__()
        self._interpreters = interpreters
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def measure(self, python: str, address: tuple[str, int, int]) -> float:
        if python not in self._processes:
            command, pipe = [self._interpreters[python], "-m", "benchmarks.worker"], subprocess.PIPE
            started = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=os.environ | ONE_THREAD
            )
            self._processes[python] = self.enter_context(started)
        process = self._processes[python]
        print(json.dumps(address), file=process.stdin, flush=True)
        for line in process.stdout or ():
            if line.startswith("rate "):
                return float(line.split()[1])
        raise SystemExit(f"The measurement {address} failed.")


def run_case(workers: Workers, suite: str, number: int, case: Case, rounds: int) -> report.Result:
    rates = [
        [workers.measure(each.python, (suite, number, place)) for place, each in enumerate(case.contenders)]
        for _ in range(rounds)
    ]
    result: report.Result = {"name": case.name, "unit": case.unit, "ours": {}, "peers": {}}
    for contender, measured in zip(case.contenders, zip(*rates, strict=True), strict=True):
        result["peers" if contender.peer else "ours"][contender.label] = statistics.median(measured)
    print(report.table([result]).splitlines()[-1].replace("<br>", ", "), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", help="print just the cases whose name holds this, and write nothing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="an interpreter with SBX, RL Zoo and cpprb")
    parser.add_argument("--flappy", default=".venv-flappy/bin/python", help="one with flappy-bird-gymnasium")
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX obeys no thread limit
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for suite in arguments.suites or SUITES:
        cases = enumerate(importlib.import_module(f"benchmarks.suites.{suite}").CASES)
        chosen = [(number, case) for number, case in cases if arguments.only in case.name]
        with Workers({"main": sys.executable, "peers": arguments.peers, "flappy": arguments.flappy}) as workers:
            results = [run_case(workers, suite, number, case, arguments.rounds) for number, case in chosen]
        if not arguments.only:
            report.write_section(suite, report.table(results))
            if suite == "learners":
                report.draw_training_chart(results)


if __name__ == "__main__":
    main()
