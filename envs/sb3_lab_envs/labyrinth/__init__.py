"""Labyrinth, the board game of the shifting maze."""

from sb3_lab_envs.labyrinth.solver import fewest_turns

__all__ = ["fewest_turns"]
