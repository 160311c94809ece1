"""Offline updates per CPU-second at equal settings: ``python -m benchmarks.offline_speed D3RLPY_PYTHON``.

d3rlpy pins an older Gymnasium, so it runs in an environment of its own: ``uv venv d3rlpy && uv pip install -p d3rlpy
d3rlpy``. TD3+BC is compared with ``td3``, and discrete CQL with double ``dqn``, on Hopper's and LunarLander's shapes.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

# The algorithm, the width of both hidden layers and the batch size: our default sizes, then d3rlpy's.
CASES = [("td3", 128, 128), ("dqn", 128, 128), ("td3", 256, 256), ("dqn", 256, 32)]
ROW_COUNT, UPDATE_COUNT, SECONDS = 10_000, 50, 1.5


def make_columns(algo: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    actions = (
        rng.uniform(-1, 1, (ROW_COUNT, 3)).astype(np.float32) if algo == "td3" else rng.integers(4, size=ROW_COUNT)
    )
    return {
        "observations": rng.standard_normal((ROW_COUNT, 11 if algo == "td3" else 8), np.float32),
        "actions": actions,
        "rewards": rng.standard_normal(ROW_COUNT, np.float32),
        "terminals": np.arange(1, ROW_COUNT + 1) % 200 == 0,
    }


def build_our_trainer(algo: str, width: int, batch_size: int) -> Callable[[], Any]:
    import sb3_lab
    from sb3_lab.common.datasets.spaces_env import SpacesEnv, describe_spaces
    from sb3_lab.common.utils.cores import set_core_budget

    set_core_budget(1)
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "log.npz"), allow_pickle=False, **make_columns(algo))
        dataset = sb3_lab.read_dataset(path)
    settings: dict[str, Any] = {"batch_size": batch_size, "policy_kwargs": {"net_arch": [width] * 2}, "compile": True}
    settings |= {"double": True, "target_update_interval": 8_000, "train_freq": 1} if algo == "dqn" else {}
    agent = getattr(sb3_lab, algo.upper())("MlpPolicy", SpacesEnv(**describe_spaces(dataset)), device="cpu", **settings)
    agent.set_dataset(dataset, offline=True)
    return lambda: agent.learn(UPDATE_COUNT, reset_num_timesteps=False)


def build_peer_trainer(algo: str, width: int, batch_size: int) -> Callable[[], Any]:
    """It times ``update`` alone, without the logging of ``fit``."""
    import d3rlpy

    dataset, encoder = d3rlpy.dataset.MDPDataset(**make_columns(algo)), d3rlpy.models.VectorEncoderFactory([width] * 2)
    if algo == "td3":
        config = d3rlpy.algos.TD3PlusBCConfig(batch_size, actor_encoder_factory=encoder, critic_encoder_factory=encoder)
    else:
        config = d3rlpy.algos.DiscreteCQLConfig(batch_size, encoder_factory=encoder)
    (learner := config.create("cpu:0")).build_with_dataset(dataset)
    return lambda: [learner.update(dataset.sample_transition_batch(batch_size)) for _ in range(UPDATE_COUNT)]


def measure_rate(train: Callable[[], Any]) -> float:
    train()  # compiles
    start_time, update_count = time.process_time(), 0
    while (seconds := time.process_time() - start_time) < SECONDS:
        train()
        update_count += UPDATE_COUNT
    return update_count / seconds


def main(python: str) -> None:
    torch.set_num_threads(1)
    if python == "--peer":
        with contextlib.redirect_stdout(io.StringIO()):
            rates = [measure_rate(build_peer_trainer(*case)) for case in CASES]
        print(json.dumps(rates))
        return
    output = subprocess.run([python, "-P", __file__, "--peer"], check=True, stdout=subprocess.PIPE, text=True).stdout
    for case, peer_rate in zip(CASES, json.loads(output), strict=True):
        rate = measure_rate(build_our_trainer(*case))
        print("{}, width {}, batch {}:".format(*case), f"{rate:.0f} against {peer_rate:.0f}, {rate / peer_rate:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
