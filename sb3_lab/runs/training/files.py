"""Everything that a live run writes to its directory."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter

from sb3_lab.common.spaces.structure import iterate_leaves
from sb3_lab.config.settings import Config
from sb3_lab.runs.directory.monitor import MonitorWriter, read_monitor
from sb3_lab.runs.directory.record import Finish, RunMetadata, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation, write_evaluations
from sb3_lab.runs.evaluation.reference import summarize_reference
from sb3_lab.runs.reporting.tables import ResultFiles
from sb3_lab.runs.training.checkpoint import write_checkpoint
from sb3_lab.runs.training.log_writers import EventWriter, Tracker
from sb3_lab.runs.training.progress import Progress
from sb3_lab.runs.training.setup import RunContext

MAX_CHEAP_BUFFER_BYTES = 50_000_000  # of observations


class RunFiles:
    def __init__(self, directory: RunDirectory, config: Config, record: RunMetadata) -> None:
        self.directory, self._config, self._record = directory, config, record
        self.outputs, self._results = record.outputs, ResultFiles(directory.path)
        keywords = config.monitor_kwargs.info_keywords if config.monitor_kwargs else ()
        self.monitor = MonitorWriter(directory.monitor, config.env, keywords)
        events = record.outputs.tensorboard_log
        self._events = EventWriter(Path(events), record.id) if events else None
        self._writers: list[KVWriter] = [self._events] if self._events else []

    def open_log_writers(self) -> list[KVWriter]:
        if self.outputs.tracking:
            self._writers.append(Tracker(self.directory, self._config, self._record))
        return self._writers

    def save_evaluation(self, agent: Any, progress: Progress) -> None:
        if progress.best is progress.evaluations[-1]:
            self._results.write(self.directory.best_model.name, agent.save)
        self._results.write(self.directory.evaluations.name, lambda path: write_evaluations(path, progress.evaluations))

    def save_checkpoint(self, context: RunContext, progress: Progress, mid_rollout: bool = False) -> None:
        """Note how far the other files had come too: they run ahead of the last checkpoint, and must be taken back."""
        self._results.restore_names()
        best = self._results.paths.get(self.directory.best_model.name, self.directory.best_model)
        logs = {
            "mid_rollout": mid_rollout,
            "progress": progress.get_state(),
            **context.step_counts.get_state(),
            "monitor_size": self.monitor.sync(),
            "event_sizes": self._events.sizes() if self._events else {},
            "best_model": np.fromfile(best, dtype=np.uint8) if best.exists() else None,
        }
        write_checkpoint(self.directory, context, logs)

    def save_replay_buffer(self, agent: Any) -> None:
        """Keep the buffer, unless it is large and cheap to collect again."""
        if self._config.offline or (buffer := getattr(agent, "replay_buffer", None)) is None:
            return
        parts = (part for _, part in iterate_leaves(agent.observation_space))
        observation_bytes = sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)
        is_small = buffer.size() * buffer.n_envs * observation_bytes <= MAX_CHEAP_BUFFER_BYTES
        if is_small or self.outputs.save_replay_buffer or self._config.has_costly_steps:
            agent.save_replay_buffer(self.directory.replay_buffer)
        else:  # that of a shorter run, which this one extends
            self.directory.replay_buffer.unlink(missing_ok=True)

    def finish(self, context: RunContext, progress: Progress, timed_out: bool) -> None:
        """The record comes after all that it promises, the final model too, and the checkpoint goes last."""
        self.monitor.sync()
        self._results.restore_names()
        if progress.evaluations or not self._config.offline:
            self._draw_curve(progress, context.reference)
        times = {"seconds": progress.clock.seconds, "evaluation_seconds": progress.clock.evaluation_seconds}
        reached = progress.has_reached(self._config.target_score)
        reference = summarize_reference(progress.evaluations[-1], context.reference) if context.reference else None
        finish = Finish(
            budget=context.agent.num_timesteps if timed_out else self._config.n_timesteps,
            timesteps=context.agent.num_timesteps,
            reached_target=reached,
            reference=reference,
            **times,
        )
        write_record(self._record.changed(finish=finish, **context.step_counts.get_state()), self.directory)
        if not self.outputs.keep_checkpoint:
            with contextlib.suppress(PermissionError):  # another program has it open
                self.directory.checkpoint.unlink(missing_ok=True)

    def close(self) -> None:
        self.monitor.close()
        for writer in self._writers:
            writer.close()

    def _draw_curve(self, progress: Progress, reference: Evaluation | None) -> None:
        from sb3_lab.runs.reporting.curve import draw_curve  # matplotlib is slow to import

        results = self._config, read_monitor(self.directory.monitor), progress.evaluations, progress.random, reference
        self._results.write(self.directory.curve.name, lambda path: draw_curve(path, *results))
