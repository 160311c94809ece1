"""Carrying an agent's memory in the ``state`` of ``predict``, and refusing a loop that drops it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError, reject_reset_tuple

_CORRECT_LOOP = """\
This agent has memory, and predict() got state=None after the first step of an episode. Pass the state back in:

    observation, _ = env.reset()
    state, done = None, True
    while True:
        action, state = agent.predict(observation, state, episode_start=done, deterministic=True)
        observation, reward, terminated, truncated, info = env.step(action)
        if done := terminated or truncated:
            observation, _ = env.reset()

With a VecEnv, episode_start is the dones of the latest step, and all True after reset()."""


def require_state(agent: Any, state: Any, episode_start: Any) -> None:
    """A call with neither argument counts as the first step of an episode, unless the previous call was one too."""
    is_implicit_start = state is None and episode_start is None
    is_dropped = agent._expects_state if is_implicit_start else state is None and not np.all(episode_start)
    agent._expects_state = is_implicit_start and not is_dropped
    if is_dropped:
        raise UserError(_CORRECT_LOOP)


def carry_history[Predict: Callable[..., Any]](predict: Predict) -> Predict:
    """With a history window, ``predict`` gets the policy's inputs, and its caller gets the window as ``state``."""

    @functools.wraps(predict)
    def predict_with_history(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        if agent.history_window is None:
            return predict(agent, *args, **kwargs)
        return _predict_from_window(predict, agent, *args, **kwargs)

    return predict_with_history  # type: ignore[return-value]


def _predict_from_window(
    predict: Any,
    agent: Any,
    /,
    observation: Any,
    state: Any = None,
    episode_start: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[np.ndarray, tuple[np.ndarray]]:
    window = agent.history_window
    reject_reset_tuple(observation)
    observations, space = tree_map(np.asarray, observation), window.observation_space
    key = window.keys[0]
    first, first_space = (observations, space) if key is None else (observations[key], space[key])
    if not (is_batch := is_vectorized_observation(first, first_space)):
        observations = tree_map(lambda values: values[None], observations)
    require_state(agent, state, episode_start)
    steps = window.make_state(len(first) if is_batch else 1)
    if state is not None:
        if (shapes := [np.shape(part) for part in state]) != [steps.shape]:
            raise UserError(f"state must be what predict() returned, one array of shape {steps.shape}, not {shapes}.")
        steps[:] = state[0]
        steps[np.broadcast_to(np.asarray(episode_start, bool), len(steps))] = 0
    actions, _ = predict(agent, window.compute_inputs(observations, steps), None, None, *args, **kwargs)
    stored_actions = agent.policy.scale_action(actions) if isinstance(agent.action_space, spaces.Box) else actions
    return actions if is_batch else actions.squeeze(0), (window.push_step(steps, observations, stored_actions),)
