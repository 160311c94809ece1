"""What the off-policy learners add to SB3's: their shared switches, and updates from a replay buffer."""

import math
import warnings
from typing import Any, ClassVar, Literal

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_lab.algorithms.base import history
from sb3_lab.algorithms.base.learner import Learner
from sb3_lab.algorithms.base.off_policy_collector import OffPolicyCollector
from sb3_lab.algorithms.base.replay_batch import CopiedBatch, ReplayBatch, Transitions, samples_in_place
from sb3_lab.algorithms.offline.sampler import MixedBatch
from sb3_lab.algorithms.offline.training import DatasetTraining
from sb3_lab.common.collection.action_repeat import ActionRepeat
from sb3_lab.common.collection.costs import validate_max_cost
from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.history.selection import MemoryEstimate
from sb3_lab.common.networks.support import Support
from sb3_lab.common.normalization.returns import LARGEST_SCALED_RETURN, ReturnStatistics
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.common.replay.normalization import get_observation_statistics
from sb3_lab.engine.guards.user_code import replaces_update
from sb3_lab.engine.inference import InferenceSpec
from sb3_lab.engine.interface import Switch
from sb3_lab.errors import UserError

MAX_EXPLORATION_DURATION = 65_536
_REPLAY_SETTINGS = ("n_steps", "n_steps_starts", "prioritized", "priority_alpha", "replay_recency")


