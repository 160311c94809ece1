"""Three batched games behind Gymnasium's interfaces. Importing this package registers them, and loads no numba."""

from sb3_lab_envs.registry import register_games

register_games()
