"""Training a new run, with or without a directory."""

import dataclasses
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_lab.common.collection.costs import MissingCostError
from sb3_lab.common.envs.step_counts import StepCounts, count_steps
from sb3_lab.common.utils.cores import use_core_budget
from sb3_lab.config.imports import list_required_modules
from sb3_lab.config.saved import read_config, write_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.runs.cluster.environments import use_cluster
from sb3_lab.runs.directory.loading import WarmStart
from sb3_lab.runs.directory.record import Outputs, RunMetadata, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory, create_numbered_directory, format_directory_name
from sb3_lab.runs.factory.building import check_masks
from sb3_lab.runs.factory.normalizing import validate_normalization
from sb3_lab.runs.reporting.display import format_duration
from sb3_lab.runs.reporting.hints import format_command
from sb3_lab.runs.training.datasets import format_dataset_line, inherit_dataset
from sb3_lab.runs.training.files import RunFiles
from sb3_lab.runs.training.log_writers import require_client
from sb3_lab.runs.training.memory import LongMemoryError, restart_on_long_memory
from sb3_lab.runs.training.outcome import Outcome
from sb3_lab.runs.training.planning import estimate_env_seconds, plan_run
from sb3_lab.runs.training.progress import Progress
from sb3_lab.runs.training.run_callback import EvaluationHook, RunCallback
from sb3_lab.runs.training.setup import RunContext, open_context
from sb3_lab.storage.weight_transfer import transfer_scales
from sb3_lab.storage.weights import read_weights

_DEFAULT_OUTPUTS = Outputs()
WARM_START_EPSILON = 0.05


@restart_on_long_memory
def train_run(
    config: Config,
    *,
    log_folder: str | Path | None = None,
    callback: MaybeCallback = None,
    target: float | None = None,
    reference: str | Callable[..., Any] | None = None,
    max_cost: float | None = None,
    workers: int | None = None,
    cluster: Any = None,
    on_evaluation: EvaluationHook | None = None,
    verbose: int = 0,
    outputs: Outputs = _DEFAULT_OUTPUTS,
    warm_start: str | Path | None = None,
    layers: str | None = None,
    flags: Sequence[str] = (),
) -> Outcome:
    """Train an agent with ``config``. Unless evaluation is disabled, the last evaluation is of the final agent.

    :param config: The settings, as from `preset`.
    :param log_folder: The parent of the new run directory. With ``None`` nothing is written.
    :param callback: As for SB3's ``learn``. It runs in addition to the config's callbacks, and is not saved.
    :param target: Stop at the first evaluation with at least this mean return. It sets ``target_score``.
    :param reference: Your controller, which is evaluated on the same episodes. It sets ``reference``.
    :param max_cost: The limit on the mean episode sum of ``info["cost"]``. It sets ``max_cost``.
    :param workers: CPU cores to use; by default all that are available. It sets ``workers``, and changes no result.
    :param cluster: A ``distributed.Client`` or a Dask scheduler's address, whose workers step the environment.
    :param on_evaluation: Called with each evaluation. It may end the run by raising.
    :param verbose: 0 prints nothing, 1 a line for each evaluation, and 2 SB3's tables too.
    :param outputs: TensorBoard logs, periodic models and the other outputs that the flags of ``train`` select.
    :param warm_start: A run directory, model file or shipped agent whose weights to start from.
    :param layers: Transfer only the layers whose name contains this string.
    :param flags: The command line to record, if the run came from one.
    """
    deadline = config.max_time and time.perf_counter() + config.max_time
    if outputs.tracking:
        require_client()
    config = config if target is None else config.changed(target_score=target)
    config = config if reference is None else config.changed(reference=reference)
    config = _limit_exploration(inherit_dataset(config, warm_start)) if warm_start and not layers else config
    config = config if max_cost is None else config.changed(max_cost=max_cost)
    config = config if workers is None else config.changed(workers=workers)
    check_masks(config)
    with (
        use_core_budget(config.core_budget),
        use_cluster(cluster, config),
        count_steps("other", StepCounts()),
        open_context(plan_run(config, deadline), callback, deadline) as opened,
    ):
        context = dataclasses.replace(opened, requested_config=config)
        validate_normalization(context.agent.env)
        if start := WarmStart.of(warm_start, layers):
            start.apply(context.agent)
            if context.agent.is_pretrained and _is_same_task(start.file, config):
                transfer_scales(context.agent, read_weights(start.file))
        if log_folder is None:
            RunCallback(context, progress := Progress(), None, on_evaluation, verbose).run()
            return Outcome.from_run(context, progress, None)
        outputs = assign_tensorboard_directory(outputs, config)
        directory = RunDirectory.claim(log_folder, config.algo, config.env, outputs.uuid)
        with _remove_if_invalid(context, directory, outputs), directory.locked():
            if warm_start:
                context.agent.save(directory.initial_model)
            record = _write_run_metadata(
                directory, context, _get_repeat_flags(flags, config, context.config, directory), outputs
            )
            if verbose:
                print(_format_opening_line(context.config, record, directory), flush=True)
            if verbose and context.dataset:
                print(format_dataset_line(context.config, context.dataset, context.agent.env_spaces[1]), flush=True)
            return continue_training(context, directory, record, Progress(), on_evaluation, verbose)


