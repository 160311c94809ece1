"""``LabyrinthPolicy``: one small network, shared by all moves, scores the board as each legal move leaves it.

Every sample therefore trains every action, and the weights fit any board size and any number of players.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from sb3_lab.common.utils.torch_private import call_without_overhead, get_device, get_submodules
from sb3_lab.dqn.networks import QNetwork
from sb3_lab.dqn.policies import DQNPolicy
from sb3_lab.engine.compiler.tracing import untraced
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.features.best_move import pick_best, spread_over_rotations
from sb3_lab.games.labyrinth.features.moves import (
    Moves,
    ObservationBatch,
    describe_actions,
    describe_legal_moves,
    get_feature_counts,
    parse_observations,
)
from sb3_lab_envs.labyrinth.observations import action_space

DESTINATION_WIDTH = 16
THREAT_PER_CARD, THREAT_PER_SEAT = 0.5, 0.7
CHUNK_SIZE = 32  # so that the activations stay in the processor's cache


class MoveNetwork(QNetwork):
    """``net_arch`` sizes the trunk, which reads a shift's outcome; a thin branch then places the pawn.

    Dueling adds a state value, read from the trunk's mean output, to the moves' scores less their mean.
    """

    works_outside_torch = True

    def __init__(self, *args: Any, passages: bool = False, **kwargs: Any) -> None:
        self.passages = passages
        super().__init__(*args, **kwargs)

    def _build_layers(self) -> None:
        of_outcome, of_destination = get_feature_counts(self.passages)
        width, linear, atoms = [of_outcome, *self.net_arch][-1], self.head.linear, self.head.atoms
        self.q_net = self.head.stack(of_outcome, self.net_arch, self.activation_fn)
        self.outcome_score, self.context = linear(width, atoms), linear(width, DESTINATION_WIDTH)
        self.destination = linear(of_destination, DESTINATION_WIDTH)
        self.destination_score = linear(DESTINATION_WIDTH, atoms)
        if self.head.dueling:
            self.state_value = linear(width, atoms)

    @property
    def tracing_obstacle(self) -> str | None:
        if self.head.dueling or self.head.noisy:
            return "has dueling=True or noisy=True"  # gradients for a varying number of moves, or noise in `untraced`
        has_floats = any(self.observation_space[key].dtype.kind == "f" for key in ObservationBatch._fields)  # type: ignore[index]
        return "has float observations" if has_floats else None  # verification would fill them with fractions

    def chosen(self, obs: Any, actions: Tensor) -> Tensor:
        with torch.no_grad():
            inputs = self._describe_actions(obs, actions)
        _, scores = self._compute_scores(*inputs)
        if not self.head.dueling:
            return scores
        moves = describe_legal_moves(batch := _to_observation_batch(obs), self.passages)
        return scores + self._compute_baselines(moves, *self._compute_scores(*self._make_inputs(batch, moves)))

    @untraced
    def _describe_actions(self, obs: Any, actions: Tensor) -> list[Tensor]:
        batch = _to_observation_batch(obs)
        return self._make_inputs(batch, describe_actions(batch, actions.cpu().numpy().ravel(), self.passages))

    @untraced
    def greedy(self, obs: Any, masks: Tensor | None) -> Tensor:
        return self._to_tensor(np.concatenate([actions for actions, _, _ in self._iter_best(obs, masks)]))

    @untraced
    def best(self, obs: Any, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        parts = [(actions, outputs[self._to_tensor(rows)]) for actions, outputs, rows in self._iter_best(obs, masks)]
        actions, outputs = zip(*parts, strict=True)
        return self._to_tensor(np.concatenate(actions)), torch.cat(outputs)

    @untraced
    def outputs(self, obs: Any) -> Tensor:
        """Illegal moves are never scored: they get minus infinity, or all their mass on the lowest atom."""
        batch = _to_observation_batch(obs)
        moves, outputs = self.score_moves(batch)
        illegal = torch.full((1, self.head.atoms), -torch.inf, device=outputs.device)
        if self.head.atoms > 1:
            illegal[0, 0] = 0.0
        return torch.cat([outputs, illegal])[self._to_tensor(spread_over_rotations(batch, moves))]

    def score_moves(self, batch: ObservationBatch) -> tuple[Moves, Tensor]:
        """The distinct legal moves, and their outputs ``[moves, atoms]``."""
        moves = describe_legal_moves(batch, self.passages)
        hidden, scores = self._compute_scores(*self._make_inputs(batch, moves))
        if self.head.dueling:
            scores = scores + self._compute_baselines(moves, hidden, scores)[self._to_tensor(_get_batch_rows(moves))]
        return moves, scores

    def _iter_best(self, obs: Any, masks: Tensor | None) -> Iterator[tuple[np.ndarray, Tensor, np.ndarray]]:
        """Yield for each chunk the best actions, the outputs of all moves, and the row indices of the best."""
        allowed = None if masks is None else masks.cpu().numpy()
        for part, batch in _iter_chunks(_to_observation_batch(obs)):
            moves, outputs = self.score_moves(batch)
            values = self.head.values(outputs).float().numpy(force=True)
            rows, actions = pick_best(batch, moves, values, None if allowed is None else allowed[part])
            yield actions, outputs, rows

    def _make_inputs(self, batch: ObservationBatch, moves: Moves) -> list[Tensor]:
        weights = np.ones(moves.outcomes.shape[:2], np.float32)
        if len(weights) > 1:
            weights[:, moves.outcome_of] = _compute_rival_weights(batch)[_get_batch_rows(moves)].T
        return [*map(self._to_tensor, (moves.outcomes, weights, moves.destinations, moves.outcome_of))]

    def _compute_scores(
        self, outcomes: Tensor, weights: Tensor, destinations: Tensor, outcome_of: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The trunk's output for each outcome, and each move's score."""
        layers = get_submodules(self)
        hidden = call_without_overhead(layers["q_net"], outcomes.flatten(0, 1))
        if len(weights) > 1:  # averaged over rivals, as the reward averages two-player rewards
            hidden = (hidden.view(*weights.shape, -1) * weights[..., None]).sum(dim=0)
        placed = call_without_overhead(layers["destination"], destinations)
        placed = placed.add_(call_without_overhead(layers["context"], hidden).index_select(0, outcome_of)).relu_()
        scores = call_without_overhead(layers["destination_score"], placed)
        return hidden, scores + call_without_overhead(layers["outcome_score"], hidden).index_select(0, outcome_of)

    def _compute_baselines(self, moves: Moves, hidden: Tensor, scores: Tensor) -> Tensor:
        """What dueling adds to the scores of each observation, ``[n, atoms]``."""
        move_baselines = self.state_value(hidden).index_select(0, self._to_tensor(moves.outcome_of)) - scores
        sums = move_baselines.new_zeros(len(moves.starts) - 1, self.head.atoms)
        sums = sums.index_add(0, self._to_tensor(_get_batch_rows(moves)), move_baselines)
        return sums / self._to_tensor(np.diff(moves.starts))[:, None]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(get_device(get_submodules(self)["destination"]))


