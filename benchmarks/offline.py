"""Offline learning from the logs of a half-trained agent, and return estimates against real returns.

python -m benchmarks.offline record ENV DIRECTORY  # writes a Minari dataset of 200,000 steps
python -m benchmarks.offline score ENV DIRECTORY   # trains on it with the default settings
"""

import argparse
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import sb3_lab
from sb3_lab.runs.evaluation.scoring import score

TARGET_SCORES = {"Hopper-v5": 1_300, "LunarLander-v3": 50}
TRANSITION_COUNT, EPSILON, EPISODE_COUNT = 200_000, 0.05, 30


def train_behaviour_agent(env_id: str, seed: int) -> Any:
    params = {"n_timesteps": 100_000, "eval_freq": 4_000, "history_length": 0, "seed": seed}
    return sb3_lab.train_run(sb3_lab.preset(env=env_id, params=params), target=TARGET_SCORES[env_id]).agent


def record_dataset(agent: Any, env_id: str, directory: Path) -> None:
    """SAC samples its actions, and DQN is epsilon-greedy."""
    agent.exploration_rate, episodes = EPSILON, list[EpisodeBuffer]()
    with closing(gym.make(env_id)) as env:
        while sum(map(len, episodes)) < TRANSITION_COUNT:
            observations, steps, is_done = [env.reset(seed=len(episodes))[0]], [], False
            while not is_done:
                action = agent.predict(observations[-1])[0]
                observation, reward, terminated, truncated, _ = env.step(action)
                observations.append(observation)
                steps.append((action, reward, terminated, truncated))
                is_done = terminated or truncated
            names = ("actions", "rewards", "terminations", "truncations")
            columns = {name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
            episodes.append(EpisodeBuffer(observations=np.array(observations), infos={}, **columns))
        directory.mkdir(parents=True)
        storage = MinariStorage.new(directory.resolve() / "data", env.observation_space, env.action_space, env.spec)
    storage.update_episodes(episodes)


def score_offline_agents(env_id: str, directory: Path, seed: int) -> None:
    params = {"dataset": directory, "offline": True, "seed": seed, "eval_freq": 0}
    config, dataset = sb3_lab.preset(env=env_id, params=params), sb3_lab.read_dataset(directory)
    print(f"{env_id}: the dataset's mean return is {dataset.episode_returns.mean():.1f}")
    for name, changes in (
        ("offline agent", {}),
        ("behaviour cloning", {"conservatism": 1.0, "n_timesteps": config.n_timesteps // 4}),
        ("cloning for 100 updates", {"conservatism": 1.0, "n_timesteps": 100}),
    ):
        start_time = time.process_time()
        agent = sb3_lab.train_run(config.changed(changes)).agent
        seconds, estimate = time.process_time() - start_time, sb3_lab.estimate_return(agent, dataset)
        mean_return = score(agent, config, EPISODE_COUNT).mean_return
        print(f"{name}: return {mean_return:.1f}, estimate {estimate.mean:.1f}, {seconds:.0f} CPU-seconds", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("record", "score"))
    parser.add_argument("env", choices=TARGET_SCORES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.command == "record":
        record_dataset(train_behaviour_agent(args.env, args.seed), args.env, args.directory)
    else:
        score_offline_agents(args.env, args.directory, args.seed)


if __name__ == "__main__":
    main()
