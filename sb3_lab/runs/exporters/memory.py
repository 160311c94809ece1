"""The memory of an exported agent: one ``state`` vector for each environment, which is zeros at an episode's start.

Each kind of memory owns a slice of that vector. Stacked frames come first, then the policy's own: its history window,
or its recurrent state.
"""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from torch import Tensor

from sb3_lab.ppo import lstm
from sb3_lab.ppo.distributions import ActionDistribution, get_layout

STATE, NEXT_STATE = "state", "next_state"


def split_stack(stacks: np.ndarray, frame_count: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch of stacked observations as its newest frames, and the earlier ones as rows of state."""
    earlier, newest = np.split(stacks, [stacks.shape[axis] // frame_count * (frame_count - 1)], axis)
    return np.ascontiguousarray(newest), earlier.reshape(len(stacks), -1)


def push_frame(frames: Tensor, state: Tensor, frame_count: int, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the stacked observations, their slice of the next state, and the rest of ``state``."""
    shape = list(frames.shape)
    shape[axis] *= frame_count - 1
    size = math.prod(shape[1:])
    stacks = torch.cat([state[:, :size].reshape(shape).to(frames.dtype), frames], dim=axis)
    return stacks, stacks.narrow(axis, frames.shape[axis], shape[axis]).flatten(1), state[:, size:]


def get_recurrent_size(agent: Any) -> int:
    """The history window, or the actor's hidden and cell state. The critic's plays no part in acting."""
    if window := agent.history_window:
        return window.length * window.step_size
    module = getattr(agent.policy, "lstm_actor", None)
    return 0 if module is None else 2 * module.num_layers * module.hidden_size


def unpack_state(agent: Any, state: np.ndarray) -> tuple[np.ndarray, ...]:
    """Rows of state as ``predict`` takes them."""
    if window := getattr(agent, "history_window", None):
        return (state.reshape(-1, window.length, window.step_size),)
    return tuple(map(np.ascontiguousarray, unpack_lstm_state(agent.policy, state)))


def unpack_lstm_state(policy: Any, state: Any) -> tuple[Any, Any]:
    """Rows of state, in numpy or torch, as SB3's hidden and cell state, each ``[layers, batch, size]``."""
    parts = state.reshape(state.shape[0], 2, policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size)
    return parts[:, 0].swapaxes(0, 1), parts[:, 1].swapaxes(0, 1)


def step_recurrent_policy(policy: Any, observations: Any, state: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The deterministic actions and the next state. The cell is written out, as ``nn.LSTM`` fixes the batch size."""
    inputs = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
    first_state = unpack_lstm_state(policy, state.float())
    inputs, (hidden, cells) = lstm.run_step(
        policy.lstm_actor, inputs, first_state, torch.zeros_like(state[:, 0]).float()
    )
    actions = _select_best_actions(policy, policy.mlp_extractor.forward_actor(inputs), masks)
    return actions, torch.cat([*hidden, *cells], dim=1)


def _select_best_actions(policy: Any, latent: Tensor, masks: Tensor | None) -> Tensor:
    """The deterministic actions of an actor-critic policy, from the output of its actor's hidden layers."""
    if (layout := get_layout(policy.action_dist)) is None:
        return policy._get_action_dist_from_latent(latent).get_actions(deterministic=True)
    return ActionDistribution(layout, policy.action_net(latent), None, masks).mode()
