"""A run's dataset or demonstrations, and the report of an offline run."""

import copy
import json
import time
from contextlib import closing, suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab.algorithms.offline.estimate import estimate_return
from sb3_lab.common.collection.costs import accumulate_cost
from sb3_lab.common.datasets.dataset import Dataset, get_arrays
from sb3_lab.common.datasets.spaces_env import SpacesEnv
from sb3_lab.common.envs.step_counts import FAILURE_KEY, count_steps, record_steps
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.config.datasets import load_dataset
from sb3_lab.config.imports import get_reference
from sb3_lab.config.saved import read_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError, format_count
from sb3_lab.runs.directory.loading import find_model_file
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.scoring import score
from sb3_lab.runs.factory.building import get_learner_arguments
from sb3_lab.runs.factory.env_stack import make_raw_env
from sb3_lab.storage.atomic import write_text

MAX_ESTIMATE_VALUES = 200_000_000  # of all observations, which the estimate holds as floats
NOISE_STD, NOISE_EPSILON = 0.03, 0.05  # of a continuous action's range; the probability of a random discrete one
_TYPICAL_EPISODE_STEPS = 200
_DEMONSTRATION_SEED = 350_000_000  # far from the seeds of training and of evaluation


def open_dataset(config: Config) -> tuple[Config, Dataset | None]:
    """Return the run's dataset, and ``config`` with its absolute path, its digest and the update count pinned."""
    if not (config.dataset or config.demonstrations):
        if config.offline or (config.columns and "columns" not in config.get_learner_arguments()):
            raise UserError(f"offline={config.offline} and columns={config.columns} need --dataset.")
        return config, None
    if not hasattr(config.algorithm.get_learner_class(), "set_dataset") or config.algo == "self-play":
        raise UserError(f"algo={config.algo!r} cannot learn from logged data. Use sac, td3, ddpg or dqn.")
    if config.demonstrations and (config.dataset or not config.reference):
        raise UserError(f"demonstrations={config.demonstrations} needs --reference, and no --dataset.")
    dataset = _record_demonstrations(config) if config.demonstrations else load_dataset(config.as_dict())
    if config.pretrain_updates is None:
        config = config.changed(pretrain_updates=0 if config.offline else count_pretrain_updates(len(dataset)))
    if config.demonstrations:
        return config, dataset
    if config.dataset_digest not in (None, digest := dataset.compute_digest()):
        raise UserError(
            f"{dataset.source} has changed: its digest is {digest}, but dataset_digest={config.dataset_digest!r}. "
            "Give the original with --dataset, or start a new run with -params dataset_digest:null."
        )
    return config.changed(dataset=dataset.source, dataset_digest=digest), dataset


