"""`tune_run`: a whole study, from its arguments to its search, confirmation and results."""

import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field, FiniteFloat, InstanceOf

from sb3_lab.config.arguments import FirstSeed, WorkerCount, validate_arguments
from sb3_lab.config.fields import Count, CountOrZero, one_of
from sb3_lab.config.imports import get_reference
from sb3_lab.config.instance_limit import apply_instance_limit
from sb3_lab.config.settings import COSTLY_STEP_SECONDS, Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.run_directory import format_directory_name
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.runs.training.signals import install_signal_handler
from sb3_lab.studies.budget import measure_timing, plan_budget
from sb3_lab.studies.migrations import get_legacy_settings, is_legacy_study
from sb3_lab.studies.tuning import one_step, summary
from sb3_lab.studies.tuning.confirmation import Confirmation, confirm
from sb3_lab.studies.tuning.database import Database
from sb3_lab.studies.tuning.files import write_best, write_confirmation, write_initial_files, write_trials
from sb3_lab.studies.tuning.heartbeats import Watchdog, repeat_in_background
from sb3_lab.studies.tuning.objectives import Objective
from sb3_lab.studies.tuning.plan import SPACE_FILE, StudyConfig
from sb3_lab.studies.tuning.progress import ProgressBar
from sb3_lab.studies.tuning.reference import compare_with_reference
from sb3_lab.studies.tuning.results import StudyResult
from sb3_lab.studies.tuning.search import search
from sb3_lab.studies.tuning.space import read_space
from sb3_lab.studies.tuning.space_validation import check_buildable, find_incompatible_settings
from sb3_lab.studies.tuning.study import Study, read_study_record
from sb3_lab.studies.workers import WorkerPool, open_pool, raise_stopped

DEFAULT_SECONDS = 600
SmallCountOrZero = Annotated[CountOrZero, Field(le=100)]