def continue_training(
    context: RunContext,
    directory: RunDirectory,
    record: RunMetadata,
    progress: Progress,
    on_evaluation: EvaluationHook | None,
    verbose: int,
) -> Outcome:
    """Train to the end in a directory that the caller has locked. Whatever stops it says how to go on."""
    try:
        with closing(RunFiles(directory, context.config, record)) as files:
            RunCallback(context, progress, files, on_evaluation, verbose).run()
    except DivergenceError as error:
        error.add_note(f"Nothing later was saved; the last good files are in {directory}.")
        raise
    except (KeyboardInterrupt, Exception) as error:
        if not _is_invalid_task(error, context):
            resume = format_command("train", "--resume", directory, trust=list_required_modules(context.config))
            error.add_note(f"Stopped at step {context.agent.num_timesteps}. To go on: {resume}")
        raise
    return Outcome.from_run(context, progress, directory)


def _limit_exploration(config: Config) -> Config:
    """A preset's epsilon starts at 1, which would replace every action of a trained policy."""
    initial_epsilon = getattr(config, "exploration_initial_eps", None)
    if initial_epsilon is None or "exploration_initial_eps" in config.explicit_names:
        return config
    final_epsilon = getattr(config, "exploration_final_eps", 0.0)
    return config.changed(exploration_initial_eps=min(initial_epsilon, max(final_epsilon, WARM_START_EPSILON)))


def _is_same_task(model_file: Path, config: Config) -> bool:
    with suppress(UserError):  # the model is outside a run
        return read_config(RunDirectory(model_file.parent).config, trust=None).env == config.env
    return False


def _is_invalid_task(error: BaseException, context: RunContext) -> bool:
    """Whether the first step was refused, as it is for a reward that is not a number, or no cost was reported."""
    return isinstance(error, MissingCostError) or (isinstance(error, UserError) and not context.agent.num_timesteps)


@contextmanager
def _remove_if_invalid(context: RunContext, directory: RunDirectory, outputs: Outputs) -> Iterator[None]:
    try:
        yield
    except (UserError, LongMemoryError) as error:
        if isinstance(error, LongMemoryError) or _is_invalid_task(error, context):
            for path in filter(None, (str(directory), outputs.tensorboard_log)):
                shutil.rmtree(path, ignore_errors=True)
        raise


def assign_tensorboard_directory(outputs: Outputs, config: Config) -> Outputs:
    """Turn ``-tb DIR`` into a new ``DIR/ENV/ALGO_N``, as RL Zoo does."""
    if not outputs.tensorboard_log:
        return outputs
    parent = Path(outputs.tensorboard_log).expanduser().resolve() / format_directory_name(config.env)
    return outputs.changed(tensorboard_log=str(create_numbered_directory(parent, format_directory_name(config.algo))))


def _write_run_metadata(
    directory: RunDirectory, context: RunContext, flags: Sequence[str], outputs: Outputs
) -> RunMetadata:
    """The config is written last, since it is what marks a directory as a run."""
    record = RunMetadata.new(context.config, flags, outputs).changed(
        device=str(context.agent.device), back_end=context.back_end()
    )
    write_record(record, directory)
    write_config(context.config, directory.config)
    return record


def _get_repeat_flags(flags: Sequence[str], requested: Config, pinned: Config, directory: RunDirectory) -> list[str]:
    if not flags or requested.max_time:
        return [
            "-conf",
            str(directory.config),
            *(["-i", str(directory.initial_model)] * directory.initial_model.exists()),
        ]
    if pinned.has_costly_steps and requested.step_seconds is None:
        flags = [
            *flags,
            "-params",
            *(f"{name}:{getattr(pinned, name)}" for name in ("step_seconds", "vec_env", "n_envs")),
        ]
    return [*flags, "--seed", str(pinned.seed)] if requested.seed is None else list(flags)


def _format_opening_line(config: Config, record: RunMetadata, directory: RunDirectory) -> str:
    task = f"{config.algo} on {config.env} for {config.n_timesteps:,} steps"
    line = f"Training {task} with seed {config.seed} ({record.device}, {record.back_end}), in {directory}"
    if not (config.step_seconds and config.has_costly_steps):
        return line
    duration = format_duration(estimate_env_seconds(config, config.step_seconds))
    return f"{line}\nA step takes {1000 * config.step_seconds:,g} ms. Expected duration: {duration}, plus the updates."
