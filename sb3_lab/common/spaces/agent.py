"""The base class that adapts any of SB3's algorithms to an environment: its spaces, their scale, and a device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_lab.common.envs import stepping
from sb3_lab.common.envs.batched import make_if_batched
from sb3_lab.common.envs.gymnasium_vec_env import adapt_vector_env
from sb3_lab.common.envs.idle_steps import add_idle_step_filter
from sb3_lab.common.history.window import HistoryWindow
from sb3_lab.common.normalization.extractors import attach_normalizer, get_normalizer
from sb3_lab.common.normalization.observations import ObservationNormalizer, build_normalizer
from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.common.normalization.rollouts import RolloutStatisticsCallback
from sb3_lab.common.spaces.actions import ActionAdapter, ActionSupport, make_action_adapter
from sb3_lab.common.spaces.frame_stack import describe_frame_stack
from sb3_lab.common.spaces.nesting import Flattener, flatten_env, get_nested_space
from sb3_lab.common.spaces.observations import add_scalar_axis, get_extractor_kwargs, get_parts_by_key, get_policy_space
from sb3_lab.common.spaces.predicting import TranslatedPredict, Translator, translate_predict
from sb3_lab.common.spaces.reach import ReachTracker
from sb3_lab.common.spaces.structure import check_observations, is_grid
from sb3_lab.common.utils.devices import build_on_best_device, is_auto_device
from sb3_lab.errors import UserError


class _ActionSpaceDescriptor:
    """SB3's constructor sets ``action_space`` and asserts on it at once. Reads go straight to the instance."""

    def __set__(self, agent: AdaptedAlgorithm, space: spaces.Space) -> None:
        agent._set_action_space(space)


