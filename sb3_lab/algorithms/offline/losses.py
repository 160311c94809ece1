"""Terms that keep a policy near a batch's actions. ``conservatism`` weights them: 0 is none, and 1 is cloning."""

import torch
from torch import Tensor

TEMPERATURE = 0.05  # of the softmax over Q-values, in standard deviations of the return
CLONING_SCALE = 0.003  # of the cross-entropy against the TD loss. At 0.03 a policy barely improves on poor logs
_EPSILON = 1e-12


def constrain_actor_loss(
    loss: Tensor, actions: Tensor, q_values: Tensor, logged_actions: Tensor, conservatism: float
) -> Tensor:
    """TD3+BC's objective (Fujimoto and Gu 2021), with both terms scaled to a gradient of unit size.

    With ``k = (1 - conservatism) / conservatism`` below 1, the optimum lies ``k / sqrt(1 - k**2)`` standard deviations
    of the logged actions from their mean, whatever the scale of the rewards or of the actions' noise.
    """
    (gradients,) = torch.autograd.grad(q_values.sum(), actions, retain_graph=True)
    distance = _compute_rms_norm(actions - logged_actions)
    return (1 - conservatism) * loss / _compute_rms_norm(gradients) + conservatism * distance


def constrain_q_loss(loss: Tensor, q_values: Tensor, logged_actions: Tensor, conservatism: float) -> Tensor:
    """CQL's objective (Kumar et al. 2020), for ``q_values`` ``[n, actions]`` in standard deviations of the return."""
    cross_entropy = -(q_values / TEMPERATURE).log_softmax(dim=1).gather(1, logged_actions).mean()
    return (1 - conservatism) * loss + conservatism * CLONING_SCALE * cross_entropy


def _compute_rms_norm(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(dim=1).mean() + _EPSILON).sqrt()
