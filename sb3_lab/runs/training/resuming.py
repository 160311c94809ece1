"""Going on with a run that was stopped, or extending one that finished."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_lab.common.envs.step_counts import StepCounts, count_steps
from sb3_lab.common.utils.cores import use_core_budget
from sb3_lab.common.utils.memory import ignore_memory_pressure
from sb3_lab.config.saved import read_config, write_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.cluster.environments import use_cluster
from sb3_lab.runs.directory.record import Finish, Outputs, RunMetadata, format_train_command, read_record, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.budget import get_allowance
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations
from sb3_lab.runs.reporting.hints import format_command
from sb3_lab.runs.training.checkpoint import back_up_best_model, read_checkpoint, restore_checkpoint, roll_back_logs
from sb3_lab.runs.training.datasets import attach_dataset
from sb3_lab.runs.training.files import RunFiles
from sb3_lab.runs.training.log_writers import require_client
from sb3_lab.runs.training.outcome import Outcome
from sb3_lab.runs.training.progress import Clock, Progress
from sb3_lab.runs.training.setup import RunContext, open_context
from sb3_lab.runs.training.training import assign_tensorboard_directory, continue_training
from sb3_lab.storage.archive import wrap_load_errors
from sb3_lab.storage.atomic import remove_unfinished
from sb3_lab.storage.classes import Trust
from sb3_lab.storage.streams import derive_resume_seed
from sb3_lab.storage.weight_transfer import transfer_scales
from sb3_lab.storage.weights import read_weights

CHANGEABLE = {"n_timesteps", "device", "num_threads", "vec_env", "compile", "target_score", "reference", "dataset"}
CHANGEABLE |= {"max_env_instances", "max_time"}


def resume_run(
    run: RunDirectory | str | Path,
    *,
    changes: Mapping[str, Any] | None = None,
    callback: MaybeCallback = None,
    target: float | None = None,
    outputs: Mapping[str, Any] | None = None,
    trust: Trust = (),
    cluster: Any = None,
    verbose: int = 0,
    flags: Sequence[str] = (),
) -> Outcome | None:
    """Resume the run in the directory ``run`` and train it to its end. Return ``None`` if it has already finished.

    :param changes: Setting overrides. A larger ``n_timesteps`` extends the run; hyperparameters cannot change.
    :param target: A new ``target_score``. Without it, a run that has reached its target continues with none.
    :param outputs: Changes to the fields of the run's `Outputs`.
    :param trust: Your own modules, classes and functions that the run may name.
    :param cluster: A ``distributed.Client`` or a Dask scheduler's address, whose workers step the environment.
    """
    directory = run if isinstance(run, RunDirectory) else RunDirectory.existing(run)
    if "tracking" in (outputs or {}):
        require_client()
    start_time = time.perf_counter()
    with directory.locked(), ignore_memory_pressure(), count_steps("other", StepCounts()):
        record, saved = read_record(directory), read_config(directory.config, trust)
        _validate_unedited(directory, record.settings or {}, saved.as_dict() | record.get_auto_settings())
        changes = {**(changes or {}), **({} if target is None else {"target_score": target})}
        has_reached = record.finish is not None and record.finish.reached_target
        config = _apply_changes(saved, {"target_score": None} | changes if has_reached else changes)
        if record.finish and not _has_remaining_steps(record.finish, saved, config, changes):
            _print_finished(directory, record.finish, trust)
            return None
        remove_unfinished(directory.path)
        deadline = config.max_time and start_time + config.max_time
        with (
            use_core_budget(config.core_budget),
            use_cluster(cluster, config),
            open_context(config.changed(max_time=None), callback, deadline) as built,
        ):
            context, progress = _restore(built, directory, record, saved, trust)
            if hasattr(context.config, "compile"):
                context.agent.compile = context.config.compile  # the saved agent's may still be "auto"
            record = _update_record(record, context.config, outputs or {}, flags)
            record = record.changed(device=str(context.agent.device), back_end=context.back_end())
            write_record(record, directory)
            write_config(context.config, directory.config)
            return continue_training(context, directory, record, progress, None, verbose)


def _validate_unedited(directory: RunDirectory, used: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """A checkpoint holds some settings and not others, so an edit would act in part."""
    edits = [
        f"{key} {used[key]!r}, not {written[key]!r}"
        for key in sorted(used.keys() & written.keys() - CHANGEABLE)
        if json.dumps(used[key], sort_keys=True) != json.dumps(written[key], sort_keys=True)
    ]
    if edits:
        raise UserError(
            f"{directory.config} was edited: the run has {'; '.join(edits)}. Put that back to resume, "
            f"or start a new run from this one: -conf {directory.config} -i {directory}."
        )


def _validate_legacy_unedited(
    directory: RunDirectory, context: RunContext, record: RunMetadata, attributes: Mapping[str, Any]
) -> None:
    """Version 1 of run.json has no settings. The saved agent has most, unless a callback has changed them."""
    if record.settings is None and not context.config.callback:
        built = {key: getattr(context.agent, key, None) for key in context.config.as_dict()}
        numbers = {key: value for key, value in built.items() if type(value) in (int, float)}
        _validate_unedited(
            directory, {key: value for key, value in attributes.items() if type(value) in (int, float)}, numbers
        )


def _apply_changes(saved: Config, changes: Mapping[str, Any]) -> Config:
    config = saved.changed(changes)
    before, after = saved.as_dict(), config.as_dict()
    for key in sorted(before.keys() - CHANGEABLE):
        if before[key] != after[key]:
            raise UserError(
                f"A resumed run keeps its settings, and this one has {key} {before[key]!r}, not {after[key]!r}."
                " To change them, start a new run from it with -i."
            )
    return config


def _has_remaining_steps(finish: Finish, saved: Config, config: Config, changes: Mapping[str, Any]) -> bool:
    """A run that stopped at its target has steps left, which a new total or a higher target lets it use."""
    if not finish.reached_target:
        return config.n_timesteps > finish.budget
    before, now = saved.target_score, config.target_score
    is_higher = now is not None and (before is None or now > before)
    return config.n_timesteps > finish.timesteps and (is_higher or "n_timesteps" in changes)


def _print_finished(directory: RunDirectory, finish: Finish, trust: Trust) -> None:
    longer = format_command("train", "--resume", directory, "-n", 2 * finish.budget, trust=trust)
    print(f"{directory} is finished, at step {finish.timesteps}. To extend it, give a larger total: {longer}")


def _update_record(
    record: RunMetadata, config: Config, outputs: Mapping[str, Any], flags: Sequence[str]
) -> RunMetadata:
    changed = Outputs.model_validate(record.outputs.model_dump() | dict(outputs))
    if record.outputs.tracking:  # The tracked run goes on where it is.
        changed = changed.changed(tracking=record.outputs.tracking)
    events = record.outputs.tensorboard_log
    if events and Path(events).is_dir():
        changed = changed.changed(tensorboard_log=events)
    elif "tensorboard_log" in outputs:
        changed = assign_tensorboard_directory(changed, config)
    elif events:
        print(f"The run's TensorBoard directory {events} is gone, so it logs there no more. -tb DIR starts a new one.")
        changed = changed.changed(tensorboard_log=None)
    commands = [*record.later_commands, format_train_command(flags)] if flags else record.later_commands
    return record.changed(
        outputs=changed, later_commands=commands, settings=config.as_dict() | record.get_auto_settings()
    )


def _restore(
    context: RunContext, directory: RunDirectory, record: RunMetadata, saved: Config, trust: Trust
) -> tuple[RunContext, Progress]:
    checkpoint = read_checkpoint(directory)
    if record.finish and (checkpoint is None or checkpoint["timesteps"] < record.finish.timesteps):
        agent = context.agent.load(directory.final_model, context.agent.env, context.agent.device, trust=trust)
        _validate_legacy_unedited(directory, context, record, vars(agent))
        attach_dataset(agent, context.config, context.dataset)
        context = dataclasses.replace(context, agent=agent)
        return context, _restore_from_final_model(context, directory, record, record.finish)
    with wrap_load_errors(directory.checkpoint):
        if checkpoint:
            planned = (record.settings or saved.as_dict())["n_timesteps"]
            if context.config.n_timesteps < min(checkpoint["timesteps"], planned):
                raise UserError(
                    f"n_timesteps={context.config.n_timesteps}, but {directory} "
                    f"has done {checkpoint['timesteps']} steps already. -n is the total: give more."
                )
            _validate_legacy_unedited(directory, context, record, checkpoint["agent"]["attributes"])
        progress = (
            _restore_from_checkpoint(context, checkpoint, record) if checkpoint else _restart_run(context, directory)
        )
    roll_back_logs(directory, record, checkpoint, progress)
    return context, progress


def _restore_from_checkpoint(context: RunContext, checkpoint: Mapping[str, Any], record: RunMetadata) -> Progress:
    _print_resuming(checkpoint["timesteps"], context.config)
    context.step_counts.add_state(checkpoint)
    if reasons := restore_checkpoint(context, checkpoint, record):
        print("It may not equal an unbroken run:", *reasons, sep="\n  ", flush=True)
    return Progress.from_state(checkpoint["progress"])


def _restart_run(context: RunContext, directory: RunDirectory) -> Progress:
    _print_resuming(0, context.config)
    print("The run has no checkpoint, so it starts again with the same seed.", flush=True)
    if directory.initial_model.exists():
        context.agent.warm_start(directory.initial_model)
        transfer_scales(context.agent, stored := read_weights(directory.initial_model))
        # That file has every layer, also where the run took only some.
        context.agent.is_pretrained = stored["attributes"].get("is_pretrained", False)
    return Progress()


def _restore_from_final_model(
    context: RunContext, directory: RunDirectory, record: RunMetadata, finish: Finish
) -> Progress:
    step_count, clock = finish.timesteps, Clock(finish.seconds, finish.evaluation_seconds)
    progress = Progress(_recover_evaluations(directory), clock, logged_at=step_count, saved_at=step_count)
    _print_resuming(step_count, context.config)
    context.step_counts.add_state(record.model_dump())
    print("Its checkpoint was not kept (see --keep-checkpoint), so it goes on from the final model.", flush=True)
    if not progress.evaluations:  # nothing says how good the best model is
        back_up_best_model(directory)
    context.agent.set_random_seed(derive_resume_seed(context.agent.seed, step_count))
    if directory.replay_buffer.exists():
        context.agent.load_replay_buffer(directory.replay_buffer)
    elif not context.dataset and (steps := count_refill_steps(context.agent, context.config)):
        print(f"Refilling the replay buffer with {steps:,} extra steps of the agent's own play.", flush=True)
        with clock.running():
            context.step_counts.by_purpose["refill"] += refill_buffer(context.agent, steps)
    # From here on the run is an unfinished one like any other, and needs a point to come back to.
    with closing(RunFiles(directory, context.config, record)) as files:
        files.save_checkpoint(context, progress)
    return progress


def _recover_evaluations(directory: RunDirectory) -> list[Evaluation]:
    try:
        return read_evaluations(directory.evaluations)
    except UserError:
        kept = directory.evaluations.replace(directory.evaluations.with_suffix(".unreadable"))
        print(f"{directory.evaluations} cannot be read, so it begins anew. The old file is {kept}.", flush=True)
        return []


def _print_resuming(step_count: int, config: Config) -> None:
    print(f"Resuming from step {step_count} of {config.n_timesteps}", flush=True)


REFILL_FRACTION = 0.25


def count_refill_steps(agent: Any, config: Config) -> int:
    """Whole rollouts, so that the first updates do not overfit a handful of transitions. 0 with no buffer."""
    if getattr(agent, "replay_buffer", None) is None:
        return 0
    added_steps, rollout_steps = config.n_timesteps - agent.num_timesteps, agent.n_envs * agent.train_freq.frequency
    steps = min(REFILL_FRACTION * added_steps, get_allowance(config, "refill", added_steps))
    return max(int(min(steps, agent.buffer_size, agent.num_timesteps)) // rollout_steps * rollout_steps, 0)


def refill_buffer(agent: Any, steps: int) -> int:
    """Collect ``steps`` transitions of the agent's own play, with no update, and return how many it took."""
    step_count, gradient_steps = agent.num_timesteps, agent.gradient_steps
    agent.gradient_steps = 0
    agent.set_logger(Logger(None, []))
    agent.learn(steps, log_interval=None, reset_num_timesteps=False)
    collected_count = agent.num_timesteps - step_count
    agent.num_timesteps, agent.gradient_steps = step_count, gradient_steps
    return collected_count