def count_pretrain_updates(transition_count: int) -> int:
    """More than two updates for each transition overfit a small dataset."""
    return min(max(transition_count // 4, min(2 * transition_count, 10_000), 1_000), 50_000)


def count_demonstration_steps(config: Config) -> int:
    """An estimate, from the time limit."""
    return config.demonstrations * (_get_episode_limit(config) or _TYPICAL_EPISODE_STEPS)


def _get_episode_limit(config: Config) -> int:
    return max(config.env_kwargs.get("max_episode_steps") or config.env_spec.max_episode_steps or 0, 0)  # -1: none


def attach_dataset(agent: Any, config: Config, dataset: Dataset | None) -> None:
    if dataset is not None:
        agent.set_dataset(dataset, config.offline, config.pretrain_updates, config.conservatism)


def inherit_dataset(config: Config, warm_start: Any) -> Config:
    """A warm start from an offline run keeps its dataset, without which the first online updates degrade the policy."""
    path = RunDirectory(find_model_file(warm_start).parent).config
    if config.dataset or config.demonstrations or not path.is_file():
        return config
    with suppress(UserError):  # a warm start needs only the model
        if (source := read_config(path, trust=None)).offline and source.dataset:
            return config.changed(dataset=source.dataset, columns=source.columns, dataset_digest=source.dataset_digest)
    return config


def _record_demonstrations(config: Config) -> Dataset:
    if config.shared_policy:
        raise UserError(f"demonstrations={config.demonstrations} is not supported for a team. Use --dataset.")
    reference, episodes, seed = get_reference(config), [], (config.seed or 0) + _DEMONSTRATION_SEED
    rng, costs = np.random.default_rng(seed), []
    with closing(make_raw_env(config.changed(eval_env_kwargs={}), {})) as env, count_steps("demonstrations"):
        for index in range(config.demonstrations):
            observations = [copy.deepcopy(env.reset(seed=seed + index)[0])]
            controller: Any = reference(env) if isinstance(reference, type) else reference
            actions, rewards, terminated, truncated = [], [], False, False
            while not (terminated or truncated):
                action = _perturb_action(controller(copy.deepcopy(observations[-1])), env.action_space, rng)
                observation, reward, terminated, truncated, info = env.step(action)
                record_steps(1)
                if not info.get(FAILURE_KEY):
                    observations.append(copy.deepcopy(observation))
                    actions.append(copy.deepcopy(action))
                    rewards.append(float(reward))
                    costs.append(accumulate_cost(None, info) or 0.0)
            stacked = tree_map(lambda *rows: np.array(rows), *observations)
            episodes.append((stacked, np.array(actions), np.array(rewards), terminated))
    return Dataset.from_episodes(
        f"The demonstrations of {config.reference}, with action noise", episodes, costs=np.array(costs)
    )


def _perturb_action(action: Any, space: spaces.Space, rng: np.random.Generator) -> Any:
    """Noise makes the controller show how it recovers (Laskey et al. 2017), and the critic what other actions do."""
    if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        noise = rng.normal(0, NOISE_STD * (space.high - space.low))
        return (np.reshape(action, space.shape) + noise).clip(space.low, space.high).astype(space.dtype)
    if isinstance(space, spaces.Discrete) and rng.random() < NOISE_EPSILON:
        return int(space.start + rng.integers(space.n))
    return action


def format_dataset_line(config: Config, dataset: Dataset, action_space: Any) -> str:
    returns = dataset.episode_returns
    size = f"{len(dataset):,} transitions in {format_count(len(returns), 'episode')}"
    line = f"{dataset.source}: {size}, mean return {returns.mean():.2f}."
    if config.offline:
        return f"{line} Offline, each step is one update; the actions are {action_space}."
    return f"{line} Pretraining takes {config.pretrain_updates:,} updates."


def report_offline_run(
    agent: Any, config: Config, directory: RunDirectory, final: Evaluation | None, deadline: float
) -> list[str]:
    """Compare the agent with the logs and with behaviour cloning, and write that to ``offline.json``."""
    dataset = agent._dataset_training.sampler.dataset
    results: dict[str, Any] = {"logs": {"mean": float(dataset.episode_returns.mean())}}
    lines = [f"Mean return of the logs: {results['logs']['mean']:.2f}"]
    is_small = sum(array.size for array in get_arrays(dataset.observations)) <= MAX_ESTIMATE_VALUES
    limit = max(_get_episode_limit(config), int(dataset.episode_lengths.max()))
    labels = {"agent": "the agent"} | (
        {"cloning": "behaviour cloning (cloned_model.zip)"} if config.conservatism < 1 else {}
    )
    for name, label in labels.items():
        candidate = agent if name == "agent" else _clone_behaviour(agent, config, dataset, deadline)
        if time.perf_counter() > deadline and not (final and candidate is agent):
            lines.append(f"max_time leaves no time for the return of {label}.")
            break
        if candidate is not agent:
            candidate.save(directory.path / "cloned_model.zip")
        if final:
            evaluation = final if candidate is agent else score(candidate, config, len(final.returns))
            results[name] = {"mean": evaluation.mean_return}
            lines.append(f"Mean return of {label}: {evaluation.mean_return:.2f}")
        elif is_small:
            results[name] = (estimate := estimate_return(candidate, dataset, max_episode_steps=limit))._asdict()
            spread = f"three critics give {estimate.low:.2f} to {estimate.high:.2f}"
            lines.append(f"Estimated return of {label}: {estimate.mean:.2f} ({spread})")
    if "agent" in results and not final:
        lines.append(
            f"Estimates are for episodes of up to {limit:,} steps (--env-kwargs max_episode_steps:N). Use them to rank "
            "policies only where the ranges do not overlap. They can be far off for a policy whose states or actions "
            "the logs lack, so test the agent under supervision."
        )
    write_text(directory.path / "offline.json", json.dumps(results, indent=2) + "\n")
    return lines


def _clone_behaviour(agent: Any, config: Config, dataset: Dataset, deadline: float) -> Any:
    env: Any = SpacesEnv([1], [0], [1])
    env.observation_space, env.action_space = agent.env_spaces
    clone = type(agent)(env=env, seed=config.seed, device=agent.device, **get_learner_arguments(config, env))
    clone.set_dataset(dataset, offline=True, conservatism=1.0)
    return clone.learn(max(config.n_timesteps // 4, 1), lambda *_: time.perf_counter() < deadline)
