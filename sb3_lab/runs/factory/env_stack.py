"""The environments that a `Config` describes, with their wrappers."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import AtariWrapper, ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecTransposeImage,
)

from sb3_lab.common.envs.batched import get_default_step_limit, get_single_env_spec, is_batched
from sb3_lab.common.envs.vec_env import make_env_creator, make_vec_env
from sb3_lab.common.multiagent.team_vec_env import count_env_instances
from sb3_lab.common.spaces.nesting import flatten_env
from sb3_lab.common.spaces.structure import check_observations, format_part_name, iterate_leaves
from sb3_lab.common.utils.transparent import EpisodeEnds
from sb3_lab.config.environments import is_atari
from sb3_lab.config.imports import Component
from sb3_lab.config.learners import NetworkConfig
from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import get_env_kwargs, is_vec_normalize, list_wrappers
from sb3_lab.errors import UserError, as_user_error
from sb3_lab.masks import MaskAsMethod
from sb3_lab.runs.factory.instances import InstanceFactory
from sb3_lab.runs.factory.normalizing import keeps_vec_normalize, wrap_normalizer
from sb3_lab.runs.factory.placement import count_workers, make_worker_vec_env
from sb3_lab.runs.factory.rewards import ScalarReward, monitor_task_reward
from sb3_lab_envs.registry import get_game_name

# For evaluating environments that set no limit of their own: a perfect or stalling agent would never finish.
EVALUATION_STEP_LIMIT = 10_000


def make_env(
    config: Config,
    n_envs: int | None = None,
    seed: int | None = None,
    training: bool = True,
    render_mode: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> VecEnv:
    """Return ``n_envs`` (by default the config's) wrapped environments; ``env_kwargs`` go over the config's.

    With ``training=False`` rewards are the game's own, and every episode ends. A given ``n_envs`` is lowered to
    the instances that ``max_env_instances`` leaves beside those of training, or to one.
    """
    overrides = ({} if training else _get_evaluation_kwargs(config)) | dict(env_kwargs or {})
    if render_mode:
        overrides["render_mode"] = render_mode
    wrappers = get_wrappers(config, training)
    if n_envs:
        n_envs = limit_env_count(config, n_envs)
    elif (limit := config.max_env_instances) and config.n_envs > limit:
        raise UserError(f"n_envs={config.n_envs} exceeds max_env_instances={limit}. Raise --max-env-instances.")
    with as_user_error(config.env):
        env = _make_vec_env(
            config, n_envs or config.n_envs, seed, training, get_env_kwargs(config, overrides), wrappers
        )
        if n_envs is None and count_env_instances(env) != config.n_envs:
            env.close()
            raise UserError(
                f"n_envs={config.n_envs}, but {config.env} makes {env.num_envs} environments. "
                "Leave n_envs out, or give it a num_envs parameter."
            )
        for wrapper, arguments in wrappers:
            env = wrapper(env, **arguments) if issubclass(wrapper, VecEnvWrapper) else env
        env = _transpose_images(_stack_frames(env, config.frame_stack) if config.frame_stack else env)
        return wrap_normalizer(env, config) if training else env


def make_raw_env(config: Config, env_kwargs: Mapping[str, Any]) -> gym.Env:
    """Return one evaluation environment for a controller, with the observations and actions that ``config.env`` has.

    A listed wrapper that keeps both spaces is part of the task. The others are the agent's preprocessing.
    """
    with as_user_error(config.env):
        kwargs = get_env_kwargs(config, _get_evaluation_kwargs(config) | dict(env_kwargs))
        env = _make_factory(config, functools.partial(gym.make, get_single_env_spec(config.env_spec, kwargs)))(**kwargs)
        env = monitor_task_reward(Monitor(env))
        for wrapper, kwargs in get_wrappers(config, training=False):
            wrapped = wrapper(env, **kwargs) if issubclass(wrapper, gym.Wrapper) else env
            if (wrapped.observation_space, wrapped.action_space) == (env.observation_space, env.action_space):
                env = wrapped
        return EpisodeEnds(env)


def limit_env_count(config: Config, n_envs: int) -> int:
    return min(n_envs, max(config.max_env_instances - config.n_envs, 1)) if config.max_env_instances else n_envs


def shares_instances(config: Config) -> bool:
    """Whether training takes every instance, so that evaluation must borrow one between two episodes."""
    return bool(config.eval_interval) and config.max_env_instances == config.n_envs


def _make_factory(config: Config, create: Any) -> InstanceFactory:
    keywords = config.monitor_kwargs.info_keywords if config.monitor_kwargs else ()
    return InstanceFactory(create, (config.env, config.env_kwargs), tuple(keywords))


def _get_evaluation_kwargs(config: Config) -> dict[str, Any]:
    step_limit = {"max_episode_steps": EVALUATION_STEP_LIMIT} if is_unlimited(config) else {}
    return step_limit | config.as_dict()["eval_env_kwargs"]


def is_unlimited(config: Config) -> bool:
    """Whether nothing that we know of ends an episode of evaluation."""
    spec, kwargs = config.env_spec, config.env_kwargs | config.eval_env_kwargs
    has_limit = spec.max_episode_steps or get_default_step_limit(spec)
    return not (get_game_name(spec.id) or has_limit or is_atari(spec) or "max_episode_steps" in kwargs)


def get_wrappers(config: Config, training: bool) -> list[Component]:
    listed = [component for component in list_wrappers(config) if not _is_monitor(component)]
    if not (training and keeps_vec_normalize(config)):
        listed = [component for component in listed if not is_vec_normalize(component)]
    if training:
        return listed
    evaluation_kwargs = {"clip_reward": False, "terminal_on_life_loss": False}
    return [
        (wrapper, kwargs | evaluation_kwargs if issubclass(wrapper, AtariWrapper) else kwargs)
        for wrapper, kwargs in listed
        if not (getattr(wrapper, "training_only", False) or wrapper in (ClipRewardEnv, EpisodicLifeEnv))
    ]


def _is_monitor(wrapper: Component) -> bool:
    """Every environment has a ``Monitor``, whose ``info["episode"]`` this one would refuse to replace."""
    cls, kwargs = wrapper
    return cls is gym.wrappers.RecordEpisodeStatistics and kwargs.get("stats_key", "episode") == "episode"


def _make_vec_env(
    config: Config, n_envs: int, seed: int | None, training: bool, kwargs: dict[str, Any], wrappers: list[Component]
) -> VecEnv:
    spec = config.env_spec
    is_builtin = get_game_name(spec.id) is not None
    if "box2d" in str(spec.entry_point) and not any(hasattr(wrapper, "renders_frames") for wrapper, _ in wrappers):
        # Given any render mode, LunarLander simulates exhaust that only drawing removes, and slows many times over.
        kwargs = {"render_mode": None} | kwargs
    single_wrappers = [
        (wrapper, arguments) for wrapper, arguments in wrappers if not issubclass(wrapper, VecEnvWrapper)
    ]
    worker_count = count_workers(config, n_envs, training)
    wrap = functools.partial(
        _wrap_single_env, single_wrappers, isinstance(config, NetworkConfig), _needs_mask_method(config)
    )
    excluded = None if training else {"info_keywords"}  # evaluation reads them itself, and names one that is missing
    # A batch cannot seed each episode, as a comparison with the reference needs.
    keeps_batch = (
        not single_wrappers and (is_builtin or is_batched(spec, kwargs)) and (training or not config.reference)
    )
    monitor_kwargs = config.monitor_kwargs.model_dump(exclude=excluded) if config.monitor_kwargs else None
    make = functools.partial(make_vec_env, n_envs=n_envs, seed=seed, env_kwargs=kwargs, monitor_kwargs=monitor_kwargs)
    if keeps_batch and not (shares_instances(config) or (training and worker_count)):
        return make(spec.id if is_builtin else spec)
    factory = _make_factory(config, make_env_creator(get_single_env_spec(spec, kwargs)))
    with ExitStack() as on_failure:
        on_failure.callback(factory.close)
        vec_env_cls: Any = (
            functools.partial(make_worker_vec_env, config, factory, worker_count) if worker_count else None
        )
        env = make(factory, wrapper_class=wrap, vec_env_cls=vec_env_cls)
        on_failure.pop_all()
    return env


def _needs_mask_method(config: Config) -> bool:
    try:
        return config.algorithm.masks_each_factor
    except UserError:  # Settings that were read without their algorithm still make environments.
        return False


def _wrap_single_env(wrappers: list[Component], for_network: bool, needs_mask_method: bool, env: gym.Env) -> gym.Env:
    assert isinstance(env, Monitor)
    env = monitor_task_reward(env)
    for wrapper, kwargs in wrappers:
        env = wrapper(env, **kwargs)
    if needs_mask_method and not env.has_wrapper_attr("action_masks"):
        env = MaskAsMethod(env)
    if wrappers:
        env = EpisodeEnds(ScalarReward(env))
    check_observations(env.observation_space)
    return flatten_env(env, keeps_tuples=not for_network)


def _stack_frames(env: VecEnv, frames: int) -> VecEnv:
    for path, part in iterate_leaves(env.observation_space):
        if not (isinstance(part, spaces.Box) and part.shape):
            raise UserError(
                f"frame_stack needs Boxes with an axis to stack along, "
                f"and {format_part_name('observation', path)} is {part}. "
                "Add the env_wrapper gymnasium.wrappers.FlattenObservation."
            )
    return VecFrameStack(env, frames)


def _transpose_images(env: VecEnv) -> VecEnv:
    space = env.observation_space
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    if any(is_image_space(part) and not is_image_space_channels_first(part) for part in parts):  # type: ignore[arg-type]
        return VecTransposeImage(env)
    return env
