"""The user's controller, on the episodes that scored the best settings."""

import functools
import statistics
from collections.abc import Sequence

from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.measures import compute_mean_interval
from sb3_lab.studies.tuning.confirmation import Confirmation, Runs
from sb3_lab.studies.tuning.study import Study
from sb3_lab.studies.workers import WorkerPool


def compare_with_reference(study: Study, workers: WorkerPool, confirmation: Confirmation | None) -> str:
    """Return the summary's line. The difference is paired by seed."""
    best = study.rank_trials()[0]
    runs = confirmation.winner if confirmation else Runs(best, [best.user_attrs["seed"]], [best.value])
    objective, config = study.plan.objective, study.build_trial_config(runs.trial)
    [scores] = workers.run([functools.partial(_score_controller, config, study.plan.reference, runs.seeds)])
    line = f"The reference controller's {objective.score_name} on the same episodes: {statistics.fmean(scores):.4g}."
    differences = [value - score for value, score in zip(runs.values, scores, strict=True) if value is not None]
    if objective.kind != "score" or not differences:
        return line
    interval = compute_mean_interval(differences)
    bounds = f" (95% t interval {interval[0]:+.4g} to {interval[1]:+.4g})" if interval else ""
    return f"{line} best.yml minus reference: {statistics.fmean(differences):+.4g}{bounds}."


def _score_controller(config: Config, reference: object, seeds: Sequence[int]) -> list[float]:
    from sb3_lab.runs.evaluation.budget import EvaluationBudget  # these import torch
    from sb3_lab.runs.evaluation.reference import score_reference
    from sb3_lab.runs.evaluation.scoring import get_periodic_seed

    budget = EvaluationBudget.from_config(config)
    configs = (config.changed(seed=seed, reference=reference) for seed in seeds)
    return [score_reference(run, run.eval_episodes, get_periodic_seed(run), budget).merit for run in configs]
