"""Each variant's score and learning curve, in the one measure that all of them share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import Interval, Measure, compute_mean_interval, get_measure_spec
from sb3_lab.studies.comparison.results import Group, Run

MAX_CURVE_POINTS = 60
RESAMPLES = 10_000
_MAX_BATCH_DRAWS = 10**6


@dataclass(frozen=True)
class Metric:
    name: str

    @classmethod
    def select_shared(cls, groups: Sequence[Group]) -> Metric:
        """The game's own measure if every evaluation has the same one, else the return."""
        runs = (run for group in groups for run in group.scored)
        names = {
            evaluation.measures[0].name
            for run in runs
            for evaluation in (*run.evaluations, run.final, run.final_reference)
            if evaluation
        }
        return cls(names.pop() if len(names) == 1 else "mean_return")

    @property
    def label(self) -> str:
        return get_measure_spec(self.name).label

    @property
    def lower_is_better(self) -> bool:
        return bool(get_measure_spec(self.name).inverse_label)

    def of(self, evaluation: Evaluation) -> float:
        return next(measure.value for measure in evaluation.measures if measure.name == self.name)

    def text(self, value: float) -> str:
        return Measure(self.name, value, None).brief.removeprefix(f"{self.label} ")


@dataclass(frozen=True)
class Curve:
    """Arrays of one length. ``low`` and ``high`` are NaN where there is no interval."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class VariantResult:
    """A figure that no run supports is ``None``."""

    group: Group
    metric: Metric
    max_cost: float | None = None

    @property
    def label(self) -> str:
        return "".join(letter if letter.isprintable() else " " for letter in self.group.label)

    @cached_property
    def scores(self) -> np.ndarray:
        return np.array([self.metric.of(run.final) for run in self.group.scored])

    @property
    def score(self) -> float | None:
        return float(compute_iqm(self.scores)) if len(self.scores) else None

    @cached_property
    def interval(self) -> Interval | None:
        return compute_bootstrap_interval(self.scores)

    @property
    def cost(self) -> float | None:
        """The mean over seeds of the final agents' mean episode cost."""
        costs = [run.final.mean_cost for run in self.group.scored if run.final.mean_cost is not None]
        return float(np.mean(costs)) if costs else None

    @property
    def excess_cost(self) -> float:
        return 0.0 if self.max_cost is None else max((self.cost or 0.0) - self.max_cost, 0.0)

    @cached_property
    def differences(self) -> np.ndarray:
        """Each seed's score minus the reference controller's on the same episodes; empty with no reference."""
        references = [self.metric.of(run.final_reference) for run in self.group.scored if run.final_reference]
        return self.scores - references if references else np.array([])

    @property
    def difference(self) -> float | None:
        return float(compute_iqm(self.differences)) if len(self.differences) else None

    @cached_property
    def difference_interval(self) -> Interval | None:
        """Over seeds; with one seed, over its episodes."""
        match self.group.scored:
            case [Run(final_reference=Evaluation() as reference) as run] if self.metric.name == "mean_return":
                return compute_mean_interval(run.final.returns - reference.returns)
        return compute_bootstrap_interval(self.differences)

    @property
    def periodic_reference_score(self) -> float | None:
        """The controller's score on the episodes behind `curve`."""
        scores = [self.metric.of(run.periodic_reference) for run in self.group.scored if run.periodic_reference]
        return float(compute_iqm(np.array(scores))) if scores else None

    def median(self, field_name: str) -> float | None:
        """The median of a field of `Finish` over the runs that finished."""
        values = [getattr(run.finish, field_name) for run in self.group.runs if run.finish]
        return float(np.median(values)) if values else None

    def curve(self) -> Curve:
        runs = self.group.scored
        steps = _get_common_steps(runs)
        scores = np.array([_interpolate(steps, run, list(map(self.metric.of, run.evaluations))) for run in runs]).T
        seconds = np.median(
            [_interpolate(steps, run, [evaluation.seconds for evaluation in run.evaluations]) for run in runs], axis=0
        )
        low, high = np.array([compute_bootstrap_interval(point) or (np.nan, np.nan) for point in scores]).T
        return Curve(steps, seconds, compute_iqm(scores), low, high)


def rank_variants(groups: Sequence[Group], metric: Metric, max_cost: float | None = None) -> list[VariantResult]:
    """The best first, then those above their cost limit, and those without a score last.

    That limit is ``max_cost``, else the variant's own, else the highest of the others.
    """
    limits = [getattr(group.config, "max_cost", None) if max_cost is None else max_cost for group in groups]
    highest = max((limit for limit in limits if limit is not None), default=None)
    sign = 1 if metric.lower_is_better else -1
    standings = (
        VariantResult(group, metric, highest if limit is None else limit)
        for group, limit in zip(groups, limits, strict=True)
    )
    return sorted(standings, key=lambda each: (each.score is None, each.excess_cost, sign * (each.score or 0)))


def format_episode_counts(evaluations: Iterable[Evaluation]) -> str:
    """Such as ``100``, or ``10 to 100``."""
    counts = sorted({len(evaluation.returns) for evaluation in evaluations}) or [0]
    return f"{counts[0]:,}" + (f" to {counts[-1]:,}" if len(counts) > 1 else "")


def _get_common_steps(runs: Sequence[Run]) -> np.ndarray:
    """The steps at which the least evaluated run was evaluated, once every run had been."""
    steps = np.array([evaluation.timesteps for evaluation in min((run.evaluations for run in runs), key=len)])
    steps = np.unique(np.maximum(steps, max(run.evaluations[0].timesteps for run in runs)))
    return steps[np.linspace(0, len(steps) - 1, min(len(steps), MAX_CURVE_POINTS)).round().astype(int)]


def _interpolate(steps: np.ndarray, run: Run, values: Sequence[float]) -> np.ndarray:
    return np.interp(steps, [evaluation.timesteps for evaluation in run.evaluations], values)


def compute_iqm(scores: np.ndarray) -> np.ndarray:
    """The last axis's mean without the outer quarters, rounded down (Agarwal et al. 2021, arXiv 2108.13264)."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def compute_bootstrap_interval(scores: np.ndarray) -> Interval | None:
    """The central 95% of the interquartile means of resampled ``scores``. One score has no interval."""
    if len(scores) < 2:
        return None
    rng, ordered = np.random.default_rng(0), np.sort(scores)  # the same scores always give the same interval
    batches = np.array_split(np.arange(RESAMPLES), 1 + RESAMPLES * len(scores) // _MAX_BATCH_DRAWS)
    means = [compute_iqm(rng.choice(ordered, (len(batch), len(scores)))) for batch in batches]
    low, high = np.quantile(np.concatenate(means), [0.025, 0.975], method="inverted_cdf")
    return float(low), float(high)


def are_separate(first: Interval | None, second: Interval | None) -> bool:
    return first is not None and second is not None and (first[1] < second[0] or second[1] < first[0])
