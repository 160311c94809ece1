"""All that a run needs in memory. It is made before anything is written, so that a bad setting leaves no directory."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.envs.channels import remote_workers
from sb3_lab.common.envs.step_counts import StepCounts, get_step_counts
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.budget import EvaluationBudget
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import is_rated
from sb3_lab.runs.evaluation.reference import score_reference
from sb3_lab.runs.evaluation.scoring import Evaluator, get_periodic_seed
from sb3_lab.runs.factory.building import build_as_stored, make_callbacks
from sb3_lab.runs.factory.env_stack import shares_instances
from sb3_lab.runs.training.datasets import attach_dataset, open_dataset
from sb3_lab.runs.training.guards import StepGuard

DEFAULT_THREADS = 1  # small networks lose more to synchronising threads than they gain


@dataclass(frozen=True)
class RunContext:
    """``config`` has its seed, thread count and compile mode pinned, so that it repeats the run."""

    config: Config
    agent: Any
    scorer: Evaluator | None
    callbacks: list[BaseCallback]
    reference: Evaluation | None  # on the episodes of ``scorer``
    step_counts: StepCounts
    budget: EvaluationBudget | None
    deadline: float | None  # a value of ``time.perf_counter``
    dataset: Dataset | None = None
    requested_config: Config | None = None  # of a new run, before anything was pinned

    def back_end(self) -> str:
        compiles = hasattr(self.agent, "will_compile") and self.agent.will_compile(self.config.n_timesteps)
        return "compiled" if compiles else "eager"


@contextmanager
def open_context(config: Config, callback: MaybeCallback = None, deadline: float | None = None) -> Iterator[RunContext]:
    """Build the agent and its environments, and close those afterwards."""
    for name in ("target_score", "reference"):
        if (value := getattr(config, name)) is not None and not config.eval_interval:
            raise UserError(f"{name}={value!r} needs evaluations, but eval_freq={config.eval_freq}. Set --eval-freq.")
    if remote_workers.get() and config.vec_env == "dummy":
        if "vec_env" in config.explicit_names:
            raise UserError("vec_env='dummy' keeps every instance in this process. With --cluster, add --vec-env pool.")
        config = config.changed(vec_env="pool")
    _validate_instance_limit(config)
    seed = secrets.randbelow(1_000_000) if config.seed is None else config.seed
    config = config.pinned().changed(seed=seed, num_threads=config.num_threads or DEFAULT_THREADS)
    budget = EvaluationBudget.from_config(config)
    with ExitStack() as stack:
        stack.enter_context(use_torch_threads(config.num_threads))
        set_random_seed(seed)
        reference = (
            score_reference(config, config.eval_episodes, get_periodic_seed(config), budget)
            if config.reference
            else None
        )
        config, dataset = open_dataset(config)
        set_random_seed(seed)  # An environment's constructor may draw, and must draw the same on resuming.
        # Before the agent, whose seeding then undoes any draw that an environment's constructor made.
        scorer = stack.enter_context(closing(_make_scorer(config, budget))) if config.eval_interval else None
        set_random_seed(seed)
        agent = build_as_stored(config)
        stack.callback(agent.env.close)
        attach_dataset(agent, config, dataset)
        callbacks = [*_make_guards(config), *make_callbacks(config), *_convert_callbacks(callback)]
        yield RunContext(
            _pin_compile(config, agent),
            agent,
            scorer,
            callbacks,
            reference,
            get_step_counts(),
            budget,
            deadline,
            dataset,
        )


def _validate_instance_limit(config: Config) -> None:
    limit = f"max_env_instances={config.max_env_instances}"
    if config.max_env_instances and config.eval_interval and is_rated(config):
        raise UserError(f"{limit}, but ratings play many games at once. Add --eval-freq 0, or drop the limit.")
    if shares_instances(config) and config.vec_env != "dummy":
        raise UserError(
            f"With vec_env={config.vec_env!r}, evaluation needs an instance of its own. "
            f"Set n_envs below {limit}, or add --vec-env dummy."
        )


@contextmanager
def use_torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or DEFAULT_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _convert_callbacks(callback: Any) -> list[BaseCallback]:
    entries = [] if callback is None else callback if isinstance(callback, list | tuple) else [callback]
    for entry in entries:
        if isinstance(entry, type) or not (isinstance(entry, BaseCallback) or callable(entry)):
            raise UserError(f"callback takes instances of BaseCallback, or functions, not {entry!r}.")
    return [entry if isinstance(entry, BaseCallback) else ConvertCallback(entry) for entry in entries]


def _make_scorer(config: Config, budget: EvaluationBudget | None) -> Evaluator:
    scorer = Evaluator(config, config.eval_episodes, get_periodic_seed(config), budget)
    _ = scorer.env  # opening it validates its settings
    if config.max_env_instances:
        scorer.close()
    return scorer


def _pin_compile(config: Config, agent: Any) -> Config:
    """Only False is pinned: True would vouch for user code, and refuse a network that "auto" runs eagerly."""
    if getattr(config, "compile", None) != "auto" or agent.will_compile(config.n_timesteps):
        return config
    agent.compile = False  # so that `predict` rounds as in a resumed run
    return config.changed(compile=False)


def _make_guards(config: Config) -> list[BaseCallback]:
    return [] if config.algorithm.checks_steps else [StepGuard(masked=config.algorithm.masks_each_factor)]
