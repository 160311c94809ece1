"""The observations on which an export is checked, and what ``predict`` does on them."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv
from tqdm import trange

from sb3_lab.common.evaluation import MaskedAgent, MaskTracker, get_mask_factors
from sb3_lab.common.spaces.frame_stack import describe_frame_stack
from sb3_lab.common.spaces.structure import get_part, iterate_leaves
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.masks import MASK_KEY, has_observed_mask
from sb3_lab.runs.exporters.memory import get_recurrent_size, unpack_state
from sb3_lab.storage.image_layout import get_channels_last_keys

MAX_EXAMPLES = 1000
MAX_BYTES = 2**25  # images are fewer


class Examples(NamedTuple):
    observations: Any
    masks: np.ndarray | None
    """Only those that do not come with the observations."""
    origin: str
    channels_last: tuple[str | None, ...]
    frame_stack: dict[str, Any] | None
    recurrent_states: np.ndarray | None

    @property
    def size(self) -> int:
        return len(_list_arrays(self.observations)[0])

    def rows(self, indices: Any) -> Examples:
        observations, masks = (tree_map(lambda rows: rows[indices], part) for part in (self.observations, self.masks))
        states = None if self.recurrent_states is None else self.recurrent_states[indices]
        return self._replace(observations=observations, masks=masks, recurrent_states=states)


def collect_env_examples(agent: Any, venv: VecEnv, verbose: int, max_steps: float = math.inf) -> Examples:
    """Those that the agent meets in ``venv``."""
    env = MaskTracker(venv)
    player, batches = MaskedAgent(agent, env), [env.reset()]
    state, dones = None, np.ones(env.num_envs, bool)
    step_count = math.ceil(min(_get_example_count(agent), max_steps + 1) / env.num_envs) - 1
    for _ in trange(step_count, unit=" steps", delay=1, leave=False, disable=None if verbose else True):
        batches[-1] = tree_map(np.copy, batches[-1])
        actions, state = player.predict(batches[-1], state=state, episode_start=dones, deterministic=True)
        observations, _, dones, _ = env.step(actions)
        batches.append(observations)
    examples = _build_examples(agent, batches, "observations from the environment")
    return examples._replace(channels_last=get_channels_last_keys(venv), frame_stack=describe_frame_stack(venv))


def collect_buffer_examples(agent: Any) -> Examples:
    """Those of the agent's own training, as stepping its environments would disturb that."""
    replay, rollout, count = (
        vars(agent).get("replay_buffer"),
        vars(agent).get("rollout_buffer"),
        _get_example_count(agent),
    )
    if replay is not None and replay.size():
        stored = tree_map(np.asarray, _read_stored_observations(replay, count))
        wrapper = agent.get_vec_normalize_env()
        return _build_examples(
            agent, [wrapper.normalize_obs(stored) if wrapper else stored], "observations from training"
        )
    if rollout is not None and rollout.full:
        return _build_examples(agent, [rollout.observations], "observations from training")
    latest = [] if agent._last_obs is None else [agent._last_obs]
    return _build_examples(
        agent, [*latest, _draw_observations(agent, count)], "random observations, since no environment was given"
    )


def predict_actions(agent: Any, examples: Examples) -> np.ndarray:
    """The parts of a Dict or Tuple action stand side by side, as a graph gives them."""
    masks = examples.masks
    if get_mask_factors(agent) and has_observed_mask(agent.observation_space):
        masks = examples.observations[MASK_KEY]
    kwargs: dict[str, Any] = {} if masks is None else {"action_masks": masks}
    if examples.recurrent_states is not None:
        kwargs["state"] = unpack_state(agent, examples.recurrent_states)
    actions = agent.predict(examples.observations, deterministic=True, **kwargs)[0]
    if actions.dtype != object:
        return actions
    paths = [path for path, _ in iterate_leaves(agent.env_spaces[1])]
    return np.array([np.concatenate([np.ravel(get_part(action, path)) for path in paths]) for action in actions])


def _read_stored_observations(replay: Any, count: int) -> Any:
    steps = np.unique(np.linspace(0, replay.size() - 1, math.ceil(count / replay.n_envs), dtype=int))
    return tree_map(lambda rows: rows[steps], replay.observations)


def _get_example_count(agent: Any) -> int:
    return min(MAX_EXAMPLES, max(MAX_BYTES // (4 * spaces.flatdim(agent.observation_space)), 16))


def _build_examples(agent: Any, batches: list[Any], origin: str) -> Examples:
    def concatenate_batches(space: Any, *parts: Any) -> np.ndarray:
        dtype = np.float32 if _is_rescaled(space, parts[0]) else space.dtype
        return np.concatenate([np.reshape(part, (-1, *space.shape)) for part in parts]).astype(dtype)[
            : _get_example_count(agent)
        ]

    observations = tree_map(concatenate_batches, _get_parts(agent.observation_space), *batches)
    count, state_size = len(_list_arrays(observations)[0]), get_recurrent_size(agent)
    states = np.random.default_rng(0).uniform(-1, 1, (count, state_size)).astype(np.float32) if state_size else None
    if window := agent.history_window:
        states = _build_windows(agent, window, observations, count).reshape(count, state_size)
    return Examples(observations, _draw_masks(agent, count), origin, agent._channels_last, agent._frame_stack, states)


def _build_windows(agent: Any, window: Any, observations: Any, count: int) -> np.ndarray:
    """Each example follows those before it, with random actions. The first ones have partial windows."""
    steps = window.encode_steps(observations, _sample_space(agent.action_space, count))
    rows = np.arange(count)[:, None] - np.arange(1, window.length + 1)
    return steps[rows.clip(0)] * (rows >= 0)[:, :, None]


def _is_rescaled(space: Any, values: np.ndarray) -> bool:
    """A user's ``VecNormalize`` gives fractions where the space says whole numbers."""
    return not np.issubdtype(space.dtype, np.floating) and bool((values != np.round(values.astype(float))).any())


def _draw_masks(agent: Any, count: int) -> np.ndarray | None:
    """Random ones, which forbid the agent's favourite action more often than real ones do."""
    if not (factors := get_mask_factors(agent)) or has_observed_mask(agent.observation_space):
        return None
    rng = np.random.default_rng(0)
    draws = [rng.random((count, size)) for size in factors]
    return np.concatenate([(draw > 0.5) | (draw == draw.max(axis=1, keepdims=True)) for draw in draws], axis=1)


def _draw_observations(agent: Any, count: int) -> Any:
    """Spread as in training, where the policy's statistics tell."""
    rng, known = np.random.default_rng(0), getattr(agent.observation_normalizer, "by_key", {})

    def draw(key: str | None, space: Any) -> np.ndarray:
        if key in known and known[key].space.shape == space.shape and known[key].unit == 1 and known[key].scale.all():
            center, scale = known[key].get_absolute_center(), known[key].scale.cpu().numpy()
            return (center + rng.uniform(-2, 2, (count, *space.shape)) / scale).astype(space.dtype)
        return np.ones((count, *space.shape), space.dtype) if key == MASK_KEY else _sample_space(space, count)

    parts = _get_parts(agent.observation_space)
    return {key: draw(key, part) for key, part in parts.items()} if isinstance(parts, dict) else draw(None, parts)


def _sample_space(space: spaces.Space, count: int) -> np.ndarray:
    batch = batch_space(space, count)
    batch.seed(0)
    return batch.sample()


def _get_parts(space: spaces.Space) -> Any:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else space


def _list_arrays(observations: Any) -> list[np.ndarray]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]
