"""Putting one `ObservationNormalizer` in front of every features extractor of a policy.

Each extractor holds it as a child, and applies it in a forward pre-hook, so its class and its layers' names stay.
"""

import functools
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_lab.common.normalization.observations import ObservationNormalizer
from sb3_lab.common.utils.torch_private import get_submodules
from sb3_lab.errors import UserError

CHILD_NAME = "observation_normalizer"


def normalize_input(extractor: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The hook. It holds no state."""
    return (apply_normalizer(extractor, arguments[0]), *arguments[1:])


def _extract_features(self: BaseModel, obs: Any, features_extractor: BaseFeaturesExtractor) -> Any:
    """SB3's method, except that float64 and wide integer inputs reach the normalizer before they are rounded."""
    normalizer = vars(features_extractor).get("_modules", {}).get(CHILD_NAME)
    if normalizer is None or not normalizer.precise_keys:
        return _stock_extract_features(self, obs, features_extractor)
    if isinstance(obs, dict):
        preprocessed: Any = preprocess_obs(obs, self.observation_space, self.normalize_images)
        obs = preprocessed | {key: obs[key] for key in normalizer.precise_keys}
    return features_extractor(obs)


# SB3's policies call `super().extract_features`, which neither a hook nor an attribute of the instance can intercept.
_stock_extract_features = BaseModel.extract_features
BaseModel.extract_features = functools.wraps(_stock_extract_features)(_extract_features)  # type: ignore[method-assign]


def apply_normalizer(extractor: nn.Module, observations: Any) -> Any:
    """``observations``, as floats, in the units that the layers of ``extractor`` get."""
    normalizer = get_submodules(extractor).get(CHILD_NAME)
    return observations if normalizer is None else normalizer.forward(observations)


def get_normalizer(policy: nn.Module) -> ObservationNormalizer | None:
    return vars(policy).get("features_extractor_kwargs", {}).get(CHILD_NAME)


def get_base_extractor(policy: BasePolicy) -> tuple[type, dict[str, Any]]:
    """The class and the keywords that the policy's extractors were built from."""
    kwargs = {name: value for name, value in policy.features_extractor_kwargs.items() if name != CHILD_NAME}
    return kwargs.pop("extractor_class") if get_normalizer(policy) else policy.features_extractor_class, kwargs


def is_statistic(weight_name: str) -> bool:
    return f".{CHILD_NAME}." in f".{weight_name}"


class NormalizedExtractor:
    """Stands as a policy's ``features_extractor_class``, so that ``policy.load`` and ``make_q_net`` normalise too."""

    def __new__(
        cls, space: spaces.Space, extractor_class: type, observation_normalizer: ObservationNormalizer, **kwargs: Any
    ) -> Any:
        return _add_normalizer(extractor_class(space, **kwargs), observation_normalizer)


def attach_normalizer(policy: BasePolicy, normalizer: ObservationNormalizer) -> None:
    name = type(policy).__name__
    if getattr(policy, "reads_raw_observations", False):
        raise UserError(f"{name} computes its own features, so its observations must not be normalised.")
    for extractor in dict.fromkeys(_find_extractors(policy)):
        _add_normalizer(extractor, normalizer.to(policy.device))
    if not _is_applied(policy, normalizer):
        raise UserError(
            f"{name} does not pass observations through a features extractor, which is where they are normalised. "
            "Have it call self.extract_features(obs, self.features_extractor), or turn normalisation off."
        )
    factory_kwargs = {"extractor_class": policy.features_extractor_class, CHILD_NAME: normalizer}
    policy.features_extractor_kwargs = policy.features_extractor_kwargs | factory_kwargs
    policy.features_extractor_class = NormalizedExtractor  # type: ignore[assignment]


def _add_normalizer(extractor: nn.Module, normalizer: ObservationNormalizer) -> nn.Module:
    if CHILD_NAME not in get_submodules(extractor):
        extractor.register_forward_pre_hook(normalize_input)
    extractor.add_module(CHILD_NAME, normalizer)
    return extractor


def _find_extractors(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones: an extractor may be made of others."""
    for name, child in module.named_children():
        is_named_so = isinstance(module, BaseModel) and name.endswith("features_extractor")
        yield from [child] if is_named_so or isinstance(child, BaseFeaturesExtractor) else _find_extractors(child)


def _is_applied(policy: BasePolicy, normalizer: ObservationNormalizer) -> bool:
    if type(policy).__module__.partition(".")[0] in ("stable_baselines3", "sb3_contrib", "sb3_lab"):
        return True
    calls, training = [], policy.training
    normalizer.forward = lambda inputs: calls.append(1) or type(normalizer).forward(normalizer, inputs)  # type: ignore[method-assign,assignment,func-returns-value]
    try:
        policy.predict(create_empty_array(policy.observation_space), deterministic=True)  # type: ignore[arg-type]
    finally:
        del normalizer.forward
        policy.set_training_mode(training)
    return bool(calls)
