"""Flappy Bird's `GameSpec`."""

from sb3_lab.registry import GameSpec, MeasureSpec, make_lazy_function

FLAPPY_BIRD = GameSpec(
    "Flappy Bird",
    ("FlappyBird-v0", "FlappyBirdPixels-v0"),
    algo="dqn",
    policies={"FlappyCnnPolicy": "sb3_lab.games.flappy.policy:FlappyCnnPolicy"},
    measures=(MeasureSpec("score", "pipes passed", "score", ".1f"),),
    n_eval_envs=100,
    makes_gif=True,
    window=make_lazy_function("sb3_lab.games.flappy.window:open_window"),
)
