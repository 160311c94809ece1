"""Training whatever runs a comparison still lacks."""

import dataclasses
import functools
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from sb3_lab.common.envs.step_counts import StepCounts, count_steps
from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.runs.directory.record import read_record, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations, write_evaluations
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.runs.training.signals import Stopped, install_signal_handler
from sb3_lab.storage.atomic import write_text
from sb3_lab.studies.comparison.planning import plan_variants
from sb3_lab.studies.comparison.reference import add_reference
from sb3_lab.studies.comparison.results import DIVERGENCE_NOTE, FINAL_SCORE, Group
from sb3_lab.studies.comparison.transfer import Train, train_remotely
from sb3_lab.studies.comparison.variant_runs import VariantRuns, find_runs
from sb3_lab.studies.comparison.variants import Variant
from sb3_lab.studies.workers import WorkerPool, build_agent, open_pool, raise_stopped


def train_groups(
    variants: Sequence[Variant],
    seeds: Sequence[int],
    log_folder: Path,
    workers: int | None,
    verbose: int,
    reference: Any,
    cluster: Any,
) -> list[Group]:
    """Bring every variant to all ``seeds``. Finished runs are kept, and interrupted ones resumed."""
    variant_runs: Sequence[VariantRuns] = find_runs(variants, log_folder)
    max_count = max(sum(len(runs.get_pending_seeds(seeds)) for runs in variant_runs), 1)
    if any(variant.config.max_env_instances for variant in variants):
        max_count = 1  # one run may take them all
    codes = [runs.code for runs in variant_runs]
    if reference and cluster is not None:
        codes.append(UserCode(variants[0].config.pinned().changed(reference=reference), log_folder))
    with ExitStack() as stack:
        for code in codes:
            stack.enter_context(code.track_training())
        stack.enter_context(_handle_stop_signals())
        pool = stack.enter_context(open_pool(workers, codes, cluster, max_count))
        variant_runs = plan_variants(variant_runs, log_folder, pool)
        pool.run(
            functools.partial(_check_variant, runs.variant) for runs in variant_runs if runs.get_pending_seeds(seeds)
        )
        for runs in variant_runs:
            stack.enter_context(runs.claim())
        stack.callback(pool.stop)  # before the directories are unlocked
        train: Train = functools.partial(_train_one, has_reference=bool(reference))
        train = train if cluster is None else functools.partial(train_remotely, train)
        _train_pending(variant_runs, seeds, pool, train, verbose)
        groups = [runs.group(seeds) for runs in variant_runs]
        return add_reference(groups, reference, pool) if reference else groups


@contextmanager
def _handle_stop_signals() -> Iterator[None]:
    try:
        with install_signal_handler(raise_stopped, signal.SIGINT, signal.SIGTERM):
            yield
    except Stopped as stop:
        stop.__notes__ = ["Stopped. Run the same command again to continue."]
        raise


def _check_variant(variant: Variant) -> None:
    try:
        agent = build_agent(variant.config.changed(vec_env="dummy"))
        if variant.start:
            variant.start.apply(agent)
    except UserError as error:
        raise UserError(f"{variant.label}: {error}") from error


def _train_pending(
    variant_runs: Sequence[VariantRuns], seeds: Sequence[int], pool: WorkerPool, train: Train, verbose: int
) -> None:
    log = functools.partial(print, flush=True) if verbose else lambda _: None
    # Seed by seed, so that all variants have come equally far when the comparison is interrupted.
    pending = sorted(
        ((seed, runs) for runs in variant_runs for seed in runs.get_pending_seeds(seeds)), key=lambda pair: pair[0]
    )
    for runs in variant_runs:
        if runs.changed_code:
            log(f"{runs.variant.label}: earlier runs do not count, since {runs.changed_code} has changed.")
    total = len(variant_runs) * len(seeds)
    plan = f"training {len(pending)}, {min(pool.count, len(pending))} at a time" if pending else "nothing to train"
    log(f"{total - len(pending)} of {total} runs are done: {plan}.")
    jobs = [functools.partial(train, runs, seed) for seed, runs in pending]
    for message in pool.as_completed(jobs, needs_local_files=True):
        log(message)


def _train_one(runs: VariantRuns, seed: int, has_reference: bool) -> str:
    """Looks at the disk afresh, because a job is given out again if its worker dies."""
    try:
        message = _train_or_resume(runs, seed, has_reference)
    except DivergenceError as error:
        write_text(runs.folders()[seed].path / DIVERGENCE_NOTE, f"{error}\n")
        message = f"diverged. {error}"
    return f"  {runs.variant.label}, seed {seed}: {message}"


def _train_or_resume(runs: VariantRuns, seed: int, has_reference: bool) -> str:
    from sb3_lab.config.imports import get_trust
    from sb3_lab.runs.directory.loading import load
    from sb3_lab.runs.training.resuming import resume_run
    from sb3_lab.runs.training.training import train_run

    config, start, existing = (
        runs.variant.config.changed(seed=seed).pinned(),
        runs.variant.start,
        runs.folders().get(seed),
    )
    trust = get_trust(config)
    weights: dict[str, Any] = {"warm_start": start.file, "layers": start.layers} if start else {}
    outcome = (
        resume_run(existing, trust=trust, changes={"dataset": config.dataset} if config.dataset else None)
        if existing
        else train_run(config.without_measuring(), log_folder=runs.path, **weights)
    )
    folder = RunDirectory(outcome.folder) if outcome and outcome.folder else existing
    assert folder
    if not config.eval_interval:
        return "finished"
    agent = outcome.agent if outcome else load(folder.path, trust=trust)
    scores = [
        dataclasses.replace(final, timesteps=agent.num_timesteps)
        for final in _score_agent(agent, config, folder, has_reference)
    ]
    write_evaluations(folder.path / FINAL_SCORE, scores)
    return (scores or read_evaluations(folder.evaluations))[-1].measures[0].brief


def _score_agent(agent: Any, config: Config, folder: RunDirectory, has_reference: bool) -> list[Evaluation]:
    """On fresh seeds. The list is empty if the step budget allows no further episode."""
    from sb3_lab.runs.evaluation.budget import EvaluationBudget
    from sb3_lab.runs.evaluation.reference import score_within_budget
    from sb3_lab.runs.evaluation.scoring import get_final_seed, score
    from sb3_lab.runs.training.setup import use_torch_threads

    record, counts = read_record(folder), StepCounts()
    counts.add_state(record.model_dump())
    with use_torch_threads(config.num_threads), count_steps("final_score", counts):
        if budget := EvaluationBudget.from_config(config.changed(reference=None)):
            max_steps = budget.count_remaining_steps(counts)
            if has_reference:  # it plays these episodes, and those of one periodic evaluation
                max_steps = (max_steps - config.eval_episodes * budget.episode_steps) / 2
            scores = list(score_within_budget(agent, budget, get_final_seed(config), max_steps) or ())[:1]
        else:
            scores = [score(agent, config)]
    write_record(record.changed(**counts.get_state()), folder)
    return cast(list[Evaluation], scores)
