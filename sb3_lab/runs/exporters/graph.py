"""An agent's deterministic policy as one torch function, from the environment's observations to its actions."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sb3_lab.common.evaluation import get_mask_factors
from sb3_lab.dqn.networks import get_action_values, get_observed_masks
from sb3_lab.masks import MASK_KEY, FlatActions, has_observed_mask
from sb3_lab.ppo.actor_critic import get_actor_critic
from sb3_lab.runs.exporters.memory import NEXT_STATE, STATE, push_frame, split_stack, step_recurrent_policy
from sb3_lab.runs.exporters.observations import Examples

OUTPUT = "action"


def get_graph_inputs(examples: Examples) -> dict[str, np.ndarray]:
    """By name and in order, with images laid out as the environment gives them, one frame at a time."""
    observations = examples.observations if isinstance(examples.observations, dict) else {None: examples.observations}
    reserved = (OUTPUT, STATE, NEXT_STATE) if has_state(examples) else (OUTPUT,)
    inputs, states = {}, []
    for index, (key, rows) in enumerate(observations.items()):
        rows = np.ascontiguousarray(rows.transpose(0, 2, 3, 1) if key in examples.channels_last else rows)
        if examples.frame_stack:
            rows, earlier_frames = split_stack(rows, *_get_stacking(examples, index, key))
            states.append(earlier_frames)
        inputs["observation" if key is None else f"observation_{key}" if key in reserved else key] = rows
    if examples.masks is not None:
        inputs[MASK_KEY] = examples.masks
    if examples.recurrent_states is not None:
        states.append(examples.recurrent_states)
    if states:
        inputs[STATE] = np.concatenate(states, axis=1, dtype=np.result_type(np.float32, *states))
    return inputs


def has_state(examples: Examples) -> bool:
    return examples.frame_stack is not None or examples.recurrent_states is not None


def _get_stacking(examples: Examples, index: int, key: str | None) -> tuple[int, int]:
    """The frame count and the stacking axis of one input."""
    assert examples.frame_stack
    axis = -1 if key in examples.channels_last else examples.frame_stack["axes"][index]
    return examples.frame_stack["frame_count"], axis


class DeterministicPolicy(nn.Module):
    """Takes the tensors of `get_graph_inputs`. It returns the actions, and with memory also the next state."""

    def __init__(self, agent: Any, examples: Examples) -> None:
        super().__init__()
        self.policy = _copy_on_cpu(agent.policy)
        self.policy.set_training_mode(False)
        space = agent.observation_space
        self._keys: list[Any] = list(space.spaces) if isinstance(space, spaces.Dict) else [None]
        self._channels_last, self._is_masked = examples.channels_last, bool(get_mask_factors(agent))
        self._has_state, self._is_recurrent = has_state(examples), examples.recurrent_states is not None
        self._window = agent.history_window
        stacked_keys = self._keys if examples.frame_stack else []
        self._stacking = {key: _get_stacking(examples, index, key) for index, key in enumerate(stacked_keys)}
        self._mask_position = self._keys.index(MASK_KEY) if has_observed_mask(space) else len(self._keys)
        agent._sync_action_reach()
        self._action_space, self._adapter = agent.action_space, agent._action_adapter

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        parts, state, next_states = dict(zip(self._keys, inputs, strict=False)), inputs[-1], []
        for key, stacking in self._stacking.items():
            parts[key], next_state, state = push_frame(parts[key], state, *stacking)
            next_states.append(next_state)
        parts = {key: rows.permute(0, 3, 1, 2) if key in self._channels_last else rows for key, rows in parts.items()}
        observations = parts.get(None, parts)
        masks = inputs[self._mask_position].flatten(1).bool() if self._is_masked else None
        if window := self._window:
            steps = state.reshape(-1, window.length, window.step_size).to(getattr(torch, window.dtype))
            actions = self._select_actions(window.compute_inputs(observations, steps), masks)
            next_states.append(window.push_step(steps, observations, actions).flatten(1))
        elif self._is_recurrent:
            actions, next_state = step_recurrent_policy(self.policy, observations, state, masks)
            next_states.append(next_state)
        else:
            actions = self._select_actions(observations, masks)
        actions = self._decode_actions(actions)
        return (actions, torch.cat([part.to(state.dtype) for part in next_states], 1)) if self._has_state else actions

    def _decode_actions(self, actions: Tensor) -> Tensor:
        actions = self._clip_to_space(actions.reshape(-1, *self._action_space.shape))
        if self._adapter is None:
            return actions
        space, columns = self._adapter.env_space, self._adapter.columns(actions, torch)
        return (
            columns if space.shape is None else columns.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))
        )

    def _select_actions(self, observations: Any, masks: Tensor | None) -> Tensor:
        if masks is None:
            return self.policy._predict(observations, deterministic=True)
        if isinstance(self.policy, ActorCriticPolicy):
            return get_actor_critic(self.policy).predict(observations, masks, None, None, deterministic=True)[0]
        if not isinstance(self.policy, DQNPolicy):
            return self.policy._predict(observations, deterministic=True, action_masks=masks)
        actions = FlatActions(self._action_space)
        flat = get_action_values(self.policy.q_net).greedy(observations, get_observed_masks({MASK_KEY: masks}, actions))
        return flat if actions.is_identity else actions.columns(flat)

    def _clip_to_space(self, actions: Tensor) -> Tensor:
        if not isinstance(space := self._action_space, spaces.Box):
            return actions
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        if self.policy.squash_output:
            actions = low + 0.5 * (actions + 1) * (high - low)
        return torch.maximum(torch.minimum(actions, high), low)


class _DetachingCopies(TorchFunctionMode):
    """SB3's distributions keep tensors of the latest update, which torch refuses to copy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _copy_on_cpu(policy: nn.Module) -> Any:
    without_optimizers: dict[int, Any] = {
        id(part.optimizer): None for part in policy.modules() if hasattr(part, "optimizer")
    }
    with _DetachingCopies():
        return copy.deepcopy(policy, without_optimizers).cpu().requires_grad_(False)
