"""A short look at an agent as it plays: what it does, what it expects and what it gets."""

import time
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_lab.common.envs.step_counts import count_steps
from sb3_lab.common.evaluation import MaskedAgent, MaskTracker
from sb3_lab.config.settings import Config
from sb3_lab.masks import FlatActions
from sb3_lab.runs.evaluation.budget import get_allowance
from sb3_lab.runs.evaluation.scoring import get_final_seed, separate_randomness
from sb3_lab.runs.factory.env_stack import make_env
from sb3_lab.storage.normalizer import copy_statistics

N_ENVS, STEPS, SECONDS = 2, 600, 2.0
MAX_BOOTSTRAP_WEIGHT = 0.5  # of a return's weight may lie beyond the steps that were played


class Probe(NamedTuple):
    """``actions`` are the learner's own, a row a step. ``values`` and discounted ``returns`` are in units of reward."""

    actions: np.ndarray
    values: np.ndarray
    returns: np.ndarray


def probe(agent: Any, config: Config) -> Probe:
    """Play greedily in the environment of training, since that is the one whose rewards the values are about."""
    seed, steps = get_final_seed(config), list[Any]()
    max_steps, in_process = (
        min(STEPS, max(get_allowance(config, "diagnosis") // (N_ENVS * config.min_batch_rows), 1)),
        config.changed(vec_env="dummy"),
    )
    with (
        count_steps("diagnosis"),
        separate_randomness(agent, seed),
        closing(make_env(in_process, N_ENVS, seed)) as venv,
    ):
        env, scaler, adapter = MaskTracker(venv), unwrap_vec_normalize(venv), agent._action_adapter
        if scaler and scaler.norm_obs:
            copy_statistics(agent._vec_normalize_env, scaler)
        player, observations, state, dones = MaskedAgent(agent, env), env.reset(), None, np.ones(env.num_envs, bool)
        deadline = time.perf_counter() + SECONDS
        while len(steps) < max_steps and (not steps or time.perf_counter() < deadline):
            inputs = _get_policy_inputs(agent, observations, state, dones)
            with agent._suspend_translation():
                actions, state = player.predict(observations, state=state, episode_start=dones, deterministic=True)
            values = np.full(env.num_envs, np.nan)
            with suppress(Exception):  # A recurrent policy, or a user's own, may need other arguments for its values.
                values = _predict_values(agent, inputs, actions)
            observations, rewards, dones, infos = env.step(adapter(actions) if adapter else actions)
            truncated = [info.get("TimeLimit.truncated", False) for info in infos]
            steps.append((actions, values, scaler.get_original_reward() if scaler else rewards, dones, truncated))
    actions, values, rewards, dones, is_truncated = map(np.array, zip(*steps, strict=True))
    values = values * _get_reward_unit(agent)
    gamma = getattr(agent, "current_gamma", getattr(agent, "gamma", 1.0))
    returns, bootstrap_weights = compute_discounted_returns(rewards, values, dones, is_truncated, gamma)
    known = (bootstrap_weights <= MAX_BOOTSTRAP_WEIGHT) & np.isfinite(values)
    return Probe(actions.reshape(len(steps) * env.num_envs, -1), values[known], returns[known])


def _get_policy_inputs(agent: Any, observations: Any, state: Any, episode_starts: np.ndarray) -> Any:
    if (window := agent.history_window) is None:
        return observations
    steps = window.make_state(len(episode_starts)) if state is None else state[0] * ~episode_starts[:, None, None]
    return window.compute_inputs(observations, steps)


def compute_discounted_returns(
    rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, is_truncated: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """For ``[steps, n_envs]``. Where play was cut off the last value stands in, and the second array has its weight."""
    returns, bootstrap_weights = np.array(values, dtype=float), np.ones(values.shape)
    for step in reversed(range(len(rewards))):
        ended = dones[step] & ~is_truncated[step]
        returns[step, ended], bootstrap_weights[step, ended] = rewards[step, ended], 0
        if step + 1 < len(rewards):
            ongoing = ~dones[step]
            returns[step, ongoing] = rewards[step, ongoing] + gamma * returns[step + 1, ongoing]
            bootstrap_weights[step, ongoing] = gamma * bootstrap_weights[step + 1, ongoing]
    return returns, bootstrap_weights


def _get_reward_unit(agent: Any) -> float:
    """How much reward a value of 1 stands for."""
    scaler = agent._vec_normalize_env
    deviation = np.sqrt(scaler.ret_rms.var + scaler.epsilon) if scaler is not None and scaler.norm_reward else 1.0
    return float(deviation) / getattr(agent, "reward_scale", 1.0)


@torch.no_grad()
def _predict_values(agent: Any, observations: Any, actions: np.ndarray) -> np.ndarray:
    """NaN for a policy whose values we do not know how to ask for."""
    policy: Any = agent.policy
    unknown = np.full(len(actions), np.nan)
    if not isinstance(policy, BasePolicy):
        return unknown
    tensors, rows = policy.obs_to_tensor(observations)[0], np.arange(len(actions))
    network: Any = policy
    if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
        q_values = network.q_net(tensors) if hasattr(policy, "q_net") else network.quantile_net(tensors).mean(dim=1)
        flat = FlatActions(agent.action_space)
        return q_values.cpu().numpy()[rows, flat.from_space(actions)] if q_values.shape[1:] == (flat.size,) else unknown
    if hasattr(policy, "critic") and isinstance(agent.action_space, spaces.Box):
        scaled = torch.as_tensor(policy.scale_action(actions), device=policy.device).float().flatten(1)
        q_values = network.critic(tensors, scaled)
        return (
            (torch.cat(q_values, dim=1) if isinstance(q_values, tuple) else q_values)
            .flatten(1)
            .mean(dim=1)
            .cpu()
            .numpy()
        )
    return network.predict_values(tensors).cpu().numpy().ravel() if hasattr(policy, "predict_values") else unknown
