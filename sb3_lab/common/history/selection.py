"""Testing on recorded transitions whether history predicts rewards and next observations better, and how much of it.

A small network predicts from the latest observation and action. Further networks then predict its residuals from past
steps. History also helps an imperfect predictor of a Markov task, but there it removes only part of a small error.
So an improvement on held-out episodes is scored as ``unexplained share of the variance * reduction ** 3``.
A last test, on the median error, finds disturbances and sensor noise, which that score misses.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MAX_WINDOW_LENGTH, MAX_WINDOW_INPUTS = 32, 512
MIN_TRANSITIONS = 400
# Fully observed tasks with contacts score up to 0.09.
_MIN_SCORE, _MIN_RECENT_SCORE = 0.1, 0.3
_MIN_VARIANCE_GAIN, _MIN_T_STATISTIC, _MIN_CORRELATION = 0.1, 3.0, 0.12
# In deviations of the target. History leaves fully observed tasks with over a third of a median error this large.
_MIN_MEDIAN_ERROR, _MAX_MEDIAN_RATIO, _DISTURBANCE_STEPS = 0.05, 0.3, 4
_MIN_NOISE_ERROR, _MAX_NOISE_CORRELATION, _MIN_NOISE_REDUCTION, _NOISE_STEPS = 0.25, 0.1, 0.05, 8
_AVERAGE_DECAY, _AVERAGE_LAGS = 0.9, range(1, 13)
_RECENT_LAGS, _MAX_LAG = (1, 2), 128
# Older observations predict exogenous inputs, such as a rolling mean, whose history no action needs.
_MAX_OBSERVATION_LAG = 16
_MIN_EPISODES, _BLOCK_SIZE, _TEST_PERIOD = 16, 25, 4
_BATCH_SIZE, _WIDTH, _CLIP = 256, 96, 5.0


class Trajectories(NamedTuple):
    """Encoded transitions, episode after episode. ``ages`` counts the earlier rows of each row's episode."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    ages: np.ndarray


class MemoryEstimate(NamedTuple):
    required_steps: int
    history_length: int
    description: str


