"""Scoring the user's controller on the episodes that each run of a comparison played."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import TASK_SETTINGS
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.studies.comparison.results import FINISHED, Group, Run
from sb3_lab.studies.comparison.variants import compute_digest
from sb3_lab.studies.workers import WorkerPool

_EPISODE_SETTINGS = (*TASK_SETTINGS, "eval_env_kwargs", "frame_stack", "normalize_actions", "n_eval_envs")


def add_reference(groups: Sequence[Group], reference: str | Callable[..., Any], pool: WorkerPool) -> list[Group]:
    """Variants that share a seed and an environment share the controller's episodes, which are played once."""
    jobs = {}
    for group in groups:
        for run in group.scored:
            config = group.config.pinned().changed(seed=run.seed, reference=None)
            key = _get_episodes_key(group, run)
            final_count = len(run.final_score.returns) if run.final_score else None
            jobs[key] = functools.partial(
                _score_controller, key, config, reference, len(run.evaluations[-1].returns), final_count
            )
    scores: dict[Any, dict[str, Any]] = dict(pool.run(jobs.values()))

    def attach_scores(group: Group, run: Run) -> Run:
        return dataclasses.replace(run, **scores[_get_episodes_key(group, run)]) if run.status == FINISHED else run

    return [dataclasses.replace(group, runs=[attach_scores(group, run) for run in group.runs]) for group in groups]


def _get_episodes_key(group: Group, run: Run) -> str:
    settings, counts = group.config.as_dict(), [len(run.evaluations[-1].returns), len(run.final.returns)]
    counts += [group.config.n_timesteps if group.config.max_overhead else 0]  # a budget may truncate episodes
    return compute_digest([[settings[name] for name in _EPISODE_SETTINGS], run.seed, counts, run.final_score is None])


def _score_controller(
    key: str, config: Config, reference: Any, periodic_count: int, final_count: int | None
) -> tuple[str, dict[str, Evaluation]]:
    from sb3_lab.runs.evaluation.budget import EvaluationBudget  # these import torch
    from sb3_lab.runs.evaluation.reference import score_reference
    from sb3_lab.runs.evaluation.scoring import get_periodic_seed

    budget, config = EvaluationBudget.from_config(config), config.changed(reference=reference)
    periodic = score_reference(config, periodic_count, get_periodic_seed(config), budget)
    final = score_reference(config, final_count, budget=budget) if final_count else periodic
    return key, {"periodic_reference": periodic, "final_reference": final}
