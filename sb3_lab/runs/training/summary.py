"""What ``train`` says at the end: how good the agent is, where the run is, and what to type next."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

from sb3_lab.common.datasets.spaces_env import DATASET_ENV
from sb3_lab.common.envs.step_counts import count_steps
from sb3_lab.common.utils.cores import use_core_budget
from sb3_lab.config.imports import list_required_modules
from sb3_lab.config.settings import Config
from sb3_lab.errors import format_count
from sb3_lab.runs.directory.monitor import read_monitor
from sb3_lab.runs.directory.record import read_record, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import is_rated
from sb3_lab.runs.evaluation.reference import summarize_reference
from sb3_lab.runs.evaluation.scoring import get_final_seed
from sb3_lab.runs.reporting.hints import format_command
from sb3_lab.runs.reporting.tables import ResultFiles
from sb3_lab.runs.reporting.video import record_game
from sb3_lab.runs.training.datasets import report_offline_run
from sb3_lab.runs.training.outcome import Outcome
from sb3_lab.runs.training.setup import use_torch_threads

GIF_FRAMES = 200


def summarize_run(outcome: Outcome, gif: bool, verbose: int) -> None:
    """Score the final agent on fresh seeds, as ``evaluate`` would, and record it if its game asks for that."""
    assert outcome.folder
    agent, config, directory = outcome.agent, outcome.config, RunDirectory(outcome.folder)
    with (
        use_core_budget(config.core_budget),
        use_torch_threads(config.num_threads),
        outcome.record_later_steps(),
        count_steps("final_score", outcome.step_counts),
    ):
        if verbose:
            print("", *_format_training_lines(outcome, directory), sep="\n", flush=True)
        final = None
        if verbose and config.eval_interval:
            final, reference = outcome.score_final_agent()
            print(*format_score_lines("The final agent", config, final), sep="\n", flush=True)
            if reference:
                _record_comparison(directory, summarize_reference(final, reference))
            if verdict := outcome.diagnose(final, reference):
                print(*verdict.lines(), sep="\n", flush=True)
        if verbose and config.offline:
            print(
                *report_offline_run(agent, config, directory, final, outcome.deadline or math.inf), sep="\n", flush=True
            )
        if gif and config.game.makes_gif:
            record = partial(record_game, agent, config, seed=get_final_seed(config), max_frames=GIF_FRAMES)
            with count_steps("video"):
                ResultFiles(directory.path).write(directory.game.name, record)
    if verbose:
        print(*_format_step_lines(outcome), sep="\n")
        print(*_format_next_steps(outcome, directory, list_required_modules(config)), sep="\n")


def _format_step_lines(outcome: Outcome) -> list[str]:
    counts, failure_count = +outcome.step_counts.by_purpose, outcome.step_counts.failure_count
    parts = ", ".join(f"{count:,} {purpose.replace('_', ' ')}" for purpose, count in counts.most_common())
    failures = f"{failure_count:,} of them raised an exception, which truncated the episode and reopened the instance."
    return [f"Environment steps: {counts.total():,} ({parts})."] * bool(counts) + [failures] * bool(failure_count)


def _record_comparison(directory: RunDirectory, comparison: dict[str, Any]) -> None:
    """The final score's comparison replaces that of the last evaluation, which has fewer episodes."""
    record = read_record(directory)
    assert record.finish
    write_record(record.changed(finish=record.finish.changed(reference=comparison)), directory)


def format_score_lines(subject: str, config: Config, evaluation: Evaluation) -> list[str]:
    env_kwargs = config.env_kwargs | config.eval_env_kwargs
    if config.game.opponent and (opponent := config.game.opponent(env_kwargs)):
        env_kwargs["opponent"] = opponent
    env_kwargs |= {"opponent": "random"} if is_rated(config) else {}
    setting = f" ({', '.join(f'{key} {value}' for key, value in env_kwargs.items())})" if env_kwargs else ""
    seating = ", in every seat (the return is the mean over seats)" if config.shared_policy is True else ""
    heading = f"{subject}, over {format_count(len(evaluation.returns), 'episode')} of {config.env}{setting}{seating}:"
    return [heading, *(f"  {line}" for line in evaluation.lines())]


def _format_training_lines(outcome: Outcome, directory: RunDirectory) -> list[str]:
    evaluating = f", plus {outcome.evaluation_seconds:.0f} s of evaluation" if outcome.evaluations else ""
    trained = f"Trained {outcome.agent.num_timesteps:,} steps in {outcome.seconds:.0f} s{evaluating}."
    report = outcome.config.game.report
    return [
        trained,
        *outcome.format_target_lines(),
        *outcome.format_cost_lines(),
        *(report(outcome.config, read_monitor(directory.monitor)).describe() if report else []),
    ]


def _format_next_steps(outcome: Outcome, directory: RunDirectory, trust: Collection[str]) -> list[str]:
    config = outcome.config
    is_unspent = outcome.reached_target and outcome.agent.num_timesteps < config.n_timesteps
    longer = config.n_timesteps * (1 if is_unspent else 2)
    pictures = " and ".join(
        path.name for path in (directory.curve, directory.game, directory.path / "offline.json") if path.exists()
    )
    commands = {
        "score it": format_command("evaluate", directory, trust=trust),
        _get_play_label(config): format_command("play", "--agent", directory, trust=trust),
        "train longer": format_command("train", "--resume", directory, "-n", longer, trust=trust),
    }
    if not (config.game.window or is_rated(config) or _can_render(outcome)):
        del commands[_get_play_label(config)]
    if config.env == DATASET_ENV:
        commands["score it"] += " --env ENV"
    rows = [f"  {purpose + ':':<17}{command}" for purpose, command in commands.items()]
    return [f"The run is in {directory}; see {pictures} there.", "Next:", *rows]


def _can_render(outcome: Outcome) -> bool:
    assert outcome.agent.env
    return "rgb_array" in outcome.agent.env.unwrapped.metadata.get("render_modes", ())


def _get_play_label(config: Config) -> str:
    opponent = config.game.opponent
    has_rival = opponent(config.env_kwargs) if opponent else is_rated(config)
    return "play against it" if has_rival else "watch it"
