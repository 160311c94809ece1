"""What the switch ``layer_norm`` does to a stack of dense layers."""

import torch
from torch import nn

_SMALL_START = 0.1


def add_layer_norms(stack: nn.Sequential, has_output: bool = True) -> None:
    """Put a LayerNorm after each hidden linear layer, in place. It keeps values bounded (Ball et al. 2023)."""
    places = [place for place, layer in enumerate(stack) if isinstance(layer, nn.Linear)]
    if has_output:
        shrink_initial_weights(stack[places.pop()])
    for place in reversed(places):
        weight = stack[place].get_parameter("weight")
        stack.insert(place + 1, nn.LayerNorm(len(weight), device=weight.device))


def shrink_initial_weights(layer: nn.Module) -> None:
    """Normalised inputs would otherwise give first values and actions that are large and arbitrary."""
    with torch.no_grad():
        layer.get_parameter("weight").mul_(_SMALL_START)
        layer.get_parameter("bias").zero_()
