"""Fitted Q evaluation (Le et al. 2019): a policy's return, estimated from another's transitions."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from sb3_lab.common.datasets.dataset import Dataset, get_arrays
from sb3_lab.common.spaces.structure import get_finite_factors
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.engine.batch import Batch
from sb3_lab.engine.engine import Engine
from sb3_lab.engine.updater import Updater, UpdateStep

CRITIC_COUNT, WIDTH, LEARNING_RATE, TAU, PREDICT_ROWS = 3, 64, 3e-3, 0.1, 4096
HORIZON_COUNT = 8  # outputs of a critic, for evenly spaced numbers of remaining steps


class ReturnEstimate(NamedTuple):
    """``low`` and ``high`` are the extremes of independent critics. They do not bound an error that all share."""

    mean: float
    low: float
    high: float
    logged_mean: float


class _Rows(NamedTuple):
    inputs: Any
    next_inputs: Any
    rewards: Any
    continues: Any


def estimate_return(
    agent: Any, dataset: Dataset, updates: int = 10_000, seed: int = 0, max_episode_steps: int | None = None
) -> ReturnEstimate:
    """Estimate the mean undiscounted episode return of ``agent``'s deterministic policy.

    By the performance difference lemma, it is the logged return minus the sum of the logged actions' advantages. An
    error in the level of the Q-values cancels in that sum. The Q-values are undiscounted and depend on the number of
    remaining steps, since a discount would understate what an early termination loses.

    :param max_episode_steps: The task's time limit. By default, the length of the longest logged episode.
    """
    dataset = dataset.conform(*agent.env_spaces)
    inputs, actions = _encode_states(agent, dataset.observations)
    next_inputs, _ = _encode_states(agent, dataset.next_observations)
    center, scale = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
    # The logged action enters as its offset from the policy's, so that small differences have inputs of unit size.
    offsets = _encode_actions(dataset.actions, agent.env_spaces[1]) - actions
    offsets /= np.sqrt(np.square(offsets).mean(axis=0)) + 1e-12
    logged, own, successors = (
        np.hstack([((states - center) / scale).clip(-10, 10), action_offsets], dtype=np.float32)
        for states, action_offsets in ((inputs, offsets), (inputs, 0 * offsets), (next_inputs, 0 * offsets))
    )
    lengths = dataset.episode_lengths
    limit = max(max_episode_steps or 0, lengths.max())
    horizons = np.linspace(0, limit, min(HORIZON_COUNT, limit) + 1)
    continues, mean_reward = ~dataset.terminated[:, None], dataset.rewards.mean()
    # The Q-values are relative to receiving the mean reward at each remaining step, which a termination forfeits.
    rewards = dataset.rewards[:, None] - mean_reward * np.where(continues, 1, horizons[1:])
    unit = np.sqrt(np.square(rewards).mean() * lengths.mean()) or 1.0
    rows = _Rows(logged, successors, (rewards / unit).astype(np.float32), continues.astype(np.float32))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        critics = _FittedQ(rows, _interpolate(horizons[1:] - 1, horizons)).fit(updates, np.random.default_rng(seed))
    weights = _interpolate(limit - np.arange(len(dataset)) + np.repeat(dataset.episode_starts, lengths), horizons)
    chunks = [*zip(*(torch.as_tensor(array).split(PREDICT_ROWS) for array in (own, logged, weights)), strict=True)]
    gains = [
        sum(((critic(first) - critic(second)) * weight).sum().item() for first, second, weight in chunks)
        for critic in critics.requires_grad_(False)
    ]
    logged_mean = float(dataset.episode_returns.mean())
    returns = logged_mean + unit * np.asarray(gains) / len(dataset.episode_starts)
    return ReturnEstimate(float(returns.mean()), float(returns.min()), float(returns.max()), logged_mean)


def _encode_states(agent: Any, observations: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flat observations with the policy's actions, and those actions alone."""
    row_count = len(get_arrays(observations)[0])
    actions = [
        agent.predict(tree_map(lambda rows, at=start: rows[at : at + PREDICT_ROWS], observations), deterministic=True)[
            0
        ]
        for start in range(0, row_count, PREDICT_ROWS)
    ]
    encoded = _encode_actions(np.concatenate(actions).reshape(row_count, -1), agent.env_spaces[1])
    parts = get_arrays(preprocess_obs(tree_map(torch.as_tensor, observations), agent.observation_space))
    return np.hstack([*(np.reshape(np.asarray(part), (row_count, -1)) for part in parts), encoded]), encoded


def _encode_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    if (finite := get_finite_factors(space)) is None:
        return actions.astype(np.float64)
    indices = (actions - finite.starts).astype(np.int64).T
    return np.hstack([np.eye(count)[column] for count, column in zip(finite.counts, indices, strict=True)])


def _interpolate(step_counts: np.ndarray, horizons: np.ndarray) -> Tensor:
    """The weights ``[n, outputs]`` of a critic's outputs in the Q-value for each of ``step_counts`` remaining steps."""
    return torch.from_numpy(1 - np.abs(step_counts[:, None] - horizons[1:]) / horizons[1]).clamp(min=0).float()


class _Critics(nn.ModuleList):
    set_training_mode = nn.Module.train


class _FittedQ:
    """An `Algorithm` for the engine."""

    traced_methods = inference_methods = structural_attributes = ()
    device, compile, bfloat16, batch_size, n_envs, use_sde, _n_updates = (
        torch.device("cpu"),
        True,
        False,
        128,
        1,
        False,
        0,
    )
    get_batch_traits, get_inference_specs, apply_settings = list, dict, tuple

    def __init__(self, rows: _Rows, next_weights: Tensor) -> None:
        self._rows, self._next_weights = rows, next_weights.T.contiguous()
        sizes = rows.inputs.shape[1], len(next_weights), [WIDTH, WIDTH]
        self.policy = _Critics(
            nn.Sequential(*create_mlp(*sizes, post_linear_modules=[nn.LayerNorm])) for _ in range(CRITIC_COUNT)
        )
        self._target = copy.deepcopy(self.policy)
        self._optimizer = torch.optim.AdamW(self.policy.parameters(), LEARNING_RATE, weight_decay=0.1)

    def fit(self, update_count: int, rng: np.random.Generator) -> _Critics:
        updater = Engine().get_updater(self, self.batch_size)  # type: ignore[arg-type]
        for index in range(update_count):
            self._optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / update_count)
            updater.batch.gather(self._rows, rng.integers(len(self._rows.inputs), size=self.batch_size))
            updater.run()
        return self.policy

    def _update(self, batch: _Rows, updater: Updater) -> list[Tensor]:
        loss: Any = 0.0
        for critic, target in zip(self.policy, self._target, strict=True):
            with torch.no_grad():
                targets = batch.rewards + batch.continues * (target(batch.next_inputs) @ self._next_weights)
            loss += (critic(batch.inputs) - targets).square().mean()
        updater.minimize(self._optimizer, loss)
        updater.update_target(self._target, TAU)
        return []

    def make_batch(self, batch_size: int) -> Batch:
        return Batch(_Rows(*(np.zeros((batch_size, rows.shape[1]), np.float32) for rows in self._rows)))

    def get_update_steps(self) -> list[UpdateStep]:
        return [UpdateStep(self._update, [self._optimizer])]

    def get_target_networks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.policy, self._target)]

    def estimate_update_count(self, total_timesteps: float) -> float:
        return total_timesteps