class OffPolicyLearner(Learner, OffPolicyCollector):
    """The base class of `DQN`, `SAC`, `TD3` and `DDPG`. It precedes SB3's algorithm and the collector in the bases.

    :param prioritized: Use prioritized experience replay, which samples transitions by their TD error.
    :param priority_alpha: The exponent of the priorities.
    :param priority_beta: The initial exponent of the importance weights. It is annealed to 1 over the run.
    :param scale_rewards: Divide rewards by the running standard deviation of the discounted returns.
    :param layer_norm: Add a LayerNorm before each activation of the dense layers, and initialize outputs near 0.
    :param distributional: Learn a categorical distribution over returns, with a cross-entropy loss.
    :param n_atoms: The number of evenly spaced atoms in its support.
    :param v_min: The lower bound of the support. By default it follows the observed returns.
    :param v_max: The upper bound of the support, with the same default.
    :param replay_recency: Biases uniform replay toward recent transitions: 1 samples half from the newest quarter.
    :param n_steps_starts: The timestep from which ``n_steps`` applies. Earlier targets are 1-step.
    :param initial_gamma: The initial discount factor, which is annealed to ``gamma`` over the run.
    :param exploration_duration: The maximum number of steps for which a random action or noise sample is repeated.
    :param exploration_duration_power: A repeat of ``k`` steps has a probability proportional to ``k ** -power``.
    :param exploration_duration_share: The fraction of the environments that repeat actions.
    :param warmup_duration: Replaces ``exploration_duration`` until ``learning_starts``.
    :param history_length: The number of past observations and actions in the policy's input, which ``predict`` carries
        in ``state``. ``"auto"`` selects it at ``learning_starts``, from the transitions so far.
    :param max_warmup_steps: Random actions continue up to this step while no reward has depended on the state.
    :param overlap: Take a rollout's updates during its last step, after the actions are chosen, so that they run at
        the same time as environments in worker processes. The updates then lag behind the data by that one step.
    :param hindsight: Use hindsight experience replay with the environment's ``compute_reward``. ``"auto"`` does so if
        it is valid.
    :param max_cost: The limit on the deterministic policy's mean episode sum of ``info["cost"]``.
    """

    traced_methods = (*Learner.traced_methods, "_compute_actions", "_scale_rewards")
    inference_methods = (*Learner.inference_methods, "_compute_actions")
    structural_attributes: ClassVar[tuple[str, ...]] = (
        "replay_buffer",
        "_vec_normalize_env",
        "mask_source",
        "_dataset_training",
    )
    stored_attributes: ClassVar[tuple[str, ...]] = (
        *("prioritized", "priority_alpha", "priority_beta", "replay_recency", "n_steps_starts", "initial_gamma"),
        *("layer_norm", "distributional", "n_atoms", "v_min", "v_max", "scale_rewards", "reward_scale"),
        *("exploration_duration", "exploration_duration_power", "exploration_duration_share", "warmup_duration"),
        *("max_warmup_steps", "overlap", "hindsight", "max_cost", "_warmup_state", "_cost_state"),
        "_return_statistics",
        *("history_length", "_history_state", "_initial_checksum"),
    )
    transient_attributes: ClassVar[tuple[str, ...]] = (
        "_applied_settings",
        "_returns",
        "memory_estimate",
        "_conservatism",
    )
    layer_settings: ClassVar[tuple[str, ...]] = ("layer_norm", "distributional", "n_atoms")
    """Those from which the networks were built, and which therefore cannot change."""
    update_switches: ClassVar[tuple[str, ...]] = ("scale_rewards", "distributional", "prioritized", "initial_gamma")
    """Those that only our own ``train`` uses."""
    _return_statistics: dict[str, Any] | None
    _initial_checksum: float | None = None
    memory_estimate: MemoryEstimate | None = None

    def __init__(
        self,
        *args: Any,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        scale_rewards: bool = False,
        layer_norm: bool = False,
        distributional: bool = False,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
        replay_recency: float = 0.0,
        n_steps_starts: int = 0,
        initial_gamma: float | None = None,
        exploration_duration: int = 1,
        exploration_duration_power: float = 0.0,
        exploration_duration_share: float = 1.0,
        warmup_duration: int | None = None,
        history_length: int | Literal["auto"] = 0,
        max_warmup_steps: int = 0,
        overlap: bool = False,
        hindsight: Switch = False,
        max_cost: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.prioritized, self.priority_alpha, self.priority_beta = prioritized, priority_alpha, priority_beta
        self.scale_rewards, self.layer_norm = scale_rewards, layer_norm
        self.exploration_duration, self.exploration_duration_power = exploration_duration, exploration_duration_power
        self.exploration_duration_share, self.warmup_duration = exploration_duration_share, warmup_duration
        self.distributional, self.n_atoms, self.v_min, self.v_max = distributional, n_atoms, v_min, v_max
        self.replay_recency, self.n_steps_starts, self.initial_gamma = replay_recency, n_steps_starts, initial_gamma
        self.max_warmup_steps, self.hindsight, self.max_cost = max_warmup_steps, hindsight, max_cost
        self._warmup_state, self._cost_state = {}, {}
        self.reward_scale, self._return_statistics = 1.0, None
        self.history_length, self.overlap = history_length, overlap
        super().__init__(*args, **kwargs)

    @classmethod
    def has_own_update(cls) -> bool:
        return replaces_update(cls)

    def get_ignored_switches(self) -> list[str]:
        return [name for name in self.update_switches if getattr(self, name) and self.has_own_update()]

    def set_dataset(
        self, dataset: Dataset, offline: bool = False, pretrain_updates: int = 10_000, conservatism: float = 0.6
    ) -> None:
        """Learn from ``dataset`` as well as from the replay buffer. A saved model does not include it.

        :param offline: ``learn(n)`` takes ``n`` updates, and does not step the environment.
        :param pretrain_updates: Otherwise an agent that has had no update takes this many before its first step.
        :param conservatism: The weight of the logged actions against the Q-values. 1 is behaviour cloning.
        """
        self._setup_buffer()
        self._dataset_training = DatasetTraining(self, dataset, offline, pretrain_updates, conservatism)
        self._conservatism = float(conservatism)

    def make_batch(self, batch_size: int) -> ReplayBatch:
        if self._dataset_training:
            return MixedBatch(self, self._dataset_training.sampler, batch_size)
        batch_class = ReplayBatch if samples_in_place(self.replay_buffer) else CopiedBatch
        return batch_class(self.replay_buffer, batch_size, self._vec_normalize_env)

    def get_batch_traits(self) -> list[Any]:
        buffer, normalized_keys = self.replay_buffer, get_observation_statistics(self._vec_normalize_env)
        return [samples_in_place(buffer), getattr(buffer, "prioritized", False), *normalized_keys]

    def get_inference_specs(self) -> dict[str, InferenceSpec]:
        observations = self._allocate_observations(self.n_envs, [*get_observation_statistics(self._vec_normalize_env)])
        return {"actions": InferenceSpec(self._compute_actions, (observations, self._allocate_exploration_input()))}

    def estimate_update_count(self, total_timesteps: float) -> float:
        assert isinstance(self.train_freq, TrainFreq)
        if training := self._dataset_training:
            return total_timesteps + training.pretrain_updates * (not training.offline)
        if self.gradient_steps < 0:
            return total_timesteps
        is_by_step = self.train_freq.unit is TrainFrequencyUnit.STEP
        return total_timesteps / self.n_envs / self.train_freq.frequency * self.gradient_steps if is_by_step else 0

    def _compute_actions(self, observations: Any, exploration_input: Any) -> Any:
        """The network's actions while collecting."""
        raise NotImplementedError

    def _allocate_exploration_input(self) -> np.ndarray | None:
        """An array for the second argument of `_compute_actions`: masks, noise or nothing."""
        return None

    def _get_supports(self) -> list[Support]:
        """Those of the networks, which are distributional."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        self._returns = None
        self._applied_settings: dict[str, Any] = {}
        self.tau = float(self.tau)  # a float is an input of the compiled update, where an int would be built into it
        super()._setup_model()
        if self.history_length == "auto" and self._initial_checksum is None:
            self._initial_checksum = history.compute_weights_checksum(self)

    def _adapt_spaces(self) -> None:
        super()._adapt_spaces()
        self.history_window = history.make_history_window(self)

    def select_history_length(self) -> None:
        """Turn ``history_length="auto"`` into a number now, from the replay buffer. It may rebuild the networks."""
        if self.history_length == "auto":
            self.memory_estimate = history.select_history_length(self)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(num_timesteps, total_timesteps)
        if self.history_length == "auto" and num_timesteps >= self.learning_starts:
            self.select_history_length()

    def _validate_settings(self) -> None:
        super()._validate_settings()
        validate_max_cost(self.max_cost)
        if not (isinstance(self.hindsight, bool) or self.hindsight == "auto"):
            raise UserError(f"hindsight must be True, False or 'auto', not {self.hindsight!r}.")
        for name in ("exploration_duration", *(["warmup_duration"] if self.warmup_duration is not None else [])):
            if not (1 <= (steps := getattr(self, name)) <= MAX_EXPLORATION_DURATION and steps % 1 == 0):
                raise UserError(f"{name} must be an integer from 1 to {MAX_EXPLORATION_DURATION:,}, not {steps}.")
        if self.initial_gamma is not None and not 0 <= self.initial_gamma <= 1:
            raise UserError(f"initial_gamma must be from 0 to 1, not {self.initial_gamma}.")
        is_interval = self.v_min is None or self.v_max is None or self.v_min < self.v_max
        if self.distributional and not (self.n_atoms >= 2 and is_interval):
            raise UserError(
                "distributional needs n_atoms of at least 2 and v_min below v_max, "
                f"not n_atoms={self.n_atoms}, v_min={self.v_min}, v_max={self.v_max}."
            )

    def _has_changed(self, name: str) -> bool:
        """Whether a setting differs from when this was last asked. The first time, it does not."""
        value = getattr(self, name)
        copy = value.copy() if isinstance(value, list | np.ndarray) else value  # it may be changed in place
        before, self._applied_settings[name] = self._applied_settings.get(name, value), copy
        return before is not value and not np.array_equal(before, value)

    def apply_settings(self) -> None:
        if self.history_length not in ((self.history_window.length,) if self.history_window else (0, "auto")):
            raise UserError(f"history_length cannot be set to {self.history_length!r} on a built model.")
        for name in self.layer_settings:
            if self._applied_settings.setdefault(name, value := getattr(self, name)) != value:
                raise UserError(f"{name} shapes the network's layers, so it cannot be set to {value} on a built model.")
        if any([self._has_changed(name) for name in _REPLAY_SETTINGS]):  # noqa: C419
            self._apply_replay_settings()
        follows_returns = self.scale_rewards or (self.distributional and None in (self.v_min, self.v_max))
        self._returns = self._get_return_statistics() if follows_returns else None
        self._update_supports()

    def _apply_replay_settings(self) -> None:
        if isinstance(buffer := self.replay_buffer, ReplayBuffer):
            buffer.n_steps, buffer.recency = self.n_steps, self.replay_recency
            buffer.prioritize(self.prioritized, self.priority_alpha)
        elif self.prioritized or self.n_steps > 1 or self.replay_recency:
            raise UserError(f"{type(buffer).__name__} has no priorities, n-step returns or replay_recency.")

    def _update_supports(self) -> None:
        if not self.distributional:
            return
        if self.scale_rewards:  # the returns are made to fit it instead
            lowest, highest = -LARGEST_SCALED_RETURN, LARGEST_SCALED_RETURN
        else:
            lowest, highest = (0.0, 0.0) if self._returns is None else self._returns.span()
        width = highest - lowest or 1.0
        lowest, highest = lowest if self.v_min is None else self.v_min, highest if self.v_max is None else self.v_max
        if lowest >= highest:  # no reward has been seen, or none on this side of the end that is fixed
            lowest, highest = (lowest, lowest + width) if self.v_max is None else (highest - width, highest)
        for support in self._get_supports():
            support.span(lowest, highest)

    def _get_action_repeat(self, warming_up: bool) -> ActionRepeat | None:
        """``None`` where every random choice lasts one step."""
        if self.exploration_duration == 1 and not self.warmup_duration:
            return None
        max_duration = self.warmup_duration if warming_up and self.warmup_duration else self.exploration_duration
        is_extended = warming_up and self.max_warmup_steps and self.num_timesteps >= self.learning_starts
        env_fraction = 1.0 if is_extended else self.exploration_duration_share
        return ActionRepeat(int(max_duration), self.exploration_duration_power, env_fraction)

    def _get_return_statistics(self) -> ReturnStatistics:
        """Its arrays are an attribute of the model, so that they are saved and restored with the others."""
        if self._returns is None or self._returns.state is not self._return_statistics:
            self._returns = ReturnStatistics(self._return_statistics)
            self._return_statistics = self._returns.state
        return self._returns

    def _on_environment_reset(self) -> None:
        super()._on_environment_reset()
        if self._return_statistics is not None:
            self._get_return_statistics().restart(self.n_envs)

    def will_compile(self, total_timesteps: int) -> bool:
        self._setup_buffer()
        return super().will_compile(total_timesteps)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if ignored := self.get_ignored_switches():
            hint = "Turn them off, or override q_targets or q_loss instead."
            warnings.warn(f"{type(self).__name__}.train replaces the update that uses {ignored}. {hint}", stacklevel=4)
        return super()._setup_learn(*args, **kwargs)

    def _collects_through_predict(self) -> bool:
        """As in SB3, an overridden ``predict`` chooses the actions that are played."""
        return self._engine.is_overridden(self, "predict")

    def _scale_rewards(self, batch: Transitions) -> Transitions:
        """The clamp binds only on outliers, which the reward scale ignores."""
        if not self.scale_rewards:
            return batch
        limit = 2 * LARGEST_SCALED_RETURN
        return batch._replace(rewards=(batch.rewards * self.reward_scale).clamp(-limit, limit))

    def _run_updates(self, gradient_steps: int, batch_size: int) -> None:
        """Take ``gradient_steps`` updates and log them under SB3's keys."""
        if self._dataset_training:
            self._conservatism = self._dataset_training.get_conservatism(self)
        updater, buffer, gamma = self.get_updater(batch_size), self.replay_buffer, self.current_gamma
        if isinstance(buffer, ReplayBuffer):
            buffer.beta = 1.0 - (1.0 - self.priority_beta) * self._current_progress_remaining
            if self.n_steps_starts:
                buffer.n_steps = self.n_steps if self.num_timesteps >= self.n_steps_starts else 1
        if self._returns is not None:
            self.reward_scale = self._returns.reward_scale() if self.scale_rewards else 1.0
            self._update_supports()
        batch, first_update = updater.batch, self._n_updates
        updater.begin()
        for index in range(gradient_steps):
            batch.refill(gamma)
            updater.run(index, first_update + index)
            if batch.has_priorities:
                if not math.isfinite(updater.stages[0].values.item(0)):
                    break  # the loss is reported below, and must not reach the priorities
                batch.update_priorities()
        self._n_updates += gradient_steps
        self._record_metrics(updater.get_mean_metrics(), "Lower learning_rate, or set scale_rewards.")
