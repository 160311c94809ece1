"""The returns over which a network gives a distribution."""

import math

import numpy as np
import torch
from torch import Tensor

# In spacings. Narrower targets lose their mean between two atoms, and wider ones blur (Farebrother et al. 2024).
_TARGET_WIDTH = 0.8


class Support:
    """``atoms`` is overwritten in place, so a compiled update follows it. No greedy action depends on its ends."""

    def __init__(self, count: int) -> None:
        self._ends: tuple[float, float] | None = 0.0, 1.0  # None while the atoms are unevenly spaced
        self.atoms = torch.linspace(*self._ends, count)
        self._indices = torch.arange(float(count))
        self._transform = torch.zeros(4)  # the centre, width, lowest coordinate and spacing of `concentrate`

    def span(self, lowest: float, highest: float) -> None:
        """Space the atoms evenly."""
        if (lowest, highest) != self._ends:
            self._ends = lowest, highest
            torch.linspace(lowest, highest, len(self.atoms), out=self.atoms)

    def concentrate(self, lowest: float, highest: float, center: float, width: float) -> None:
        """Space the atoms evenly in ``asinh((atom - center) / width)``, so that they are densest at ``center``."""
        first, last = (math.asinh((end - center) / width) for end in (lowest, highest))
        atoms = self.atoms.numpy()
        self._ends, spacing = None, (last - first) / (len(atoms) - 1)
        atoms[:] = center + width * np.sinh(first + spacing * np.arange(len(atoms)))
        # For Gaussian noise, E[sinh(u + noise)] = sinh(u) * exp(variance / 2). Uncorrected, it would inflate targets.
        corrected_width = width * math.exp((_TARGET_WIDTH * spacing) ** 2 / 2)
        self._transform.numpy()[:] = center, corrected_width, first, spacing

    def mean(self, logits: Tensor) -> Tensor:
        """The expected returns ``[...]`` of ``[..., atoms]``."""
        return (logits.softmax(dim=-1) * self.atoms.to(logits.device)).sum(dim=-1)

    def around(self, returns: Tensor) -> Tensor:
        """For each of ``returns``, ``[n, 1]``, a narrow Gaussian over the atoms, ``[n, atoms]``."""
        atoms = self.atoms.to(returns.device)
        distances = (atoms - returns.clamp(atoms[0], atoms[-1])) / (_TARGET_WIDTH * (atoms[1] - atoms[0]))
        return (-0.5 * distances.square()).softmax(dim=1)

    def around_concentrated(self, returns: Tensor) -> Tensor:
        """As `around`, after `concentrate`: the Gaussian is over the atoms' indices."""
        atoms, transform = self.atoms.to(returns.device), self._transform.to(returns.device)
        offsets = (returns.clamp(atoms[0], atoms[-1]) - transform[0]) / transform[1]
        magnitudes = (offsets.abs() + (offsets.square() + 1).sqrt()).log()  # the compiler has no asinh
        indices = (torch.where(offsets < 0, -magnitudes, magnitudes) - transform[2]) / transform[3]
        return (-0.5 * ((self._indices.to(returns.device) - indices) / _TARGET_WIDTH).square()).softmax(dim=1)
