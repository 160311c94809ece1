"""From a `Config` to an agent with its environments. Nothing here writes a file."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab import registry
from sb3_lab.common.spaces.structure import get_action_space_types, is_large_image
from sb3_lab.config.fields import LINEAR_PREFIX
from sb3_lab.config.imports import components, resolve_classes
from sb3_lab.config.keywords import validate_kwargs
from sb3_lab.config.learners import ActionNoiseConfig, NetworkConfig
from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import open_single_env
from sb3_lab.errors import UserError, as_user_error, format_suggestion
from sb3_lab.masks import FlatActions, read_initial_mask
from sb3_lab.runs.factory.env_stack import make_env as make_env
from sb3_lab.runs.factory.normalizing import get_observation_normalization, validate_normalization
from sb3_lab.storage.agent import with_safe_files
from sb3_lab.storage.streams import get_global_rng_states, set_global_rng_states
from sb3_lab_envs.agents import accepts_keyword

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


def build(config: Config, seed: int | None = None, **arguments: Any) -> Any:
    """Return an untrained SB3 model with its environments attached.

    :param seed: Replaces the config's own.
    :param arguments: For the model's constructor, such as ``verbose`` or ``tensorboard_log``.
    """
    agent = build_as_stored(config, seed, **arguments)
    validate_normalization(agent.env)
    return agent


def build_as_stored(config: Config, seed: int | None = None, **arguments: Any) -> Any:
    """`build`, also for settings that only a run of an earlier release may have."""
    seed = config.seed if seed is None else seed
    _check_device(arguments.get("device", config.device))
    mask = None
    if config.algorithm.masks_each_factor:  # before the training instances open, which may allow no other beside them
        rng_states, mask = get_global_rng_states(), _get_first_mask(config)
        set_global_rng_states(rng_states)  # their constructors may draw
    with contextlib.ExitStack() as on_failure:
        env = make_env(config, seed=seed)
        on_failure.callback(env.close)
        _check_task(config, env, mask)
        agent = _make_agent(config, env, {"seed": seed, "device": config.device, **arguments})
        on_failure.pop_all()
    return agent


def check_masks(config: Config) -> None:
    """Refuse a new run that would play illegal actions in silence."""
    obeys = accepts_keyword(object.__new__(config.algorithm.get_learner_class()), "action_masks")
    if config.ignore_masks and obeys and not _can_ignore_masks(config):
        raise UserError(f"ignore_masks=True, but {config.algo} always obeys action masks. Remove that setting.")
    if not (obeys or config.ignore_masks or _get_first_mask(config) is None):
        raise UserError(
            f"{config.env} gives action masks, which {config.algo} would ignore. Use --algo dqn or maskable-ppo, "
            "or add -params ignore_masks:true if illegal actions do no harm."
        )


def _can_ignore_masks(config: Config) -> bool:
    return hasattr(config.algorithm.get_learner_class(), "ignores_masks_by_default")


def _get_first_mask(config: Config) -> np.ndarray | None:
    with open_single_env(config) as env:
        return read_initial_mask(env)


def _check_factor_masks(config: Config, actions: spaces.Space[Any], mask: np.ndarray | None) -> None:
    if mask is None:
        raise UserError(
            f"{config.algo} needs action_masks(), or a mask in info or the observation, and {config.env} has none. "
            "Choose another --algo."
        )
    if mask.size != (size := FlatActions(actions).factors.sum()):
        raise UserError(
            f"{config.algo} needs a mask of {size} entries, for the values of one factor after another, "
            f"but that of {config.env} has {mask.size}. For a mask of combinations, use --algo dqn."
        )


def make_callbacks(config: Config) -> list[BaseCallback]:
    """Return new instances of the callbacks that the config lists."""
    with as_user_error("callback"):
        return [callback(**validate_kwargs(callback, kwargs)) for callback, kwargs in components(config, "callback")]


def _make_agent(config: Config, env: VecEnv, extra: Mapping[str, Any]) -> Any:
    learner, arguments = (
        with_safe_files(config.algorithm.get_learner_class()),
        get_learner_arguments(config, env) | dict(extra),
    )
    policy = learner.policy_aliases.get(arguments["policy"], arguments["policy"])
    if arguments.get("policy_kwargs") and isinstance(policy, type):
        arguments["policy_kwargs"] = validate_kwargs(policy, arguments["policy_kwargs"])
    with as_user_error(f"{config.algo} on {config.env}"):
        return _construct_agent(learner, {"env": env, **arguments})


def _construct_agent(learner: type, arguments: dict[str, Any]) -> Any:
    """A subclass may fix a setting of its base, as ``super().__init__(*args, double=True, **kwargs)`` does."""
    try:
        return learner(**arguments)
    except TypeError as error:
        duplicate = re.search(r"got multiple values for (?:keyword )?argument '(\w+)'", str(error))
        if not (duplicate and duplicate[1] in arguments):
            raise
    name, requested = duplicate[1], arguments.pop(duplicate[1])
    agent = _construct_agent(learner, arguments)
    if getattr(agent, name, requested) != requested:
        warnings.warn(f"{learner.__name__} sets {name} itself, so that setting has no effect.", stacklevel=2)
    return agent


def get_learner_arguments(config: Config, env: VecEnv) -> dict[str, Any]:
    """The constructor's arguments, with classes, schedules and noise made from their names."""
    settings = resolve_classes(
        config, {"policy": _resolve_policy(config, env.observation_space), **config.get_learner_arguments()}
    )
    arguments = {name: _parse_schedule(value) for name, value in settings.items()}
    if isinstance(config, ActionNoiseConfig):
        arguments["action_noise"] = _make_noise(config, _get_learner_action_space(config, env))
    if normalizing := get_observation_normalization(config):
        if not isinstance(config, NetworkConfig):
            raise UserError(f"normalize is on, but algo={config.algo!r} has no network. Set normalize:false.")
        arguments["normalize_observations"] = normalizing
    if config.normalize_actions and isinstance(config, NetworkConfig):
        arguments["normalize_actions"] = True
    if _can_ignore_masks(config):
        arguments["ignore_masks"] = config.ignore_masks
    return arguments


