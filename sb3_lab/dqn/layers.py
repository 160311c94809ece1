"""The layers that the switches choose between."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_lab.common.networks.layers import add_layer_norms
from sb3_lab.common.networks.support import Support
from sb3_lab.common.utils.torch_private import get_submodules


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised Gaussian noise on its weights (Fortunato et al. 2018).

    The noise is drawn at each call inside `enable_noise`. It ignores ``training``, because SB3 collects in eval mode.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))
        self.noisy = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.noisy:
            return functional.linear(input, self.weight, self.bias)
        noise = torch.randn(self.in_features + self.out_features, device=input.device)
        of_inputs, of_outputs = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.outer(of_outputs, of_inputs))
        return functional.linear(input, weight, torch.addcmul(self.bias, self.bias_sigma, of_outputs))


def find_noisy_layers(network: nn.Module) -> list[NoisyLinear]:
    modules: list[Any] = [network]
    for module in modules:  # several times quicker than `network.modules()`
        modules += get_submodules(module).values() if module is not None else ()
    return [module for module in modules if type(module) is NoisyLinear]


@contextlib.contextmanager
def enable_noise(layers: list[NoisyLinear]) -> Iterator[None]:
    for layer in layers:
        layer.noisy = True
    try:
        yield
    finally:
        for layer in layers:
            layer.noisy = False


class HeadSpec:
    """What the switches ask of a network. One atom is a plain value; more are the logits of a distribution."""

    def __init__(
        self,
        dueling: bool = False,
        noisy: bool = False,
        noisy_sigma: float = 0.5,
        atoms: int = 1,
        layer_norm: bool = False,
        covers_extractor: bool = True,
    ) -> None:
        self.dueling, self.noisy, self.noisy_sigma, self.atoms = dueling, noisy, noisy_sigma, atoms
        self.layer_norm, self.covers_extractor = layer_norm, covers_extractor
        self.support = Support(atoms)

    def to_kwargs(self) -> dict[str, Any]:
        """For a saved policy. A plain one has none, so that SB3's own class can load it."""
        return {"head": self} if self.dueling or self.noisy or self.layer_norm or self.atoms > 1 else {}

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        return NoisyLinear(inputs, outputs, self.noisy_sigma) if self.noisy else nn.Linear(inputs, outputs)

    def stack(self, inputs: int, widths: list[int], activation: type[nn.Module], outputs: int = 0) -> nn.Sequential:
        """Hidden layers of these ``widths``, then a last one if there are ``outputs``."""
        pairs = zip([inputs, *widths], widths, strict=False)
        stack = nn.Sequential(*(module for sizes in pairs for module in (self.linear(*sizes), activation())))
        if outputs:
            stack.append(self.linear([inputs, *widths][-1], outputs))
        if self.layer_norm:
            add_layer_norms(stack, has_output=bool(outputs))
        return stack

    def values(self, outputs: Tensor) -> Tensor:
        """Expected values ``[...]`` of outputs ``[..., atoms]``."""
        return outputs.squeeze(-1) if self.atoms == 1 else self.support.mean(outputs)
