"""Writing and restoring a checkpoint: the agent, the callbacks, and the logs, which are rolled back to it."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback, EventCallback

from sb3_lab.errors import UserError
from sb3_lab.runs.directory.record import RunMetadata, get_versions
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import read_evaluations, write_evaluations
from sb3_lab.runs.reporting.tables import ResultFiles
from sb3_lab.runs.training.log_writers import truncate_events
from sb3_lab.runs.training.progress import Progress
from sb3_lab.runs.training.setup import RunContext
from sb3_lab.storage import fields
from sb3_lab.storage.archive import UnstorableError, read_archive, write_archive
from sb3_lab.storage.atomic import atomic_write
from sb3_lab.storage.resume import InexactResumeWarning, begin_new_episodes
from sb3_lab.storage.tree import copy_tree
from sb3_lab.storage.values import decode

KIND = "checkpoint"
_BASE_ATTRIBUTES = frozenset({*vars(EventCallback()), "model"})


def write_checkpoint(directory: RunDirectory, context: RunContext, logs: Mapping[str, Any]) -> None:
    state = {
        "timesteps": context.agent.num_timesteps,
        "agent": context.agent.get_state(),
        "callbacks": [[type(callback).__name__, _get_callback_state(callback)] for callback in context.callbacks],
        "system": _describe_system(context),
        **logs,
    }
    try:
        write_archive(directory.checkpoint, KIND, state)
    except UnstorableError:  # Most likely a wrapper hoards something. New episodes cost less than no checkpoint.
        write_archive(directory.checkpoint, KIND, state | {"agent": state["agent"] | {"environment": None}})


def read_checkpoint(directory: RunDirectory) -> dict[str, Any] | None:
    if not directory.checkpoint.exists():
        return None
    # Windows cannot replace a file that is mapped, so only the agent, which copies what it takes, gets views.
    state = read_archive(directory.checkpoint, KIND, mapped=True)
    return {name: part if name == "agent" else copy_tree(part) for name, part in state.items()}


def restore_checkpoint(context: RunContext, checkpoint: Mapping[str, Any], record: RunMetadata) -> list[str]:
    """Put the agent and the callbacks back. Returns the reasons, if any, why the run may not equal an unbroken one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InexactResumeWarning)
        episodes_restored = context.agent.set_state(checkpoint["agent"])
    reasons = (
        [] if episodes_restored else [f"The state of {context.config.env} cannot be saved, so a new episode begins."]
    )
    if episodes_restored and checkpoint.get("mid_rollout"):  # Some environments may have stepped, and others not.
        begin_new_episodes(context.agent)
        reasons.append("An exception interrupted a rollout, so new episodes begin.")
    for warning in caught:
        if warning.category is InexactResumeWarning:
            reasons.append(str(warning.message))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    before, now = checkpoint.get("system", record.versions), _describe_system(context)
    if changes := [
        f"{name} was {before[name]}, now {now[name]}" for name in now if before.get(name, now[name]) != now[name]
    ]:
        reasons.append(f"Numbers may round differently: {'; '.join(changes)}.")
    return [*reasons, *_restore_callbacks(context.callbacks, checkpoint.get("callbacks", []))]


def _describe_system(context: RunContext) -> dict[str, Any]:
    """All that can change the arithmetic without being a fixed setting of the run."""
    settings = {name: getattr(context.config, name, None) for name in ("num_threads", "compile", "vec_env")}
    machine = {"processor": torch.backends.cpu.get_cpu_capability(), "device": context.agent.device.type}
    return get_versions() | machine | settings


def _get_callback_state(callback: BaseCallback) -> dict[str, Any]:
    """Of a user's callback only its calls are counted on, since its numbers may speak of things that are gone."""
    state: dict[str, Any] = {"fields": {"n_calls": callback.n_calls}}
    if fields.has_state_methods(callback):
        with contextlib.suppress(Exception):  # it then starts from scratch, and resuming says so
            state["own"] = fields.encode_object_state(callback)
    elif not fields.is_user_code(type(callback)):
        state["fields"] |= fields.get_numeric_fields(callback, _BASE_ATTRIBUTES)[0]
    return state


def _restore_callbacks(callbacks: list[BaseCallback], saved: list[Any]) -> list[str]:
    reasons, unused = [], list(saved)
    for callback in callbacks:
        name = type(callback).__name__
        entry = next((entry for entry in unused if entry[0] == name), None)
        state = unused.pop(unused.index(entry))[1] if entry else {"fields": {}}
        fields.restore_fields(callback, state["fields"])
        if "own" in state and fields.has_state_methods(callback):
            callback.set_state(decode(state["own"]))  # type: ignore[attr-defined]
        elif fields.is_user_code(type(callback)):
            lost = ", as its attributes cannot be saved" * bool(vars(callback).keys() - _BASE_ATTRIBUTES)
            reasons.append(f"The callback {name} starts from scratch{lost}. Give it get_state() and set_state(state).")
    return reasons + [f"The run had the callback {name}, which it now lacks." for name, _ in unused]


def roll_back_logs(
    directory: RunDirectory, record: RunMetadata, checkpoint: Mapping[str, Any] | None, progress: Progress
) -> None:
    """With no checkpoint, back to the start."""
    checkpoint = checkpoint or {"monitor_size": 0, "event_sizes": {}, "best_model": None}
    if checkpoint["monitor_size"] > (directory.monitor.stat().st_size if directory.monitor.exists() else 0):
        print(
            f"{directory.monitor} was cut short, so it lacks some episodes. Training does not depend on it.", flush=True
        )
    elif directory.monitor.exists():
        os.truncate(directory.monitor, checkpoint["monitor_size"])
    if record.outputs.tensorboard_log:
        truncate_events(Path(record.outputs.tensorboard_log), record.id, checkpoint["event_sizes"])
    best = None if checkpoint["best_model"] is None else checkpoint["best_model"].tobytes()
    if directory.best_model.exists() and directory.best_model.read_bytes() != best:
        back_up_best_model(directory)
    if best is not None and not directory.best_model.exists():
        with atomic_write(directory.best_model) as file:
            file.write(best)
    if progress.evaluations:
        ResultFiles(directory.path).write(
            directory.evaluations.name, lambda path: write_evaluations(path, progress.evaluations)
        )
    else:
        directory.evaluations.unlink(missing_ok=True)


def back_up_best_model(directory: RunDirectory) -> None:
    """It may be hours of work, and a run that takes another path from here never makes it again."""
    if directory.best_model.exists():
        stem = f"best_model_in_{_get_last_evaluated_step(directory)}_steps"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        kept = next(path for name in names if not (path := directory.path / f"{name}.zip").exists())
        directory.best_model.replace(kept)
        print(f"Its best model so far is kept as {kept}.", flush=True)


def _get_last_evaluated_step(directory: RunDirectory) -> int | str:
    try:
        return read_evaluations(directory.evaluations)[-1].timesteps
    except UserError, IndexError:
        return "earlier"
