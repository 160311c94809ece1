"""A first look at an environment, for the choices that depend on its spaces."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from sb3_lab.common.envs.batched import get_declared_env_count, get_single_env_spec
from sb3_lab.common.spaces.structure import check_actions, get_finite_factors, has_goal_keys, is_all_boxes, is_hybrid
from sb3_lab.config.imports import Component, components, validate_class_keywords
from sb3_lab.config.keywords import validate_kwargs
from sb3_lab.config.settings import COSTLY_STEP_SECONDS, Config
from sb3_lab.errors import UserError, as_user_error
from sb3_lab.registry import CONTINUOUS_DEFAULT, DISCRETE_DEFAULT, Task
from sb3_lab_envs.registry import GAMES, get_game_name

# DQN learns the value of each combination of factors apart, where PPO learns each factor.
MAX_DQN_COMBINATIONS = 256
FACTORED_DEFAULT, MASKED_FACTORED_DEFAULT = "ppo", "maskable-ppo"
TURN_BASED_DEFAULT = "self-play"
TASK_SETTINGS = ("gym_packages", "env_kwargs", "env_wrapper", "vec_env_wrapper", "shared_policy", "seat_index")
_KEYWORDS_OF_MAKE = ("max_episode_steps", "disable_env_checker", "render_mode")


def list_wrappers(config: Config) -> list[Component]:
    """Of either kind, since both settings take both, and with their keywords checked."""
    named = [*components(config, "env_wrapper"), *components(config, "vec_env_wrapper")]
    return [(wrapper, validate_kwargs(wrapper, keywords)) for wrapper, keywords in named]


def is_vec_normalize(wrapper: Component) -> bool:
    """Whether a listed wrapper is a ``VecNormalize`` of observations."""
    from stable_baselines3.common.vec_env import VecNormalize  # which imports torch

    cls, keywords = wrapper
    return issubclass(cls, VecNormalize) and bool(keywords.get("norm_obs", True))


@contextmanager
def open_single_env(config: Config) -> Iterator[gym.Env]:
    """Make one environment with its wrappers, and close it again."""
    wrappers = list_wrappers(config)
    with as_user_error(config.env), closing(_make_single_env(config)) as env:
        for wrapper, keywords in wrappers:
            env = wrapper(env, **keywords) if issubclass(wrapper, gym.Wrapper) else env
        yield env


def inspect_task(config: Config) -> Task:
    with open_single_env(config) as env:
        limit, is_normalized = min(_time_limits(env), default=None), any(map(is_vec_normalize, list_wrappers(config)))
        task = Task(env.observation_space, env.action_space, limit, lists_vec_normalize=is_normalized)
        if seat_count := get_seat_count(env):
            limit = limit or env.get_wrapper_attr("measure_episode_limit")(COSTLY_STEP_SECONDS)
            return dataclasses.replace(task, episode_limit=limit, seat_count=seat_count)
        has_goals = has_goal_keys(env.observation_space) and env.has_wrapper_attr("compute_reward")
        return dataclasses.replace(task, has_goals=has_goals)


def get_seat_count(env: gym.Env) -> int:
    """0 unless ``env`` is a team."""
    return env.get_wrapper_attr("seat_count") if env.has_wrapper_attr("seat_spaces") else 0


def select_default_algorithm(config: Config) -> str:
    """What ``auto`` stands for."""
    if config.game.algo:
        return config.game.algo
    with open_single_env(config) as env:
        if getattr(env.unwrapped, "n_seats", 1) > 1:
            return TURN_BASED_DEFAULT
        check_actions(actions := env.action_space)
        from sb3_lab.masks import read_initial_mask  # which imports torch

        if is_hybrid(actions) or get_seat_count(env):
            return FACTORED_DEFAULT if read_initial_mask(env) is None else MASKED_FACTORED_DEFAULT
        if (finite := get_finite_factors(actions)) is None:
            return CONTINUOUS_DEFAULT
        if isinstance(actions, spaces.Discrete) or finite.combinations <= MAX_DQN_COMBINATIONS:
            return DISCRETE_DEFAULT
        if (mask := read_initial_mask(env)) is None:
            return CONTINUOUS_DEFAULT if is_all_boxes(actions) else FACTORED_DEFAULT
        return DISCRETE_DEFAULT if mask.size == finite.combinations else MASKED_FACTORED_DEFAULT


def get_env_kwargs(config: Config, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The config's ``env_kwargs`` with ``more`` over them, checked, and as the environment is to get them."""
    spec, keywords = config.env_spec, config.as_dict()["env_kwargs"] | dict(more or {})
    validate_class_keywords(config, keywords, "Give env a function that makes the environment with it.")
    if config.game.prepare_keywords:
        keywords = config.game.prepare_keywords(keywords, config.gym_packages)
    entry_point = GAMES[game].simulator if (game := get_game_name(spec.id)) else spec.entry_point
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    if creator is None:
        return keywords
    of_make = {name: keywords[name] for name in _KEYWORDS_OF_MAKE if name in keywords}
    return validate_kwargs(creator, keywords, _KEYWORDS_OF_MAKE) | validate_kwargs(gym.make, of_make)


def _time_limits(env: gym.Env) -> Iterator[int]:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            yield env._max_episode_steps
        env = env.env


def _make_single_env(config: Config) -> gym.Env:
    kwargs = get_env_kwargs(config)
    return gym.make(get_single_env_spec(config.env_spec, kwargs), **kwargs)


def get_batch_settings(config: Config) -> dict[str, int]:
    """``n_envs``, if the environment is a batch whose size its own code or ``env_kwargs`` set."""
    with suppress(UserError), as_user_error(config.env):  # building the environment reports the error
        if count := get_declared_env_count(config.env_spec, get_env_kwargs(config)):
            return {"n_envs": count}
    return {}
