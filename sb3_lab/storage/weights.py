"""Reading and checking weights and optimiser states."""

import io
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_lab.common.normalization.extractors import is_statistic
from sb3_lab.errors import UserError
from sb3_lab.storage.archive import (
    File,
    StockModelError,
    UnreadableFileError,
    check_size,
    format_path,
    open_zip,
    read_archive,
    wrap_read_errors,
)
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory

_HINT = "Use the same algorithm and network, or load some layers: --layers NAME, or warm_start(path, partial=True)."
_PER_WEIGHT_STATE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "momentum_buffer", "grad_avg", "sum"}


class WeightMismatchError(UserError, RuntimeError):
    """Also a ``RuntimeError``, which torch and SB3 raise for a missing, extra or misshapen tensor."""


def read_model(path: File) -> dict[str, Any]:
    """Return the tree in an sb3_lab model file. An omitted target network is copied from its online network."""
    stored = read_archive(path, "model")
    with wrap_read_errors(path):
        if stored.get("for_playing"):
            for state in stored["parameters"].values():
                state.update({key: state[value] for key, value in state.items() if isinstance(value, str)})
    return stored


def strip_training_state(parameters: dict[str, Any]) -> dict[str, Any]:
    """``parameters`` without optimisers, and with the name of each online weight in place of its target's value."""
    networks = _select_networks(parameters)
    return {
        name: {key: _get_online_name(key, state) or state[key] for key in state} for name, state in networks.items()
    }


def _get_online_name(key: str, state: dict[str, Any]) -> str | None:
    online = key.replace("_target.", ".", 1)
    return online if online != key and online in state else None


def read_weights(path: File) -> dict[str, Any]:
    """The stored model, of which a stock Stable-Baselines3 file gives only ``parameters``."""
    try:
        return read_model(path)
    except StockModelError:
        with open_zip(path) as archive:
            parameters, _ = read_stock_tensors(archive, format_path(path))
        zoo = ZooRunDirectory.of(path)
        return {"parameters": parameters, "normalizer": None, "lacks_statistics": zoo and zoo.normalizes_observations()}


