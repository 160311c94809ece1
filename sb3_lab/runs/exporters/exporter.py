"""From an agent or a run to a checked file."""

import functools
import math
import zipfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.policies import BasePolicy

from sb3_lab.common.datasets.spaces_env import DATASET_ENV
from sb3_lab.common.spaces.actions import REACH
from sb3_lab.common.spaces.structure import format_part_name, get_bounds, is_integer_box, iterate_leaves
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.loading import find_model_file, load
from sb3_lab.runs.evaluation.budget import get_allowance
from sb3_lab.runs.evaluation.scoring import get_final_seed, separate_randomness
from sb3_lab.runs.exporters.formats import Export, check_onnx_runtime, to_onnx, to_pt2
from sb3_lab.runs.exporters.observations import Examples, collect_buffer_examples, collect_env_examples, predict_actions
from sb3_lab.runs.exporters.stock_zip import to_stock_zip
from sb3_lab.runs.factory.env_stack import get_wrappers, make_env
from sb3_lab.runs.factory.open_run import has_settings, open_run
from sb3_lab.storage.agent import SafeAgent
from sb3_lab.storage.archive import MANIFEST
from sb3_lab.storage.atomic import atomic_write

FORMATS: dict[str, Callable[[Any, Examples, str], Export]] = {".onnx": to_onnx, ".pt2": to_pt2, ".zip": to_stock_zip}
N_ENVS = 8
TOLERANCE = 5e-4  # of the range of a continuous action
MAX_TIE_FRACTION = 0.005  # the share of choices that rounding may tip, where two actions are worth all but the same


def export_agent(
    agent_or_run: Any,
    file: str | Path,
    *,
    env: Any = None,
    best: bool = False,
    trust: Any = (),
    verbose: int = 1,
    max_env_instances: int | None = None,
) -> Path:
    """Export the deterministic policy as ``.onnx``, ``.pt2`` or a stock SB3 ``.zip``, verified against ``predict``.

    :param agent_or_run: An agent, a run directory, a model file, or the id of a shipped agent.
    :param env: The environment for verification. By default a run's own, or the observations that an agent trained on.
    :param best: Export the run's best model instead of its final one.
    :param trust: Your own modules that a saved run may import.
    :param verbose: With 1, print progress and how to use the file.
    :param max_env_instances: Replaces the run's setting of that name.
    """
    path = Path(file).expanduser()
    _check_target(path)
    agent, config = _open_agent(agent_or_run, env, best, trust)
    config = config.changed(max_env_instances=max_env_instances) if config and max_env_instances else config
    _check_agent(agent)
    log = functools.partial(print, flush=True) if verbose else lambda _: None
    with separate_randomness(agent, 0):
        log("Collecting observations...")
        examples = _collect_examples(agent, config, env, verbose)
        log(f"Converting the policy to {path.suffix}...")
        export = FORMATS[path.suffix.lower()](agent, examples, str(path))
        log(f"Checking it against predict on {examples.size:,} observations...")
        agreeing = _verify_export(agent, export, examples)
    with atomic_write(path) as target:
        target.write(export.content)
    if verbose:
        print(f"Wrote {path}. It gives predict's action on {agreeing:,} of {examples.size:,} {examples.origin}.")
        print(
            *export.notes,
            *_format_space_notes(agent),
            *_format_wrapper_notes(agent, config),
            "",
            *_adapt_usage_to_nesting(agent, export.usage),
            sep="\n",
        )
    return path


