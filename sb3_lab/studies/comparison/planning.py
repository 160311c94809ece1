"""Fitting the variants of a slow environment to its step budget."""

import dataclasses
import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sb3_lab.config.settings import COSTLY_STEP_SECONDS
from sb3_lab.config.tasks import TASK_SETTINGS
from sb3_lab.storage.atomic import write_text
from sb3_lab.studies.budget import Timing, measure_timing, plan_budget
from sb3_lab.studies.comparison.results import get_comparison_directory
from sb3_lab.studies.comparison.variant_runs import VariantRuns, find_runs
from sb3_lab.studies.comparison.variants import compute_digest
from sb3_lab.studies.workers import WorkerPool

STEP_SECONDS_FILE = "step_seconds.json"  # by task, so that a later command plans the same runs and finds them
_TIMINGS = TypeAdapter(dict[str, Timing])


def plan_variants(variant_runs: Sequence[VariantRuns], log_folder: Path, pool: WorkerPool) -> Sequence[VariantRuns]:
    """A variant that has runs with no budget keeps its settings."""
    variants = [runs.variant for runs in variant_runs]
    path, timings = get_comparison_directory(log_folder, variants[0].config.env) / STEP_SECONDS_FILE, {}
    with suppress(OSError, ValidationError):
        timings = _TIMINGS.validate_json(path.read_bytes())
    for index, runs in enumerate(variant_runs):
        config, settings = runs.variant.config, runs.variant.settings
        task = compute_digest([[settings[name] for name in (*TASK_SETTINGS, "step_seconds")], runs.code.digests])
        if runs.folders():
            continue
        timings[task] = timings.get(task) or pool.run([functools.partial(measure_timing, config)])[0]
        if timings[task][0] >= COSTLY_STEP_SECONDS:
            [changes] = pool.run([functools.partial(plan_budget, config, timings[task])])
            variants[index] = dataclasses.replace(runs.variant, config=config.pinned().changed(changes))
    if not (costly := {task: timing for task, timing in timings.items() if timing[0] >= COSTLY_STEP_SECONDS}):
        return variant_runs
    write_text(path, _TIMINGS.dump_json(costly).decode())
    return find_runs(variants, log_folder)
