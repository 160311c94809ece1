"""Expected returns under the time limit, computed from a transition table with no sampling."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.algorithms.baselines.dynamics import Dynamics, read_dynamics
from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions

Task = gym.Env | VecEnv | str


def _get_env_attribute(env: gym.Env | VecEnv, name: str) -> Any:
    """The attribute of that name anywhere among the wrappers, or None."""
    if isinstance(env, VecEnv):
        return env.get_attr(name, 0)[0] if env.has_attr(name) else None
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def get_table_dynamics(env: gym.Env | VecEnv) -> Dynamics | None:
    """The dynamics in ``env.P``, as Gymnasium's toy-text tasks have it, if the observations are its states."""
    observed, actions = env.observation_space, env.action_space
    if not (isinstance(observed, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        return None
    table = _get_env_attribute(env, "P")
    if table is None or len(table) != observed.n or observed.start or actions.start:
        return None
    return read_dynamics(table, int(observed.n), int(actions.n))


def exact_score(policy: Any, env: Task, time_limit: int | None = None) -> float:
    """Return the expected undiscounted return of ``policy`` within ``time_limit`` steps, by dynamic programming.

    ``policy`` is an agent, which acts deterministically; an action for each state; probabilities [states, actions]; or
    None for the optimal time-dependent policy. ``time_limit`` defaults to the environment's.
    """
    env = gym.make(env) if isinstance(env, str) else env
    dynamics, starts, steps = _read_finite_task(env, time_limit)
    shape = len(starts), FlatActions(env.action_space).size
    probabilities = None if policy is None else _get_action_probabilities(policy, env, shape)
    values, q = np.zeros(len(starts)), np.zeros(shape)
    for _ in range(steps):
        q.flat[dynamics.pairs] = dynamics.backup(values, gamma=1.0)
        values = _compute_greedy_values(q, dynamics) if probabilities is None else (probabilities * q).sum(axis=1)
    return float(starts @ values)


def _read_finite_task(env: gym.Env | VecEnv, time_limit: int | None) -> tuple[Dynamics, np.ndarray, int]:
    dynamics, starts = get_table_dynamics(env), _get_env_attribute(env, "initial_state_distrib")
    if dynamics is None or starts is None:
        raise UserError("An exact score needs a transition table P and initial_state_distrib. Use evaluate_policy.")
    steps = _get_env_attribute(env, "_max_episode_steps") if time_limit is None else time_limit
    if steps is None:
        raise UserError("This environment has no time limit. Pass time_limit=.")
    return dynamics, np.asarray(starts), steps


def _compute_greedy_values(q: np.ndarray, dynamics: Dynamics) -> np.ndarray:
    known = np.full(q.shape, -np.inf)
    known.flat[dynamics.pairs] = q.flat[dynamics.pairs]
    return np.nan_to_num(known.max(axis=1), neginf=0.0)


def _get_action_probabilities(policy: Any, env: gym.Env | VecEnv, shape: tuple[int, int]) -> np.ndarray:
    provided = np.asarray(_query_agent(policy, env, shape) if hasattr(policy, "predict") else policy)
    if provided.shape == shape[:1] and np.isin(provided, range(shape[1])).all():
        return (provided[:, None] == np.arange(shape[1])).astype(float)
    if provided.shape != shape or (provided < 0).any() or not np.allclose(provided.sum(axis=1), 1):
        raise UserError(f"A policy must be an agent, {shape[0]} actions, or probabilities of shape {shape}.")
    return provided


def _query_agent(agent: Any, env: gym.Env | VecEnv, shape: tuple[int, int]) -> np.ndarray:
    if getattr(agent, "history_window", None) or getattr(agent, "requires_state", False):
        raise UserError("The agent has memory, so its action is no function of the state. Use evaluate_policy.")
    states, mask_of = np.arange(shape[0]), _get_env_attribute(env, "action_mask")  # Taxi's way to give any state's mask
    masked = callable(mask_of) and getattr(agent, "mask_source", None)
    masks = np.array([mask_of(state) for state in states], bool) if masked else np.ones(shape, bool)
    if isinstance(agent, RandomAgent):
        return masks / masks.sum(axis=1, keepdims=True)
    return agent.predict(states, deterministic=True, **({"action_masks": masks} if masked else {}))[0]
