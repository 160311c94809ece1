"""Reacher's `GameSpec`."""

from sb3_lab.registry import GameSpec, make_lazy_function

REACHER = GameSpec(
    "Reacher",
    ("Reacher-v0",),
    policies={"ReacherPolicy": "sb3_lab.games.reacher.policy:ReacherPolicy"},
    trusted={"features_extractor": ["sb3_lab.games.reacher.policy:GoalFrame"]},
    n_eval_envs=100,
    makes_gif=True,
    report=make_lazy_function("sb3_lab.games.reacher.solving:compute_arm_scores"),
)
