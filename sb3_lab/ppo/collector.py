"""SB3's on-policy collection loop, with its hooks and callback variables, for masks and recurrent state too."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_lab.common.envs import stepping
from sb3_lab.common.envs.validation import require_finite
from sb3_lab.common.spaces.structure import HybridBox, get_discrete_factors
from sb3_lab.engine.batch import map_leaves
from sb3_lab.engine.engine import Engine
from sb3_lab.engine.guards.user_code import is_empty_callback
from sb3_lab.engine.predictor import describe_invalid_action
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.masks import FlatActions, MaskReader, MaskSource
from sb3_lab.ppo import policies, rollout
from sb3_lab.ppo.cost_limit import CostLimit, get_cost_controller

_BLOCK_ROWS = 128
_COPYING_ENVS = (DummyVecEnv, stepping.LeanVecEnv)  # the others may write into the arrays that they have returned


class OnPolicyCollector(OnPolicyAlgorithm):
    """Builds the policy and the rollout buffer, and fills the buffer. It goes before SB3's class among the bases."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("mask_source", "_last_masks")
    transient_attributes: ClassVar[tuple[str, ...]] = ("_mask_reader", "_mask_layout", "_last_lstm_states")
    policy: Any
    rollout_buffer: Any
    mask_source: MaskSource | None = None
    ignore_masks: bool
    lstm_timescale: int | None
    max_cost: float | None
    _cost_state: dict[str, Any]
    _engine: Engine
    _last_masks: np.ndarray | None = None
    _last_lstm_states: Any = None

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)
        has_factors = get_discrete_factors(self.action_space) is not None
        self._mask_layout = FlatActions(self.action_space) if has_factors else None
        is_dict = isinstance(self.observation_space, spaces.Dict)
        arguments: list[Any] = [self.n_steps, self.observation_space, self.action_space]
        if isinstance(self.policy, RecurrentActorCriticPolicy):
            if self.rollout_buffer_class is not None:
                raise UserError(f"A recurrent policy takes no rollout_buffer_class, not {self.rollout_buffer_class}.")
            shape = self.policy.lstm_actor.num_layers, self.n_envs, self.policy.lstm_actor.hidden_size
            states = [torch.zeros(shape, device=self.device) for _ in range(4)]
            self._last_lstm_states = RNNStates(tuple(states[:2]), tuple(states[2:]))
            buffer_class: Any = rollout.RECURRENT_BUFFERS[is_dict]
            arguments.append((self.n_steps, *shape))
        else:
            is_maskable = isinstance(self.policy, MaskableActorCriticPolicy)
            default_class = (rollout.MASKABLE_BUFFERS if is_maskable else rollout.PLAIN_BUFFERS)[is_dict]
            buffer_class = self.rollout_buffer_class = self.rollout_buffer_class or default_class
        kwargs = {"device": self.device, "gamma": self.gamma, "gae_lambda": self.gae_lambda, "n_envs": self.n_envs}
        self.rollout_buffer = buffer_class(*arguments, **kwargs, **self.rollout_buffer_kwargs)

    def _make_policy(self) -> Any:
        policy_class: Any = self.policy_class
        if isinstance(self.action_space, spaces.Box):
            policy_class = policies.UNMASKED_POLICIES.get(policy_class, policy_class)
        kwargs = {} if issubclass(policy_class, MaskableActorCriticPolicy) else {"use_sde": self.use_sde}
        policy = policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **kwargs, **self.policy_kwargs
        )
        if isinstance(self.action_space, HybridBox):
            if self.use_sde:
                raise UserError("use_sde=True needs continuous actions alone, and these have a discrete part.")
            policies.attach_hybrid_head(policy, self.action_space, self.lr_schedule(1))
        if self.lstm_timescale:
            policies.initialize_timescales(policy, self.lstm_timescale)
        return policy

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        was_reset = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._attach_environment(was_reset)
        return result

    def _attach_environment(self, was_reset: bool) -> None:
        assert self.env is not None
        reader = self._mask_reader = MaskReader(self.env, "info" if self.mask_source == "info" else None, joins=False)
        if self.ignore_masks or self._mask_layout is None:
            reader.ignore_masks()
        elif self.env.has_attr("action_masks"):  # sb3-contrib reads nothing else
            reader.source = "method"
        if was_reset or reader.source != "info":
            self._last_masks = reader.current(self._last_obs)
        self.mask_source = reader.source
        if was_reset and self._cost_state:
            get_cost_controller(self).restart_episodes(self.n_envs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        # Callbacks read these variables by name, so they keep SB3's.
        model: Any = self
        engine, n_steps, n_envs, steps = self._engine, 0, env.num_envs, []
        self._begin_rollout(callback, rollout_buffer, n_envs)
        is_standard_buffer = rollout.is_standard(rollout_buffer)
        is_observed = engine.is_observed() or not is_standard_buffer or engine.is_overridden(self, "collect_rollouts")
        has_callback = not is_empty_callback(callback)
        passes_all_infos = engine.is_overridden(self, "_update_info_buffer")
        has_bounds, reuses_arrays = isinstance(self.action_space, spaces.Box), type(env) not in _COPYING_ENVS
        last_states = states = map_leaves(lambda state: state.cpu().numpy(), self._last_lstm_states)
        cost_limit = None if self.max_cost is None else CostLimit(self)
        # Where no callback can tell, noise is drawn and steps are stored in blocks.
        block_size = 1 if is_observed else math.ceil(_BLOCK_ROWS / n_envs)
        engine.prefetch_noise(model, "actions", 0 if is_observed else n_rollout_steps)
        while n_steps < n_rollout_steps:
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(n_envs)
            action_masks = self._get_masks(use_masking) if self.mask_source else None
            if reuses_arrays:
                self._last_obs = map_leaves(np.copy, self._last_obs)
            inputs = self._last_obs, action_masks, last_states, last_states and self._last_episode_starts
            actions, scalars, *next_states = engine.infer(model, "actions", *inputs)
            if not math.isfinite(scalars.item(-1)):
                raise DivergenceError(f"At step {self.num_timesteps}: {describe_invalid_action(self._last_obs)}")
            clipped_actions = cost_limit.select_actions(actions, inputs) if cost_limit else actions
            if has_bounds:
                clipped_actions = self._bound_actions(clipped_actions)
            if next_states:
                states = RNNStates(tuple(next_states[:2]), tuple(next_states[2:]))
                lstm_states = map_leaves(lambda state: torch.from_numpy(state).to(self.device), states)
            if is_observed:
                obs_tensor = obs_as_tensor(model._last_obs, self.device)
                values, log_probs = torch.from_numpy(scalars[0, :, None]), torch.from_numpy(scalars[1])
            new_obs, rewards, dones, infos = stepping.step(env, clipped_actions)
            if reuses_arrays:
                rewards, dones = rewards.copy(), dones.copy()
            self.num_timesteps += n_envs
            ended = self._validate_step(new_obs, rewards, dones, infos)
            if has_callback:
                callback.update_locals(
                    locals()
                    if is_observed
                    else {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                )
            continue_training = not has_callback or callback.on_step()
            if cost_limit:
                rewards = cost_limit.penalize_rewards(rewards, dones, infos)
            if continue_training:
                n_steps += 1
                if ended or passes_all_infos:
                    self._update_info_buffer(infos, dones)
                    self._bootstrap_truncations(rewards, ended, infos, new_obs, states)
                steps.append(
                    (self._last_obs, actions, rewards, self._last_episode_starts, scalars, action_masks, last_states)
                )
                if not is_standard_buffer:
                    self._add_to_custom_buffer(rollout_buffer, steps.pop()[:4], values, log_probs, action_masks)
                elif len(steps) == block_size or n_steps == n_rollout_steps:
                    rollout.flush_steps(rollout_buffer, steps)
            # Also when told to stop: the environment has moved on, and a later `learn` goes on from here.
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            if self._mask_reader.size:
                self._last_masks, _ = self._mask_reader.after_step(new_obs, dones, infos)
            if next_states:
                self._last_lstm_states, last_states = lstm_states, states
            if not continue_training:
                return False
        values = torch.from_numpy(engine.infer(model, "values", new_obs, last_states, last_states and dones))
        if is_standard_buffer:
            rollout.compute_returns_and_advantages(rollout_buffer, values.numpy(), dones)
        else:
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        if cost_limit:
            cost_limit.finish_rollout(rollout_buffer)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _begin_rollout(self, callback: BaseCallback, buffer: Any, n_envs: int) -> None:
        if self.env is not self._mask_reader.venv:  # a callback has called `set_env`
            self._attach_environment(was_reset=True)
        self._engine.use_evaluation_mode(self)  # type: ignore[arg-type]
        self._reset_buffer(buffer)
        if self.use_sde:
            self.policy.reset_noise(n_envs)
        callback.on_rollout_start()
        if self.mask_source == "method":  # a callback may have changed the environment
            self._last_masks = self._mask_reader.current(self._last_obs)

    def _validate_step(self, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[Any]) -> list[int]:
        """Return the indices of the environments whose episodes have ended."""
        is_small = type(new_obs) is np.ndarray and new_obs.size <= 64
        if not (is_small and math.isfinite(sum(new_obs.ravel().tolist(), sum(rewards.tolist())))):  # faster than numpy
            require_finite("observation", new_obs, self.num_timesteps)
            require_finite("reward", rewards, self.num_timesteps)
        ended = dones.nonzero()[0].tolist() if True in dones.tolist() else []
        for index in ended:
            require_finite("observation", infos[index].get("terminal_observation", 0), self.num_timesteps)
        return ended

    def _reset_buffer(self, buffer: Any) -> None:
        """sb3-contrib has no buffer for masks together with memory or continuous actions."""
        buffer.reset()
        if not isinstance(buffer, rollout.MASKABLE_BUFFERS) and rollout.is_standard(buffer):
            vars(buffer).pop("action_masks", None)
            if self.mask_source and self._mask_layout:
                buffer.action_masks = np.ones((buffer.buffer_size, buffer.n_envs, self._mask_layout.option_count), bool)

    def _get_masks(self, use_masking: bool) -> np.ndarray:
        assert self._mask_layout is not None
        if use_masking:
            return self._mask_layout.validate_factor_masks(self._last_masks, self.n_envs)
        return np.ones((self.n_envs, self._mask_layout.option_count), bool)

    def _bound_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.policy._squash_output:
            return self.policy.unscale_action(actions)
        space: Any = self.action_space
        # Several times faster than clip, and for one row it avoids broadcasting.
        return np.minimum(np.maximum(actions, space.low[None]), space.high[None])

    def _bootstrap_truncations(
        self, rewards: np.ndarray, ended: list[int], infos: list[dict[str, Any]], new_obs: Any, states: Any
    ) -> None:
        """A time limit is no end of the task, so the value of the last observation is added to its reward."""
        truncated = [
            index
            for index in ended
            if infos[index].get("TimeLimit.truncated") and infos[index].get("terminal_observation") is not None
        ]
        if truncated:
            observations = map_leaves(np.copy, new_obs)
            for index in truncated:
                last = infos[index]["terminal_observation"]
                map_leaves(lambda rows, row, index=index: rows.__setitem__(index, row), observations, last)
            values = self._engine.infer(self, "values", observations, states, states and 0.0)  # type: ignore[arg-type]
            rewards[truncated] += self.gamma * values[truncated, 0]

    def _add_to_custom_buffer(
        self, buffer: Any, step: tuple[Any, ...], values: Any, log_probs: Any, masks: Any
    ) -> None:
        observations, actions, *scalars = step
        kwargs = {} if self._last_lstm_states is None else {"lstm_states": self._last_lstm_states}
        if masks is not None:
            kwargs["action_masks"] = masks
        actions = actions.reshape(len(actions), *(self.action_space.shape or (1,)))
        buffer.add(observations, actions, *scalars, values, log_probs, **kwargs)
