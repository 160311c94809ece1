"""What a run shows while it trains: a bar on a terminal, and a line for each evaluation anywhere."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from sb3_lab.runs.evaluation.evaluations import Evaluation

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {rate_fmt}, {remaining} left{postfix}"
_MAX_FILE_LINES = 20
_SKIPPED_SECONDS, _TIMED_SECONDS = 3.0, 10.0  # the first updates compile
_MIN_REPORTED_SECONDS = 60


def format_duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6_000
        else f"{seconds / 3_600:.1f} h"
    )


class _LineWriter:
    """In a file a bar cannot be drawn over, so each state of it gets a line."""

    _latest = ""

    def write(self, text: str) -> None:
        if text.strip() not in ("", self._latest):
            self._latest = text.strip()
            print(self._latest, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False


def get_progress_stream() -> Any:
    return sys.stderr if sys.stderr.isatty() else _LineWriter()


class Display:
    def __init__(self, done: int, total: int, verbose: int, always_bar: bool = False) -> None:
        self._verbose, self._total = verbose, total
        self._samples: list[tuple[float, int]] = []  # times and steps, for the expected duration
        is_terminal = sys.stderr.isatty()
        hidden = not always_bar and (verbose != 1 or not is_terminal)
        self._bar = tqdm(
            total=total, initial=done, disable=hidden, bar_format=_BAR, unit="", unit_scale=True,
            file=get_progress_stream(),
            dynamic_ncols=is_terminal, leave=False, smoothing=0.05, mininterval=0, maxinterval=math.inf,
            miniters=0 if is_terminal else total / _MAX_FILE_LINES,
        )  # fmt: skip

    def show_steps(self, steps: int, recent_episodes: Sequence[dict[str, Any]]) -> None:
        if self._bar.disable:
            return
        if recent_episodes:
            mean = sum(episode["r"] for episode in recent_episodes) / len(recent_episodes)
            self._bar.set_postfix_str(f"training return {mean:.2f}", refresh=False)
        self._bar.update(min(steps, self._bar.total) - self._bar.n)

    def show_expected_duration(self, steps: int) -> None:
        """Print it once, from the speed of the first seconds of learning."""
        samples, now = self._samples, time.perf_counter()
        if not self._verbose or len(samples) > 2:
            return
        if not samples or now - samples[-1][0] >= (_TIMED_SECONDS if samples[1:] else _SKIPPED_SECONDS):
            samples.append((now, steps))
        if len(samples) > 2:
            seconds = (now - samples[1][0]) * (self._total - steps) / max(steps - samples[1][1], 1)
            if seconds >= _MIN_REPORTED_SECONDS:
                tqdm.write(f"Expected duration: about {format_duration(seconds)} more. --max-time sets a limit.")
                sys.stdout.flush()

    def show_evaluation(
        self, evaluation: Evaluation, is_best: bool, random: Evaluation | None, reference: Evaluation | None
    ) -> None:
        if self._verbose:
            when = f"step {evaluation.timesteps:>{len(f'{self._bar.total:,}')},}  {evaluation.seconds:4.0f} s"
            scores = "  ".join(measure.brief for measure in evaluation.measures)
            if reference:
                scores += f"  vs reference {evaluation.mean_return - reference.mean_return:+z.2f}"
            cut = f"  ({evaluation.cut_episodes} cut off)" if evaluation.cut_episodes else ""
            is_poor = random is not None and not random.excess_cost and evaluation.mean_return <= random.mean_return
            remark = "  (no better than random)" if is_poor else "  (best so far)" * is_best
            remark = "  (above max_cost)" if evaluation.excess_cost else remark
            self.show_line(f"{when}  {scores}{cut}{remark}")

    def show_line(self, line: str) -> None:
        tqdm.write(line)
        sys.stdout.flush()

    def warn(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
