"""Fitting ``n_envs`` to ``max_env_instances``."""

from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError


def apply_instance_limit(config: Config) -> Config:
    """Lower a preset's ``n_envs`` to the limit. Each update still follows as many transitions as before."""
    limit = config.max_env_instances
    if limit is None or config.n_envs <= limit:
        return config
    if "n_envs" in config.explicit_names:
        raise UserError(f"n_envs={config.n_envs} exceeds max_env_instances={limit}. Lower n_envs, or leave it out.")
    changes: dict[str, Any] = {"n_envs": limit}
    name = "train_freq" if hasattr(config, "train_freq") else "n_steps"
    if not (config.follows_task or name in config.explicit_names) and type(steps := getattr(config, name, None)) is int:
        changes[name] = steps * config.n_envs // limit
    return config.changed(changes)
