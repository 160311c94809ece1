"""What an algorithm declares to the engine."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import nn

from sb3_lab.engine.batch import Batch
from sb3_lab.engine.inference import InferenceSpec
from sb3_lab.engine.updater import UpdateStep

type Switch = bool | Literal["auto"]


class Algorithm(Protocol):
    """`sb3_lab.Learner` implements this, and documents each member."""

    traced_methods: ClassVar[tuple[str, ...]]
    inference_methods: ClassVar[tuple[str, ...]]
    structural_attributes: ClassVar[tuple[str, ...]]
    policy: Any
    device: torch.device
    compile: Switch
    bfloat16: Switch
    batch_size: int
    n_envs: int
    use_sde: bool
    _n_updates: int

    def make_batch(self, batch_size: int) -> Batch: ...

    def get_batch_traits(self) -> list[Any]: ...

    def get_update_steps(self) -> Sequence[UpdateStep]: ...

    def get_target_networks(self) -> Sequence[tuple[nn.Module, nn.Module]]: ...

    def get_inference_specs(self) -> dict[str, InferenceSpec]: ...

    def estimate_update_count(self, total_timesteps: float) -> float: ...

    def apply_settings(self) -> None: ...
