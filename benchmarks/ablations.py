"""The DQN ablations in docs/explanation/scores.md, printed as Markdown tables.

python -m benchmarks.ablations extensions     # plain DQN on CartPole, with one change at a time
python -m benchmarks.ablations perturbations  # the shipped pixel agent, with noise, blur or shuffled frames
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

import sb3_lab
from sb3_lab import wrappers
from sb3_lab.common.evaluation import play_episodes

N_ENVS, N_TIMESTEPS, EPISODE_COUNT, EVALUATION_SEED = 16, 24_000, 20, 900_000
BASELINE = {
    "learning_rate": LinearSchedule(3e-3, 0, 1),
    "learning_starts": 1_000,
    "buffer_size": N_TIMESTEPS,
    "batch_size": 64,
    "train_freq": 1,
    "gradient_steps": 3,
    "target_update_interval": 100,
    "exploration_fraction": 0.2,
    "compile": True,
}
EXTENSIONS: dict[str, dict[str, Any]] = {
    "Double Q-learning": {"double": True},
    "Dueling network": {"dueling": True},
    "Prioritized replay": {"prioritized": True},
    "3-step returns": {"n_steps": 3},
    "Distributional (21 atoms)": {"distributional": True, "n_atoms": 21, "v_min": 0, "v_max": 100},
    "Noisy layers": {"noisy": True},
}
VARIANTS = {
    "Plain DQN": {},
    **EXTENSIONS,
    "All six (Rainbow)": {name: value for settings in EXTENSIONS.values() for name, value in settings.items()},
    "No target network": {"target_network": False},
    "No replay (the latest step only)": {"buffer_size": N_ENVS},
}
PERTURBATIONS: dict[str, Callable[[VecEnv], VecEnv]] = {
    "None": lambda venv: venv,
    "Noise, std 8": lambda venv: wrappers.ObservationNoise(venv, std=8),
    "Noise, std 32": lambda venv: wrappers.ObservationNoise(venv, std=32),
    "Blur, sigma 0.5": lambda venv: wrappers.Blur(venv, sigma=0.5),
    "Blur, sigma 1.5": lambda venv: wrappers.Blur(venv, sigma=1.5),
    "Shuffled frames": wrappers.ShuffleFrames,
}


def train_and_score(seed: int, settings: dict[str, Any]) -> float:
    agent = sb3_lab.DQN("MlpPolicy", gym.make_vec("CartPole-v1", N_ENVS), seed=seed, **BASELINE | settings)
    venv = sb3_lab.make_vec_env("CartPole-v1", EPISODE_COUNT, seed=EVALUATION_SEED)
    return float(np.mean([episode.reward for episode in play_episodes(agent.learn(N_TIMESTEPS), venv, EPISODE_COUNT)]))


def print_extensions(seeds: Sequence[int], name_filter: str) -> None:
    print("| Variant | Median | Each seed | CPU-seconds per run |\n|---|---|---|---|")
    for name in (name for name in VARIANTS if name_filter in name):
        start = time.process_time()
        scores = [train_and_score(seed, VARIANTS[name]) for seed in seeds]
        seconds, listed = (time.process_time() - start) / len(seeds), ", ".join(f"{score:.0f}" for score in scores)
        print(f"| {name} | {np.median(scores):.0f} | {listed} | {seconds:.1f} |", flush=True)


def print_perturbations(name_filter: str) -> None:
    agent = sb3_lab.pretrained("FlappyBirdPixels-v0")
    print("| Perturbation | Mean pipes | Standard error | Games at the limit |\n|---|---|---|---|")
    for name in (name for name in PERTURBATIONS if name_filter in name):
        venv = sb3_lab.make_vec_env("FlappyBirdPixels-v0", 12, seed=EVALUATION_SEED, env_kwargs={"score_limit": 20})
        pipes = np.array(
            [game.info["score"] for game in play_episodes(agent, PERTURBATIONS[name](venv), venv.num_envs)]
        )
        error = pipes.std(ddof=1) / np.sqrt(len(pipes))
        print(f"| {name} | {pipes.mean():.1f} | {error:.1f} | {(pipes == 20).sum()} of {len(pipes)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["extensions", "perturbations"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1_000, 2_000, 3_000, 4_000, 5_000])
    parser.add_argument("--only", default="", help="run only the rows whose name contains this text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.table == "extensions":
        print_extensions(arguments.seeds, arguments.only)
    else:
        print_perturbations(arguments.only)
