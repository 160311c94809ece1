"""Rewriting dense layers, in float64, so that a plain stack computes what a switch did."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor


class Scaling(NamedTuple):
    """``clamp((x - center) * scale, -clip, clip)`` for each feature. ``clip`` is infinite where there is none."""

    center: Tensor
    scale: Tensor
    clip: Tensor

    @classmethod
    def identity(cls, size: int) -> Scaling:
        zeros = torch.zeros(size, dtype=torch.float64)
        return cls(zeros, zeros + 1, zeros + torch.inf)

    @classmethod
    def joined(cls, parts: list[Scaling]) -> Scaling:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def padded(self, size: int) -> Scaling:
        """A critic reads the action after the features."""
        return Scaling.joined([self, Scaling.identity(size - len(self.center))])


def get_dense_layers(module: nn.Module) -> list[Dense]:
    """Of a noisy layer, the means, by which it acts when deterministic."""
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return [Dense(layer.weight.detach().cpu().double(), layer.bias.detach().cpu().double()) for layer in linear]


def merge_streams(value: list[Dense], advantage: list[Dense]) -> list[Dense]:
    """One stack for ``value + advantage - mean(advantage)``: the streams lie side by side, and the last layer sums."""
    pairs = enumerate(zip(value, advantage, strict=True))
    *hidden, last = (
        Dense(
            torch.block_diag(v.weight, a.weight) if depth else torch.cat([v.weight, a.weight]),
            torch.cat([v.bias, a.bias]),
        )
        for depth, (v, a) in pairs
    )
    actions = len(advantage[-1].bias)
    centering = torch.eye(actions, dtype=torch.float64) - 1 / actions
    summing = torch.cat([torch.ones(actions, 1), centering], dim=1)
    return [*hidden, Dense(summing @ last.weight, summing @ last.bias)]


def fold_without_clipping(first: Dense, scaling: Scaling) -> Dense:
    center, scale, _ = scaling.padded(first.weight.shape[1])
    return Dense(first.weight * scale, first.bias - first.weight @ (center * scale))


def fold_into_relu_layer(first: Dense, scaling: Scaling) -> list[Dense]:
    """A new layer, and ``first`` after it, with ``clamp(z, -c, c) = relu(z + c) - relu(z - c) - c``.

    A feature with no clip passes as ``relu(z) - relu(-z)``.
    """
    center, scale, clip = scaling.padded(first.weight.shape[1])
    edge, sign = clip.nan_to_num(posinf=0), torch.where(clip.isfinite(), 1, -1)
    weight = torch.cat([torch.diag(scale), torch.diag(sign * scale)])
    bias = torch.cat([edge - center * scale, -edge - sign * center * scale])
    return [Dense(weight, bias), Dense(torch.cat([first.weight, -first.weight], 1), first.bias - first.weight @ edge)]