@validate_arguments
def tune_run(
    config: Annotated[InstanceOf[Config], one_of("a config, such as sb3_lab.preset('dqn', 'CartPole-v1')")],
    *,
    n_trials: Count | None = None,
    timeout: FiniteFloat | None = None,
    workers: WorkerCount | None = None,
    log_folder: Path = Path("logs"),
    space: Annotated[Mapping[str, Any] | Path | None, one_of("a dict of settings, or a YAML file")] = None,
    fixed: tuple[str, ...] = (),
    short_trials: bool = False,
    objective: Literal["score", "time", "steps"] | None = None,
    target: FiniteFloat | None = None,
    max_cost: FiniteFloat | None = None,
    reference: str | Callable[..., Any] | None = None,
    cluster: Any = None,
    sampler: Literal["tpe", "random"] = "tpe",
    pruner: Literal["gentle", "median", "halving", "none"] = "gentle",
    seed: FirstSeed | None = None,
    finalists: SmallCountOrZero = 3,
    selection_seeds: Annotated[SmallCountOrZero, Field(ge=1)] | None = None,
    report_seeds: Annotated[SmallCountOrZero, Field(ge=2)] | None = None,
    study_name: str | None = None,
    storage: str | Path | None = None,
    grace: Annotated[Count, Field(ge=3)] = 20,
    allow_code_change: bool = False,
    verbose: CountOrZero = 1,
) -> StudyResult:
    """Tune the hyperparameters of ``config``, and confirm the winner on new seeds. Another call continues the study.

    :param n_trials: The study's total of completed and pruned trials.
    :param timeout: Seconds for this call, confirmation included; 600 if there is no ``n_trials``.
    :param workers: Single-threaded processes; by default one per core. A single worker is this process.
    :param log_folder: Results go to ``log_folder/studies/study_name``.
    :param space: Your own search space, such as ``{"gamma": [0.9, 0.99], "tau": {"low": 0.01, "high": 1}}``.
    :param fixed: The names of settings to remove from the search space.
    :param short_trials: Apply the built-in ``trial_budget`` of a game or a one-step task. Your own always applies.
    :param objective: The final ``score``, or the ``time`` or ``steps`` that it takes to reach ``target``.
    :param max_cost: Sets ``max_cost``. A run that ends above it has no result.
    :param reference: Your controller, as for `train_run`. The summary compares the best settings with it.
    :param cluster: A ``distributed.Client`` or a Dask scheduler's address, whose workers train the trials.
    :param seed: The seed of a new study; by default the config's, else random.
    :param finalists: The number of best trials that are retrained on ``selection_seeds`` to select the winner.
    :param selection_seeds: By default 3, or 1 for the short trials of a one-step task.
    :param report_seeds: Further seeds that evaluate the winner and the starting settings; by default 5, or 3 likewise.
    :param storage: A PostgreSQL URL or a SQLite file; by default ``study.db`` among the results.
    :param grace: The heartbeat timeout in seconds, after which a trial is retried.
    :param allow_code_change: Continue a study although your code has changed since its earlier trials.
    """
    began = time.time()
    config = config if max_cost is None else config.changed(max_cost=max_cost)
    config = config if reference is None else config.changed(reference=reference)
    if timeout is not None and timeout <= 0:
        raise UserError(f"--timeout should be a positive number of seconds, not {timeout:g}.")
    name = study_name or get_default_name(config)
    folder = _get_study_directory(log_folder, name)
    database = Database.at(folder / "study.db" if storage is None else storage)
    record = read_study_record(database, name)
    if space is None and is_legacy_study(record) and (folder / SPACE_FILE).is_file():
        space = folder / SPACE_FILE  # our default spaces have changed since
    if config.max_env_instances:  # one trial may take them all
        config, fixed, workers = apply_instance_limit(config), (*fixed, "n_envs"), 1
    searched = read_space(config, space, fixed)
    requested = config.changed(searched.trial_budget if space or short_trials else {})
    start = requested.pinned()
    if short_trials and not (space or searched.trial_budget) and one_step.is_one_step_task(start):
        requested = start = start.changed(one_step.get_trial_budget(start, fixed))
        selection_seeds = selection_seeds or one_step.SELECTION_SEEDS
        report_seeds = report_seeds or one_step.REPORT_SEEDS
        is_off_policy = hasattr(start, "buffer_size")  # an on-policy n_steps is the length of a rollout
        unused = [name for name in one_step.HORIZON_SETTINGS if is_off_policy or name != "n_steps"]
        searched = read_space(start, None, (*fixed, *unused))
    start = start.changed(num_threads=1, reference=start.reference if start.demonstrations else None)
    if legacy := get_legacy_settings(record, start, fixed if short_trials else None):
        start = start.changed(legacy)
        searched = read_space(start, space, fixed)
        if verbose:
            print(f"The study began under an earlier release, and keeps its own {', '.join(legacy)}.", flush=True)
    plan = StudyConfig(
        name,
        folder,
        database,
        start,
        searched,
        Objective.of(start, objective, target),
        code=UserCode(start, log_folder.expanduser(), [dimension.choices for dimension in searched.dimensions]),
        allow_code_change=allow_code_change,
        full_length=config.n_timesteps,
        seed=config.seed if seed is None else seed,
        n_trials=n_trials or math.inf,
        timeout=timeout or (math.inf if n_trials else DEFAULT_SECONDS),
        reference=get_reference(config),
        sampler=sampler,
        pruner=pruner,
        finalists=finalists,
        selection_seeds=selection_seeds or StudyConfig.selection_seeds,
        report_seeds=report_seeds or StudyConfig.report_seeds,
        grace_seconds=grace,
        verbose=verbose,
        began=began,
    )
    codes = [plan.code]
    if plan.reference and cluster is not None:
        codes.append(UserCode(start.changed(reference=plan.reference), log_folder.expanduser()))
    with (
        database.wrap_errors(),
        plan.code.track_training(),
        install_signal_handler(raise_stopped, signal.SIGINT, signal.SIGTERM),
        open_pool(workers, codes, cluster) as pool,
    ):
        plan = dataclasses.replace(plan, workers=pool.count)
        _log(plan, summary.format_announcement(plan))
        pool.run([functools.partial(check_buildable, start)] * pool.count)  # before anything is written
        changes = _plan_trial_budget(requested.changed(reference=start.reference), plan, pool, is_new=not record)
        full_length = changes.get("n_timesteps", plan.full_length)
        return _run_study(dataclasses.replace(plan, start=start.changed(changes), full_length=full_length), pool)


