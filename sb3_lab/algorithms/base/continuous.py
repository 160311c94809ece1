"""What DDPG, TD3 and SAC share: acting with noise, predicting, and fitting a critic."""

import functools
import math
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from torch import Tensor

from sb3_lab.algorithms.base.learner import validate_shape
from sb3_lab.algorithms.base.off_policy import OffPolicyLearner
from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.common.collection import noise
from sb3_lab.common.collection.action_repeat import ActionRepeat
from sb3_lab.common.history.predicting import carry_history
from sb3_lab.common.networks.critic import ActorCriticLayers
from sb3_lab.common.networks.support import Support
from sb3_lab.common.normalization.returns import LARGEST_SCALED_RETURN
from sb3_lab.common.spaces.predicting import translate_predict
from sb3_lab.engine.guards.user_code import is_unmodified
from sb3_lab.engine.predictor import batch_observation, describe_invalid_action
from sb3_lab.engine.updater import Updater
from sb3_lab.errors import DivergenceError, UserError


class ContinuousLearner(OffPolicyLearner):
    """The base class of `SAC`, `TD3` and `DDPG`: off-policy actor-critic methods for Box actions.

    :param critic_learning_rate: The critic's learning rate. The default is ``learning_rate``, which the actor always
        uses.
    :param weight_decay: The weight decay of the critic's optimizer only.
    :param max_grad_norm: The maximum gradient norm of each network.
    :param pessimism: Interpolates the TD target between the critics' mean (0) and their minimum (1).
    :param adaptive_atoms: With ``distributional`` and ``scale_rewards``, atoms concentrate at the largest possible
        return as the policy approaches it. It does not apply with ``v_min`` or ``v_max``.
    """

    traced_methods = (*OffPolicyLearner.traced_methods, "_update_critic", "q_targets", "q_loss", "actor_loss")
    structural_attributes = (
        *OffPolicyLearner.structural_attributes,
        "actor",
        "critic",
        "critic_target",
        "policy_delay",
    )
    stored_attributes: ClassVar[tuple[str, ...]] = (
        *("critic_learning_rate", "weight_decay", "max_grad_norm", "pessimism", "adaptive_atoms"),
        *("_action_noise_values", "_repeated_samples", "_remaining_repeats"),
    )
    transient_attributes: ClassVar[tuple[str, ...]] = ("_resampled_envs",)
    layer_settings = (*OffPolicyLearner.layer_settings, "adaptive_atoms")
    policy_replacements: ClassVar[dict[type, type[BasePolicy]]]
    """Each of SB3's policies with ours, which has the same layers and takes ``layer_norm``."""
    keeps_action_dtype = True
    action_space: spaces.Box
    actor: Any
    critic: Any
    critic_target: Any
    _resampled_envs: np.ndarray | None  # the environments that draw anew at this step, where some hold

    def __init__(
        self,
        *args: Any,
        critic_learning_rate: float | Schedule | None = None,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        pessimism: float = 1.0,
        adaptive_atoms: bool = False,
        **kwargs: Any,
    ) -> None:
        self.critic_learning_rate, self.weight_decay, self.pessimism = (
            critic_learning_rate,
            weight_decay,
            float(pessimism),
        )
        self.adaptive_atoms = adaptive_atoms
        self.max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        self._action_noise_values = np.zeros((0, 0))  # each environment's latest action noise
        self._repeated_samples, self._remaining_repeats = np.zeros((2, 0, 0)), np.zeros(0, np.int64)
        super().__init__(*args, **kwargs)

    def q_targets(self, batch: Transitions) -> Tensor:
        """Return the TD targets, ``[n, 1]``. It runs without gradients."""
        raise NotImplementedError

    def q_loss(self, batch: Transitions, values: Tensor, targets: Tensor) -> Tensor:
        """Return the per-sample loss ``[n, 1]``, from the critics' ``values``, ``[n, n_critics]``."""
        return (values - targets).square().sum(dim=1, keepdim=True)

    def _update_critic(self, batch: Transitions, updater: Updater) -> list[Tensor]:
        batch, shape = self._scale_rewards(batch), batch.rewards.shape
        with torch.no_grad():
            targets = validate_shape("q_targets", self.q_targets(batch), shape)
        inputs = batch.observations, batch.actions.float()
        if self.distributional and not self._engine.is_overridden(self, "q_loss") and is_unmodified(self.critic):
            logits, support = self.critic.logits(*inputs), self.critic.support
            probabilities = (support.around_concentrated if self._concentrates_atoms() else support.around)(targets)
            first, *others = (-(probabilities * head.log_softmax(dim=1)).sum(dim=1, keepdim=True) for head in logits)
            loss = updater.batch.average_losses(
                batch, sum(others, first), lambda: support.mean(logits[0])[:, None] - targets
            )
        else:
            values = stack_q_values(self.critic(*inputs))
            losses = validate_shape("q_loss", self.q_loss(batch, values, targets), shape)
            loss = updater.batch.average_losses(batch, losses, lambda: values[:, :1] - targets)
        updater.minimize(self.critic.optimizer, loss, self.max_grad_norm)
        return [loss]

    def _make_policy(self, **kwargs: Any) -> BasePolicy:
        policy_class = self.policy_replacements.get(self.policy_class, self.policy_class)
        if self.layer_norm or self.distributional:
            if not issubclass(policy_class, ActorCriticLayers):
                raise UserError(
                    f"{policy_class.__name__} builds its own layers, so layer_norm and distributional cannot reach "
                    "them. Set those to False, or derive it from the MlpPolicy of sb3_lab.td3 or sb3_lab.sac."
                )
            kwargs |= {"layer_norm": self.layer_norm, "atoms": self.n_atoms if self.distributional else 1}
        return policy_class(
            self.policy_input_space, self.action_space, self.lr_schedule, **self.policy_kwargs, **kwargs
        )

    def _get_supports(self) -> list[Support]:
        return [self.critic.support, self.critic_target.support]

    def _concentrates_atoms(self) -> bool:
        is_fixed = self.v_min is not None or self.v_max is not None
        return self.adaptive_atoms and self.distributional and self.scale_rewards and not is_fixed

    def _update_supports(self) -> None:
        if not self._concentrates_atoms():
            super()._update_supports()
            return
        center, width = self._get_return_statistics().get_concentration(self.current_gamma)
        for support in self._get_supports():
            support.concentrate(-LARGEST_SCALED_RETURN, LARGEST_SCALED_RETURN, center, width)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._set_critic_decay()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        super().set_parameters(load_path_or_dict, exact_match, device)
        self._set_critic_decay()  # a saved optimiser brings its own

    def apply_settings(self) -> None:
        super().apply_settings()
        if self._has_changed("weight_decay"):
            self._set_critic_decay()

    def _set_critic_decay(self) -> None:
        optimizer = self.critic.optimizer
        for group in optimizer.param_groups if self.weight_decay or len(optimizer.param_groups) == 1 else ():
            group["weight_decay"] = self.weight_decay or optimizer.defaults.get("weight_decay", 0)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self._get_optimizers())
        if self.critic_learning_rate is not None:
            rate = FloatSchedule(self.critic_learning_rate)(self._current_progress_remaining)
            update_learning_rate(self.critic.optimizer, rate)
        self._run_updates(gradient_steps, batch_size)

    def _get_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _attach_environment(self, was_reset: bool) -> None:
        # Code that was written for SB3 counts on one noise for each environment.
        is_single = self.action_noise is not None and not isinstance(self.action_noise, VectorizedActionNoise)
        if is_single and self.n_envs > 1 and self._engine.is_overridden(self, "collect_rollouts", "_sample_action"):
            self.action_noise = VectorizedActionNoise(self.action_noise, self.n_envs)  # type: ignore[arg-type]
        super()._attach_environment(was_reset)

    def _on_environment_reset(self) -> None:
        super()._on_environment_reset()
        self._restart_noise()

    def _restart_noise(self) -> None:
        shape = self.n_envs, self.action_space.low.size
        self._action_noise_values = np.zeros(shape) + noise.get_initial_noise(
            self.action_noise, self.action_space.shape
        )
        self._repeated_samples, self._remaining_repeats = np.zeros((2, *shape)), np.zeros(self.n_envs, np.int64)

    def _on_episodes_end(self, ended: np.ndarray) -> None:
        self._action_noise_values[ended] = noise.get_initial_noise(self.action_noise, self.action_space.shape)
        if self._get_action_repeat(False) and self._remaining_repeats.size:
            self._remaining_repeats[ended] = 0
        if isinstance(self.action_noise, VectorizedActionNoise):
            self.action_noise.reset(ended.tolist())
        elif self.action_noise is not None:
            self.action_noise.reset()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        warming_up = self.num_timesteps < learning_starts
        repeat = self._get_action_repeat(warming_up)
        if len(self._action_noise_values) != n_envs or (repeat and len(self._remaining_repeats) != n_envs):
            self._restart_noise()  # the state came from a file that has none
        self._resampled_envs = repeat and self._advance_repeats(repeat)
        if warming_up and not (self.use_sde and self.use_sde_at_warmup):
            scaled = self._repeat_samples(0, self._sample_random_actions()).astype(np.float32)
        elif self._engine.call_cached(self._collects_through_predict):
            with self._suspend_translation():
                actions, _ = self.predict(self._last_obs, **self._get_state_arguments())  # type: ignore[arg-type]
            scaled = self.policy.scale_action(actions).reshape(n_envs, -1)
        else:
            scaled = self._sample_policy_actions()
            if not math.isfinite(np.vdot(scaled, scaled)):
                raise DivergenceError(f"At step {self.num_timesteps}: {describe_invalid_action(self._last_obs)}")
        if action_noise is not None:
            env_noise = self._vectorize_noise(action_noise, n_envs)
            self._action_noise_values[:] = noise.sample_next_noise(
                env_noise, self._action_noise_values, self.action_space.shape, self._rng
            )
            scaled += self._repeat_samples(1, self._action_noise_values)
            np.maximum(np.minimum(scaled, 1, out=scaled), -1, out=scaled)  # several times quicker than clip
        return self._unscale_actions(scaled), scaled

    def _sample_random_actions(self) -> np.ndarray:
        if not self._engine.is_overridden(self.action_space, "sample"):
            return self._rng.uniform(-1, 1, self._action_noise_values.shape)
        samples = np.array([self.action_space.sample() for _ in self._action_noise_values])
        return self.policy.scale_action(samples).reshape(self._action_noise_values.shape)

    def _collects_through_predict(self) -> bool:
        return (
            self._engine.is_overridden(self.policy, "predict", "obs_to_tensor") or super()._collects_through_predict()
        )

    def _sample_policy_actions(self) -> np.ndarray:
        """From -1 to 1, ``[n_envs, actions]``."""
        return self.infer("actions", self._get_policy_inputs(), None)

    def _vectorize_noise(self, action_noise: ActionNoise, n_envs: int) -> ActionNoise:
        if n_envs == 1 or noise.is_batchable(action_noise) or isinstance(action_noise, VectorizedActionNoise):
            return action_noise
        if getattr(self.action_noise, "base_noise", None) is not action_noise:
            self.action_noise = VectorizedActionNoise(action_noise, n_envs)
        assert self.action_noise is not None
        return self.action_noise

    def _advance_repeats(self, repeat: ActionRepeat) -> np.ndarray:
        self._remaining_repeats -= 1
        renewed = (self._remaining_repeats <= 0).nonzero()[0]
        self._remaining_repeats[renewed] = repeat.sample_durations(self._rng, renewed, self.n_envs)
        return renewed

    def _repeat_samples(self, source_index: int, samples: np.ndarray) -> np.ndarray:
        """``samples``, but the earlier ones of that ``source_index`` where an environment is still holding them.

        They are 0 for an environment that plays deterministically.
        """
        if self._resampled_envs is not None:
            self._repeated_samples[source_index, self._resampled_envs] = samples[self._resampled_envs]
            samples = self._repeated_samples[source_index]
        is_deterministic = self._get_deterministic_envs()
        return samples if is_deterministic is None else samples * ~is_deterministic[:, None]

    def _unscale_actions(self, scaled: np.ndarray) -> np.ndarray:
        return self.policy.unscale_action(scaled.reshape(-1, *self.action_space.shape))

    @translate_predict
    @carry_history
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3: return the policy's action in the environment's units, without action noise."""
        policy: Any = self.policy
        if self._engine.is_overridden(policy, "predict"):
            return policy.predict(observation, state, episode_start, deterministic)
        observations, _, batched = batch_observation(policy, observation)
        scaled = self._engine.predictor(self, policy.actor, (observations,), deterministic)
        if not math.isfinite(np.vdot(scaled, scaled)):
            raise UserError(f"predict() failed: {describe_invalid_action(observations)}")
        actions = self._unscale_actions(scaled)
        return (actions if batched else actions[0]), state

    def _predict_actions(self, observations: Any, deterministic: bool) -> Tensor:
        return self.policy._predict(observations, deterministic).flatten(1)


def stack_q_values(values: tuple[Tensor, ...]) -> Tensor:
    """The critics' values as ``[n, n_critics]``."""
    return values[0] if len(values) == 1 else torch.cat(values, dim=1)


def reduce_q_values(values: tuple[Tensor, ...], pessimism: float) -> Tensor:
    """One value ``[n, 1]`` from the critics'. The minimum removes overestimation, but can underestimate."""
    if len(values) == 1:
        return values[0]
    minimum = functools.reduce(torch.minimum, values)
    return minimum + (1 - pessimism) * (sum(values[1:], values[0]) / len(values) - minimum)
