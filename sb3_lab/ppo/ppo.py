"""``PPO``, ``MaskablePPO`` and ``RecurrentPPO``: SB3's and sb3-contrib's classes over one update."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from torch import Tensor

from sb3_lab.algorithms.base.learner import Learner, validate_shape
from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.common.collection.costs import validate_max_cost
from sb3_lab.common.history.predicting import require_state
from sb3_lab.common.spaces.actions import ActionSupport
from sb3_lab.common.spaces.predicting import translate_predict
from sb3_lab.engine.batch import Batch, BatchField, map_leaves
from sb3_lab.engine.inference import InferenceSpec
from sb3_lab.engine.predictor import batch_observation, describe_invalid_action
from sb3_lab.engine.updater import Updater, UpdateStep
from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY
from sb3_lab.ppo import rollout
from sb3_lab.ppo.actor_critic import get_actor_critic
from sb3_lab.ppo.collector import OnPolicyCollector
from sb3_lab.ppo.rollout import RolloutBatch

_METRICS = ("loss", "approx_kl", "policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction")
_RECURRENT_POLICIES = sb3_contrib.RecurrentPPO.policy_aliases


class PPOLearner(Learner, OnPolicyCollector):
    """The base class of `PPO`, `MaskablePPO` and `RecurrentPPO`. Each accepts all their policies, and hybrid actions.

    :param ignore_masks: Train without the environment's action masks. By default only `PPO` does, as SB3's.
    :param lstm_timescale: Chrono initialization: the LSTM cells' initial time constants range up to this many steps.
    :param requires_state: A recurrent policy's ``predict`` raises in a loop that drops its ``state``.
    :param max_cost: The limit on the deterministic policy's mean episode sum of ``info["cost"]``.
    """

    traced_methods = (
        *Learner.traced_methods,
        *("policy_loss", "value_loss", "entropy_loss", "_compute_gradients", "_apply_gradients", "_sample_actions"),
    )
    structural_attributes = ("mask_source", "max_cost")
    stored_attributes: ClassVar[tuple[str, ...]] = (
        "ignore_masks",
        "requires_state",
        "lstm_timescale",
        "max_cost",
        "_cost_state",
    )
    transient_attributes: ClassVar[tuple[str, ...]] = ("current_clip_range", "current_clip_range_vf")
    takes_actions: ClassVar[ActionSupport] = "hybrid"
    ignores_masks_by_default: ClassVar[bool] = False
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None

    def __init__(
        self,
        *args: Any,
        ignore_masks: bool | None = None,
        lstm_timescale: int | None = None,
        requires_state: bool = False,
        max_cost: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.ignore_masks = self.ignores_masks_by_default if ignore_masks is None else ignore_masks
        self.requires_state = requires_state
        self.lstm_timescale, self.mask_source, self._last_masks = lstm_timescale, None, None
        self.max_cost, self._cost_state = max_cost, {}
        super().__init__(*args, **kwargs)

    def policy_loss(self, batch: RolloutBatch, log_probs: Tensor) -> Tensor:
        """Return the negated clipped surrogate objective (Schulman et al. 2017), a scalar. ``log_probs`` is ``[n]``."""
        ratios, clip_range = (log_probs - batch.old_log_prob).exp(), self.current_clip_range
        clipped_ratios = ratios.clamp(1 - clip_range, 1 + clip_range)
        return -torch.minimum(batch.advantages * ratios, batch.advantages * clipped_ratios).mean()

    def value_loss(self, batch: RolloutBatch, values: Tensor) -> Tensor:
        """Return the scalar value loss, which is weighted by ``vf_coef``. ``values`` is ``[n]``."""
        if (clip_range := self.current_clip_range_vf) is not None:
            values = batch.old_values + (values - batch.old_values).clamp(-clip_range, clip_range)
        return (batch.returns - values).square().mean()

    def entropy_loss(self, batch: RolloutBatch, entropies: Tensor) -> Tensor:
        """Return the scalar entropy loss, which is weighted by ``ent_coef``. ``entropies`` is ``[n]``."""
        return -entropies.mean()

    def _compute_gradients(self, batch: RolloutBatch, updater: Updater) -> list[Tensor]:
        values, log_probs, entropies = get_actor_critic(self.policy).evaluate(batch)
        if self.normalize_advantage and len(advantages := batch.advantages) > 1:
            batch = batch._replace(advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8))
        policy_loss = validate_shape("policy_loss", self.policy_loss(batch, log_probs), ())
        value_loss = validate_shape("value_loss", self.value_loss(batch, values.flatten()), ())
        entropies = -log_probs if entropies is None else entropies  # gSDE with squashing has no closed form
        entropy_loss = validate_shape("entropy_loss", self.entropy_loss(batch, entropies), ())
        loss = policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss
        updater.compute_gradients(self.policy.optimizer, loss)
        log_ratios = log_probs.detach() - batch.old_log_prob
        changes = log_ratios.exp() - 1
        clip_fraction = (changes.abs() > self.current_clip_range).float().mean()
        return [loss, (changes - log_ratios).mean(), policy_loss, value_loss, entropy_loss, clip_fraction]

    def _apply_gradients(self, batch: RolloutBatch, updater: Updater) -> list[Tensor]:
        updater.apply_gradients(self.policy.optimizer, self.max_grad_norm, self.policy)
        return []

    def _is_within_target_kl(self, metrics: dict[str, float]) -> bool:
        return self.target_kl is None or not metrics["approx_kl"] > 1.5 * self.target_kl

    def get_update_steps(self) -> list[UpdateStep]:
        condition = None if self.target_kl is None else self._is_within_target_kl
        return [
            UpdateStep(self._compute_gradients, metrics=_METRICS),
            UpdateStep(self._apply_gradients, [self.policy.optimizer], condition=condition),
        ]

    def get_batch_traits(self) -> list[Any]:
        return [self.target_kl is None, self._trains_with_masks()]

    def _trains_with_masks(self) -> bool:
        return bool(self.mask_source) or isinstance(vars(self).get("rollout_buffer"), rollout.MASKABLE_BUFFERS)

    def make_batch(self, batch_size: int) -> Batch:
        space, scalar = self.observation_space, BatchField()
        if isinstance(space, spaces.Dict):
            observations: Any = {key: BatchField(get_obs_shape(part), part.dtype) for key, part in space.items()}  # type: ignore[arg-type]
        else:
            observations = BatchField(get_obs_shape(space), space.dtype)  # type: ignore[arg-type]
        masks = BatchField([self._count_options()], bool) if self._trains_with_masks() else None
        states = map_leaves(lambda state: BatchField(state.shape[::2]), self._last_lstm_states)
        actions, starts = BatchField([get_action_dim(self.action_space)]), states and BatchField((), bool)
        fields: Any = [observations, actions, scalar, scalar, scalar, scalar, masks, states, starts]
        return Batch.allocate(RolloutBatch(*fields), batch_size)

    def _count_options(self) -> int:
        return self._mask_layout.option_count if self._mask_layout else 0

    def get_inference_specs(self) -> dict[str, InferenceSpec]:
        def allocate_inputs() -> tuple[Any, ...]:
            states = map_leaves(lambda state: np.zeros(state.shape, np.float32), self._last_lstm_states)
            return self._allocate_observations(self.n_envs), states, states and np.zeros(self.n_envs, np.float32)

        masks = np.ones((self.n_envs, self._count_options()), bool) if self.mask_source else None
        observations, *memory = allocate_inputs()
        inputs = map_leaves(np.copy, (observations, masks, *memory))
        modes = {} if self.max_cost is None else {"modes": InferenceSpec(self._compute_modes, inputs)}
        return modes | {
            "actions": InferenceSpec(self._sample_actions, (observations, masks, *memory)),
            "values": InferenceSpec(
                lambda *inputs: get_actor_critic(self.policy).compute_values(*inputs), allocate_inputs()
            ),
        }

    def _sample_actions(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Return the actions; the values, log-probabilities and their sum as ``[3, n_envs]``; and any next states."""
        actions, values, log_probs, states = get_actor_critic(self.policy).act(*inputs)
        checksums = (log_probs.sum() + values.sum()).expand(len(values))
        scalars = torch.stack([values.flatten(), log_probs.flatten(), checksums])
        outputs = actions.reshape(-1, *(self.policy.action_space.shape or ())), scalars
        return outputs if states is None else (*outputs, *states.pi, *states.vf)

    def _compute_modes(self, observations: Any, masks: Any, states: Any, starts: Any) -> Tensor:
        return get_actor_critic(self.policy).predict(observations, masks, states and states.pi, starts, True)[0]

    def estimate_update_count(self, total_timesteps: float) -> float:
        return total_timesteps * self.n_epochs / self.batch_size

    def _setup_model(self) -> None:
        # A float is an input of the compiled update, where an int would be built into it.
        self.ent_coef, self.vf_coef, self.max_grad_norm = map(float, (self.ent_coef, self.vf_coef, self.max_grad_norm))
        self.current_clip_range: float = 0.0
        self.current_clip_range_vf: float | None = None if self.clip_range_vf is None else 0.0
        super()._setup_model()
        self.clip_range = FloatSchedule(self.clip_range)
        self.clip_range_vf = None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)

    def _validate_settings(self) -> None:
        super()._validate_settings()
        validate_max_cost(self.max_cost)
        if hasattr(self.policy_class, "make_q_net") and not hasattr(self.policy_class, "evaluate_actions"):
            raise UserError(f"policy={self.policy_class.__name__} is not an actor-critic policy, which PPO needs.")
        if isinstance(self.clip_range_vf, int | float) and self.clip_range_vf <= 0:
            raise UserError(f"clip_range_vf must be positive, or None for no clipping, not {self.clip_range_vf}.")
        if self.lstm_timescale is not None and not self.lstm_timescale >= 1:
            raise UserError(f"lstm_timescale must be at least 1, or None, not {self.lstm_timescale}.")

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        progress, buffer = self._current_progress_remaining, self.rollout_buffer
        self.current_clip_range = float(self.clip_range(progress))
        self.current_clip_range_vf = None if self.clip_range_vf is None else float(self.clip_range_vf(progress))
        rows = rollout.flatten_rollout(buffer) if rollout.is_standard(buffer) else None
        updaters: dict[int, Updater] = {}
        history: list[np.ndarray] = []
        is_stopped, epoch_start = False, 0
        for epoch in range(self.n_epochs):
            epoch_start = len(history)
            for updater in self._fill_minibatches(rows, updaters):
                is_stopped = not updater.run()
                history.append(metrics := updater.stages[0].values[0].copy())
                if is_stopped:
                    if self.verbose >= 1:
                        print(f"Early stopping at step {epoch} due to reaching max kl: {metrics[1]:.2f}")
                    break
            self._n_updates += 1
            if is_stopped:
                break
        self._record_training(np.array(history, np.float64), epoch_start)

    def _fill_minibatches(self, rows: RolloutBatch | None, updaters: dict[int, Updater]) -> Iterator[Updater]:
        """Yield an updater for each minibatch of one epoch, with that minibatch in its batch."""
        if rows is None:  # a custom buffer, whose code may change the model between two minibatches
            for samples in map(rollout.convert_samples, self.rollout_buffer.get(self.batch_size)):
                updater = self.get_updater(len(samples.returns))
                map_leaves(lambda target, source: np.copyto(target, source, "unsafe"), updater.batch.arrays, samples)
                updater.begin()
                yield updater
            return
        for indices in rollout.sample_minibatch_indices(rows, self.batch_size):
            if (updater := updaters.get(len(indices))) is None:
                updater = updaters[len(indices)] = self.get_updater(len(indices))
                updater.begin()
            updater.batch.gather(rows, indices)
            if rows.sequence_starts is not None:
                updater.batch.arrays.sequence_starts[0] = True
            yield updater

    def _record_training(self, history: np.ndarray, last_epoch_start: int) -> None:
        """As in SB3: the last minibatch's loss, the last epoch's divergence, and the means of the others."""
        metrics = dict(zip(_METRICS, history.mean(axis=0).tolist(), strict=True))
        metrics |= {"loss": history[-1, 0], "approx_kl": history[last_epoch_start:, 1].mean()}
        metrics["clip_range"] = self.current_clip_range
        if self.current_clip_range_vf is not None:
            metrics["clip_range_vf"] = self.current_clip_range_vf
        if hasattr(self.policy, "log_std"):
            metrics["std"] = self.policy.log_std.exp().mean().item()
        self._record_metrics(metrics, "Lower learning_rate, or set normalize.")
        buffer = self.rollout_buffer
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        )

    @translate_predict
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. Pass a recurrent policy's ``state`` back in. ``action_masks`` has a part for each factor."""
        policy = self.policy
        if self._engine.is_overridden(policy, "predict"):
            kwargs = {} if action_masks is None else {"action_masks": action_masks}
            return policy.predict(observation, state, episode_start, deterministic, **kwargs)
        observations, row_count, is_batch = batch_observation(policy, observation)
        masks = self._get_prediction_masks(observation, action_masks, row_count)
        memory: tuple[Any, ...] = (None, None, None)
        if isinstance(policy, RecurrentActorCriticPolicy):
            if self.requires_state:
                require_state(self, state, episode_start)
            shape = policy.lstm_actor.num_layers, row_count, policy.lstm_actor.hidden_size
            parts = (
                [np.zeros(shape, np.float32)] * 2 if state is None else [np.asarray(part, np.float32) for part in state]
            )
            if [part.shape for part in parts] != [shape] * 2:
                raise UserError(f"state must be two arrays of shape {shape}, not {[part.shape for part in parts]}.")
            memory = (
                *parts,
                np.zeros(row_count, np.float32) + (0 if episode_start is None else np.float32(episode_start)),
            )
        actions, checksum, *next_state = self._engine.predictor(
            self, policy, (observations, masks, *memory), deterministic
        )
        if not math.isfinite(checksum.item()):
            raise UserError(f"predict() failed: {describe_invalid_action(observations)}")
        actions = actions.reshape(-1, *(self.action_space.shape or ()))
        actions = self._bound_actions(actions) if isinstance(self.action_space, spaces.Box) else actions
        return (actions if is_batch else actions.squeeze(0)), tuple(next_state) or state

    def _get_prediction_masks(self, observation: Any, masks: Any, row_count: int) -> np.ndarray | None:
        if masks is None and self.mask_source and isinstance(observation, dict):
            masks = observation.get(MASK_KEY) if self.mask_source == "observation" else None
        if masks is None and self.mask_source and not isinstance(self, sb3_contrib.MaskablePPO):
            raise UserError(
                "This agent was trained with action masks. Pass action_masks= to predict(), "
                "or evaluate it with sb3_lab.evaluate_policy."
            )
        return (
            None
            if masks is None or not self._mask_layout
            else self._mask_layout.validate_factor_masks(masks, row_count)
        )

    def _predict_actions(
        self, observations: Any, masks: Any, hidden: Any, cells: Any, starts: Any, deterministic: bool
    ) -> tuple[Tensor, ...]:
        state = None if hidden is None else (hidden, cells)
        actions, checksum, state = get_actor_critic(self.policy).predict(
            observations, masks, state, starts, deterministic
        )
        return actions, checksum, *(state or ())


