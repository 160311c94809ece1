"""A worker's loop: claim a trial, train it, and stop when the study's budget is spent."""

import contextlib
import copy
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import optuna
from optuna import pruners, samplers
from optuna.distributions import IntDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RetryHeartbeatStaleTrialCallback as Retry
from optuna.trial import FrozenTrial, TrialState

from sb3_lab.common.utils.processes import free_finished_runs
from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.runs.cluster.remote import ClusterWorkerLostError
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.studies.tuning.database import ERRORS
from sb3_lab.studies.tuning.heartbeats import send_heartbeats
from sb3_lab.studies.tuning.plan import StudyConfig
from sb3_lab.studies.tuning.space import Dimension
from sb3_lab.studies.tuning.study import COUNTED, DIED, Study, get_failure_reason, is_start

MAX_CONSECUTIVE_FAILURES = 10
INTERRUPTED = "interrupted"
RETRIES = 2
POLL_SECONDS = 0.25
STARTUP_TRIALS = 5  # complete before any is pruned
MAX_COST_RATIO = 1.5  # times the median cost of reaching the target
SAFETY_MARGIN = 1.15  # on the time kept for the confirmation

SAMPLERS: dict[str, Callable[..., samplers.BaseSampler]] = {
    # `group` lets the multivariate model cope with settings that exist only under a switch.
    "tpe": functools.partial(samplers.TPESampler, multivariate=True, group=True, constant_liar=True),
    "random": samplers.RandomSampler,
}
PRUNERS: dict[str, Callable[[int], pruners.BasePruner]] = {
    # Scores in reinforcement learning are noisy and often jump late, so only the worst quarter goes.
    "gentle": lambda warmup: pruners.PercentilePruner(75, n_startup_trials=STARTUP_TRIALS, n_warmup_steps=warmup),
    "median": lambda warmup: pruners.MedianPruner(n_startup_trials=STARTUP_TRIALS, n_warmup_steps=warmup),
    "halving": lambda warmup: pruners.SuccessiveHalvingPruner(min_resource=warmup, reduction_factor=3),
    "none": lambda warmup: pruners.NopPruner(),
}


def search(plan: StudyConfig, first_trial: int) -> None:
    """Run trials until the budget is spent. Failures before number ``first_trial`` belong to an earlier command."""
    with plan.database.wrap_errors(), Study(plan) as study:
        _Worker(study, first_trial).run()


def estimate_run_seconds(study: Study) -> float:
    """Return how long the best trials took, as a forecast for those to come; 0 before any has finished."""
    best = study.rank_trials()[: max(study.plan.finalists, 1)] or study.trials(*COUNTED)
    if study.plan.objective.kind != "score":  # the best are then the shortest, largely by luck
        best = study.trials(*COUNTED)
    return statistics.fmean([trial.duration.total_seconds() for trial in best if trial.duration] or [0.0])


