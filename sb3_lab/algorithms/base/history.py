"""The setting ``history_length`` of the off-policy learners, and how ``"auto"`` becomes a number after the warm-up."""

from typing import Any

import numpy as np
import torch

from sb3_lab.common.history.selection import MemoryEstimate, Trajectories, estimate_memory
from sb3_lab.common.history.window import HistoryWindow
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.common.spaces.observations import get_parts_by_key
from sb3_lab.common.spaces.structure import MASK_KEY, is_large_image
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError

MAX_HISTORY_LENGTH = 256
MAX_TESTED_TRANSITIONS, MAX_TESTED_INPUTS = 25_000, 128
_COLLECTION_METHODS = ("predict", "collect_rollouts", "_sample_action", "_store_transition")


def make_history_window(agent: Any) -> HistoryWindow | None:
    if (length := agent.history_length) in (0, "auto"):
        return None
    if not (isinstance(length, int | np.integer) and 0 < length <= MAX_HISTORY_LENGTH):
        raise UserError(f"history_length must be 'auto' or an integer from 0 to {MAX_HISTORY_LENGTH}, not {length!r}.")
    if not issubclass(buffer_class := agent.replay_buffer_class or ReplayBuffer, ReplayBuffer):
        raise UserError(f"history_length={length} cannot be used with replay_buffer_class={buffer_class.__name__}.")
    if agent.policy_class.__name__ == "CnnPolicy":
        raise UserError(f"history_length={length} gives the policy a vector, not an image. Use frame_stack.")
    return HistoryWindow(agent.observation_space, agent.action_space, int(length))


def compute_weights_checksum(agent: Any) -> float:
    weights = (weight for name, weight in agent.policy.named_parameters() if "target" not in name)
    return sum(float(weight.numpy(force=True).sum(dtype=np.float64)) for weight in weights)


def select_history_length(agent: Any) -> MemoryEstimate | None:
    """Set ``history_length`` from the replay buffer, and rebuild the networks if it is not 0. None if not tested."""
    if not _can_add_history(agent):
        agent.history_length = 0
        return None
    buffer, encoder = agent.replay_buffer, HistoryWindow(agent.observation_space, agent.action_space, 1)
    row_count = min(buffer.size(), MAX_TESTED_TRANSITIONS // buffer.n_envs + 1)
    rows = np.arange(buffer.pos - row_count, buffer.pos) % buffer.buffer_size
    estimate = estimate_memory(_read_trajectories(buffer, rows, encoder))
    agent.history_length = estimate.history_length
    if estimate.history_length:
        _rebuild_networks(agent)
        _replay_warmup(agent, rows)
    return estimate


def _can_add_history(agent: Any) -> bool:
    """Not where new networks would discard weights, or where user code may depend on the observation's shape."""
    parts = [part for key, part in get_parts_by_key(agent.observation_space).items() if key != MASK_KEY]
    return (
        not any(len(part.shape) > 2 or 0 in part.shape or is_large_image(part) for part in parts)
        and HistoryWindow(agent.observation_space, agent.action_space, 1).step_size <= MAX_TESTED_INPUTS
        and (agent._stacked_frames == 1 and isinstance(agent.replay_buffer, ReplayBuffer))
        and agent.policy_class in (*agent.policy_aliases.values(), *getattr(agent, "policy_replacements", {}).values())
        and "features_extractor_class" not in agent.policy_kwargs
        and not (agent.has_own_update() or agent._engine.is_overridden(agent, *_COLLECTION_METHODS))
        and compute_weights_checksum(agent) == agent._initial_checksum
    )


def _read_trajectories(buffer: ReplayBuffer, rows: np.ndarray, encoder: HistoryWindow) -> Trajectories:
    def read_by_environment(column: Any) -> Any:
        return tree_map(lambda values: np.asarray(values[rows]).swapaxes(0, 1), column)

    starts = np.roll(read_by_environment(buffer.dones) > 0, 1, axis=1)
    starts[:, :1] = True
    indices = np.arange(starts.size)
    return Trajectories(
        encoder.encode_observations(read_by_environment(buffer.observations)),
        encoder.encode_actions(read_by_environment(buffer.actions)),
        read_by_environment(buffer.rewards).ravel(),
        encoder.encode_observations(read_by_environment(buffer.next_observations)),
        indices - np.maximum.accumulate(indices * starts.ravel()),
    )


def _rebuild_networks(agent: Any) -> None:
    """The weights are those that the seed gives with this ``history_length``. No other generator is seeded again."""
    seed, engine, agent.seed = agent.seed, agent._engine, None
    if seed is not None:
        torch.manual_seed(seed)
    try:
        agent._setup_model()
    finally:
        agent.seed, agent._engine, engine.programs = seed, engine, None
    agent.policy.set_training_mode(False)


def _replay_warmup(agent: Any, rows: np.ndarray) -> None:
    """Give the window and the observation statistics the values that they would have had from the first step on."""
    buffer, window, normalizer = agent.replay_buffer, agent.history_window, agent.observation_normalizer
    observations, state = tree_map(lambda values: values[rows], buffer.observations), window.make_state(buffer.n_envs)
    if agent._vec_normalize_env is not None:
        observations = agent._vec_normalize_env.normalize_obs(observations)
    for index, (actions, dones) in enumerate(zip(buffer.actions[rows], buffer.dones[rows], strict=True)):
        latest = tree_map(lambda values, index=index: values[index], observations)
        if normalizer is not None and index:
            normalizer.accumulate(window.compute_inputs(latest, state))
        state = window.push_step(state, latest, actions)
        state[dones > 0] = 0
    agent._history_state = state
    if normalizer is not None:
        if agent._last_obs is not None:
            normalizer.accumulate(agent._get_policy_inputs())
        normalizer.publish()
