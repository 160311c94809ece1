"""SB3's collection loop, with its hooks and callback variables, less its cost for each step and each environment."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lab.algorithms.offline.training import DatasetTraining
from sb3_lab.common.collection.costs import CostController
from sb3_lab.common.collection.warmup import WarmupExtension
from sb3_lab.common.envs import stepping
from sb3_lab.common.envs.step_counts import FAILURE_KEY
from sb3_lab.common.history.window import HistoryWindow
from sb3_lab.common.normalization.extractors import get_normalizer
from sb3_lab.common.normalization.returns import ReturnStatistics
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.common.replay.goals import ACHIEVED, DESIRED
from sb3_lab.common.replay.relabeling import RelabelingBuffer
from sb3_lab.common.spaces.structure import has_goal_keys
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.common.utils.cores import reserve_current_core
from sb3_lab.engine.engine import Engine
from sb3_lab.engine.guards.user_code import is_empty_callback, is_known_environment
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.masks import FlatActions, MaskReader, MaskSource
from sb3_lab.storage.buffers import end_episodes
from sb3_lab.wrappers.frames import stacked_frames

DETERMINISTIC_EPISODE_PERIOD = 4  # under `max_cost`


class OffPolicyCollector(OffPolicyAlgorithm):
    """Steps the environment and stores its transitions and masks. It goes after SB3's algorithm among the bases."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("mask_source", "_stacked_frames", "_last_masks", "_rng")
    transient_attributes: ClassVar[tuple[str, ...]] = (
        "_mask_reader",
        "_copies_observations",
        "_tracked_step",
        "_has_uncounted_rewards",
        "_dataset_training",
        "_has_pending_updates",
    )
    _engine: Engine
    _rng: np.random.Generator
    _copies_observations = True
    _has_pending_updates = False  # under `overlap`: those of the current rollout
    _dataset_training: DatasetTraining | None = None
    # A subclass may have replaced `collect_rollouts` or `_store_transition`, so each does what the other has not.
    _tracked_step, _has_uncounted_rewards = 0, False
    # Whatever `_setup_model` gives the buffer beside SB3's arguments.
    prioritized: bool
    priority_alpha: float
    priority_beta: float
    replay_recency: float
    initial_gamma: float | None
    _returns: ReturnStatistics | None
    history_window: HistoryWindow | None
    _history_state: Any
    overlap: bool
    hindsight: bool | str
    max_cost: float | None
    max_warmup_steps: int
    _cost_state: dict[str, Any]
    _warmup_state: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # SB3's DQN asks for Discrete alone; ours numbers the combinations of a MultiDiscrete.
        if spaces.Discrete in kwargs["supported_action_spaces"]:
            kwargs["supported_action_spaces"] = (spaces.Discrete, spaces.MultiDiscrete)
        super().__init__(*args, **kwargs)
        self.mask_source: MaskSource | None = None
        self._stacked_frames = 1
        self._last_masks: np.ndarray | None = None

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_rng"):
            self._rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)

    def _make_policy(self, **kwargs: Any) -> BasePolicy:
        raise NotImplementedError

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)
        self._setup_buffer()
        self._convert_train_freq()

    def _get_stored_mask_size(self) -> int:
        return FlatActions(self.action_space).size if self.mask_source in ("info", "method") else 0

    def _make_replay_buffer(self, n_envs: int) -> buffers.ReplayBuffer:
        buffer_class = self.replay_buffer_class or ReplayBuffer
        kwargs: dict[str, Any] = {
            "device": self.device,
            "n_envs": n_envs,
            "optimize_memory_usage": self.optimize_memory_usage,
        }
        has_goals = self.hindsight is True or (self.hindsight and has_goal_keys(self.observation_space))
        if buffer_class is ReplayBuffer and (has_goals or self.max_cost is not None):
            buffer_class = RelabelingBuffer
            kwargs |= {"hindsight": has_goals and self.hindsight, "stores_costs": self.max_cost is not None}
        if issubclass(buffer_class, ReplayBuffer):
            kwargs |= {"n_steps": self.n_steps, "gamma": self.gamma, "mask_size": self._get_stored_mask_size()}
            kwargs |= {"prioritized": self.prioritized, "alpha": self.priority_alpha, "beta": self.priority_beta}
            kwargs |= {
                "recency": self.replay_recency,
                "frame_stack": self._stacked_frames,
                "seed": int(self._rng.integers(2**31)),
            }
        elif (
            self.prioritized
            or self.replay_recency
            or self._get_stored_mask_size()
            or self.n_steps > self.replay_buffer_kwargs.get("n_steps", 1)
        ):
            raise UserError(
                f"replay_buffer_class={buffer_class.__name__} keeps no priorities, n-step returns, recency or masks. "
                "Leave the class out."
            )
        elif hasattr(buffer_class, "set_env"):  # HerReplayBuffer asks the environment for rewards
            kwargs["env"] = self.env
        kwargs |= self.replay_buffer_kwargs
        return self._attach_history_window(
            buffer_class(self.buffer_size, self.observation_space, self.action_space, **kwargs)
        )

    def _attach_history_window[Buffer](self, buffer: Buffer) -> Buffer:
        if isinstance(buffer, ReplayBuffer):
            buffer.history_window = self.history_window
        return buffer

    def _setup_buffer(self) -> None:
        """A model loaded without an environment goes by what it saved of masks and frames."""
        if self.env is not None:
            self._mask_reader = MaskReader(self.env, self.mask_source if self.mask_source == "info" else None)
            if isinstance(self.action_space, spaces.Box):
                self._mask_reader.ignore_masks()
            self._stacked_frames = stacked_frames(self.env)
            self._set_mask_source(self._mask_reader.source)
        if self.replay_buffer is None and (self.env is not None or not hasattr(self.replay_buffer_class, "set_env")):
            self.replay_buffer = self._make_replay_buffer(self.n_envs)
        self._attach_history_window(self.replay_buffer)
        self._connect_buffer()

    def _connect_buffer(self) -> None:
        if self.env is None:
            return
        buffer = self.replay_buffer
        for name, value, feature in (
            ("max_cost", self.max_cost, "stores_costs"),
            ("hindsight", self.hindsight is True or None, "hindsight"),
        ):
            if value is not None and not getattr(buffer, feature, False):
                raise UserError(
                    f"{name}={value} needs a replay buffer that was built for it, not this {type(buffer).__name__}. "
                    f"Pass {name} to the constructor or to load(), and leave replay_buffer_class out."
                )
        if isinstance(buffer, RelabelingBuffer):
            buffer.attach_environment(self.env)
            buffer.cost_multiplier = 0.0 if self.max_cost is None else self._get_cost_controller().multiplier

    def _get_cost_controller(self) -> CostController:
        return CostController(self._cost_state, self.n_envs, DETERMINISTIC_EPISODE_PERIOD)

    def _get_deterministic_envs(self) -> np.ndarray | None:
        """A mask of the environments that do not explore in this episode, so that its cost is the policy's own."""
        return None if self.max_cost is None else self._get_cost_controller().is_deterministic

    def _get_warmup_end(self, learning_starts: int) -> int:
        if not self.max_warmup_steps or self._dataset_training:
            return learning_starts
        return WarmupExtension(self._warmup_state, self.n_envs).get_last_step(learning_starts, self.max_warmup_steps)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._setup_buffer()
        resets = reset_num_timesteps or self._last_obs is None
        # The grandparent's: the parent's would vectorise the noise and patch a buffer that needs neither.
        result = super(OffPolicyAlgorithm, self)._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._attach_environment(resets)
        return result

    def _attach_environment(self, was_reset: bool) -> None:
        self._copies_observations = not is_known_environment(self.env)  # a user's may write into the same arrays again
        self._last_obs, self._last_original_obs = (
            self._copy_observations(self._last_obs),
            self._copy_observations(self._last_original_obs),
        )
        self._tracked_step = self.num_timesteps
        if was_reset:
            self._on_environment_reset()

    def _copy_observations(self, observations: Any) -> Any:
        return tree_map(np.copy, observations) if self._copies_observations else observations

    def _get_state_arguments(self) -> dict[str, Any]:
        """For a call of ``predict`` on the training environments."""
        return {} if self.history_window is None else {"state": (self._history_state,)}

    def _on_environment_reset(self) -> None:
        if self.history_window is not None:
            self._history_state = self.history_window.make_state(self.n_envs)
        self._last_masks = self._mask_reader.current(self._last_obs)
        self._set_mask_source(self._mask_reader.source)
        if isinstance(self.replay_buffer, ReplayBuffer):
            self.replay_buffer.end_episodes()
        if self._cost_state:
            self._get_cost_controller().restart_episodes(self.n_envs)
        if self._warmup_state:
            WarmupExtension(self._warmup_state, self.n_envs).restart_episodes(self.n_envs)

    def _set_mask_source(self, source: MaskSource | None) -> None:
        """The buffer may have no room for masks that show only in a reset's ``info``, or that ``set_env`` brings."""
        buffer, size_before = self.replay_buffer, self._get_stored_mask_size()
        self.mask_source = self._mask_reader.source = source
        if buffer is not None and self._get_stored_mask_size() != size_before:
            if buffer.size():
                warnings.warn("Action masks have come or gone, so the replay buffer starts empty.", stacklevel=2)
            self.replay_buffer = self._make_replay_buffer(buffer.n_envs)
            self._connect_buffer()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        if not self.overlap:
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        try:
            while self.num_timesteps < total_timesteps:
                self._has_pending_updates = True
                rollout = self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    callback=callback,
                    train_freq=self.train_freq,  # type: ignore[arg-type]
                    replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
                    action_noise=self.action_noise,
                    learning_starts=self.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                if self._has_pending_updates and self.num_timesteps > self.learning_starts:
                    self._train_for_rollout(rollout.episode_timesteps)
        finally:
            self._has_pending_updates = False
        callback.on_training_end()
        return self

    def _train_for_rollout(self, step_count: int) -> None:
        self._has_pending_updates = False
        if gradient_steps := self.gradient_steps if self.gradient_steps >= 0 else step_count:
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def _step_and_train(self, env: VecEnv, actions: np.ndarray, step_count: int) -> VecEnvStepReturn:
        """Neither depends on the other's result, so the weights are the same whether or not they run at once."""
        if not (self.num_timesteps > self.learning_starts and self.replay_buffer and self.replay_buffer.size()):
            return stepping.step(env, actions)
        OffPolicyCollector._update_current_progress_remaining(
            self, self.num_timesteps + env.num_envs, self._total_timesteps
        )
        if (count_busy_workers := stepping.get_busy_worker_counter(self.env)) is None:
            self._train_for_rollout(step_count)
            return stepping.step(env, actions)
        with reserve_current_core(getattr(env.unwrapped, "list_cpu_bound_pids", list)()):
            env.step_async(actions)
            try:
                with self._engine.reserve_cores(count_busy_workers):
                    self._train_for_rollout(step_count)
            except BaseException:
                env.step_wait()
                self._last_obs = None  # the environments are past it, so the next `learn` resets them
                raise
        return env.step_wait()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if self._dataset_training and not self._dataset_training.train_before_rollout(self, callback):
            return RolloutReturn(0, 0, continue_training=False)
        # Callbacks read these variables by name, so they keep SB3's.
        num_collected_steps = num_collected_episodes = 0
        by_step, n_envs = train_freq.unit is TrainFrequencyUnit.STEP, env.num_envs
        if train_freq.frequency < 1 or not (by_step or n_envs == 1):
            raise UserError(
                "train_freq must be at least 1, and can count episodes only with one environment, "
                f"not train_freq=({train_freq.frequency}, {train_freq.unit.value!r}) with n_envs={n_envs}."
            )
        if self.env is not self._mask_reader.venv:  # a callback has called `set_env`
            self._setup_buffer()
            self._attach_environment(was_reset=True)
        passes_all_infos = self._engine.is_overridden(self, "_update_info_buffer")
        has_callback = not is_empty_callback(callback)
        self._engine.use_evaluation_mode(self)  # type: ignore[arg-type]
        callback.on_rollout_start()
        while (num_collected_steps if by_step else num_collected_episodes) < train_freq.frequency:
            if self.use_sde and self._renews_sde_noise(num_collected_steps):
                self.actor.reset_noise(n_envs)  # type: ignore[operator]
            warmup_end = self._get_warmup_end(learning_starts) if self.max_warmup_steps else learning_starts
            actions, buffer_actions = self._sample_action(warmup_end, action_noise, n_envs)
            if self._has_pending_updates and by_step and num_collected_steps + 1 == train_freq.frequency:
                new_obs, rewards, dones, infos = self._step_and_train(env, actions, train_freq.frequency * n_envs)
            else:
                new_obs, rewards, dones, infos = stepping.step(env, actions)
            self.num_timesteps += n_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
            continue_training = not has_callback or callback.on_step()
            # Stored even when told to stop: the environment has moved on, and a later `learn` goes on from here.
            self._track_step(new_obs, dones, infos)
            if passes_all_infos:
                self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            if self._has_uncounted_rewards:
                self._count_rewards(rewards, dones, infos)
            if self.max_warmup_steps and (step := self.num_timesteps - n_envs) < warmup_end:
                warmup = WarmupExtension(self._warmup_state, n_envs)
                warmup.record_step(buffer_actions, self._get_raw_rewards(rewards), dones, infos, step)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            if any(dones.tolist()):  # several times quicker than numpy's
                num_collected_episodes += len(ended := dones.nonzero()[0])
                if not passes_all_infos:
                    self._update_info_buffer([infos[index] for index in ended], np.ones(len(ended), dtype=bool))
                self._on_episodes_end(ended)
                self._count_episodes(len(ended), log_interval)
            if not continue_training:
                return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training=False)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training=True)

    def _renews_sde_noise(self, step: int) -> bool:
        """Unlike in SB3 this comes after ``on_rollout_start``, where a checkpoint is taken."""
        return step == 0 or (self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """Never below 0, where a falling learning rate would turn negative in the last rollout."""
        self._current_progress_remaining = max(1.0 - num_timesteps / total_timesteps, 0.0)

    @property
    def current_gamma(self) -> float:
        """The discount at this step. From ``initial_gamma``, the horizon ``1 / (1 - gamma)`` grows geometrically."""
        remaining = self._current_progress_remaining
        if self.initial_gamma is None or self.initial_gamma >= self.gamma or remaining <= 0:
            return self.gamma
        return 1 - (1 - self.initial_gamma) ** remaining * (1 - self.gamma) ** (1 - remaining)

    def _track_step(self, new_obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self._tracked_step = self.num_timesteps
        self._has_uncounted_rewards = self._returns is not None or self.max_cost is not None
        self._last_masks, next_masks = self._mask_reader.after_step(new_obs, dones, infos)
        if self.mask_source in ("info", "method") and isinstance(self.replay_buffer, ReplayBuffer):
            self.replay_buffer.expected_masks = next_masks

    def _count_rewards(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self._has_uncounted_rewards = False
        if self.max_cost is not None:
            controller, warming_up = (
                self._get_cost_controller(),
                self.num_timesteps < self._get_warmup_end(self.learning_starts),
            )
            rewards = rewards - controller.compute_penalties(self, rewards, dones, infos, warming_up)
            self.replay_buffer.cost_multiplier = controller.multiplier  # type: ignore[union-attr]
        if self._returns is not None:
            self._returns.add(rewards, dones, infos, self.current_gamma)

    def _get_raw_rewards(self, rewards: np.ndarray) -> np.ndarray:
        return rewards if self._vec_normalize_env is None else self._vec_normalize_env.old_reward

    def _on_episodes_end(self, ended: np.ndarray) -> None:
        """Forget what exploration kept of the episodes of these environments."""

    def _count_episodes(self, count: int, log_interval: int | None) -> None:
        previous_count = self._episode_num
        self._episode_num += count
        if log_interval and self._episode_num // log_interval > previous_count // log_interval:
            self.dump_logs()

    def _store_transition(
        self,
        replay_buffer: buffers.ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._tracked_step != self.num_timesteps and hasattr(self, "_mask_reader"):
            self._track_step(new_obs, dones, infos)
            if len(ended := dones.nonzero()[0]):
                self._on_episodes_end(ended)
        if self._has_uncounted_rewards:  # here they include whatever a subclass has added
            self._count_rewards(reward, dones, infos)
        normalizer = self._vec_normalize_env
        if normalizer is None:
            observations, latest = self._last_obs, new_obs
        else:
            observations, latest, reward = self._last_original_obs, normalizer.old_obs, normalizer.old_reward
        next_observations = self._get_next_observations(latest, dones, infos)
        try:
            if next_observations is not latest and any(FAILURE_KEY in info for info in infos):
                end_episodes(replay_buffer)  # a step that raised made no transition, and a row needs one from each
            else:
                replay_buffer.add(observations, next_observations, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        except DivergenceError as error:
            raise DivergenceError(f"At step {self.num_timesteps}: {error}") from None
        if self.history_window is not None:
            self._history_state = self.history_window.push_step(self._history_state, self._last_obs, buffer_action)
            self._history_state[dones.nonzero()] = 0
        self._last_obs = self._copy_observations(new_obs)
        if getattr(replay_buffer, "relabels_goals", False) and (statistics := get_normalizer(self.policy)):
            # The network also sees achieved goals as desired ones, which may vary where the real ones do not.
            inputs = self._get_policy_inputs()  # type: ignore[attr-defined]
            statistics.accumulate(inputs | {DESIRED: inputs[ACHIEVED]})
        if normalizer is not None:
            self._last_original_obs = self._copy_observations(latest)

    def _get_next_observations(self, latest: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """The unnormalised observations that the step led to, before any reset."""
        if not any(dones.tolist()):
            return latest
        next_observations = tree_map(np.copy, latest)
        for index in dones.nonzero()[0].tolist():
            if (last := infos[index].get("terminal_observation")) is not None:
                if self._vec_normalize_env is not None:
                    last = self._vec_normalize_env.unnormalize_obs(last)
                tree_map(lambda rows, row, index=index: rows.__setitem__(index, row), next_observations, last)
        return next_observations
