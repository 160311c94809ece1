"""Measuring what a step costs, and fitting a new run's length and evaluations to that and to ``max_time``."""

import bisect
import math
import statistics
import sys
import time
from contextlib import closing, suppress
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.common.envs.batched import is_batched
from sb3_lab.common.envs.step_counts import FAILURE_KEY, count_steps, record_steps
from sb3_lab.common.evaluation import MaskedAgent, MaskTracker
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.config.datasets import load_dataset
from sb3_lab.config.environments import is_atari
from sb3_lab.config.instance_limit import apply_instance_limit
from sb3_lab.config.settings import COSTLY_STEP_SECONDS, Config
from sb3_lab.config.tasks import get_env_kwargs
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.budget import DEFAULT_OVERHEAD, EvaluationBudget
from sb3_lab.runs.evaluation.measures import is_rated
from sb3_lab.runs.factory.building import build_as_stored
from sb3_lab.runs.factory.env_stack import make_env, shares_instances
from sb3_lab.runs.factory.instances import list_instances
from sb3_lab.runs.factory.placement import MAX_WAITING_WORKERS, count_workers, get_user_variables, runs_user_code
from sb3_lab.runs.training.datasets import (
    attach_dataset,
    count_demonstration_steps,
    count_pretrain_updates,
    open_dataset,
)
from sb3_lab.runs.training.memory import is_history_undecided
from sb3_lab.runs.training.setup import use_torch_threads
from sb3_lab_envs.registry import get_game_name

MAX_TIMED_STEPS = 9
# Windows counts CPU time in ticks of 1/64 s. Costly steps are timed until one tick is below MAX_WAITING_LOAD.
MIN_TIMED_SECONDS = 0.08 if sys.platform == "win32" else 0.0
MIN_DEFAULT_STEPS = 10_000
MIN_POOL_STEPS = 20_000  # fewer cheap steps do not repay starting the workers
MIN_EPISODES_PER_INSTANCE, MIN_COMPUTING_INSTANCES = 2, 4
MIN_WAIT_SECONDS = 0.001  # for each transition; below it the updates dominate, and more instances only learn worse
MAX_WAITING_LOAD = 0.25  # the CPU time of a step that mostly waits, as a fraction of its duration
TIME_MARGIN = 0.85  # the fraction of the remaining time that is planned
PRETRAIN_FRACTION = 0.4  # of the planned time, at most
OFFLINE_FRACTION = 0.7  # of the planned time. Behaviour cloning and the estimates take the rest
CALIBRATION_FRACTION, MAX_CALIBRATION_SECONDS = 0.02, 10.0
_DRY_RUN_EPISODE_STEPS = 20


def plan_run(config: Config, deadline: float | None, timing: tuple[float, str] | None = None) -> Config:
    """Return ``config`` with all that was measured pinned.

    ``deadline`` is a value of ``time.perf_counter``, and ``timing`` an earlier result of `measure_step`.
    """
    config = apply_instance_limit(config)
    if config.offline and not deadline:  # n_timesteps counts updates
        return config
    with count_steps("timing"):
        seconds, vec_env = config.step_seconds or 0.0, "dummy"
        chooses_workers = config.step_seconds is None and "vec_env" not in config.explicit_names
        if config.step_seconds is None or (deadline and not seconds):
            seconds, vec_env = timing or measure_step(config)
        if config.step_seconds is None:  # The exact cost of a cheap step would make each run's config differ.
            config = config.changed(step_seconds=float(f"{seconds:.2g}") if seconds >= COSTLY_STEP_SECONDS else 0.0)
        is_budgeted = config.has_costly_steps or bool(deadline and seconds and not _is_batched(config))
        if is_budgeted and not config.explicit_names & {"eval_episodes", "final_episodes", "max_overhead"}:
            config = config.changed(max_overhead=DEFAULT_OVERHEAD)
            config = config if "eval_freq" in config.explicit_names else config.changed(eval_freq=None)
        if (config.has_costly_steps or config.max_overhead) and (config.shared_policy or _is_batched(config)):
            with closing(make_env(config.pinned().changed(vec_env="dummy"), 1, 0)) as env:
                config = config.changed(min_batch_rows=env.num_envs)
        if config.has_costly_steps and config.follows_task and not (deadline or "n_timesteps" in config.explicit_names):
            steps = round(config.n_timesteps * COSTLY_STEP_SECONDS / (config.step_seconds or seconds), -3)
            config = _set_length(config, min(max(int(steps), MIN_DEFAULT_STEPS), config.n_timesteps))
        vec_env = vec_env if chooses_workers and not config.offline else "dummy"
        if deadline:
            config = _fit_to_deadline(config, seconds, deadline, vec_env).changed(max_time=None)
        else:
            config = _choose_workers(config, vec_env)
    if (budget := EvaluationBudget.from_config(config)) and "eval_episodes" not in config.explicit_names:
        config = config.changed(eval_episodes=budget.count_periodic_episodes())
    return config