class _Worker:
    def __init__(self, study: Study, first_trial: int) -> None:
        self.study, self.plan, self.first_trial = study, study.plan, first_trial
        self.claim = contextlib.ExitStack()
        evaluations = self.plan.start.n_timesteps / (self.plan.start.eval_interval or math.inf)
        study.optuna.pruner = PRUNERS[self.plan.pruner](max(math.ceil(evaluations / 3), 1))

    def run(self) -> None:
        while self._needs_trials():
            if not self._try_trial():
                time.sleep(POLL_SECONDS)  # the rest are running elsewhere, and one may yet prove dead
            free_finished_runs()

    def _needs_trials(self) -> bool:
        done = len(self.study.trials(*COUNTED))
        return done < self.plan.n_trials and (
            self._has_time_left() or not self.study.trials(*COUNTED, TrialState.RUNNING)
        )

    def _has_time_left(self) -> bool:
        """The search leaves time for its running trials and the confirmation, but keeps at least half."""
        runs = self.plan.confirmation_runs / self.plan.workers + 1
        return self.plan.seconds_left > min(
            SAFETY_MARGIN * runs * estimate_run_seconds(self.study), self.plan.timeout / 2
        )

    def _try_trial(self) -> bool:
        # Held from counting the trials until the new one has its settings, so that the total is never overshot.
        with self.claim:
            self.claim.enter_context(self.study.storage.locked())
            self._check_failures()
            if len(self.study.trials(*COUNTED, TrialState.RUNNING)) >= self.plan.n_trials:
                return False
            self._enqueue_retries()  # after the count, or a new draw could take the place of a trial that just died
            self._enqueue_start()
            # A worker that was silent for too long finds its trial given to another, and takes a new one.
            with contextlib.suppress(UpdateFinishedTrialError, DivergenceError, UserError):
                self._run_trial(self.study.optuna.ask())
        return True

    def _enqueue_retries(self) -> None:
        """Worked out from the trials themselves, so that no kill can fall between a failure and its retry."""
        retried = {number for trial in self.study.trials() for number in Retry.retry_history(trial)}
        for trial in self.study.trials(TrialState.FAIL):
            if _is_retried(trial) and trial.number not in retried:
                Retry()(self.study.optuna, copy.deepcopy(trial))

    def _check_failures(self) -> None:
        ended = [trial for trial in self.study.trials(*COUNTED, TrialState.FAIL) if trial.number >= self.first_trial]
        judged = [trial for trial in ended if get_failure_reason(trial) != INTERRUPTED and not _is_retried(trial)]
        last = judged[-MAX_CONSECUTIVE_FAILURES:]
        if len(last) == MAX_CONSECUTIVE_FAILURES and all(trial.state == TrialState.FAIL for trial in last):
            raise UserError(
                f"Stopping, because {len(last)} trials in a row failed. The last: {get_failure_reason(last[-1])}"
            )

    def _enqueue_start(self) -> None:
        """The starting settings go first, and go again if they were cut short rather than at fault."""
        starts = [trial for trial in self.study.trials() if is_start(trial)]
        if all(trial.state == TrialState.FAIL and trial.number < self.first_trial for trial in starts):
            self.study.optuna.enqueue_trial(self.plan.space.get_params(self.plan.start), {"start": True})

    def _run_trial(self, trial: optuna.Trial) -> None:
        tell = functools.partial(self.study.optuna.tell, trial, skip_if_finished=True)
        try:
            with send_heartbeats(self.study, trial.number):
                value = self.plan.objective.measure(self._sample_config(trial), self._make_reporter(trial))
        except optuna.TrialPruned:
            value = None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self.study.storage.stop_waiting()
            with contextlib.suppress(UpdateFinishedTrialError, *ERRORS):  # neither may hide a bug or Ctrl-C
                trial.set_user_attr("failure", _format_failure(error))
                tell(state=TrialState.FAIL)
            raise
        tell(value, state=TrialState.PRUNED if value is None else TrialState.COMPLETE)

    def _sample_config(self, trial: optuna.Trial) -> Config:
        # Seeded by the trial's number, so that workers and reruns with one seed never repeat each other.
        self.study.optuna.sampler = SAMPLERS[self.plan.sampler](seed=self.study.derive_seed("sampler", trial.number))
        self._suggest(trial)
        trial.set_user_attr("seed", trial.user_attrs.get("seed", self.study.derive_seed("trial", trial.number)))
        self.claim.close()
        return self.study.build_trial_config(trial)

    def _suggest(self, trial: optuna.Trial) -> None:
        start, space = self.plan.start, self.plan.space
        settings, start_params = start.as_dict(), space.get_params(start)
        for dimension in self.study.dimensions:
            if dimension.name in start_params if is_start(trial) else dimension.applies(settings):
                settings[dimension.name] = dimension.value(_suggest_param(trial, dimension))

    def _make_reporter(self, trial: optuna.Trial) -> Callable[[Evaluation], None]:
        steps, objective, max_cost = itertools.count(1), self.plan.objective, self._get_max_cost()

        def report(evaluation: Evaluation) -> None:
            step = next(steps)
            if evaluation.excess_cost:  # its score is not comparable with those within the limit
                return
            trial.report(objective.progress(evaluation), step)
            if not is_start(trial) and (objective.cost(evaluation) > max_cost or trial.should_prune()):
                raise optuna.TrialPruned

        return report

    def _get_max_cost(self) -> float:
        """A trial that is this long on its way to the target can no longer be among the best."""
        if self.plan.objective.kind == "score" or self.plan.pruner == "none":
            return math.inf
        costs = [trial.values[0] for trial in self.study.rank_trials()]
        return MAX_COST_RATIO * statistics.median(costs) if len(costs) >= STARTUP_TRIALS else math.inf


def _is_retried(trial: FrozenTrial) -> bool:
    return (
        trial.state == TrialState.FAIL
        and get_failure_reason(trial) == DIED
        and len(Retry.retry_history(trial)) < RETRIES
    )


def _suggest_param(trial: optuna.Trial, dimension: Dimension) -> Any:
    span: Any = dimension.distribution
    if dimension.choices:
        return trial.suggest_categorical(dimension.name, span.choices)
    suggest: Any = trial.suggest_int if isinstance(span, IntDistribution) else trial.suggest_float
    return suggest(dimension.name, span.low, span.high, log=span.log, step=span.step)


def _format_failure(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, ClusterWorkerLostError):
        return DIED
    return str(error) if isinstance(error, DivergenceError | UserError) else f"{type(error).__name__}: {error}"
