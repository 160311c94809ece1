"""One action distribution for every action space: categorical factors, then a diagonal Gaussian.

It keeps no state between calls, so it can be traced. It samples from torch's stream as SB3's distributions do.
"""

import itertools
import math
from typing import Any, NamedTuple, Self

import torch
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions
from torch import Tensor, nn

from sb3_lab.common.spaces.structure import HybridBox

_MASKED_LOGIT = -1e8  # as in sb3-contrib
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class ActionLayout(NamedTuple):
    """The option count of each discrete factor, and the number of continuous values after them."""

    nvec: tuple[int, ...] = ()
    continuous_size: int = 0
    has_binary_logits: bool = False  # one logit a factor, not two


class ActionDistribution:
    """``outputs`` is the action layer's, and ``masks`` is bool ``[n, sum(nvec)]``. Actions are ``[n, columns]``.

    With both kinds of action, ``outputs`` has the logits and then a mean for each option: the continuous values depend
    on the options that were chosen, as a throttle does on the gear.
    """

    def __init__(self, layout: ActionLayout, outputs: Tensor, log_std: Any, masks: Tensor | None) -> None:
        self._layout, self._log_std, option_count = layout, log_std, sum(layout.nvec)
        self.outputs = outputs
        if layout.has_binary_logits:
            outputs = torch.stack([torch.zeros_like(outputs), outputs], dim=2).flatten(1)
        logits, self._means = outputs, outputs
        if layout.nvec and layout.continuous_size:
            logits, self._means = outputs.split([option_count, option_count * layout.continuous_size], dim=1)
        if masks is not None:
            logits = torch.where(masks, logits, _MASKED_LOGIT)
        # Consecutive factors of one size share their operations, as `[n, factors, options]`.
        shapes = [(len(list(run)), size) for size, run in itertools.groupby(layout.nvec)]
        parts = logits.split([count * size for count, size in shapes], dim=1) if len(shapes) > 1 else [logits]
        self._groups = [part.unflatten(1, shape).log_softmax(2) for part, shape in zip(parts, shapes, strict=False)]

    def sample(self) -> Tensor:
        return self._add_continuous([self._sample_options(group) for group in self._groups], is_random=True)

    def mode(self) -> Tensor:
        actions = self._add_continuous([group.argmax(2) for group in self._groups], is_random=False)
        return actions.float() if self._layout.has_binary_logits else actions

    def log_prob(self, actions: Tensor) -> Tensor:
        *options, values = actions.split([*(group.shape[1] for group in self._groups), self._layout.continuous_size], 1)
        is_chosen = self._encode_options(options)
        terms = [torch.where(mask, group, 0).sum((1, 2)) for mask, group in zip(is_chosen, self._groups, strict=True)]
        if self._layout.continuous_size:
            deviations = (values - self._select_means(is_chosen)) * (-self._log_std).exp()
            terms.append((-0.5 * deviations.square() - self._log_std - _HALF_LOG_2PI).sum(1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(group.exp() * group).sum((1, 2)) for group in self._groups]
        if self._layout.continuous_size:
            terms.append((self._log_std + (0.5 + _HALF_LOG_2PI)).sum().expand(len(self._means)))
        return sum(terms[1:], terms[0])

    def _sample_options(self, group: Tensor) -> Tensor:
        if self._layout.has_binary_logits:
            return torch.bernoulli(group[:, :, 1].exp())
        row_count, factor_count, option_count = group.shape
        noise = group.new_empty(factor_count, row_count, option_count).exponential_()  # in SB3's order
        return (group - noise.transpose(0, 1).clamp(min=1e-30).log()).argmax(2)  # the Gumbel-max trick

    def _encode_options(self, options: list[Tensor]) -> list[Tensor]:
        return [
            indices.unsqueeze(2) == torch.arange(group.shape[2], dtype=indices.dtype, device=indices.device)
            for indices, group in zip(options, self._groups, strict=True)
        ]

    def _select_means(self, is_chosen: list[Tensor]) -> Tensor:
        if not is_chosen:
            return self._means
        mask = torch.cat([part.flatten(1) for part in is_chosen], dim=1).unsqueeze(2)
        means = self._means.unflatten(1, (-1, self._layout.continuous_size))
        return torch.where(mask, means, 0).sum(1) / len(self._layout.nvec)

    def _add_continuous(self, options: list[Tensor], is_random: bool) -> Tensor:
        if self._layout.continuous_size:
            means = self._select_means(self._encode_options(options))
            values = means + torch.randn_like(means) * self._log_std.exp() if is_random else means
            options = [*(indices.to(values.dtype) for indices in options), values]
        return options[0] if len(options) == 1 else torch.cat(options, dim=1)


class HybridDistribution(distributions.DiagGaussianDistribution):
    """`ActionDistribution` behind SB3's interface, for the policy's own methods."""

    distribution: Any

    def __init__(self, space: HybridBox) -> None:
        super().__init__(space.continuous_size)
        self.layout = ActionLayout(space.nvec, space.continuous_size)

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        layer = nn.Linear(latent_dim, sum(self.layout.nvec) * (1 + self.action_dim))
        return layer, nn.Parameter(torch.full((self.action_dim,), float(log_std_init)))

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        self.distribution = ActionDistribution(self.layout, mean_actions, log_std, None)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def sample(self) -> Tensor:
        return self.distribution.sample()

    def mode(self) -> Tensor:
        return self.distribution.mode()


def get_layout(distribution: Any) -> ActionLayout | None:
    """Return the layout that computes what a policy's ``action_dist`` does, or ``None`` for any other class."""
    match type(distribution):
        case distributions.DiagGaussianDistribution:
            return ActionLayout((), distribution.action_dim)
        case distributions.CategoricalDistribution | maskable.MaskableCategoricalDistribution:
            return ActionLayout((int(distribution.action_dim),))
        case distributions.BernoulliDistribution:
            return ActionLayout((2,) * distribution.action_dims, has_binary_logits=True)
        case (
            distributions.MultiCategoricalDistribution
            | maskable.MaskableMultiCategoricalDistribution
            | maskable.MaskableBernoulliDistribution
        ):
            return ActionLayout(tuple(map(int, distribution.action_dims)))
    return distribution.layout if type(distribution) is HybridDistribution else None