class _AnyActionSpace(OnPolicyAlgorithm):
    """Goes after sb3-contrib's ``MaskablePPO`` among the bases, which would refuse hybrid actions."""

    def __init__(self, *args: Any, supported_action_spaces: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


@inherit_arguments
class PPO(PPOLearner, sb3.PPO):
    """A compiled drop-in for SB3's PPO. With only SB3's arguments it computes the same update."""

    policy_aliases: ClassVar[dict[str, Any]] = {**sb3.PPO.policy_aliases, **_RECURRENT_POLICIES}
    ignores_masks_by_default = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


@inherit_arguments
class MaskablePPO(PPOLearner, sb3_contrib.MaskablePPO, _AnyActionSpace):
    """A compiled drop-in for sb3-contrib's MaskablePPO. Masks may also be in the observation or in ``info``."""

    policy_aliases: ClassVar[dict[str, Any]] = {**sb3_contrib.MaskablePPO.policy_aliases, **_RECURRENT_POLICIES}
    takes_actions = "masked hybrid"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        if use_masking and not (self.mask_source or self.ignore_masks):
            raise UserError(
                "The environment does not support action masking. Give it an action_masks() method, "
                "or pass use_masking=False to learn()."
            )
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, use_masking)


@inherit_arguments
class RecurrentPPO(PPOLearner, sb3_contrib.RecurrentPPO):
    """A compiled drop-in for sb3-contrib's RecurrentPPO. It applies action masks if the environment has them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
