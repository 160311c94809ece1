"""Running the commands in this process, in the current folder."""

import csv
import os
import shlex
from pathlib import Path

import numpy as np
import torch

import sb3_lab
from sb3_lab.__main__ import main
from sb3_lab.runs.directory.run_directory import RunDirectory

TOYS = "tests.runs.toys"
SMALL = "policy_kwargs.net_arch:[16] learning_starts:40 buffer_size:500 batch_size:16 train_freq:8 gradient_steps:1"
CARTPOLE = f"--env CartPole-v1 --eval-episodes 2 -params n_envs:2 {SMALL}"
CORRIDOR = f"--env runs/Corridor-v0 --gym-packages {TOYS} --eval-episodes 2"


def merge_params(*settings):
    """``-params`` words, of which the last for each key counts."""
    return " ".join({word.partition(":")[0]: word for word in " ".join(settings).split()}.values())


def split_command(line):
    """As a POSIX shell splits it, but the backslashes of a path on Windows stay."""
    return shlex.split(line.replace("\\", "\\\\") if os.sep == "\\" else line)


def command(line):
    return main(split_command(line))


def train(flags, log_folder="logs"):
    """Train, expecting success, and return the new run."""
    assert command(f"train --no-gif -f {log_folder} {flags}") == 0
    return latest_run(log_folder)


def latest_run(log_folder="logs"):
    return RunDirectory(max(Path(log_folder).glob("*/*"), key=lambda path: (path / "config.yml").stat().st_mtime_ns))


def weights(run, **arguments):
    return torch.cat([value.flatten() for value in sb3_lab.load(run, **arguments).policy.parameters()]).detach().numpy()


def read_monitor_rows(run):
    """Return, length and step of each episode; its time is left out."""
    rows = csv.DictReader(run.monitor.read_text().splitlines()[1:])
    return [(float(row["r"]), int(row["l"]), int(row["timesteps"])) for row in rows]


def evaluations(run):
    with np.load(run.evaluations) as arrays:
        return {key: arrays[key].tolist() for key in ("timesteps", "results", "ep_lengths")}
