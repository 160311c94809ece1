"""Names in stored files that have changed. Add a row with each rename, and never edit the old name in a row."""

from typing import Any

# The old path of a class or module, and its current path.
MOVED_CLASSES = {
    **{f"sb3_lab.{name}.policy": f"sb3_lab.{name}.policies" for name in ("dqn", "td3", "sac")},
    "sb3_lab.policies.labyrinth": "sb3_lab.games.labyrinth.policy",
    "sb3_lab.policies.pixels.FlappyCnnPolicy": "sb3_lab.games.flappy.policy.FlappyCnnPolicy",
    "sb3_lab.policies.pixels": "sb3_lab.dqn.pixels",
    "sb3_lab.replay.buffer": "sb3_lab.common.replay.buffer",
    **{f"sb3_lab.selfplay.{name}": f"sb3_lab.algorithms.selfplay.{name}" for name in ("self_play", "board")},
    **{
        f"sb3_lab.baselines.{name}": f"sb3_lab.algorithms.baselines.{name}"
        for name in ("random_agent", "tabular", "value_iteration")
    },
    "sb3_lab.policies.reacher": "sb3_lab.games.reacher.policy",
}

# The old name of an agent's attribute, and its current name, which the class must declare.
RENAMED_ATTRIBUTES = {
    "_lane_noise": "_action_noise_values",
    "_held_draws": "_repeated_samples",
    "_steps_held": "_remaining_repeats",
    "_held_actions": "_repeated_actions",
}

# Attributes of agents that were stored and are no longer needed.
REMOVED_ATTRIBUTES: set[str] = set()

# Checkpoints name each environment and wrapper by its class's bare name.
RENAMED_LAYERS = {"LeanVecEnv": "DummyVecEnv", "SubprocVecEnv": "DummyVecEnv"}

# By the current name of a layer: the old and the current name of each attribute, or key of its `get_state()`.
RENAMED_LAYER_ATTRIBUTES: dict[str, dict[str, str]] = {}

# Attributes that shape the network, each with its value for a file that was written before it existed.
LEGACY_DEFAULTS: dict[str, Any] = {
    "normalize_observations": False,
    "normalize_actions": False,
    "head_covers_extractor": False,
    "convolves_images": False,
    "history_length": 0,
    "adaptive_atoms": False,
}