def read_stock_tensors(archive: zipfile.ZipFile, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters in a stock Stable-Baselines3 zip, and its variables."""
    members = [member for member in archive.namelist() if member.endswith(".pth")]
    parameters = {member.removesuffix(".pth"): _read_stock(archive, member, name) for member in members}
    return parameters, parameters.pop("pytorch_variables", None) or {}


def _read_stock(archive: zipfile.ZipFile, member: str, name: str) -> Any:
    content = io.BytesIO(archive.read(member))
    with zipfile.ZipFile(content) as inner:
        check_size(inner, name)
    content.seek(0)
    try:  # With weights_only, torch rebuilds tensors and containers itself and rejects every other object.
        return th.load(content, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise UnreadableFileError(f"{name} is damaged or unsafe: {member} holds more than weights.") from None


def get_torch_variables(agent: BaseAlgorithm) -> dict[str, th.Tensor]:
    """The learned tensors that belong to no module, such as SAC's entropy coefficient."""
    return {name: recursive_getattr(agent, name) for name in agent._get_torch_save_params()[1]}


def restore_torch_variables(agent: BaseAlgorithm, saved: dict[str, th.Tensor]) -> None:
    for name, variable in get_torch_variables(agent).items():
        if variable is not None:
            variable.detach().copy_(saved[name])


def _select_networks(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: state for name, state in parameters.items() if "param_groups" not in state}


def check_fit(agent: BaseAlgorithm, parameters: dict[str, Any], exact: bool) -> None:
    """Raise, before any change, unless the names and shapes in ``parameters`` match the agent's."""
    expected = sorted(agent._get_torch_save_params()[0])
    targets = {name: _find_object(agent, name) for name in parameters}
    if (exact and sorted(parameters) != expected) or None in targets.values():
        raise UserError(f"Parameter mismatch: got the objects {sorted(parameters)}, expected {expected}. {_HINT}")
    for name, target in targets.items():
        if isinstance(target, th.nn.Module):
            _check_layers(getattr(target, "_orig_mod", target).state_dict(), parameters[name], exact)
    for name, target in targets.items():
        if isinstance(target, th.optim.Optimizer):
            _check_optimizer(target, parameters[name])


def _find_object(agent: BaseAlgorithm, name: str) -> Any:
    found: Any = agent
    for key in name.split("."):
        found = getattr(found, key, None)
    return found if hasattr(found, "load_state_dict") else None


def _get_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The number of rows in a table of observation statistics depends on the release, so it is left out."""
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
    return {key: shape[is_statistic(key) and key.endswith("._extra_state") :] for key, shape in shapes.items()}


def _check_layers(own: dict[str, Any], saved: dict[str, Any], exact: bool) -> None:
    current, stored = _get_shapes(own), _get_shapes(saved)
    for key in sorted(current.keys() | stored.keys() if exact else current.keys() & stored.keys()):
        if current.get(key) != stored.get(key):
            saved_shape, own_shape = stored.get(key, "absent"), current.get(key, "absent")
            raise WeightMismatchError(
                f"Weight mismatch in {key}: saved shape={saved_shape}, expected {own_shape}. {_HINT}"
            )


def _check_optimizer(optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Torch does not check these shapes, and its fused optimisers would write out of bounds."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    states = [saved["state"].get(number, {}) for number in numbers]
    if len(states) != len(weights) or not all(map(_state_fits, states, weights, strict=False)):
        raise UserError(
            f"The saved optimiser state does not fit this agent's {type(optimizer).__name__}: "
            f"expected states for the shapes {[tuple(weight.shape) for weight in weights]}. {_HINT}"
        )


def _state_fits(state: dict[str, Any], weight: th.Tensor) -> bool:
    return all(state[key] is None or state[key].shape == weight.shape for key in _PER_WEIGHT_STATE & state.keys())


def filter_layers(parameters: dict[str, Any], text: str) -> dict[str, Any]:
    """The networks in ``parameters``, each with only the weights whose name contains ``text``."""
    networks = _select_networks(parameters)
    chosen = {name: {key: state[key] for key in state if text in key} for name, state in networks.items()}
    if not any(chosen.values()):
        known = dict.fromkeys(key.rpartition(".")[0] for state in networks.values() for key in state)
        raise UserError(f"No saved layer has {text!r} in its name. There are {', '.join(list(known)[:8])}.")
    return chosen


def select_layers(own: dict[str, Any], saved: dict[str, Any], partial: bool) -> tuple[dict[str, Any], list[str]]:
    """Merge ``saved`` into ``own``, both from ``get_parameters``. Return the weights and the skipped names."""
    networks = _select_networks(own)
    if not partial:
        for name, state in networks.items():
            _check_layers(state, saved.get(name, {}), exact=True)
    taken = {name: _select_matching_layers(state, saved.get(name, {})) for name, state in networks.items()}
    if networks and not any(taken.values()):
        raise UserError("partial=True matched nothing: no saved layer has the name and shape of one in this agent.")
    left = [key for name, state in networks.items() for key in state if key not in taken[name]]
    return {name: {**state, **taken[name]} for name, state in networks.items()}, left


def _select_matching_layers(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The entries of ``saved`` whose whole layer has the same names and shapes in ``own``."""
    current, stored = _get_shapes(own), _get_shapes(saved)
    unfit = {key.rpartition(".")[0] for key in current if current[key] != stored.get(key)}
    return {key: saved[key] for key in current if key.rpartition(".")[0] not in unfit}


@contextmanager
def limit_network_size(parameters: dict[str, Any]) -> Iterator[None]:
    """Raise if the block builds a network far larger than ``parameters``, before its memory is initialized."""
    sizes = [int(np.prod(shape)) for state in parameters.values() for shape in _get_shapes(state).values()]
    spare_numbers, spare_tensors, thread = 4 * sum(sizes) + 2**22, 4 * len(sizes) + 256, threading.get_ident()

    def count(module: th.nn.Module, name: str, weight: th.Tensor) -> None:
        nonlocal spare_numbers, spare_tensors
        if threading.get_ident() == thread and not th.nn.parameter.is_lazy(weight):
            spare_numbers, spare_tensors = spare_numbers - weight.numel(), spare_tensors - 1
            if min(spare_numbers, spare_tensors) < 0:
                raise ValueError("its settings describe a far larger network than its weights")

    with th.nn.modules.module.register_module_parameter_registration_hook(count):
        yield
