"""The agent's ``learn``, and the single callback that evaluates, logs and checkpoints.

All is done at the start of a rollout, the one moment at which no transition is half stored. What is due depends only
on the step count and on `Progress`, so a resumed run does exactly what an unbroken one would. The exception is an
evaluation that borrows an instance from training: it runs just before that instance's reset.
"""

import dataclasses
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from numbers import Real
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HumanOutputFormat, Logger

from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.common.envs.step_counts import count_steps
from sb3_lab.config.saved import write_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError, is_user_code_error
from sb3_lab.runs.directory.record import Outputs
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.random_play import score_random_play
from sb3_lab.runs.factory.env_stack import shares_instances
from sb3_lab.runs.factory.instances import ManagedEnv, lend_instance, list_instances, set_reset_hook
from sb3_lab.runs.reporting.display import Display
from sb3_lab.runs.training import memory
from sb3_lab.runs.training.files import RunFiles
from sb3_lab.runs.training.guards import check_weights
from sb3_lab.runs.training.progress import Progress
from sb3_lab.runs.training.setup import RunContext
from sb3_lab.runs.training.signals import Stopped, StopRequest
from sb3_lab.storage.streams import derive_resume_seed

EvaluationHook = Callable[[Evaluation], None]

TICK_SECONDS = 0.2
CHECKPOINT_SECONDS = 30.0
MAX_CHECKPOINT_FRACTION = 0.05  # of the run's time, at most
LOG_ROWS_PER_RUN = 500
FINISH_SECONDS = 2.0  # reserved before a deadline, for the run's files


class _EarlyFinishError(Exception):
    """Ends ``learn`` at once, where returning False from a step would leave an agent that was never evaluated."""


class RecentEpisodes(deque):
    """SB3's ``ep_info_buffer``, passing each episode on as it arrives: steps that end none then cost nothing."""

    listener: Callable[[dict[str, Any]], None] | None = None

    def append(self, episode: dict[str, Any]) -> None:
        super().append(episode)
        if self.listener:
            self.listener(episode)

    def extend(self, episodes: Iterable[dict[str, Any]]) -> None:
        for episode in episodes:
            self.append(episode)