def _check_target(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in FORMATS:
        raise UserError(
            f"{path} must be a file whose name ends in {', '.join(FORMATS)}: the suffix chooses the format."
        )
    if path.suffix.lower() == ".onnx":
        check_onnx_runtime()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if MANIFEST in archive.namelist():
                raise UserError(f"{path} is a file of sb3_lab's own, which an export cannot replace. Use another name.")


def _open_agent(source: Any, env: Any, best: bool, trust: Any) -> tuple[Any, Any]:
    source = getattr(source, "folder", None) or getattr(source, "agent", source)  # what `train_run` returns
    if isinstance(source, BaseAlgorithm):
        return source, None
    if isinstance(env, str) or (env is None and has_settings(find_model_file(source, best))):
        return open_run(source, best, trust, env=env)[:2]
    return load(source, best, trust=trust, device="cpu"), None


def _check_agent(agent: Any) -> None:
    if not isinstance(agent, SafeAgent):
        raise UserError(f"This {type(agent).__name__} is not an agent of sb3_lab. Save it, and export that file.")
    if not isinstance(agent.policy, BasePolicy):
        raise UserError(f"{type(agent).__name__} has no network to export.")
    if any(getattr(module, "works_outside_torch", False) for module in agent.policy.modules()):
        raise UserError(
            f"{type(agent.policy).__name__} computes its features outside torch, so no export can hold it. "
            "Train a policy that is a network alone, such as MultiInputPolicy."
        )


def _collect_examples(agent: Any, config: Any, env: Any, verbose: int) -> Examples:
    if config is not None and config.env != DATASET_ENV:
        n_envs = 1 if config.has_costly_steps else min(N_ENVS, config.n_eval_envs or N_ENVS)
        with closing(make_env(config, n_envs, get_final_seed(config), training=False)) as venv:
            return collect_env_examples(agent, venv, verbose, max(get_allowance(config, "export"), 1))
    if env is None:
        return collect_buffer_examples(agent)
    venv = agent._wrap_env(maybe_make_env(env, 0))
    if (venv.observation_space, venv.action_space) != agent.env_spaces:
        raise UserError(f"The agent takes {agent.env_spaces[0]} and gives {agent.env_spaces[1]}. env does not.")
    return collect_env_examples(agent, venv, verbose)


def _verify_export(agent: Any, export: Export, examples: Examples) -> int:
    """The number of actions that agree. The first observation goes alone, to try a second size of batch."""
    expected, space = predict_actions(agent, examples), agent.env_spaces[1]
    actions = np.concatenate([export.act(examples.rows(rows)) for rows in (slice(1), slice(1, None))])
    parts = [part for _, part in iterate_leaves(space)]
    is_continuous = all(isinstance(part, spaces.Box) and not is_integer_box(part) for part in parts)
    allowed = np.concatenate([_get_tolerances(part) for part in parts]).reshape(expected.shape[1:])
    allowed = np.where(np.isnan(allowed), TOLERANCE * np.maximum(np.abs(expected).max(axis=0), REACH), allowed)
    agreeing = 0
    if actions.shape == expected.shape:
        agreeing = int(
            (np.abs(actions.astype(float) - expected) <= allowed).reshape(examples.size, -1).all(axis=1).sum()
        )
    if examples.size - agreeing > (0 if is_continuous else MAX_TIE_FRACTION * examples.size):
        raise UserError(
            f"Nothing was written: the export differs from predict on {examples.size - agreeing:,} "
            f"of {examples.size:,} observations. {export.suspect}"
        )
    return agreeing


def _get_tolerances(part: spaces.Space) -> np.ndarray:
    """NaN for an action without bounds, whose tolerance follows from its values."""
    if not isinstance(part, spaces.Box) or is_integer_box(part):
        return np.zeros(math.prod(part.shape or ()))
    low, high = get_bounds(part)
    return TOLERANCE * np.where(np.isfinite(high - low), high - low, np.nan)


def _adapt_usage_to_nesting(agent: Any, usage: list[str]) -> list[str]:
    """The lines of ``usage`` for the observation as the environment gives it."""
    if (nested := agent.nested_observation_space) is None:
        return usage
    if isinstance(nested, spaces.Tuple):
        flatten = "import gymnasium; observation = gymnasium.spaces.flatten(env.observation_space, observation)"
        return [*usage[:-1], flatten, usage[-1]]
    call = usage[-1]
    for path, _ in iterate_leaves(nested):
        call = call.replace(f"observation[{'/'.join(map(str, path))!r}]", format_part_name("observation", path))
    return [*usage[:-1], call]


def _format_space_notes(agent: Any) -> list[str]:
    if (actions := agent.env_spaces[1]).shape is not None:
        return []
    names = ", ".join(format_part_name("action", path) for path, _ in iterate_leaves(actions))
    return [f"Its action has the numbers of {names}, side by side."]


def _format_wrapper_notes(agent: Any, config: Any) -> list[str]:
    wrapper = agent.get_vec_normalize_env()
    if wrapper is not None and wrapper.norm_obs:
        return ["Like predict, it takes what your VecNormalize gives. For raw observations, export the saved model."]
    if config is not None and get_wrappers(config, training=False):
        return ["Like predict, it takes observations that have passed the run's wrappers."]
    return []
