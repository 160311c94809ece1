"""The progress bar. It reads the study itself, so it counts the trials of every worker on every machine."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from sb3_lab.runs.reporting.display import get_progress_stream
from sb3_lab.studies.tuning.heartbeats import repeat_in_background
from sb3_lab.studies.tuning.study import COUNTED, Study

_STAGES = {"selection": "Retraining the finalists", "report": "Measuring on fresh seeds"}


class ProgressBar:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.bar: Any = None
        self.count: Callable[[], int] = lambda: 0
        self.drawing = threading.RLock()

    @contextlib.contextmanager
    def show(self) -> Iterator[None]:
        total = self.study.plan.n_trials
        self._begin("Searching", "trial", None if math.isinf(total) else total, self._count_finished_trials)
        try:
            with repeat_in_background(self.study, self._refresh):
                yield
            self._refresh()
        finally:
            self.bar.close()

    def confirming(self, stage: str, keys: list[str]) -> None:
        self._begin(_STAGES[stage], "run", len(keys), lambda: len(self.study.optuna.user_attrs.keys() & keys))

    def _begin(self, title: str, unit: str, total: float | None, count: Callable[[], int]) -> None:
        with self.drawing:
            if self.bar is not None:
                self._refresh()
                self.bar.close()
            self.count, hidden = count, not self.study.plan.verbose
            options: dict[str, Any] = {"desc": title, "unit": f" {unit}s", "dynamic_ncols": sys.stderr.isatty()}
            self.bar = tqdm(total=total, initial=count(), disable=hidden, file=get_progress_stream(), **options)

    def _refresh(self) -> None:
        with self.drawing:
            if self.bar.disable:
                return
            done = self.count()
            if done != self.bar.n or self.bar.fp.isatty():  # a log file needs no ticking clock
                self.bar.n = done
                self.bar.refresh()

    def _count_finished_trials(self) -> int:
        if self.bar is not None and (ranked := self.study.rank_trials()):
            self.bar.set_postfix_str(f"best {ranked[0].value:.4g} (trial {ranked[0].number})", refresh=False)
        return len(self.study.trials(*COUNTED))