def _to_observation_batch(obs: dict[str, Tensor | np.ndarray]) -> ObservationBatch:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise UserError("LabyrinthPolicy computes its features outside torch, so a trace of it would play one move.")
    return parse_observations({key: torch.as_tensor(obs[key]).cpu().numpy() for key in ObservationBatch._fields})


def _iter_chunks(batch: ObservationBatch) -> Iterator[tuple[slice, ObservationBatch]]:
    for start in range(0, len(batch.tiles), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        yield rows, batch if len(batch.tiles) <= CHUNK_SIZE else ObservationBatch(*(part[rows] for part in batch))


def _get_batch_rows(moves: Moves) -> np.ndarray:
    """The observation that each move belongs to."""
    return np.repeat(np.arange(len(moves.starts) - 1), np.diff(moves.starts))


def _compute_rival_weights(batch: ObservationBatch) -> np.ndarray:
    """Return weights ``[n, rivals]`` that sum to 1, higher for rivals with fewer cards and an earlier turn."""
    cards = batch.cards_left[:, 1:]
    threats = THREAT_PER_CARD**cards * THREAT_PER_SEAT ** np.arange(cards.shape[1])
    return threats / threats.sum(axis=1, keepdims=True)


def require_labyrinth(space: spaces.Space, policy: str) -> None:
    if not (isinstance(space, spaces.Dict) and set(ObservationBatch._fields) <= set(space.spaces)):
        raise UserError(
            f"{policy} needs the observations of Labyrinth-v0. For other tasks use MlpPolicy or MultiInputPolicy."
        )


def require_unphased_actions(policy: BasePolicy, name: str) -> None:
    require_labyrinth(policy.observation_space, name)
    if "phase" in policy.observation_space.spaces:  # type: ignore[attr-defined]
        raise UserError(f"{name} scores whole moves, got action_mode='phased'. Use 'flat', or LabyrinthCnnPolicy.")
    if policy.features_extractor_class is not FlattenExtractor:
        raise UserError(f"{name} takes no features_extractor_class, got {policy.features_extractor_class.__name__}.")


class LabyrinthPolicy(DQNPolicy):
    """For flat or factored actions. It previews its own shift and nothing further."""

    q_net: MoveNetwork
    reads_raw_observations = True
    passages = False

    def make_q_net(self) -> MoveNetwork:
        require_unphased_actions(self, type(self).__name__)
        arguments = self._update_features_extractor(self.net_args)
        return MoveNetwork(**arguments, head=self.head, passages=self.passages).to(self.device)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """Takes any board and any number of players, not only those that it trained with."""
        if not (isinstance(observation, dict) and observation.keys() >= set(ObservationBatch._fields)):
            raise UserError(f"LabyrinthPolicy needs the observation keys {', '.join(ObservationBatch._fields)}.")
        batched = np.ndim(observation["tiles"]) == 4
        arrays = {key: np.array(part) if batched else np.array(part)[None] for key, part in observation.items()}
        return obs_as_tensor(arrays, get_device(self.q_net.destination)), batched

    def action_space_for(self, observations: Any) -> spaces.Space:
        mode = "factored" if isinstance(self.action_space, spaces.MultiDiscrete) else "flat"
        return action_space(observations["tiles"].shape[1], mode)


class LabyrinthPassagePolicy(LabyrinthPolicy):
    """Adds features for the cells reachable after a line shifts by one. It is stronger, and slightly slower."""

    passages = True
