"""Telling a trial whose worker died from one that is only delayed.

Workers write heartbeats, and each command watches those of the whole study. It counts the rounds in which it saw no
change and never reads a clock, so time during which it slept or could not reach the database counts against nobody.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from sb3_lab.studies.tuning.database import ERRORS
from sb3_lab.studies.tuning.study import Study

ROUND_SECONDS = 1.0
_RUNNING = sqlalchemy.text(
    "SELECT trial_id, heartbeat FROM trials JOIN studies USING (study_id) LEFT JOIN trial_heartbeats USING (trial_id)"
    " WHERE study_name = :name AND state = 'RUNNING'"
)


@contextlib.contextmanager
def repeat_in_background(study: Study, action: Callable[[], None]) -> Iterator[None]:
    """Repeat ``action`` in the background. A round that fails on the database is skipped."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(ROUND_SECONDS):
            with contextlib.suppress(*ERRORS):
                action()
        study.storage.direct.remove_session()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(ROUND_SECONDS)  # it may be waiting for a server that is gone


def send_heartbeats(study: Study, number: int) -> AbstractContextManager[None]:
    """Show that the trial with this number is alive."""
    study_id = study.storage.get_study_id_from_name(study.plan.name)
    trial_id = study.storage.get_trial_id_from_study_id_trial_number(study_id, number)
    return repeat_in_background(study, functools.partial(study.storage.direct.record_heartbeat, trial_id))


class Watchdog:
    """Fails each running trial that has been silent for the grace period, whether or not it ever had a heartbeat."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.round_counts: Counter[tuple[int, Any]] = Counter()  # of a trial with the same last heartbeat

    def look(self) -> None:
        storage = self.study.storage.direct
        before, self.round_counts = self.round_counts, Counter()  # after a failed look, counting starts again
        with storage.engine.connect() as connection:
            running = [
                (trial_id, beat) for trial_id, beat in connection.execute(_RUNNING, {"name": self.study.plan.name})
            ]
        self.round_counts.update({state: before[state] + 1 for state in running})
        for (trial_id, _), rounds in self.round_counts.items():
            if (rounds - 1) * ROUND_SECONDS >= self.study.plan.grace_seconds:
                with contextlib.suppress(UpdateFinishedTrialError):
                    storage.set_trial_state_values(trial_id, TrialState.FAIL)
