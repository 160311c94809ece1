"""What the baselines share: SB3's agent interface around one loop of acting, stepping and learning."""

import time
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_lab.algorithms.baselines.observations import get_batch_size
from sb3_lab.common.envs import stepping
from sb3_lab.common.envs.batched import make_if_batched
from sb3_lab.common.envs.gymnasium_vec_env import adapt_vector_env
from sb3_lab.common.spaces.nesting import flatten_env
from sb3_lab.common.spaces.predicting import translate_predict
from sb3_lab.common.spaces.structure import get_discrete_factors
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.masks import FlatActions, MaskReader, MaskSource, resolve_predict_masks
from sb3_lab.storage.agent import SafeAgent


class StepResult(NamedTuple):
    """What one vector step gave. In environments that ended, ``observations`` already belong to the next episode."""

    observations: Any
    rewards: np.ndarray
    dones: np.ndarray
    ended: list[int]  # the environments whose episode did
    infos: list[dict[str, Any]]
    next_masks: np.ndarray | None  # of the states that the step led to, before any reset


class Baseline(SafeAgent):
    """An agent with no network. It runs on the CPU, and takes ``policy`` and ``device`` only to match SB3's call."""

    stored_attributes: ClassVar[tuple[str, ...]] = (
        "mask_source",
        "_last_masks",
        "_training_rng",
        "_predicting_rng",
        "_chooses_device",
    )

    def __init__(
        self,
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 0.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
    ) -> None:
        # SB3 gets no environment, as it would refuse unbounded actions.
        logging: dict[str, Any] = {"stats_window_size": stats_window_size, "tensorboard_log": tensorboard_log}
        super().__init__(torch.nn.Module, None, learning_rate, verbose=verbose, device="cpu", seed=seed, **logging)
        if env is not None:
            self.env = self._wrap_env(maybe_make_env(make_if_batched(env), verbose), verbose)
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
            self.n_envs, self._vec_normalize_env = self.env.num_envs, unwrap_vec_normalize(self.env)
        self.mask_source: MaskSource | None = None
        self._last_masks: np.ndarray | None = None
        # Two streams, so that evaluating does not change what training does.
        self._training_rng, self._predicting_rng = np.random.default_rng(seed).spawn(2)

    @classmethod
    def make_action_adapter(cls, space: spaces.Space, normalize_actions: bool = False) -> None:
        """A baseline acts in the environment's own space."""

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A table numbers the parts of a Tuple as they are."""
        return BaseAlgorithm._wrap_env(flatten_env(adapt_vector_env(env), keeps_tuples=True), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise UserError(f"{type(self).__name__} needs an environment: call it as ('MlpPolicy', env).")
        self.policy = torch.nn.Module()  # type: ignore[assignment]
        self._flat: Any = FlatActions(self.action_space) if get_discrete_factors(self.action_space) else None
        self._set_translator()
        self._setup_lr_schedule()
        super().set_random_seed(self.seed)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "policy_class", "_flat"]

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._training_rng, self._predicting_rng = np.random.default_rng(seed).spawn(2)

    @abstractmethod
    def _explore(self, observations: Any, masks: np.ndarray | None) -> Any:
        """The environment's actions for one training step."""

    @abstractmethod
    def _decide(self, observations: Any, n_envs: int, masks: np.ndarray | None, deterministic: bool) -> Any:
        """The environment's actions for ``predict``."""

    def _learn_from(self, result: StepResult) -> None:
        """Learn from what followed the latest ``_explore``."""

    def _begin_learning(self) -> None:
        """Called before the first step of each ``learn``."""

    @translate_predict
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        n_envs = get_batch_size(observation, self.observation_space)
        masks = resolve_predict_masks(self._flat, self.mask_source, observation, action_masks, n_envs or 1)
        actions = self._decide(observation, n_envs or 1, masks, deterministic)
        return (actions[0] if n_envs is None else actions), state

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. A rollout is one vector step, and ``log_interval`` counts episodes."""
        if self.env is None:
            raise UserError("This agent has no environment to learn in. Pass one to load(), or call set_env().")
        starts_afresh, name = reset_num_timesteps or self._last_obs is None, tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, name, progress_bar
        )
        reader = MaskReader(self.env, self.mask_source)
        if starts_afresh:
            self._last_obs = stepping.copy_value(self._last_obs)
            self._last_masks, self.mask_source = reader.current(self._last_obs), reader.source
        self._begin_learning()
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps and self._collect_step(reader, callback, log_interval):
            pass
        callback.on_training_end()
        return self

    def _collect_step(self, reader: MaskReader, callback: BaseCallback, log_interval: int | None) -> bool:
        callback.on_rollout_start()
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        actions = self._explore(self._last_obs, self._last_masks)
        new_obs, rewards, dones, infos = stepping.step(reader.venv, stepping.copy_value(actions))
        new_obs = stepping.copy_value(new_obs)
        self.num_timesteps += self.n_envs
        masks, next_masks = reader.after_step(new_obs, dones, infos)
        ended = dones.nonzero()[0].tolist()
        self._validate_and_learn(StepResult(new_obs, rewards, dones, ended, infos, next_masks))
        self._last_obs, self._last_masks = new_obs, masks
        if ended:
            self._count_episodes([infos[index] for index in ended], log_interval)
        callback.update_locals(locals())
        if not callback.on_step():
            return False
        callback.on_rollout_end()
        return True

    def _validate_and_learn(self, result: StepResult) -> None:
        if np.count_nonzero(np.isfinite(result.rewards)) < len(result.rewards):  # a third of the cost of all()
            raise DivergenceError(f"The environment gave a non-finite reward at step {self.num_timesteps}.")
        try:
            self._learn_from(result)
        except DivergenceError as error:
            raise DivergenceError(f"{str(error).rstrip('.')} at step {self.num_timesteps}.") from None

    def _count_episodes(self, last_infos: list[dict[str, Any]], log_interval: int | None) -> None:
        self._update_info_buffer(last_infos, np.ones(len(last_infos), bool))
        self._episode_num += len(last_infos)
        if log_interval and self._episode_num % log_interval < len(last_infos):
            self.dump_logs()

    def dump_logs(self) -> None:
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)