class RunCallback(BaseCallback):
    leaves_model_alone = True  # so our learners need not check for changes after each of its calls

    def __init__(
        self, context: RunContext, progress: Progress, files: RunFiles | None, hook: EvaluationHook | None, verbose: int
    ) -> None:
        super().__init__(verbose)
        self._agent, self._context, self._progress, self._files, self._hook = (
            context.agent,
            context,
            progress,
            files,
            hook,
        )
        self._config: Config = context.config
        self._stop = StopRequest()
        self._outputs = outputs = files.outputs if files else Outputs()
        self._display = Display(self._agent.num_timesteps, self._config.n_timesteps, verbose, outputs.progress_bar)
        shows_tables = verbose > 1 or bool(verbose and outputs.log_interval)
        self._writers = [
            *(files.open_log_writers() if files else []),
            *([HumanOutputFormat(sys.stdout)] * shows_tables),
        ]
        by_steps = self._writers and outputs.log_interval is None
        self._log_interval = max(self._config.n_timesteps // LOG_ROWS_PER_RUN, 1) if by_steps else 0
        self._save_interval = outputs.save_freq
        self._is_history_undecided = memory.is_history_undecided(self._config)
        is_watched = bool(files or verbose) and not isinstance(self._agent, RandomAgent)
        self._lacks_random_score = is_watched and progress.random is None
        self._is_between_rollouts = self._has_timed_out = self._has_lent_mid_episode = False
        self._shares_instances = shares_instances(self._config)
        self._waits_for_episode_end = self._shares_instances and not self._config.offline
        self._latest_evaluation_seconds = 0.0
        self._due_step = self._due_time = 0.0
        self._checkpoint_time = time.perf_counter() + CHECKPOINT_SECONDS

    def run(self) -> None:
        signals = self._stop.handle_signals() if self._files else nullcontext()
        with signals, closing(self._display), closing(self), self._progress.clock.running():
            start_step = self._agent.num_timesteps
            try:
                self._learn()
                self._is_between_rollouts = True
                self._finish_run()
            except Exception as error:
                is_write_error = (
                    self._is_between_rollouts and isinstance(error, OSError) and not is_user_code_error(error)
                )
                has_progress = self._agent.num_timesteps > start_step and not isinstance(error, DivergenceError)
                if self._files and has_progress and not is_write_error:
                    self._write_checkpoint()
                raise
            self._stop.check()

    def close(self) -> None:
        """Cut the agent loose from the run's files, which are about to close, so that its owner can train it on."""
        self._agent.set_logger(Logger(None, []))
        set_reset_hook(self._agent.env, None)
        if isinstance(self._agent.ep_info_buffer, RecentEpisodes):
            self._agent.ep_info_buffer.listener = None

    def _learn(self) -> None:
        self._agent.set_logger(Logger(None, self._writers))
        for row in self._progress.unlogged:
            self._agent.logger.record(*row)
        callbacks = [*self._context.callbacks, self] if self._context.callbacks else self
        # SB3 adds the steps done to the budget, so schedules keep their length.
        remaining = max(self._config.n_timesteps - self._agent.num_timesteps, 0)
        try:
            self._agent.learn(
                remaining, callbacks, log_interval=self._outputs.log_interval or None, reset_num_timesteps=False
            )
        except _EarlyFinishError:
            for callback in self._context.callbacks:
                callback.on_training_end()
        except KeyError as error:  # from SB3's Monitor
            keywords = self._config.monitor_kwargs.info_keywords if self._config.monitor_kwargs else ()
            if is_user_code_error(error) or not any(error.args == (key,) for key in keywords):
                raise
            raise UserError(f"An episode's last info has no {error}. Set it, or edit info_keywords.") from None
        except ValueError, RuntimeError, EOFError, OSError:
            self._stop.check()  # the same signal may have ended a worker
            check_weights(self._agent)  # torch refusing a distribution of NaNs is the symptom, not the cause
            raise

    def _finish_run(self) -> None:
        check_weights(self._agent)
        steps = self._agent.num_timesteps
        self._context.step_counts.by_purpose["training"] = 0 if self._config.offline else steps
        if self._context.scorer and (steps > self._progress.evaluated_at or not self._progress.evaluations):
            self._has_lent_mid_episode = self._shares_instances
            self._evaluate()
        if self._writers and steps > self._progress.logged_at:
            self._log()
        if self._files:
            self._save_periodic_model()
            if self._outputs.keep_checkpoint:
                self._write_checkpoint()
        if self._progress.restore_feasible_weights(self._agent.policy) and self._files:
            self._files.save_evaluation(self._agent, self._progress)
        if self._files:
            self._agent.save(self._files.directory.final_model)
            with self._warn_on_error("the replay buffer"):
                self._files.save_replay_buffer(self._agent)
            self._files.finish(self._context, self._progress, self._has_timed_out)

    def on_step(self) -> bool:
        return True

    _on_step = on_step

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass

    def on_rollout_end(self) -> None:
        pass

    def on_rollout_start(self) -> None:
        if self._is_history_undecided and not memory.is_history_undecided(self._agent):
            self._record_history_length()
        if self._agent.num_timesteps >= self._due_step or time.perf_counter() >= self._due_time:
            self._is_between_rollouts = True
            self._run_due_tasks()
            self._is_between_rollouts = False

    def _record_history_length(self) -> None:
        self._is_history_undecided = False
        recurrent = memory.make_recurrent_config(self._context)
        if self.verbose and self._agent.memory_estimate:
            self._display.show_line(memory.describe_memory(self._agent, recurrent))
        if recurrent:
            raise memory.LongMemoryError(recurrent)
        if self._files:
            with self._warn_on_error("config.yml"):
                write_config(memory.pin_history_length(self._config, self._agent), self._files.directory.config)

    def _on_training_start(self) -> None:
        if hasattr(self._agent, "prepare"):
            with self._stop.interrupt_immediately():  # Nothing has been learned yet that a checkpoint would keep.
                self._agent.prepare()
        if self._waits_for_episode_end:
            set_reset_hook(self._agent.env, self._evaluate_between_episodes)
        if self._files:
            recent = RecentEpisodes(self._agent.ep_info_buffer, self._agent.ep_info_buffer.maxlen)
            recent.listener = self._record_episode
            self._agent.ep_info_buffer = recent

    def _record_episode(self, episode: dict[str, Any]) -> None:
        assert self._files
        self._files.monitor.write(episode, self._progress.clock.wall_seconds, self._agent.num_timesteps)

    def _run_due_tasks(self) -> None:
        steps, progress = self._agent.num_timesteps, self._progress
        rollout_seconds = time.perf_counter() - self._due_time if self._due_time else 0.0
        self._display.show_steps(steps, self._agent.ep_info_buffer)
        if steps > getattr(self._agent, "learning_starts", 0):
            self._display.show_expected_duration(steps)
        evaluation_due = not self._waits_for_episode_end and steps >= self._get_next_evaluation_step()
        if evaluation_due:
            self._evaluate()
        if self._writers and (evaluation_due or steps >= _get_next_multiple(progress.logged_at, self._log_interval)):
            self._log()
        self._check_target()
        self._check_deadline(max(rollout_seconds, 0))
        if self._files:
            self._save_due_files()
        intervals = (self._config.eval_interval, self._log_interval, self._save_interval)
        self._due_step = min(_get_next_multiple(steps, interval) for interval in intervals)
        self._due_time = time.perf_counter() + TICK_SECONDS

    def _check_target(self) -> None:
        is_current = self._progress.evaluated_at == self._agent.num_timesteps
        if is_current and self._progress.has_reached(self._config.target_score):
            raise _EarlyFinishError

    def _check_deadline(self, rollout_seconds: float) -> None:
        """The run was planned to end earlier, but the machine may have slowed down since."""
        # For the next rollout, which cannot be interrupted, the last evaluation and the final score.
        config, budget = self._config, self._context.budget
        planned_seconds = config.eval_episodes * budget.episode_steps * (config.step_seconds or 0) if budget else 0
        evaluation_seconds = 2 * self._latest_evaluation_seconds or planned_seconds * bool(self._context.scorer)
        reserved_seconds = FINISH_SECONDS + rollout_seconds + evaluation_seconds
        if self._context.deadline and time.perf_counter() + reserved_seconds > self._context.deadline:
            self._has_timed_out = True
            self._display.warn(f"max_time ends training at step {self._agent.num_timesteps:,}. --resume continues it.")
            raise _EarlyFinishError

    def _get_next_evaluation_step(self) -> float:
        budget, after = self._context.budget, self._progress.evaluated_at
        earliest = budget.get_earliest_evaluation(self._context.step_counts) if budget else 0
        if math.isinf(earliest):
            return earliest
        return _get_next_multiple(max(after, int(earliest) - 1), self._config.eval_interval)

    def _evaluate_between_episodes(self, instance: ManagedEnv) -> None:
        """Runs inside the step that ends an episode, which the agent has yet to count."""
        agent, step_count = self._agent, self._agent.num_timesteps
        if not self._get_next_evaluation_step() <= step_count + agent.n_envs < self._config.n_timesteps:
            return
        agent.num_timesteps += agent.n_envs
        self._evaluate(instance)
        if self._writers:
            self._log()
        self._has_lent_mid_episode = True  # if the run ends here, this step was never completed
        self._check_target()
        agent.num_timesteps, self._has_lent_mid_episode = step_count, False

    def _lend_instance(self, instance: ManagedEnv | None) -> AbstractContextManager[None]:
        if not self._shares_instances:
            return nullcontext()
        next_seed = derive_resume_seed(self._config.seed or 0, self._agent.num_timesteps)
        return lend_instance(instance or list_instances(self._agent.env)[0], next_seed)

    def _evaluate(self, idle_instance: ManagedEnv | None = None) -> None:
        check_weights(self._agent)
        with self._lend_instance(idle_instance):
            evaluation = self._score()
        self._progress.evaluations.append(evaluation)
        self._progress.keep_feasible_weights(self._agent)
        if self._files:
            self._files.save_evaluation(self._agent, self._progress)
        self._display.show_evaluation(
            evaluation, self._progress.best is evaluation, self._progress.random, self._context.reference
        )
        if self._hook:
            self._hook(evaluation)

    def _score(self) -> Evaluation:
        assert self._context.scorer
        clock = self._progress.clock
        times: dict[str, Any] = {"seconds": clock.seconds, "evaluation_seconds": clock.evaluation_seconds}
        try:
            with clock.evaluating(), self._stop.interrupt_immediately(), count_steps("evaluation"):
                evaluation = self._context.scorer(self._agent)
            self._latest_evaluation_seconds = seconds = clock.evaluation_seconds - times["evaluation_seconds"]
            if self._config.max_env_instances:
                self._context.scorer.close()
            if self._lacks_random_score:
                with clock.evaluating(), self._stop.interrupt_immediately():
                    self._progress.random = score_random_play(self._agent, self._config, seconds)
                self._lacks_random_score = False
        except Stopped:
            self._write_checkpoint()
            raise
        return dataclasses.replace(evaluation, timesteps=self._agent.num_timesteps, **times)

    def _log(self) -> None:
        steps, logger = self._agent.num_timesteps, self._agent.logger
        if self._progress.evaluations and self._progress.evaluated_at == steps:
            latest = self._progress.evaluations[-1]
            logger.record("eval/mean_reward", latest.mean_return)
            logger.record("eval/mean_ep_length", float(latest.lengths.mean()))
            for measure in filter(None, (latest.measure, *latest.info_measures)):
                logger.record(f"eval/{measure.name}", measure.value)
        self._agent.dump_logs()
        self._progress.logged_at = steps

    def _save_due_files(self) -> None:
        assert self._files
        self._files.monitor.flush()
        if self._stop.signal_number:
            self._write_checkpoint()
            self._stop.check()
        if self._save_periodic_model() or time.perf_counter() >= self._checkpoint_time:
            self._write_checkpoint()

    def _save_periodic_model(self) -> bool:
        assert self._files
        steps = self._agent.num_timesteps
        if due := steps >= _get_next_multiple(self._progress.saved_at, self._save_interval):
            check_weights(self._agent)
            self._agent.save(self._files.directory.snapshot(steps))
            self._progress.saved_at = steps
        return due

    def _write_checkpoint(self) -> None:
        assert self._files
        check_weights(self._agent)
        self._progress.unlogged = _get_pending_scalars(self._agent.logger)
        start_time = time.perf_counter()
        with self._warn_on_error("a checkpoint"):
            mid_rollout = self._has_lent_mid_episode or not self._is_between_rollouts
            self._files.save_checkpoint(self._context, self._progress, mid_rollout)
        self._checkpoint_time = start_time + max(
            CHECKPOINT_SECONDS, (time.perf_counter() - start_time) / MAX_CHECKPOINT_FRACTION
        )

    @contextmanager
    def _warn_on_error(self, description: str) -> Iterator[None]:
        """The run may still fit on the disk, or in memory, where a copy of its buffer does not."""
        try:
            yield
        except Exception as error:
            self._display.warn(
                f"Cannot write {description} ({str(error) or type(error).__name__}). Any earlier one is kept."
            )


def _get_pending_scalars(logger: Logger) -> list[tuple[str, Any, tuple[str, ...]]]:
    pending = logger.name_to_value.items()
    return [(key, value, logger.name_to_excluded[key]) for key, value in pending if isinstance(value, Real)]


def _get_next_multiple(steps: int, interval: int) -> float:
    """The first multiple of ``interval`` above ``steps``. An interval of 0 never comes."""
    return (steps // interval + 1) * interval if interval else math.inf
