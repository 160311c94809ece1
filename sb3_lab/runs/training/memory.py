"""Recording the result of ``history_length: auto``, or restarting the run with a recurrent policy."""

import functools
import time
from collections.abc import Callable
from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.runs.training.setup import RunContext

RECURRENT_ALGORITHM = "ppo-lstm"


class LongMemoryError(Exception):
    """Ends a run whose task needs a longer memory than a window. ``config`` is for the run that replaces it."""

    def __init__(self, config: Config) -> None:
        super().__init__(f"{config.env} needs {config.algo}")
        self.config = config


def restart_on_long_memory[Train: Callable[..., Any]](train: Train) -> Train:
    @functools.wraps(train)
    def train_or_restart(config: Config, **options: Any) -> Any:
        start_time = time.perf_counter()
        try:
            return train(config, **options)
        except LongMemoryError as error:
            recurrent = error.config
        if config.max_time:
            recurrent = recurrent.changed(max_time=max(config.max_time - (time.perf_counter() - start_time), 1))
        if options.get("flags") and config.seed is None:
            options["flags"] = [*options["flags"], "--seed", str(recurrent.seed)]
        return train(recurrent, **options)

    return train_or_restart  # type: ignore[return-value]


def is_history_undecided(config_or_agent: Any) -> bool:
    return getattr(config_or_agent, "history_length", None) == "auto"


def pin_history_length(config: Config, agent: Any) -> Config:
    return config.changed(history_length=agent.history_length) if is_history_undecided(config) else config


def make_recurrent_config(context: RunContext) -> Config | None:
    """None unless the window is too short, and the user chose neither the algorithm nor any of its settings."""
    agent, requested, estimate = context.agent, context.requested_config, context.agent.memory_estimate
    if requested is None or estimate is None or estimate.required_steps <= estimate.history_length:
        return None
    config = requested.replace_default_algorithm(RECURRENT_ALGORITHM, spent_steps=agent.num_timesteps)
    if config and not config.max_env_instances:
        config = config.changed(vec_env=context.config.vec_env)
    return config and config.changed(seed=agent.seed, step_seconds=context.config.step_seconds, requires_state=True)


def describe_memory(agent: Any, recurrent: Config | None) -> str:
    estimate = agent.memory_estimate
    if recurrent:
        decision = f"That is too long for a window, so the run starts again with {RECURRENT_ALGORITHM}."
    elif estimate.history_length:
        decision = f"The policy gets history_length={estimate.history_length}, which predict() carries in its state."
        if estimate.required_steps > estimate.history_length:
            decision += f" For a longer memory, use --algo {RECURRENT_ALGORITHM}."
    else:
        decision = "The policy is stateless."
    return f"Memory: {estimate.description}. {decision}"
