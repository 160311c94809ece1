"""The environment of a run of RL Zoo, from the settings in its folder."""

from sb3_lab.config.document import read_ordered_dict
from sb3_lab.config.imports import resolve_trusted_code
from sb3_lab.config.presets import build_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.storage.classes import Trust
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory

_SETTINGS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs", "monitor_kwargs")
_ARGUMENTS = ("algo", "env", "env_kwargs", "eval_env_kwargs", "gym_packages")
_ALGORITHMS = ("dqn", "ddpg", "td3", "sac", "ppo", "qrdqn")


def read_zoo_config(folder: ZooRunDirectory, trust: Trust) -> Config:
    """Only what describes the environment: the model file holds the learner's own settings."""
    settings, arguments = read_ordered_dict(folder.config, _SETTINGS), read_ordered_dict(folder.arguments, _ARGUMENTS)
    provided = {name: value for name, value in arguments.data.items() if value}
    algo, env = provided.pop("algo", None), provided.pop("env", None)
    if algo not in _ALGORITHMS or not isinstance(env, str):
        raise UserError(
            f"{folder.arguments} must name an env, and an algo among {', '.join(_ALGORITHMS)}, not {algo!r}."
        )
    return resolve_trusted_code(build_config(None, algo, env, settings.data | provided), trust, settings.place)
