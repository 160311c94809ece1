"""``LabyrinthRawPolicy``: a value for each shift and cell from the observation alone, in plain torch.

It moves no tile and follows no corridor. It assumes only that a pattern means the same wherever it lies and however
it is turned, so one set of weights reads the board from the side of every insertion.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_lab.dqn.networks import QNetwork
from sb3_lab.dqn.policies import DQNPolicy
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.policy import require_unphased_actions
from sb3_lab.games.labyrinth.views import SIDES, Views

RADIUS = 2  # of a view; 3 learned no faster, and took half as long again
ROTATIONS = 4


def _get_rows(table: Tensor, indices: Tensor) -> Tensor:
    return functional.embedding(indices, table)


def _gather_last(values: Tensor, indices: Tensor) -> Tensor:
    """Gather along the last axis, broadcasting the others."""
    shape = (*torch.broadcast_shapes(values.shape[:-1], indices.shape[:-1]), -1)
    return values.expand(shape).gather(-1, indices.expand(shape))


def _apply_flat(layers: nn.Module, inputs: Tensor) -> Tensor:
    """Apply ``layers`` to ``inputs`` flattened to 2-D, the form that the compiler supports."""
    return layers(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


class WindowReader(nn.Module):
    """The first layer over a view: its tiles, those of the pushed line again, where it lies, and a player's cards."""

    def __init__(self, views: Views, max_cards: int, width: int) -> None:
        super().__init__()
        self.tiles = nn.Linear(2 * SIDES * views.window, width)
        self.kind, self.cards = nn.Embedding(views.kinds, width), nn.Embedding(max_cards + 1, width)
        for embedding in (self.kind, self.cards):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, views: Views, view: Tensor, openings: Tensor, cards: Tensor) -> Tensor:
        window = _gather_last(openings[:, None], _get_rows(views.openings, view))
        tiles = functional.linear(window, self.tiles.weight.index_select(1, views.inputs), self.tiles.bias)
        return tiles + self.kind(views.kind[view]) + self.cards(cards)


class RawNetwork(QNetwork):
    """A move's value is the sum of three parts. ``net_arch`` sizes the two networks.

    - A network on the view round the target, with the shift's part of the mask, values the shift and each cell.
    - A network on the view round the next player's pawn values the insertion.
    - A table has an entry for each target, insertion and cell, up to symmetry.
    """

    def _build_layers(self) -> None:
        parts: Any = self.observation_space
        size, max_cards, (width, *widths) = parts["tiles"].shape[0], int(parts["cards_left"].high[0]), self.net_arch
        self.views, self.cells, self.rival = Views(size, RADIUS), size * size, 1 % parts["pawns"].shape[0]
        self.round_target, self.round_rival = (WindowReader(self.views, max_cards, width) for _ in range(2))
        self.shift = nn.Linear(self.views.window + SIDES + 1, width, bias=False)
        self.activation = self.activation_fn()
        self.q_net = self.head.stack(width, widths, self.activation_fn, self.views.window + 1)
        self.rival_score = self.head.stack(width, widths, self.activation_fn, 1)
        self.table = nn.Parameter(torch.zeros(self.views.kinds * self.cells))

    def outputs(self, obs: Any) -> Tensor:
        masks = obs["action_mask"].reshape(-1, ROTATIONS, self.views.insertions, self.cells)
        rotations, insertions = (torch.arange(count, device=masks.device)[None] for count in masks.shape[1:3])
        return self._compute_values(obs, masks, rotations, insertions).reshape(-1, self.actions.size, 1)

    def chosen(self, obs: Any, actions: Tensor) -> Tensor:
        shifts, cells = actions.view(-1, 1) // self.cells, actions.view(-1, 1) % self.cells
        masks = obs["action_mask"].flatten(1).gather(1, shifts * self.cells + torch.arange(self.cells).to(shifts))
        rotations, insertions = shifts // self.views.insertions, shifts % self.views.insertions
        return self._compute_values(obs, masks[:, None, None], rotations, insertions).flatten(1).gather(1, cells)

    def _compute_values(self, obs: Any, masks: Tensor, rotations: Tensor, insertions: Tensor) -> Tensor:
        """``[n, rotations, insertions, cells]``, like ``masks``. The other two number its axes, ``[n or 1, count]``."""
        views, cards = self.views, obs["cards_left"].long()
        openings = functional.pad(obs["tiles"].float().flatten(1), (0, SIDES))
        rival = views.around(obs["pawns"][:, self.rival, None], insertions)
        of_rival = self.activation(self.round_rival(views, rival, openings, cards[:, self.rival, None]))

        view = views.around(obs["target"].view(-1, 1), insertions)
        walks = _gather_last(functional.pad(masks, (0, 1)).float(), _get_rows(views.cells, view)[:, None])
        sides = _get_rows(views.spare.view(-1, SIDES), view[:, None] * ROTATIONS + rotations[..., None])
        spare = _gather_last(obs["spare"].float()[:, None, None], sides)
        hidden = _apply_flat(self.shift, torch.cat([walks, spare, 4 * masks.float().mean(dim=3, keepdim=True)], dim=3))
        hidden = hidden + self.round_target(views, view, openings, cards[:, :1])[:, None]
        scores = _apply_flat(self.q_net, self.activation(hidden))

        # The last score is the whole shift's, and all that a cell outside the window gets.
        of_points = functional.pad(scores[..., :-1], (0, 1)) + scores[..., -1:]
        of_cells = _gather_last(of_points, _get_rows(views.points, view)[:, None])
        table = self.table.index_select(0, views.cell_kinds.flatten()).view(-1, self.cells)
        return of_cells + (_get_rows(table, view) + _apply_flat(self.rival_score, of_rival))[:, None]


class LabyrinthRawPolicy(DQNPolicy):
    """For flat or factored actions. Its weights fit one board size and number of players."""

    reads_raw_observations = True

    def make_q_net(self) -> RawNetwork:
        require_unphased_actions(self, "LabyrinthRawPolicy")
        if self.head.dueling or self.head.atoms > 1:
            raise UserError(
                f"LabyrinthRawPolicy has a scalar head, got dueling={self.head.dueling}, atoms={self.head.atoms}."
                " Turn dueling and distributional off."
            )
        if not self.net_arch:
            raise UserError(f"LabyrinthRawPolicy needs a hidden layer, such as [64], got net_arch={self.net_arch}.")
        return RawNetwork(**self._update_features_extractor(self.net_args), head=self.head).to(self.device)
