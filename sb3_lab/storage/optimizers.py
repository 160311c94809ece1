"""Serializes the class and parameter groups of each optimiser, which a user may have replaced or changed."""

from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr

from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.errors import UserError
from sb3_lab.storage.classes import Trust, get_class_path, resolve
from sb3_lab.storage.values import decode, encode
from sb3_lab.storage.weights import get_torch_variables


def describe_optimizers(agent: BaseAlgorithm) -> dict[str, Any]:
    names = {id(weight): name for name, weight in get_named_weights(agent).items()}
    return {
        name: {
            "class": get_class_path(type(optimizer)),
            "groups": [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups],
            "defaults": encode(optimizer.defaults),
        }
        for name, optimizer in _get_optimizers(agent).items()
    }


def adopt_optimizers(
    agent: BaseAlgorithm, stored: dict[str, Any], trust: Trust = ()
) -> tuple[dict[str, Any], list[str]]:
    """Recreate the saved optimisers. One that cannot be recreated keeps the class that the settings specify.

    Returns the parameters for ``set_parameters``, and a warning for each optimiser whose state is lost.
    """
    parameters, own, lost = dict(stored["parameters"]), describe_optimizers(agent), []
    for name, optimizer in _get_optimizers(agent).items():
        saved = stored["optimizers"].get(name)
        try:
            if name in parameters and saved is None:
                _check_alike(optimizer, parameters[name])
            elif name in parameters and any(saved[key] != own[name][key] for key in ("class", "groups")):
                recursive_setattr(agent, name, _rebuild_optimizer(agent, saved, type(optimizer), trust))
        except UserError as error:
            lost.append(
                f"The optimiser {name} cannot be saved or recreated, so a new one is built from the settings. {error}"
            )
            del parameters[name]
        parameters.setdefault(name, optimizer.state_dict())  # a model may be saved without its optimisers
    return parameters, lost


def get_named_weights(agent: BaseAlgorithm) -> dict[str, th.Tensor]:
    weights = {name: variable for name, variable in get_torch_variables(agent).items() if variable is not None}
    for name, network in _get_torch_objects(agent).items():
        if isinstance(network, th.nn.Module):
            weights |= dict(getattr(network, "_orig_mod", network).named_parameters(name))  # inside a torch.compile
    return weights


def _get_torch_objects(agent: BaseAlgorithm) -> dict[str, Any]:
    return {name: recursive_getattr(agent, name) for name in agent._get_torch_save_params()[0]}


def _get_optimizers(agent: BaseAlgorithm) -> dict[str, th.optim.Optimizer]:
    return {name: part for name, part in _get_torch_objects(agent).items() if isinstance(part, th.optim.Optimizer)}


def _rebuild_optimizer(agent: BaseAlgorithm, saved: dict[str, Any], present: type, trust: Trust) -> th.optim.Optimizer:
    cls = present if saved["class"] == get_class_path(present) else resolve(saved["class"], "optimizer", trust)
    weights = get_named_weights(agent)
    if not all(name in weights for group in saved["groups"] for name in group):
        raise UserError("Its param_groups include parameters that do not belong to the agent.")
    taken = get_signature(cls).parameters
    kwargs = {name: value for name, value in decode(saved["defaults"]).items() if name in taken}
    try:
        return cls([{"params": [weights[name] for name in group]} for group in saved["groups"]], **kwargs)
    except TypeError as error:
        raise UserError(f"{cls.__name__} cannot be constructed from its defaults alone ({error}).") from error


def _check_alike(optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Format version 1 has no optimiser class, so compare the group sizes and hyperparameter names."""
    settings = {name for name, value in optimizer.defaults.items() if type(value) in (float, tuple)}
    sizes = [[len(group["params"]) for group in groups] for groups in (optimizer.param_groups, saved["param_groups"])]
    if sizes[0] != sizes[1] or not settings <= saved["param_groups"][0].keys():
        raise UserError("Its param_groups differ from those of the optimiser that the settings specify.")
