"""Print a run's resident memory over a million steps after its buffer is full, with logs and checkpoints on.

python -m scripts.flat_memory [--env FlappyBird-v0] [--algo rainbow] [-params KEY:VALUE ...]
"""

import argparse
import sys
import tempfile

import psutil

import sb3_lab
from sb3_lab.config.values import parse_pairs
from sb3_lab.runs.directory.record import Outputs
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.training.training import train_run

BUFFER = 100_000
SETTLED = 2 * BUFFER
STEPS = 1_000_000
MOST_GROWTH = 0.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="FlappyBird-v0")
    parser.add_argument("--algo", default="rainbow")
    parser.add_argument("-params", nargs="+", default=[])
    args = parser.parse_args()
    sizes = []

    def record_memory(evaluation: Evaluation) -> None:
        if evaluation.timesteps >= SETTLED:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
            print(f"step {evaluation.timesteps:>9,}: {sizes[-1]:.1f} MiB", flush=True)

    settings = {"n_timesteps": SETTLED + STEPS, "buffer_size": BUFFER, "eval_freq": BUFFER, "eval_episodes": 2}
    config = sb3_lab.preset(args.algo, args.env, params=settings | {"seed": 0} | parse_pairs(args.params))
    with tempfile.TemporaryDirectory() as logs:
        train_run(config, log_folder=logs, on_evaluation=record_memory, outputs=Outputs(save_freq=BUFFER))
    print(f"Growth over {STEPS:,} steps: {sizes[-1] - sizes[0]:+.1f} MiB")
    return int(sizes[-1] > sizes[0] * (1 + MOST_GROWTH))


if __name__ == "__main__":
    sys.exit(main())
