"""The result of one evaluation, and ``evaluations.npz``, which holds all of a run's."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.measures import COST, INFO_PREFIX, RATING, Interval, Measure, compute_mean_measure
from sb3_lab.storage.atomic import atomic_write

FORMAT_VERSION = 1
_COLUMNS = {
    "timesteps": ("timesteps", np.int64),
    "results": ("returns", np.float64),
    "ep_lengths": ("lengths", np.int64),
    "seconds": ("seconds", np.float64),
    "evaluation_seconds": ("evaluation_seconds", np.float64),
    "cut_episodes": ("cut_episodes", np.int64),
}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """``returns`` and ``lengths`` have one entry an episode.

    ``seconds`` is the time spent training so far, and ``evaluation_seconds`` that spent evaluating before this one.
    ``exact_return`` is the expectation that the mean return estimates, where it was computed.
    ``info_measures`` are the means of the user's ``info_keywords``. ``cut_episodes`` had not ended at the step limit.
    ``costs`` has each episode's sum of ``info["cost"]``, or is None if the environment reports no cost.
    ``max_cost`` is the run's limit on their mean.
    """

    returns: np.ndarray
    lengths: np.ndarray
    measure: Measure | None = None
    timesteps: int = 0
    seconds: float = 0.0
    evaluation_seconds: float = 0.0
    exact_return: float | None = None
    info_measures: tuple[Measure, ...] = ()
    cut_episodes: int = 0
    costs: np.ndarray | None = None
    max_cost: float | None = None

    def __repr__(self) -> str:
        cut = f", {self.cut_episodes} of them cut" * bool(self.cut_episodes)
        scores = ", ".join(measure.brief for measure in self.measures)
        return f"<Evaluation at step {self.timesteps:,}: {scores}, over {len(self.returns):,} episodes{cut}>"

    @property
    def info(self) -> dict[str, float]:
        """The mean of each of the ``info_keywords``, and under ``"cost"`` the mean of ``costs``."""
        return {measure.spec.key: measure.value for measure in self.info_measures}

    @property
    def cost_measure(self) -> Measure | None:
        return None if self.costs is None else compute_mean_measure(COST.name, self.costs)

    @property
    def mean_cost(self) -> float | None:
        return None if self.costs is None else float(self.costs.mean())

    @property
    def excess_cost(self) -> float:
        """By how much the mean cost exceeds ``max_cost``; 0 within the limit, or with none."""
        return 0.0 if self.max_cost is None else max((self.mean_cost or 0.0) - self.max_cost, 0.0)

    @property
    def rank_key(self) -> tuple[float, float]:
        """Higher is better. Any evaluation within the cost limit ranks above all that exceed it."""
        return -self.excess_cost, self.merit

    @property
    def return_measure(self) -> Measure:
        return compute_mean_measure("mean_return", self.returns)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def ci95(self) -> Interval | None:
        return self.return_measure.ci95

    @property
    def measures(self) -> list[Measure]:
        """The game's own measure, where there is one, then the mean return, then the user's own values."""
        return [measure for measure in (self.measure, self.return_measure, *self.info_measures) if measure]

    @property
    def merit(self) -> float:
        """Higher is better. It is the mean return, unless the game's own measure says that it should rank agents."""
        if self.measure and self.measure.spec is RATING:
            return self.measure.value
        if self.measure and self.measure.spec.inverse_label:
            return 1 / self.measure.value if self.measure.value else math.inf
        return self.mean_return

    def lines(self) -> list[str]:
        exact = [] if self.exact_return is None else [f"exact expected return {self.exact_return:.4f}"]
        relation = "exceeds" if self.excess_cost else "is within"
        limit = [] if self.max_cost is None else [f"the mean episode cost {relation} the limit of {self.max_cost:g}"]
        return [*map(str, self.measures), *limit, *exact, *([self.format_cut_note()] if self.cut_episodes else [])]

    def format_cut_note(self) -> str:
        return (
            f"{self.cut_episodes} of {len(self.returns)} episodes had not ended after {self.lengths.max():,} steps, so"
            " only their return until then is counted. The environment's keyword max_episode_steps sets that limit."
        )

    def as_json(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"mean_return": self.mean_return, "ci95": self.ci95, "episodes": len(self.returns)}
        summary["mean_length"] = float(self.lengths.mean())
        for measure in filter(None, (self.measure, *self.info_measures)):
            is_finite = math.isfinite(measure.value)
            summary |= {
                measure.name: measure.value if is_finite else None,
                f"{measure.name}_ci95": measure.ci95 if is_finite else None,
            }
        if self.max_cost is not None:
            summary |= {"max_cost": self.max_cost, "is_within_max_cost": not self.excess_cost}
        if self.cut_episodes:
            summary["cut_episodes"] = self.cut_episodes
        return summary if self.exact_return is None else summary | {"exact_return": self.exact_return}