def estimate_memory(data: Trajectories) -> MemoryEstimate:
    """The result depends on ``data`` alone, and no global generator advances."""
    if len(data.ages) < MIN_TRANSITIONS:
        return MemoryEstimate(0, 0, f"{len(data.ages)} warm-up transitions are too few to test whether history helps")
    limit = min(max(MAX_WINDOW_INPUTS // (data.observations.shape[1] + data.actions.shape[1]), 3), MAX_WINDOW_LENGTH)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        test = _PredictionTest(data)
        test.try_recent_steps()
        test.try_older_steps()
        test.try_episode_summary()
        if not test.steps:
            test.try_typical_errors(max_steps=limit - 1)
    if not test.steps:
        return MemoryEstimate(0, 0, "history does not predict rewards or next observations better")
    return MemoryEstimate(test.steps, min(test.steps + 1, limit), f"{test.steps} past steps reduce {test.finding}")


class _PredictionTest:
    """Holds the residuals of the best predictor so far, and the past ``steps`` that it was shown to need.

    The targets are each observation's change, and last the reward.
    """

    def __init__(self, data: Trajectories) -> None:
        self.steps, self.finding = 0, ""
        self._ages, self._observations = torch.from_numpy(data.ages), _standardize(data.observations)
        self._actions = _standardize(data.actions)
        self._changes = _standardize(data.next_observations - data.observations)
        self._current = torch.cat([self._observations, self._actions], 1)
        self._targets = torch.cat([self._changes, _standardize(data.rewards[:, None])], 1)
        self._episodes, self._blocks = (self._ages == 0).cumsum(0), torch.arange(len(data.ages)) // _BLOCK_SIZE
        is_held_out = (self._episodes if self._episodes[-1] >= _MIN_EPISODES else self._blocks) % _TEST_PERIOD == 0
        self._is_training, self._is_test = ~is_held_out, is_held_out
        self._residuals = self._targets - self._fit_network(self._current, self._targets, max_updates=600)

    def get_errors(self) -> Tensor:
        """The share of each target's variance that is unexplained on the held-out rows."""
        variances = self._targets[self._is_test].square().mean(0).clamp(min=0.5)
        return self._residuals[self._is_test].square().mean(0) / variances

    def try_recent_steps(self) -> None:
        """A small improvement is kept too, so that it is not credited to older steps."""
        self._try_inputs(self._get_steps(_RECENT_LAGS), slice(None), max(_RECENT_LAGS), self._blocks, _MIN_RECENT_SCORE)

    def try_older_steps(self) -> None:
        """For the observations and then the reward, add the step that correlates most with the training residuals."""
        for columns in (slice(-1), slice(-1, None)):
            while lag := self._propose_lag(columns):
                has_observations = columns.stop is None or lag <= _MAX_OBSERVATION_LAG
                inputs = self._get_steps(_RECENT_LAGS) + self._get_steps([lag], has_observations)
                if not self._try_inputs(inputs, columns, lag, self._blocks):
                    break

    def try_episode_summary(self) -> None:
        """For a cue at a varying lag: the episode's first observation, and the sum of those since."""
        if self._episodes[-1] < _MIN_EPISODES:  # the first observation would identify the episode
            return
        starts, sums = torch.arange(len(self._ages)) - self._ages, self._observations.double().cumsum(0)
        inputs = [self._observations[starts], _standardize((sums - sums[starts]).numpy())]
        losses = self._residuals[:, -1].square()
        if self._try_inputs(inputs, slice(-1, None), max(_RECENT_LAGS), self._episodes):
            gains_by_age = torch.bincount(self._ages, losses - self._residuals[:, -1].square()).clamp(min=0).cumsum(0)
            self.steps = max(self.steps, int((gains_by_age < 0.99 * gains_by_age[-1]).sum()))

    def try_typical_errors(self, max_steps: int) -> None:
        """Look for a hidden disturbance or sensor noise, with a loss that rare events do not dominate.

        History removes most of a disturbance's median error. It removes little of the error from sensor noise, but
        that error, unlike an imperfect predictor's, is not positively correlated from one step to the next.
        """
        fit_network = functools.partial(self._fit_network, loss=nn.SmoothL1Loss(beta=0.05))
        if (rows := self._is_test & (self._ages >= max(_RECENT_LAGS))).sum() < 2 * _BLOCK_SIZE:
            return
        residuals = self._changes - fit_network(self._current, self._changes, 500)
        if not len(indices := (residuals[rows].abs().median(0).values > _MIN_MEDIAN_ERROR).nonzero()[:, 0]):
            return
        before = residuals[:, indices]
        averages = torch.stack(
            [_AVERAGE_DECAY**lag * self._shift_rows(self._current, lag) for lag in _AVERAGE_LAGS]
        ).sum(0)
        inputs = [self._current, self._changes[:, indices] - before, *self._get_steps(_RECENT_LAGS)]
        after = before - fit_network(torch.cat([*inputs, (1 - _AVERAGE_DECAY) * averages], 1), before, 300)
        medians, new_medians = (part[rows].abs().median(0).values for part in (before, after))
        losses, new_losses = (part[rows].square().clamp(max=4) for part in (before, after))
        correlations = (before * self._shift_rows(before, 1)).sign()[rows].mean(0)
        has_noise = (medians > _MIN_NOISE_ERROR) & (correlations < _MAX_NOISE_CORRELATION)
        has_noise &= _compute_t_statistics(losses - new_losses, self._blocks[rows]) > _MIN_T_STATISTIC
        noise_reductions = torch.where(has_noise, 1 - new_losses.mean(0) / losses.mean(0), 0)
        for reductions, min_reduction, steps, statistic in (
            (noise_reductions, _MIN_NOISE_REDUCTION, _NOISE_STEPS, "squared"),
            (1 - new_medians / medians, 1 - _MAX_MEDIAN_RATIO, _DISTURBANCE_STEPS, "median"),
        ):
            reduction, best = reductions.max(0)
            if reduction > min_reduction:
                self.steps = min(steps, max_steps)
                self.finding = f"the {statistic} error in the change of observation {indices[best]} by {reduction:.0%}"
                return

    def _shift_rows(self, values: Tensor, lag: int) -> Tensor:
        return values.roll(lag, 0) * (self._ages >= lag)[:, None]

    def _get_steps(self, lags: Sequence[int], has_observations: bool = True) -> list[Tensor]:
        parts = [self._actions, *([self._observations, self._changes] * has_observations)]
        return [self._shift_rows(part, lag) for lag in lags for part in parts]

    def _get_unexplained_columns(self, columns: slice) -> Tensor:
        errors = self.get_errors()
        return torch.arange(len(errors))[columns][errors[columns] > _MIN_VARIANCE_GAIN]

    def _propose_lag(self, columns: slice) -> int | None:
        values = self._residuals[:, self._get_unexplained_columns(columns)] * self._is_training[:, None]
        if not values.numel():
            return None
        if is_reward := columns.stop is None:  # which may depend on a past cue times the action or the observation
            values = values * nn.functional.pad(self._current, (0, 1), value=1.0)
        values = nn.functional.normalize(values, dim=0).T / math.sqrt(len(values))
        correlations = {}
        for lag in range(max(self.steps, *_RECENT_LAGS) + 1, min(int(self._ages.max()), _MAX_LAG) + 1):
            past = self._shift_rows(self._current if is_reward or lag <= _MAX_OBSERVATION_LAG else self._actions, lag)
            if (correlation := float((values @ past).abs().max())) > _MIN_CORRELATION:
                correlations[lag] = correlation
        return max(correlations, key=correlations.__getitem__, default=None)

    def _try_inputs(
        self, inputs: list[Tensor], columns: slice, steps: int, groups: Tensor, min_score: float = _MIN_SCORE
    ) -> bool:
        """Predict the residuals of the targets ``columns`` from ``inputs``. Return whether that helps enough."""
        if not len(indices := self._get_unexplained_columns(columns)):
            return False
        errors, targets, before = self.get_errors()[indices], self._targets[:, indices], self._residuals[:, indices]
        after = before - self._fit_network(torch.cat([self._current, targets - before, *inputs], 1), before, 300)
        # Clipped, so that rare events that nothing predicts, such as collisions, do not hide the typical error.
        variances, losses, new_losses = (part[self._is_test].square().clamp(max=1) for part in (targets, before, after))
        unexplained = torch.minimum(losses.mean(0), variances.mean(0))
        reductions = 1 - new_losses.mean(0) / unexplained
        self._residuals[:, indices] = torch.where(reductions > 0, after, before)
        new_errors = self.get_errors()[indices]
        is_credible = _compute_t_statistics(losses - new_losses, groups[self._is_test]) > _MIN_T_STATISTIC
        is_credible &= errors - new_errors > _MIN_VARIANCE_GAIN
        score, best = torch.where(is_credible, unexplained / variances.mean(0) * reductions**3, 0).nan_to_num().max(0)
        if score > min_score:
            is_reward = indices[best] == self._changes.shape[1]
            target = "the reward" if is_reward else f"the change of observation {indices[best]}"
            shares = f"from {errors[best].clamp(max=1):.0%} to {new_errors[best]:.0%}"
            self.steps, self.finding = max(self.steps, steps), f"the unexplained variance of {target} {shares}"
        return bool(score > min_score)

    def _fit_network(
        self, inputs: Tensor, targets: Tensor, max_updates: int, loss: Callable[..., Tensor] = nn.functional.mse_loss
    ) -> Tensor:
        """Train on the rows that are not held out, and return the predictions for all rows."""
        hidden_layers = nn.Linear(inputs.shape[1], _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
        network = nn.Sequential(*hidden_layers, nn.Linear(_WIDTH, targets.shape[1]))
        optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
        rows = self._is_training.nonzero()[:, 0]
        update_count = min(len(rows) // 8, max_updates)
        for index, batch in enumerate(rows[torch.randint(len(rows) or 1, (update_count, _BATCH_SIZE))]):
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - index / update_count)
            optimizer.zero_grad()
            loss(network(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            return network(inputs)


def _compute_t_statistics(gains: Tensor, groups: Tensor) -> Tensor:
    """Of each column's sums by group, since neighbouring rows are not independent."""
    labels, indices = groups.unique(return_inverse=True)
    sums = gains.new_zeros(len(labels), gains.shape[1]).index_add_(0, indices, gains)
    return sums.mean(0) / (sums - sums.mean(0)).square().mean(0).sqrt() * math.sqrt(max(len(sums) - 1, 0))


def _standardize(values: np.ndarray) -> Tensor:
    """Outliers are clipped first, so that a few of them are not most of the variance."""
    columns = torch.from_numpy(values).double()
    for limit in (_CLIP, math.inf):
        columns = ((columns - columns.mean(0)) / columns.std(0)).nan_to_num(0, 0, 0).clamp(-limit, limit)
    return columns.float()