class AdaptedAlgorithm(BaseAlgorithm):
    """Goes before an algorithm among the bases of an agent.

    ``observation_space`` and ``action_space`` are those of the policy and the buffers. ``env``, ``predict`` and files
    keep the environment's own.

    :param normalize_actions: The policy sees each continuous action as going from -1 to 1, whatever its units.
    :param normalize_observations: The policy standardises its inputs by running statistics, which are among its
        weights. A dict may set ``clip`` (10), ``epsilon`` (0) and, for Dict observations, ``keys``.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = (
        "normalize_actions",
        "normalize_observations",
        "nested_observation_space",
        "convolves_images",
        "_action_reach",
        "_frame_stack",
    )
    transient_attributes: ClassVar[tuple[str, ...]] = (
        "_translator",
        "_action_adapter",
        "_declared_observations",
        "_acting_env",
        "_chooses_device",
        "history_window",
        "_expects_state",
    )
    takes_actions: ClassVar[ActionSupport | None] = None
    """By default it follows from SB3's class among the bases."""
    keeps_action_dtype: ClassVar[bool] = False
    normalize_actions: bool = False
    normalize_observations: bool | Mapping[str, Any] = False
    nested_observation_space: spaces.Space | None = None
    convolves_images: bool = True
    """False in older models, which flatten the images that SB3 does not recognize."""
    _action_reach: dict[str, Any] | None = None  # the state of a `ReachTracker`
    _frame_stack: dict[str, Any] | None = None  # for an export
    _translator: Translator | None = None
    _action_adapter: ActionAdapter | None = None
    _declared_observations: tuple[spaces.Space, spaces.Space] | None = None  # the environment's, and the policy's
    _acting_env: _ActingEnv | None = None
    history_window: HistoryWindow | None = None
    _history_state: Any = None  # of the training environments
    _expects_state: bool = False

    if not TYPE_CHECKING:
        action_space = _ActionSpaceDescriptor()

    def __init__(
        self,
        *args: Any,
        normalize_actions: bool = False,
        normalize_observations: bool | Mapping[str, Any] = False,
        **kwargs: Any,
    ) -> None:
        self.normalize_actions, self.nested_observation_space = normalize_actions, None
        self.normalize_observations, self.convolves_images = normalize_observations, True
        self._chooses_device = is_auto_device(super().__init__, args, kwargs)
        if "env" in kwargs:
            kwargs["env"] = make_if_batched(kwargs["env"])
        elif len(args) > 1:
            args = (args[0], make_if_batched(args[1]), *args[2:])
        super().__init__(*args, **kwargs)

    @property
    def observation_normalizer(self) -> ObservationNormalizer | None:
        return get_normalizer(self.policy)

    @property
    def policy_input_space(self) -> spaces.Space:
        """``observation_space``, with the past steps of any history window."""
        return self.observation_space if self.history_window is None else self.history_window.policy_space

    def _get_policy_inputs(self) -> Any:
        """The latest observations of the training environments, as a batch of ``policy_input_space``."""
        window = self.history_window
        return self._last_obs if window is None else window.compute_inputs(self._last_obs, self._history_state)

    @property
    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """The observation and action space of ``env``."""
        declared, adapter = self._declared_observations, self._action_adapter
        return (
            declared[0] if declared and declared[1] is self.observation_space else self.observation_space,
            adapter.env_space if adapter and adapter.space is self.action_space else self.action_space,
        )

    @classmethod
    def make_action_adapter(cls, space: spaces.Space, normalize_actions: bool = False) -> ActionAdapter | None:
        if issubclass(cls, sb3.DQN | sb3_contrib.QRDQN):
            default: ActionSupport = "one number"
        else:
            default = "finite" if issubclass(cls, sb3_contrib.MaskablePPO) else "any"
        may_widen_dtype = issubclass(cls, OffPolicyAlgorithm) and not cls.keeps_action_dtype
        return make_action_adapter(space, cls.takes_actions or default, normalize_actions, may_widen_dtype)

    def _set_action_space(self, space: spaces.Space) -> None:
        self._action_adapter = adapter = self.make_action_adapter(space, self.normalize_actions)
        vars(self)["action_space"] = adapter.space if adapter else space

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = adapt_vector_env(env)
        if isinstance(space := getattr(env, "observation_space", None), spaces.Space):
            check_observations(space)
            env = flatten_env(env)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _adapt_spaces(self) -> None:
        """A file gives the environment's spaces, and so does the constructor for observations."""
        observations, actions = self.env_spaces
        self._set_action_space(actions)
        self.observation_space = get_policy_space(observations)
        self._declared_observations = observations, self.observation_space
        self._set_translator()

    def _set_translator(self) -> None:
        if self.env is not None:
            self.nested_observation_space = get_nested_space(self.env) or self.nested_observation_space
        flatten = None if self.nested_observation_space is None else Flattener(self.nested_observation_space)
        flatten = flatten if flatten and flatten.fits(self.observation_space) else None
        self._translator = Translator(flatten, self._action_adapter) if flatten or self._action_adapter else None

    def _setup_model(self) -> None:
        self._adapt_spaces()
        provided = self.policy_kwargs
        added = get_extractor_kwargs(
            self.policy_class, self.policy_aliases.values(), self.policy_input_space, provided, self.convolves_images
        )
        if added and not self.normalize_observations and provided.get("normalize_images", True):
            self._enable_grid_normalization()
        self.policy_kwargs = provided | added if added else provided  # files hold only what the user gave
        env, adapter = self.env, self._action_adapter
        if env is not None and adapter and isinstance(adapter.space, spaces.Box) and env.action_space.shape is None:
            self.env = _ActingEnv(env, adapter)  # SAC takes its target entropy from the shape
        try:
            if vars(self).pop("_chooses_device", False):
                build_on_best_device(self, super()._setup_model)  # type: ignore[safe-super]
            else:
                super()._setup_model()  # type: ignore[safe-super]
            if normalizer := build_normalizer(self.normalize_observations, self.policy, self.policy_input_space):
                attach_normalizer(self.policy, normalizer)
        finally:
            self.env, self.policy_kwargs = env, provided if added else self.policy_kwargs
        self._frame_stack = describe_frame_stack(env) or self._frame_stack
        self._sync_action_reach()
        add_scalar_axis(vars(self).get("replay_buffer"))
        if self._translator:
            vars(self.policy)["predict"] = TranslatedPredict(
                self._translator.call, type(self.policy).predict, self.policy
            )

    def _sync_action_reach(self) -> ReachTracker | None:
        """Give the adapter the stored reach, which a checkpoint may have replaced. None if every action is bounded."""
        continuous = self._action_adapter.continuous if self._action_adapter else None
        if continuous is None or not continuous.is_open.any():
            return None
        tracker = ReachTracker(continuous, self._action_reach or {})
        self._action_reach = tracker.state
        return tracker

    def _enable_grid_normalization(self) -> None:
        """A grid that claims values up to 255 often holds a few small ones, which dividing by 255 would wipe out."""
        parts = get_parts_by_key(self.policy_input_space)
        if keys := [key for key, part in parts.items() if is_grid(part) and is_image_space(part)]:
            self.normalize_observations = {"keys": keys}

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        policy_spaces = {name: vars(self)[name] for name in ("observation_space", "action_space")}
        vars(self).update(zip(policy_spaces, self.env_spaces, strict=True))  # SB3 compares them with the environment's
        try:
            super().set_env(env, force_reset)
        finally:
            vars(self).update(policy_spaces)

    def _init_callback(self, callback: MaybeCallback, *args: Any, **kwargs: Any) -> BaseCallback:
        return super()._init_callback(add_idle_step_filter(self.env, callback), *args, **kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        normalizer = self.observation_normalizer
        expected = build_normalizer(self.normalize_observations, self.policy, self.policy_input_space)
        if (normalizer is None) != (expected is None):
            raise UserError(
                f"normalize_observations={self.normalize_observations!r} differs from the value at construction. "
                "It is part of the policy, so it cannot be switched on a built agent."
            )
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        if normalizer is not None:
            normalizer.start_from_bounds()
            if isinstance(self, OnPolicyAlgorithm):
                callback = RolloutStatisticsCallback(self, callback)
        return total_timesteps, callback

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """An off-policy learner calls this after each step, also where a subclass collects or stores in its own way."""
        super()._update_current_progress_remaining(num_timesteps, total_timesteps)
        normalizer = get_normalizer(self.policy) if self.normalize_observations else None
        if normalizer is not None and hasattr(self, "_store_transition"):
            normalizer.update(self._get_policy_inputs())

    def get_vec_normalize_env(self) -> VecNormalize | None:
        """The one that the user added. SB3's ``EvalCallback`` would demand a twin of ours around its environment."""
        wrapper = super().get_vec_normalize_env()
        return None if isinstance(wrapper, RewardNormalizer) else wrapper

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
        if (adapter := self._action_adapter) is not None:
            acting = self._acting_env
            if acting is None or acting.venv is not env or acting.adapter is not adapter:
                acting = self._acting_env = _ActingEnv(env, adapter)
            acting.reach_tracker = self._sync_action_reach()
            if acting.reach_tracker:
                acting.reach_tracker.update_reach(self)
            env = acting
        return super().collect_rollouts(env, *args, **kwargs)  # type: ignore[misc]

    def _suspend_translation(self) -> AbstractContextManager[None]:
        """For code that asks ``predict`` for actions to learn from."""
        return self._translator.suspended() if self._translator else nullcontext()

    def _sample_action(self, *args: Any, **kwargs: Any) -> Any:
        with self._suspend_translation():
            return super()._sample_action(*args, **kwargs)  # type: ignore[misc]

    @translate_predict
    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """As SB3's, for one observation of the environment's own or a batch. The action is of its own space."""
        return super().predict(observation, *args, **kwargs)


class _ActingEnv(VecEnvWrapper):
    """The environment as the loop that collects sees it."""

    def __init__(self, venv: VecEnv, adapter: ActionAdapter) -> None:
        super().__init__(venv, action_space=adapter.space)
        self.adapter, self._actions = adapter, np.empty(0)
        self.reach_tracker: ReachTracker | None = None

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        self._actions = actions
        return self._record_step(stepping.step(self.venv, self.adapter(actions)))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(self.adapter(actions))

    def step_wait(self) -> VecEnvStepReturn:
        return self._record_step(self.venv.step_wait())

    def _record_step(self, result: VecEnvStepReturn) -> VecEnvStepReturn:
        if self.reach_tracker:
            normalizer = unwrap_vec_normalize(self.venv)
            self.reach_tracker.record_step(self._actions, normalizer.get_original_reward() if normalizer else result[1])
        return result
