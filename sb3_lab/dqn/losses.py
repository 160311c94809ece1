"""Q-learning's update rules, as pure functions of a batch of ``n``."""

import torch
from torch import Tensor
from torch.nn import functional


def project(atoms: Tensor, probabilities: Tensor, v_min: float | Tensor, v_max: float | Tensor) -> Tensor:
    """Share each probability between the two support points around its atom (Bellemare et al. 2017).

    Both are ``[n, n_atoms]``, and the support is that many evenly spaced points from ``v_min`` to ``v_max``.
    """
    last = probabilities.shape[1] - 1
    position = ((atoms - v_min) * (last / (v_max - v_min))).clamp(0, last)
    below = position.floor().clamp(max=last - 1)
    upper_share = (position - below).clamp(max=1.0) * probabilities
    index = below.nan_to_num().long()  # a diverged network must give a NaN loss, not a wild index
    projected = torch.zeros_like(probabilities).scatter_add(1, index, probabilities - upper_share)
    return projected.scatter_add(1, index + 1, upper_share)


def kl_divergence(target: Tensor, logits: Tensor) -> Tensor:
    """From the predicted distribution to ``target``, ``[n, 1]``: Rainbow's loss and priority (Hessel et al. 2018)."""
    return (torch.xlogy(target, target) - target * functional.log_softmax(logits, dim=1)).sum(dim=1, keepdim=True)


def huber(values: Tensor, targets: Tensor) -> Tensor:
    return functional.smooth_l1_loss(values, targets, reduction="none")


def squared(values: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(values, targets, reduction="none")


REGRESSION_LOSSES = {"huber": huber, "mse": squared}
