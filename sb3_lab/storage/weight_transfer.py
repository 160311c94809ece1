"""Transfers weights between agents, together with the observation statistics that they were trained on."""

from copy import deepcopy
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.common.normalization.extractors import CHILD_NAME, is_statistic
from sb3_lab.common.spaces.agent import AdaptedAlgorithm
from sb3_lab.errors import UserError
from sb3_lab.storage import weights
from sb3_lab.storage.normalizer import (
    build_normalizer,
    copy_statistics,
    fold_statistics,
    normalizes_observations,
    statistics_fit,
)
from sb3_lab.storage.values import decode


def add_folded_statistics(agent: AdaptedAlgorithm, parameters: dict[str, Any], source: VecNormalize) -> dict[str, Any]:
    """Return ``parameters`` with the statistics of ``source`` added as the policy's observation normalizer."""
    normalizer = deepcopy(agent.observation_normalizer)
    if normalizer is None:  # an agent with no network
        return parameters
    fold_statistics(source, normalizer)
    values = normalizer.state_dict()
    names = filter(is_statistic, agent.policy.state_dict())
    statistics = {name: values[name.rpartition(f"{CHILD_NAME}.")[2]] for name in names}
    return parameters | {"policy": parameters["policy"] | statistics}


def get_compatible_parameters(agent: AdaptedAlgorithm, stored: dict[str, Any], partial: bool = False) -> dict[str, Any]:
    """The stored parameters, with the statistics of a stored ``VecNormalize`` if the agent's policy normalizes."""
    source, own = get_stored_normalizer(agent, stored), agent.observation_normalizer
    if source is None or own is None or not source.norm_obs or _has_statistics(stored["parameters"]):
        return stored["parameters"]
    if partial and not statistics_fit(source, own):
        return stored["parameters"]
    return add_folded_statistics(agent, stored["parameters"], source)


def check_same_units(agent: AdaptedAlgorithm, parameters: dict[str, Any]) -> None:
    if "policy" in parameters and _has_statistics(parameters) != (agent.observation_normalizer is not None):
        raise _make_normalization_error(_has_statistics(parameters))


def warm_start(agent: AdaptedAlgorithm, stored: dict[str, Any], partial: bool, layers: str | None) -> list[str]:
    offered, source = get_compatible_parameters(agent, stored, partial), get_stored_normalizer(agent, stored)
    target = agent._vec_normalize_env
    if not partial:
        weights.check_fit(agent, remove_statistics(offered), exact=False)  # report a shape mismatch first
        _check_start(agent, stored, offered)
    statistics = {name: value for name, value in offered.get("policy", {}).items() if is_statistic(name)}
    if layers:
        offered = weights.filter_layers(offered, layers)
        offered["policy"] |= statistics
    taken, left = weights.select_layers(agent.get_parameters(), offered, partial)
    if partial and _takes_first_layer(agent, taken, left):
        _check_start(agent, stored, offered)
    if source is not None and target is not None and (not target.norm_obs or statistics_fit(source, target)):
        copy_statistics(source, target)
    agent.set_parameters(taken, exact_match=False)
    return left


def transfer_scales(agent: Any, stored: dict[str, Any]) -> None:
    """Load the entropy coefficient and the reward scale that the stored weights were trained with.

    Resetting them invalidates the critic's values, and the policy degrades. They are valid only for the same task.
    """
    for name, variable in weights.get_torch_variables(agent).items():
        if variable is not None and (value := stored.get("variables", {}).get(name)) is not None:
            variable.detach().copy_(value)
    if hasattr(agent, "_return_statistics") and (statistics := stored.get("attributes", {}).get("_return_statistics")):
        agent._return_statistics = decode(statistics)


def _check_start(agent: AdaptedAlgorithm, stored: dict[str, Any], offered: dict[str, Any]) -> None:
    if stored.get("lacks_statistics") and not normalizes_observations(agent._vec_normalize_env):
        raise UserError(
            "These weights need the statistics in their run's vecnormalize.pkl, which is a pickle. If you trust it, "
            "save sb3_lab.load(run, env=VecNormalize.load(that_file, venv)), and start from the saved agent."
        )
    check_same_units(agent, offered)
    was_wrapped = normalizes_observations(get_stored_normalizer(agent, stored))
    is_known = "class" in stored and agent.observation_normalizer is None  # a stock zip does not say
    if is_known and was_wrapped != normalizes_observations(agent._vec_normalize_env):
        raise _make_normalization_error(was_wrapped)


def _takes_first_layer(agent: AdaptedAlgorithm, taken: dict[str, Any], left: list[str]) -> bool:
    """Whether ``taken`` includes a dense input layer. Only that layer depends on the observations' scale."""
    skipped = {*left, *filter(is_statistic, taken.get("policy", ()))}
    shapes = (getattr(value, "shape", ()) for name, value in taken.get("policy", {}).items() if name not in skipped)
    return any(shape[1:] == (spaces.flatdim(agent.observation_space),) and len(shape) == 2 for shape in shapes)


def get_stored_normalizer(agent: AdaptedAlgorithm, stored: dict[str, Any]) -> VecNormalize | None:
    return None if stored["normalizer"] is None else build_normalizer(stored["normalizer"], agent.observation_space)


def remove_statistics(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"policy": {name: value for name, value in parameters.get("policy", {}).items() if not is_statistic(name)}}


def _has_statistics(parameters: dict[str, Any]) -> bool:
    return any(map(is_statistic, parameters.get("policy", ())))


def _make_normalization_error(saved_are_normalized: bool) -> UserError:
    if saved_are_normalized:
        return UserError(
            "The saved model was trained on normalised observations. Normalise them in the same way here: "
            "normalize: true, or in Python normalize_observations=True or your VecNormalize."
        )
    return UserError(
        "The saved weights come with no observation statistics, and this agent normalises observations. "
        "Turn that off: normalize: false, or in Python normalize_observations=False and no VecNormalize."
    )
