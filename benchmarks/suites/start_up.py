"""How long a fresh process takes before it is of use."""

import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.case import Case, Contender


def starts_per_second(*arguments: str) -> float:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder)
    return 1 / (time.perf_counter() - start)


SHORTEST_RUN = ("--algo", "dqn", "--env", "CartPole-v1", "-n", "100", "--eval-freq", "-1")

CASES = [
    Case(
        "import",
        "starts/s",
        [
            Contender("sb3_lab", partial(starts_per_second, "-c", "import sb3_lab")),
            Contender("gymnasium alone", partial(starts_per_second, "-c", "import gymnasium"), peer=True),
        ],
    ),
    Case(
        "train --help",
        "starts/s",
        [
            Contender("ours", partial(starts_per_second, "-m", "sb3_lab.train", "--help")),
            Contender("RL Zoo", partial(starts_per_second, "-m", "rl_zoo3.train", "--help"), True, "peers"),
        ],
    ),
    Case(
        "A whole train command of 100 steps",
        "runs/s",
        [
            Contender("ours", partial(starts_per_second, "-m", "sb3_lab.train", *SHORTEST_RUN)),
            Contender("RL Zoo", partial(starts_per_second, "-m", "rl_zoo3.train", *SHORTEST_RUN), True, "peers"),
        ],
    ),
]