def _resolve_policy(config: Config, space: spaces.Space[Any]) -> str | type:
    aliases, named = config.algorithm.get_learner_class().policy_aliases, registry.get_game_policies()
    if config.policy is None:  # a recurrent algorithm calls its MlpPolicy MlpLstmPolicy
        default = _get_default_policy(space)
        candidates = (alias for alias in aliases if alias.startswith(default.removesuffix("Policy")))
        return default if default in aliases else next(candidates, default)
    if not aliases or config.policy in aliases or not config.policy.isidentifier():
        return config.policy
    if config.policy in named:
        return registry.import_reference(named[config.policy])
    hint = format_suggestion(config.policy, [*aliases, *named])
    raise UserError(f"Unknown policy {config.policy!r}.{hint} Choose from {', '.join(aliases)}, or give module.Class.")


def _get_default_policy(space: spaces.Space[Any]) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_large_image(space) else "MlpPolicy"


def _parse_schedule(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(LINEAR_PREFIX):
        return LinearSchedule(start=float(value.removeprefix(LINEAR_PREFIX)), end=0.0, end_fraction=1.0)
    return value


def _make_noise(config: ActionNoiseConfig, space: spaces.Space[Any]) -> ActionNoise | None:
    if config.noise_type is None:
        return None
    mean = np.zeros(space.shape or ())
    return _NOISES[config.noise_type](mean=mean, sigma=mean + config.noise_std)


def _check_device(device: str | torch.device) -> None:
    kind = str(device).partition(":")[0]
    if kind not in ("auto", "cpu") and not getattr(torch, kind).is_available():
        raise UserError(f"device={str(device)!r}, but torch finds no {kind} device on this machine. Use --device cpu.")


def _get_learner_action_space(config: Config, env: VecEnv) -> spaces.Space[Any]:
    adapter = with_safe_files(config.algorithm.get_learner_class()).make_action_adapter(env.action_space)
    return adapter.space if adapter else env.action_space


def _check_task(config: Config, env: VecEnv, mask: np.ndarray | None) -> None:
    spec, actions = config.algorithm, env.action_space
    kinds = get_action_space_types(actions)
    offered = [type(_get_learner_action_space(config, env))] if isinstance(config, NetworkConfig) else kinds
    if not any(issubclass(kind, spec.action_spaces) for kind in offered):
        needed = " or ".join(space.__name__ for space in spec.action_spaces)
        others = (other for other in registry.get_algorithm_specs() if other.name != spec.name)
        fitting = [other.name for other in others if any(issubclass(kind, other.action_spaces) for kind in kinds)]
        raise UserError(
            f"{spec.name} needs {needed} actions, but those of {config.env} are {type(actions).__name__}."
            f" Choose from {', '.join(fitting)}."
        )
    if config.game.check:
        config.game.check(config, env)
    if spec.masks_each_factor:
        _check_factor_masks(config, actions, mask)