def _plan_trial_budget(config: Config, plan: StudyConfig, pool: WorkerPool, is_new: bool) -> dict[str, Any]:
    """A study keeps the timing that it began with, also if another machine has created it meanwhile."""
    timing = pool.run([functools.partial(measure_timing, config)])[0] if is_new else (0.0, "dummy")
    if record := read_study_record(plan.database, plan.name):
        timing = record["identity"].get("setting step_seconds") or 0.0, record["identity"].get("setting vec_env")
    is_costly = timing[0] >= COSTLY_STEP_SECONDS
    return pool.run([functools.partial(plan_budget, config, timing, is_trial=True)])[0] if is_costly else {}


def get_default_name(config: Config) -> str:
    return f"{format_directory_name(config.algo)}-{format_directory_name(config.env)}"


def _get_study_directory(log_folder: Path, name: str) -> Path:
    safe = quote(name, safe=" ")
    if not safe.strip(". ") or len(safe) > 200:
        raise UserError(f"--study-name should be a short name, such as dqn-cartpole, not {name[:60]!r}.")
    return log_folder.expanduser() / "studies" / safe


def _run_study(plan: StudyConfig, workers: WorkerPool) -> StudyResult:
    """Carry out the plan. However it ends, what has finished is written to ``plan.folder``."""
    with Study(plan) as study:
        _prepare_study(study, workers)
        confirmation = None
        try:
            confirmation = _search_and_confirm(study, workers)
            notes = [compare_with_reference(study, workers, confirmation)] if plan.reference else []
        except BaseException:
            study.storage.stop_waiting()
            with install_signal_handler(signal.SIG_IGN, signal.SIGINT):  # a second Ctrl-C must not cost the results
                result = _write_results(study, workers, confirmation, [])
            _log(plan, f"{result}\n{result.next_steps}" if result else summary.format_no_results(study))
            raise
        result = _write_results(study, workers, confirmation, notes)
    assert result
    return result


def _prepare_study(study: Study, workers: WorkerPool) -> None:
    plan = study.plan
    _log(plan, summary.format_introduction(study))
    if remark := study.adopt_code():
        _log(plan, remark)
    if plan.space.ours and not study.is_narrowed:
        ours = [dimension for dimension in plan.space.dimensions if dimension.name in plan.space.ours]
        study.leave_out(workers.run([functools.partial(find_incompatible_settings, plan.start, ours)])[0])
    for name, reason in study.left_out.items():
        _log(plan, f"{name} is not searched. {reason}")
    if not study.dimensions:
        raise UserError("The starting settings rule out the whole search space. Give another with --space FILE.")
    write_initial_files(study)


def _search_and_confirm(study: Study, workers: WorkerPool) -> Confirmation | None:
    plan, progress = study.plan, ProgressBar(study)
    with progress.show(), repeat_in_background(study, Watchdog(study).look):
        workers.run([functools.partial(search, plan, len(study.trials()))] * plan.workers, needs_local_files=True)
        if not study.rank_trials():
            hint = "Raise --timeout" if plan.objective.kind == "score" else "Lower --target or raise -n"
            if (max_cost := getattr(plan.start, "max_cost", None)) is not None:
                hint = f"A trial above max_cost={max_cost:g} counts as pruned. {hint}, -n or --max-cost"
            raise UserError(f"The budget ran out before any trial completed ({plan.objective.label}). {hint}.")
        return confirm(study, workers, progress.confirming) if plan.finalists else None


def _write_results(
    study: Study, workers: WorkerPool, confirmation: Confirmation | None, notes: list[str]
) -> StudyResult | None:
    from sb3_lab.studies.tuning.plots import draw_plots  # matplotlib is slow to load

    workers.stop()
    if best := confirmation.winner.trial if confirmation else next(iter(study.rank_trials()), None):
        write_best(study, best, confirmed=confirmation is not None)
    write_trials(study)
    if confirmation:
        write_confirmation(study, confirmation)
    draw_plots(study)
    return StudyResult.of(study, best, confirmation, notes) if best else None


def _log(plan: StudyConfig, text: str) -> None:
    if plan.verbose:
        print(text, flush=True)
