"""A file that stock Stable-Baselines3 loads where this package is not installed."""

import copy
import io
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lab.common.evaluation import get_mask_factors
from sb3_lab.common.spaces.images import ImageCNN
from sb3_lab.common.spaces.observations import GridCNN, PartsExtractor
from sb3_lab.common.spaces.structure import get_bounds, is_integer_box
from sb3_lab.errors import UserError
from sb3_lab.runs.exporters.formats import Export
from sb3_lab.runs.exporters.observations import Examples, predict_actions
from sb3_lab.runs.exporters.stock_network import StockNetwork, build_stock_network, is_ours, make_unsupported_error
from sb3_lab.storage.attributes import get_unstored_names
from sb3_lab.storage.weights import get_torch_variables, restore_torch_variables

_SWITCHES_BEYOND_STOCK = ("distributional", "layer_norm")
_OF_THIS_BUFFER_OR_EPISODE = (
    *("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "_last_obs", "_last_original_obs", "_last_episode_starts"),
)
_NO_SIDE_EFFECTS = {"seed": None, "buffer_size": 1, "verbose": 0}


def to_stock_zip(agent: Any, examples: Examples, name: str) -> Export:
    cls: Any = next(
        base
        for base in type(agent).__mro__
        if base.__module__.startswith(("stable_base", "sb3_contrib")) and not is_ours(base)
    )
    _check_switches(agent, cls)
    network, file = build_stock_network(agent), io.BytesIO()
    _build_stock_agent(agent, cls, network).save(file)
    loaded = cls.load(
        io.BytesIO(file.getvalue()), device="cpu", custom_objects=_NO_SIDE_EFFECTS | _get_one_step_settings(cls, agent)
    )

    def act(rows: Examples) -> np.ndarray:
        return predict_actions(loaded, rows)

    masks = ", action_masks=action_mask" * bool(get_mask_factors(agent))
    usage = [
        f"from {cls.__module__.partition('.')[0]} import {cls.__name__}",
        f"model = {cls.__name__}.load({name!r})",
        f"action, _ = model.predict(observation, deterministic=True{masks})",
    ]
    export = Export(file.getvalue(), act, usage, suspect="Export to .onnx, which holds the policy as it is.")
    if examples.frame_stack:
        export.notes.append(f"Stack its observations with VecFrameStack(env, {examples.frame_stack['frame_count']}).")
    if network.leaves_out_clipping:
        clip = agent.observation_normalizer.parts[0].clip
        export.notes.append(
            f"It does not clip observations, so its actions differ beyond {clip:g} standard deviations."
        )
        export.suspect = str(make_unsupported_error("the clipping of normalize_observations in this network"))
    return export


def _check_switches(agent: Any, cls: type[BaseAlgorithm]) -> None:
    if agent.history_window:
        raise make_unsupported_error(f"history_length={agent.history_length}")
    if switches := [switch for switch in _SWITCHES_BEYOND_STOCK if getattr(agent, switch, False)]:
        cause, off = (
            " and ".join(f"{switch}=True" for switch in switches),
            " ".join(f"{switch}:False" for switch in switches),
        )
        raise UserError(f"{make_unsupported_error(cause)} For a .zip, train with -params {off}.")
    if cls.__name__ == "DQN" and get_mask_factors(agent):
        raise make_unsupported_error("action masks in DQN")
    space = agent.action_space
    if space != agent.env_spaces[1] and not _only_rescales(agent):
        raise make_unsupported_error(
            "normalize_actions" if agent.normalize_actions else f"the actions {agent.env_spaces[1]}"
        )
    if isinstance(agent.nested_observation_space, spaces.Dict):
        raise make_unsupported_error("a nested observation")
    if any(isinstance(module, PartsExtractor | GridCNN | ImageCNN) for module in agent.policy.modules()):
        raise make_unsupported_error(f"a network for the observations {' '.join(str(agent.env_spaces[0]).split())}")
    if cls.__name__ == "DQN" and not (isinstance(space, spaces.Discrete) and space.start == 0):
        raise make_unsupported_error(f"the actions {space} in DQN")


def _only_rescales(agent: Any) -> bool:
    """Whether the agent's actions are the environment's in other units, which the last layer can take in."""
    space = agent.env_spaces[1]
    if not (agent.normalize_actions and isinstance(space, spaces.Box) and space.shape and not is_integer_box(space)):
        return False
    low, high = get_bounds(space)
    return bool((np.isfinite(high - low) & (low < high)).all()) and not agent.use_sde


@torch.no_grad()
def _rescale_actions(policy: Any, space: spaces.Box) -> None:
    """A policy that squashes its output scales it to the space by itself."""
    if not policy.squash_output:
        low, high = map(torch.as_tensor, get_bounds(space))
        gain = (high - low) / 2
        policy.action_net.weight.mul_(gain[:, None])
        policy.action_net.bias.mul_(gain).add_((low + high) / 2)
        policy.log_std.add_(gain.log())


def _build_stock_agent(agent: Any, cls: Any, network: StockNetwork) -> BaseAlgorithm:
    """With the settings and counters that it knows, and with fresh optimisers."""
    if _references_package((network.policy_class, network.keywords)):
        raise make_unsupported_error("policy_kwargs that name a class of sb3_lab")
    stock = cls(network.policy_class, None, device="cpu", _init_setup_model=False)
    names = {*vars(stock), "observation_space", "action_space", "n_envs"} & vars(agent).keys()
    names -= {*get_unstored_names(agent), *_OF_THIS_BUFFER_OR_EPISODE, "policy_class", "policy_kwargs"}
    settings = {name: copy.deepcopy(vars(agent)[name]) for name in names if not _references_package(vars(agent)[name])}
    settings |= _get_one_step_settings(cls, agent) | {"action_space": copy.deepcopy(agent.env_spaces[1])}
    vars(stock).update(settings | {name: value for name, value in _NO_SIDE_EFFECTS.items() if name in settings})
    stock.policy_kwargs = network.keywords
    stock._setup_model()
    vars(stock).update({name: settings[name] for name in _NO_SIDE_EFFECTS if name in settings})
    network.fill(stock.policy, agent.policy)
    if stock.action_space != agent.action_space:
        _rescale_actions(stock.policy, stock.action_space)
    restore_torch_variables(stock, get_torch_variables(agent))
    return stock


def _get_one_step_settings(cls: type, agent: Any) -> dict[str, Any]:
    """Stock SB3 has no n-step buffer for Dict observations, and warns of the other on loading its own files."""
    return {"n_steps": 1} if hasattr(agent, "buffer_size") else {}


def _references_package(value: Any) -> bool:
    return b"sb3_lab." in cloudpickle.dumps(value)
