"""The CPU time and peak memory of each feature, through Python and the command, at two input sizes. Linux only.

All run in this process after a warm-up, so the imports and compilation are excluded.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import io
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import polars as pl

import benchmarks.applied  # noqa: F401
import sb3_lab
from benchmarks.applied.reactor import ReactorController
from benchmarks.report import write_section
from sb3_lab.runs.directory.record import Outputs

SCALE, EPISODE_LENGTH = 10, 200
SETTINGS = {"seed": 0, "workers": 1, "eval_episodes": 2, "final_episodes": 2}
FEW_UPDATES = {"n_envs": 16, "train_freq": 8, "gradient_steps": 1, "learning_starts": 500}
BATCHED_SETTINGS = {"n_timesteps": 20_000, "train_freq": 4, "gradient_steps": 1, "learning_starts": 1_000}
NO_UPDATES = {"history_length": 0, "eval_freq": 0, "learning_starts": 10**7}
BATCHED_ENV, REFERENCE = "user/ServoVector-v0", "benchmarks.applied.reactor:ReactorController"

type Job = tuple[Callable[[], object], list[Any]]  # the Python call, and the command's arguments


def format_flags(env: str | None, params: dict[str, Any], directory: Path) -> list[Any]:
    pairs = [f"{name}:{value!r}" for name, value in (SETTINGS | params).items()]
    return [*(["--env", env] if env else []), "-f", directory, "-params", *pairs]


def train_agent(env: str, directory: Path, algo: str | None = None, **params: Any) -> sb3_lab.Outcome:
    return sb3_lab.train_run(sb3_lab.preset(algo, env, params=SETTINGS | params), log_folder=directory)


def prepare_training(size: int, directory: Path, env: str, scaled: str = "n_timesteps", **params: Any) -> Job:
    params[scaled] = size
    return lambda: repr(train_agent(env, directory, **params)), ["train", *format_flags(env, params, directory)]


def write_dataset(row_count: int, directory: Path, file_format: str) -> str:
    if file_format == "run":
        return str(
            train_agent("user/ServoVector-v0", directory, n_timesteps=row_count, n_envs=250, **NO_UPDATES).folder
        )
    path, values = directory / f"log.{file_format}", np.random.default_rng(0).uniform(-1, 1, (6, row_count))
    columns = dict(zip(("obs_0", "obs_1", "obs_2", "obs_3", "action", "reward"), np.float32(values), strict=True))
    columns["episode"] = np.arange(row_count) // EPISODE_LENGTH
    if file_format == "minari":
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        path.mkdir()
        flags = dict.fromkeys(("terminations", "truncations"), np.arange(1, EPISODE_LENGTH) == EPISODE_LENGTH - 1)
        MinariStorage.new(path / "data", gym.spaces.Box(-1, 1, (4,)), gym.spaces.Box(-1, 1, (1,))).update_episodes(
            EpisodeBuffer(observations=rows[:, :4], actions=rows[1:, 4:5], rewards=rows[1:, 5], infos={}, **flags)
            for rows in np.float32(values.T).reshape(-1, EPISODE_LENGTH, 6)
        )
    elif file_format == "npz":
        np.savez(path, **columns)
    else:
        getattr(pl.DataFrame(columns), f"write_{file_format}")(path)
    return str(path)


def prepare_loading(size: int, directory: Path, file_format: str) -> Job:
    params = {"dataset": write_dataset(size, directory, file_format), "offline": True, "n_timesteps": 1}
    command = ["train", "--verbose", 0, *format_flags(None, params, directory)]
    return partial(sb3_lab.read_dataset, params["dataset"]), command


def prepare_offline(size: int, directory: Path) -> Job:
    dataset = write_dataset(100 * size, directory, "npz")
    return prepare_training(size, directory, None, dataset=dataset, offline=True)


def prepare_reference(size: int, directory: Path) -> Job:
    params = {"n_timesteps": 16, "eval_freq": 16, "history_length": 0, "eval_episodes": size}
    outcome = train_agent("user/Reactor-v0", directory, **params)
    command = ["evaluate", outcome.folder, "--episodes", size, "--reference", REFERENCE]
    return lambda: sb3_lab.train_run(outcome.config, reference=ReactorController), command


def prepare_resuming(size: int, directory: Path) -> Job:
    """Each call extends the run by one step of its environments, from the checkpoint, and writes a new one."""
    params = SETTINGS | NO_UPDATES | {"n_timesteps": size, "n_envs": 250, "buffer_size": 2 * size}
    config = sb3_lab.preset(env=BATCHED_ENV, params=params)
    run = sb3_lab.train_run(config, log_folder=directory, outputs=Outputs(keep_checkpoint=True)).folder
    command = ["train", "--resume", run, "-n", size + 10_000]
    return partial(sb3_lab.resume_run, run, changes={"n_timesteps": size + 5_000}), command


def prepare_export(size: int, directory: Path, algo: str, setting: str) -> Job:
    params = {"policy_kwargs": {setting: [size, 64] if setting == "net_arch" else size}}
    run = train_agent("user/Servo-v0", directory, algo, n_timesteps=16, eval_freq=0, **params).folder
    return partial(sb3_lab.export_agent, run, directory / "agent.onnx"), ["export", run, directory / "agent.onnx"]


def prepare_tuning(size: int, directory: Path) -> Job:
    env, params = "user/CueRecall-v0", {"env_kwargs": {"delay_steps": 0}, "n_timesteps": 1_000}
    config = sb3_lab.preset(env=env, params=params)
    flags = format_flags(env, params, directory / "command")
    command = ["tune", "--n-trials", size, "--workers", 1, "--finalists", 0, *flags]
    return partial(sb3_lab.tune_run, config, n_trials=size, workers=1, finalists=0, log_folder=directory), command


# The name, the unit of the input, the smaller size, and the function that prepares a job.
FEATURES: list[tuple[str, str, int, Callable[[int, Path], Job]]] = [
    *(
        (f"Dataset: {name}", "rows", size, partial(prepare_loading, file_format=name))
        for name, size in {"csv": 10**5, "parquet": 10**5, "npz": 10**5, "run": 10**5, "minari": 20_000}.items()
    ),
    ("Offline", "updates, with 100 rows each", 100, prepare_offline),
    ("History", "steps", 1_000, partial(prepare_training, env="user/ServoHiddenVelocity-v0", **FEW_UPDATES)),
    ("Hindsight", "steps", 1_000, partial(prepare_training, env="user/Carry-v0", **FEW_UPDATES)),
    ("Cost limit", "steps", 1_000, partial(prepare_training, env="user/ReactorYield-v0", max_cost=15, **FEW_UPDATES)),
    ("Reference", "episodes", 20, prepare_reference),
    ("Masks", "steps", 2_048, partial(prepare_training, env="user/Dispatch-v0")),
    ("Batched", "environments", 100, partial(prepare_training, env=BATCHED_ENV, scaled="n_envs", **BATCHED_SETTINGS)),
    ("Team", "steps", 3_072, partial(prepare_training, env="benchmarks.applied.coverage:Coverage")),
    ("Resume", "transitions", 100_000, prepare_resuming),
    ("Export", "units in a layer", 256, partial(prepare_export, algo="sac", setting="net_arch")),
    ("Recurrent export", "LSTM units", 32, partial(prepare_export, algo="ppo-lstm", setting="lstm_hidden_size")),
    ("Tune a one-step task", "trial of 1,000 steps", 1, prepare_tuning),
]


def run_command(name: str, *arguments: object) -> None:
    if status := importlib.import_module(f"sb3_lab.{name}").main(list(map(str, arguments))):
        raise SystemExit(status)


def read_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def measure_call(call: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU-seconds, with those of child processes, and the peak growth of resident memory in MB."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    start_memory, start_time = read_megabytes("VmRSS"), sum(os.times()[:4])
    call()
    return sum(os.times()[:4]) - start_time, read_megabytes("VmHWM") - start_memory


def measure_job(prepare: Callable[[int, Path], Job], size: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        call, command = prepare(size, Path(directory))
        return [measure_call(call), measure_call(partial(run_command, *command))]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--only", default="", help="print the features that match this pattern, and write nothing")
    pattern = parser.parse_args().only
    rows = ["| Feature | Smaller input | Python, s | Command, s | Python, MB | Command, MB |", "|---" * 6 + "|"]
    for name, unit, size, prepare in FEATURES:
        if re.search(pattern, name):
            _, *results = (measure_job(prepare, each) for each in (size, size, SCALE * size))
            seconds, megabytes = np.transpose(results)
            cells = [f"{a:.2f} → {b:.2f}" for a, b in seconds] + [f"{a:.0f} → {b:.0f}" for a, b in megabytes]
            rows.append(f"| {name} | {size:,} {unit} | {' | '.join(cells)} |")
            print(rows[-1], flush=True)
    if not pattern:
        write_section("features", "\n".join(rows))


if __name__ == "__main__":
    main()
