"""Figures over episodes besides the return: a game's own measure of play, and the user's ``info`` values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.registry import MeasureSpec, get_game_spec, get_game_specs

Interval = tuple[float, float]


def compute_mean_interval(values: ArrayLike) -> Interval | None:
    """Student's t interval for the mean."""
    sample = np.asarray(values, dtype=np.float64)
    if sample.size < 2:
        return None
    half_width = scipy.stats.t.ppf(0.975, sample.size - 1) * scipy.stats.sem(sample)
    return float(sample.mean() - half_width), float(sample.mean() + half_width)


def compute_wilson_interval(successes: float, trials: int) -> Interval:
    """Wilson's score interval for a rate, which stays sensible at 0% and 100%."""
    low, high = scipy.stats.binomtest(round(successes), trials).proportion_ci(method="wilson")
    return float(low), float(high)


def compute_ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> Interval | None:
    """The interval for ``sum(numerators) / sum(denominators)`` over paired samples, by the delta method."""
    ratio = numerators.sum() / denominators.sum()
    return compute_mean_interval(ratio + (numerators - ratio * denominators) / denominators.mean())


def is_clearly_greater(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether the first mean is, by Welch's one-sided test at 5%. Where a sample has one value, the means decide."""
    if min(values.size, others.size) < 2 or not (values.std() or others.std()):
        return bool(values.mean() > others.mean())
    first, second = ((sample.mean(), sample.std(ddof=1), sample.size) for sample in (values, others))
    return bool(scipy.stats.ttest_ind_from_stats(*first, *second, equal_var=False, alternative="greater").pvalue < 0.05)


Infos = Sequence[Mapping[str, Any]]
INFO_PREFIX = "info/"
_RETURN = MeasureSpec("mean_return", "mean return", "")
RATING = MeasureSpec("rating", "Elo rating above random play", "", ".0f")
COST = MeasureSpec(f"{INFO_PREFIX}cost", "episode cost", "cost")
_DIFFERENCES = [MeasureSpec(f"{name}_difference", f"difference in {name}", "", "+z,.5g") for name in ("return", "cost")]
_SUCCESS = MeasureSpec("success_rate", "success rate", "is_success", ".1%", is_rate=True)


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    ci95: Interval | None

    @property
    def spec(self) -> MeasureSpec:
        return get_measure_spec(self.name)

    @property
    def label(self) -> str:
        return self.spec.label

    @property
    def brief(self) -> str:
        return f"{self.label} {self.value:{self.spec.format}}"

    def __str__(self) -> str:
        if self.ci95 is None:
            return f"{self.brief} (too few episodes for an interval)"
        kind = "Wilson" if self.spec.is_rate else "Wald" if self.spec is RATING else "t"
        low, high = (format(end, self.spec.format) for end in self.ci95)
        return f"{self.brief} (95% {kind} interval {low} to {high})"


def get_measure_spec(name: str) -> MeasureSpec:
    """Files hold only the name. One that no game knows is shown as it stands."""
    known = (
        _RETURN,
        *_DIFFERENCES,
        _SUCCESS,
        COST,
        RATING,
        *(spec for game in get_game_specs() for spec in game.measures),
    )
    key = name.removeprefix(INFO_PREFIX)
    return next((spec for spec in known if spec.name == name), MeasureSpec(name, key, key, ",.6g"))


def is_rated(config: Config) -> bool:
    """Self-play in a game that has no players of its own to be measured against."""
    return hasattr(config, "frozen_copies") and not config.game.turn_based


def get_objective_label(config: Config) -> str:
    """What `Evaluation.merit` is in a run of these settings."""
    spec = config.game.find_measure(config.env_kwargs | config.eval_env_kwargs) or _RETURN
    return RATING.label if is_rated(config) else spec.inverse_label or _RETURN.label


def compute_mean_measure(name: str, values: np.ndarray) -> Measure:
    return Measure(name, float(values.mean()), compute_mean_interval(values))


def compute_task_measure(env_id: str, env_kwargs: Mapping[str, Any], last_infos: Infos) -> Measure | None:
    """The measure over whole episodes, from the ``info`` of each one's last step."""
    reports_success = any(_SUCCESS.key in info for info in last_infos)
    spec = get_game_spec(env_id).find_measure(env_kwargs) or (_SUCCESS if reports_success else None)
    if spec is None:
        return None
    values = _get_column(last_infos, spec.key)
    if spec.per:
        return _compute_ratio(spec.name, values, _get_column(last_infos, spec.per))
    if spec.is_rate:
        return Measure(spec.name, float(values.mean()), compute_wilson_interval(values.sum(), len(values)))
    return compute_mean_measure(spec.name, values)


def info_measures(keys: Sequence[str], last_infos: Infos) -> tuple[Measure, ...]:
    """The mean of the user's own ``info[key]``, for each key whose values are numbers."""
    for key, info in itertools.product(keys, last_infos):
        if key not in info:
            raise UserError(
                f"An episode's last info has no {key!r}.{format_suggestion(key, info)} Set it, or edit info_keywords."
            )
    numeric = (key for key in keys if all(_is_number(info[key]) for info in last_infos))
    return tuple(compute_mean_measure(INFO_PREFIX + key, _get_column(last_infos, key)) for key in numeric)


def _is_number(value: Any) -> bool:
    is_single_array = isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
    return is_single_array or isinstance(value, int | float)


def _get_column(infos: Infos, key: str) -> np.ndarray:
    return np.array([np.asarray(info.get(key, 0)).item() for info in infos], dtype=np.float64)


def _compute_ratio(name: str, numerators: np.ndarray, denominators: np.ndarray) -> Measure:
    if not denominators.any():
        return Measure(name, float("inf"), None)
    return Measure(name, float(numerators.sum() / denominators.sum()), compute_ratio_interval(numerators, denominators))