def estimate_env_seconds(config: Config, step_seconds: float) -> float:
    """The time that a whole run spends inside its environments."""
    worker_count = count_workers(config, config.n_envs, training=True) or 1
    overhead = (config.max_overhead or DEFAULT_OVERHEAD) if config.eval_interval else 0
    serial_fraction = math.ceil(config.n_envs / worker_count) / config.n_envs
    training_steps = (0 if config.offline else config.n_timesteps * serial_fraction) + count_demonstration_steps(config)
    return step_seconds * (training_steps + overhead * config.n_timesteps)


def _is_batched(config: Config) -> bool:
    return is_batched(config.env_spec, get_env_kwargs(config))


def _choose_workers(config: Config, vec_env: str) -> Config:
    """Pin ``vec_env`` and ``n_envs``. Neither depends on the number of cores, since both can change the results."""
    if vec_env == "dummy":
        return config
    if not config.has_costly_steps:
        is_worthwhile = not (runs_user_code(config) or shares_instances(config)) and config.n_envs > 1
        return config.changed(vec_env="pool") if is_worthwhile and config.n_timesteps >= MIN_POOL_STEPS else config
    n_envs, is_free = config.n_envs, config.follows_task and "n_envs" not in config.explicit_names
    if is_free and "episode" not in str(getattr(config, "train_freq", "")):
        episode_steps = config.env_kwargs.get("max_episode_steps") or config.env_spec.max_episode_steps or 200
        useful_count = min((config.step_seconds or 0) / MIN_WAIT_SECONDS, MAX_WAITING_WORKERS)
        count = min(
            useful_count if vec_env == "subproc" else MIN_COMPUTING_INSTANCES,
            config.n_timesteps / (MIN_EPISODES_PER_INSTANCE * episode_steps),
        )
        n_envs = max(int(count) // 2 * 2, n_envs)
    if limit := config.max_env_instances:  # an instance in a worker cannot be lent to evaluation
        n_envs = min(n_envs, limit - bool(config.eval_interval))
        if n_envs < (2 if is_free else config.n_envs):
            return config
    return config.changed({"vec_env": vec_env} | ({"n_envs": n_envs} if is_free else {}))


def _set_length(config: Config, n_timesteps: int) -> Config:
    """The default presets fit their update rate and warm-up to it. Any other preset's warm-up is scaled."""
    changes = {"n_timesteps": n_timesteps}
    if hasattr(config, "learning_starts") and not (config.follows_task or "learning_starts" in config.explicit_names):
        changes["learning_starts"] = config.learning_starts * n_timesteps // config.n_timesteps
    return config.changed(changes)


def measure_step(config: Config) -> tuple[float, str]:
    """The median duration of a timestep, or 0 for a task known to be cheap, and a ``vec_env`` for them.

    Preemption does not move the median. It can look like waiting, so the CPU time is compared with the shortest step.
    """
    durations, cpu_seconds, row_count, is_separable = list[float](), 0.0, 1, False
    with suppress(Exception):  # the run itself reports a faulty environment
        spec = config.env_spec
        if get_game_name(spec.id) or is_atari(spec) or is_rated(config):
            return 0.0, "dummy"
        n_envs = None if _is_batched(config) else 1  # a batch's rows share the cost of a step
        with closing(MaskTracker(make_env(config.pinned().changed(vec_env="dummy"), n_envs, 0))) as env:
            player, observations = MaskedAgent(RandomAgent(env=env.venv), env), env.reset()
            variables, row_count = get_user_variables(), env.num_envs
            for index in range(max(config.n_timesteps // (100 * row_count), 3)):
                shortest = min(durations, default=0)
                is_imprecise = shortest >= COSTLY_STEP_SECONDS and index * shortest < MIN_TIMED_SECONDS
                if index >= MAX_TIMED_STEPS and not is_imprecise:
                    break
                actions, start_time = player.predict(observations)[0], time.perf_counter()
                start_cpu_time = time.process_time()
                observations, _, _, infos = env.step(actions)
                if FAILURE_KEY not in infos[0]:  # a step that raised includes reopening the instance
                    cpu_seconds += time.process_time() - start_cpu_time
                    durations.append(time.perf_counter() - start_time)
            # A counter or a log in the user's module would be written in a worker's copy, where nobody reads it.
            is_separable = variables.items() <= get_user_variables().items() and not _is_batched(config)
    is_waiting = cpu_seconds < MAX_WAITING_LOAD * len(durations) * min(durations, default=0)
    vec_env = ("subproc" if is_waiting else "pool") if is_separable else "dummy"
    return statistics.median_low(durations or [0.0]) / row_count, vec_env


class _DryRunEnv(TransparentWrapper):
    """Repeats the first observation, so that timing the learner takes no step of the simulator."""

    first_reset: Any = None
    dry_step_count = 0

    def reset(self, **kwargs: Any) -> Any:
        self.first_reset = self.first_reset or self.env.reset(**kwargs)
        return self.first_reset

    def step(self, action: Any) -> Any:
        self.dry_step_count += 1
        observation, info = self.first_reset
        return observation, 0.0, False, self.dry_step_count % _DRY_RUN_EPISODE_STEPS == 0, dict(info)


class _RolloutTimer(BaseCallback):
    """Times collection and updates for ``duration`` seconds. It skips the warm-up, and the rollouts that compile."""

    def __init__(self, duration: float) -> None:
        super().__init__()
        self.duration, self.skipped_count = duration, 0
        self.collection_seconds = self.update_seconds = self.start_time = self.end_time = 0.0
        self.first_step = self.step_count = 0

    def _on_step(self) -> bool:
        return self.collection_seconds + self.update_seconds < self.duration

    def _on_rollout_start(self) -> None:
        now, steps = time.perf_counter(), self.model.num_timesteps
        if self.skipped_count < 2:
            self.skipped_count += steps > getattr(self.model, "learning_starts", -1)
            self.first_step = steps
        else:
            self.collection_seconds += self.end_time - self.start_time
            self.update_seconds += now - self.end_time
            self.step_count = steps - self.first_step
        self.start_time = now

    def _on_rollout_end(self) -> None:
        self.end_time = time.perf_counter()


def _time_learner(config: Config, is_dry_run: bool, duration: float) -> _RolloutTimer:
    config = config.pinned().changed(seed=0, monitor_kwargs=None, vec_env="dummy" if is_dry_run else config.vec_env)
    if getattr(config, "overlap", False):  # which would count the updates as collection
        config = config.changed(overlap=False)
    if hasattr(config, "learning_starts"):
        warmup_steps = 2 * _DRY_RUN_EPISODE_STEPS * config.n_envs
        config = config.changed(learning_starts=warmup_steps if is_dry_run else min(config.learning_starts, 1_000))
    agent = build_as_stored(config.changed(history_length=0) if is_history_undecided(config) else config)
    with closing(agent.env), use_torch_threads(config.num_threads):
        if config.dataset:
            attach_dataset(agent, *open_dataset(config.changed(pretrain_updates=0)))
        for instance in list_instances(agent.env) * is_dry_run:
            instance.env = _DryRunEnv(instance.env)
        agent.learn(config.n_timesteps, timer := _RolloutTimer(duration), log_interval=None)
    record_steps(0 if is_dry_run else agent.num_timesteps)
    return timer


def _get_update_rate(config: Config) -> float:
    """Proportional to the time spent on updates for each transition."""
    frequency, gradient_steps = getattr(config, "train_freq", None), getattr(config, "gradient_steps", -1)
    return gradient_steps / (frequency * config.n_envs) if isinstance(frequency, int) and gradient_steps > 0 else 1.0


def _fit_to_deadline(config: Config, step_seconds: float, deadline: float, vec_env: str) -> Config:
    """The longest run, up to ``n_timesteps``, that ends in time. Its schedules are fractions of that length."""
    start_time = time.perf_counter()
    duration = min(CALIBRATION_FRACTION * max(deadline - start_time, 1), MAX_CALIBRATION_SECONDS)

    def resize_run(n_timesteps: int) -> Config:
        return _choose_workers(_set_length(config, n_timesteps), vec_env)  # a shorter run may get fewer instances

    env_seconds = estimate_env_seconds(_choose_workers(config, vec_env), step_seconds)
    fraction = min((deadline - start_time) / env_seconds, 1) if env_seconds else 1
    timed = resize_run(max(int(fraction * config.n_timesteps), min(config.n_timesteps, 1_000)))
    is_dry_run = config.offline or (step_seconds > 0 and not _is_batched(config))
    timer = _time_learner(timed, is_dry_run, duration)
    setup_seconds = time.perf_counter() - start_time - timer.collection_seconds - timer.update_seconds
    remaining = deadline - time.perf_counter()
    if remaining <= 0:
        raise UserError(f"max_time is too short: setting up took {-remaining:.0f} s more than that. Raise --max-time.")
    available = TIME_MARGIN * remaining - min(setup_seconds, 0.1 * remaining)  # compiled code is cached by now
    if config.offline:
        available *= OFFLINE_FRACTION
    elif config.dataset or config.demonstrations:
        update_seconds = max(timer.update_seconds, 1e-9) / max(timer.step_count, 1) / _get_update_rate(timed)
        if (update_count := config.pretrain_updates) is None:
            row_count = count_demonstration_steps(config) or len(load_dataset(config.as_dict()))
            update_count = min(count_pretrain_updates(row_count), int(PRETRAIN_FRACTION * available / update_seconds))
        config = config.changed(pretrain_updates=update_count)
        available -= update_count * update_seconds

    def estimate_seconds(n_timesteps: int) -> float:
        candidate = resize_run(n_timesteps)
        collection = timer.collection_seconds * (max(timed.n_envs / candidate.n_envs, 1) + DEFAULT_OVERHEAD)
        updates = timer.update_seconds * _get_update_rate(candidate) / _get_update_rate(timed)
        learner_seconds = n_timesteps * (collection + updates) / max(timer.step_count, 1)
        return learner_seconds + estimate_env_seconds(candidate, step_seconds) * is_dry_run

    lengths = range(1, config.n_timesteps + 1)
    return resize_run(max(bisect.bisect(lengths, available, key=estimate_seconds), 1))
