"""A network's parameters as parts of one vector, so that an optimiser step is a few operations, not a few for each."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from sb3_lab.engine.compiler.aliases import get_base_storage, make_alias


class FlatParameters:
    """Moves ``parameters`` into ``vector``, unless they fill one already. They stay the same objects and values."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self.vector = self.parameters[0].detach().new_empty(0).set_(get_base_storage(self.parameters[0])[0])
        if not self._is_filled():
            self.vector = torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])
            for parameter, alias in zip(self.parameters, self.split(self.vector), strict=True):
                parameter.data = alias

    def _is_filled(self) -> bool:
        start = self.vector.data_ptr()
        bounds = list(itertools.accumulate((parameter.nbytes for parameter in self.parameters), initial=start))
        addresses = [parameter.data_ptr() if parameter.is_contiguous() else None for parameter in self.parameters]
        return bounds == [*addresses, start + self.vector.nbytes]

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return aliases of ``vector`` in the shapes of the parameters."""
        parts = vector.split([parameter.numel() for parameter in self.parameters])
        return [make_alias(part.view(parameter.shape)) for part, parameter in zip(parts, self.parameters, strict=True)]


def is_in_shared_memory(tensor: Tensor) -> bool:
    """Another process may read such a tensor, so it must not be reallocated."""
    return tensor.is_cpu and tensor.is_shared()


class TargetNetwork:
    """SB3's Polyak update of ``target`` towards ``online``, which looks up their parameters at each call."""

    def __init__(self, online: nn.Module, target: nn.Module) -> None:
        self._online, self._target = online, target

    def update(self, tau: float) -> None:
        polyak_update(self._online.parameters(), self._target.parameters(), tau)
        for source, copy in _pair_running_statistics(self._online, self._target):
            copy.copy_(source)


class FlatTargetNetwork(TargetNetwork):
    """The Polyak update as one operation for each of ``vectors`` whose parameters belong to ``online``."""

    def __init__(self, online: nn.Module, target: nn.Module, vectors: Sequence[FlatParameters]) -> None:
        targets = dict(zip(online.parameters(), target.parameters(), strict=True))
        self._vectors = [
            (flat.vector, FlatParameters(map(targets.pop, flat.parameters)).vector)
            for flat in vectors
            if all(
                parameter in targets and not is_in_shared_memory(targets[parameter]) for parameter in flat.parameters
            )
        ]
        self._others, self._statistics = list(targets.items()), _pair_running_statistics(online, target)

    def update(self, tau: float | Tensor) -> None:
        for source, copy in self._vectors:
            copy.lerp_(source, tau)
        for source, copy in self._others:
            copy.detach().lerp_(source.detach(), tau)
        for source, copy in self._statistics:
            copy.copy_(source)


def _pair_running_statistics(online: nn.Module, target: nn.Module) -> list[tuple[Tensor, Tensor]]:
    copies = dict(target.named_buffers())
    return [(source, copies[name]) for name, source in online.named_buffers() if "running_" in name]
