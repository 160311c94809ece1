"""What ``device="auto"`` means: a GPU only for a network that is large enough to gain from one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from sb3_lab.common.utils.signatures import get_signature

# An update on a GPU costs some hundreds of launches whatever its size. A CPU core needs about 15 ms for this much.
WORTH_A_GPU = 500_000_000  # weights times the batch size
LARGE_IMAGE = 4_096  # values


def is_auto_device(constructor: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of ``constructor`` leave ``device`` at ``"auto"``."""
    names = get_signature(constructor).parameters if args[2:] else {}
    return (dict(zip(names, args, strict=False)) | kwargs).get("device", "auto") == "auto"


def build_on_best_device(agent: BaseAlgorithm, build_model: Callable[[], None]) -> None:
    """The network's size is known only once it is built, so a large one is built twice: on the CPU, then the GPU."""
    if agent.device.type != "cpu":
        initial_attributes, agent.device = dict(vars(agent)), torch.device("cpu")
        build_model()
        if not _is_worth_a_gpu(agent.policy, agent.observation_space, getattr(agent, "batch_size", None) or 256):
            return
        vars(agent).clear()
        vars(agent).update(initial_attributes)
    build_model()


def _is_worth_a_gpu(policy: nn.Module, space: spaces.Space, batch_size: int) -> bool:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    has_large_images = any(math.prod(part.shape or ()) >= LARGE_IMAGE for part in parts)
    if has_large_images and any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in policy.modules()):
        return True
    return sum(weight.numel() for weight in policy.parameters()) * batch_size >= WORTH_A_GPU
