"""Serves measurements to the runner from one interpreter, so that each library is imported once."""

import contextlib
import importlib
import json
import sys


def main() -> None:
    for line in sys.stdin:
        suite, case, contender = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            rate = importlib.import_module(f"benchmarks.suites.{suite}").CASES[case].contenders[contender].measure()
        print(f"rate {rate}", flush=True)


if __name__ == "__main__":
    main()