def encode_evaluations(evaluations: Sequence[Evaluation]) -> dict[str, np.ndarray]:
    """One row an evaluation. ``timesteps``, ``results`` and ``ep_lengths`` are those of SB3's ``EvalCallback``."""
    measures = [row.measure or Measure("", math.nan, None) for row in evaluations]
    infos = [{measure.name: measure for measure in row.info_measures} for row in evaluations]
    names = dict.fromkeys(name for row in infos for name in row)
    costs = [np.full(len(row.returns), math.nan) if row.costs is None else row.costs for row in evaluations]
    return {
        "version": np.array(FORMAT_VERSION),
        **{
            key: np.array([getattr(row, name) for row in evaluations], dtype) for key, (name, dtype) in _COLUMNS.items()
        },
        "measure_name": np.array([measure.name for measure in measures], dtype=str),
        "measure": np.array([measure.value for measure in measures]),
        "measure_ci95": np.array([measure.ci95 or (math.nan, math.nan) for measure in measures]),
        **({"costs": np.array(costs)} if any(row.costs is not None for row in evaluations) else {}),
        **({"max_cost": np.array(limit)} if evaluations and (limit := evaluations[-1].max_cost) is not None else {}),
        **{name: np.array([_encode_measure(row.get(name)) for row in infos]) for name in names},
    }


def _encode_measure(measure: Measure | None) -> tuple[float, float, float]:
    return (measure.value, *(measure.ci95 or (math.nan, math.nan))) if measure else (math.nan, math.nan, math.nan)


def decode_evaluations(arrays: Mapping[str, Any]) -> list[Evaluation]:
    measures = map(_decode_measure, arrays["measure_name"], arrays["measure"], arrays["measure_ci95"], strict=False)
    numbers = (arrays[key].tolist() for key in ("timesteps", "seconds", "evaluation_seconds"))
    rows = list(zip(arrays["results"], arrays["ep_lengths"], measures, *numbers, strict=True))
    infos = {name: arrays[name] for name in arrays if name.startswith(INFO_PREFIX)}
    cut = arrays.get("cut_episodes", [0] * len(rows))
    costs = [None if np.isnan(row).all() else row for row in arrays.get("costs", np.empty((len(rows), 0)))]
    return [
        replace(
            Evaluation(*row),
            info_measures=_decode_info_measures(infos, index),
            cut_episodes=int(cut[index]),
            costs=costs[index],
            max_cost=float(arrays["max_cost"]) if "max_cost" in arrays else None,
        )
        for index, row in enumerate(rows)
    ]


def _decode_info_measures(infos: Mapping[str, np.ndarray], row: int) -> tuple[Measure, ...]:
    return tuple(filter(None, (_decode_measure(name, table[row, 0], table[row, 1:]) for name, table in infos.items())))


def _decode_measure(name: str, value: float, ci95: np.ndarray) -> Measure | None:
    interval = None if np.isnan(ci95[0]) else (float(ci95[0]), float(ci95[1]))
    return Measure(str(name), float(value), interval) if name else None


def write_evaluations(path: Path, evaluations: Sequence[Evaluation]) -> None:
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **encode_evaluations(evaluations))


def read_evaluations(path: str | Path) -> list[Evaluation]:
    """A run that has not been evaluated has no file, and gives an empty list."""
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            if arrays["version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer sb3_lab. Upgrade to read it.")
            return decode_evaluations(arrays)
    except FileNotFoundError:
        return []
    except UserError:
        raise
    except (ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or delete it.") from None
