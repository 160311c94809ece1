"""Runs an algorithm's update and inference functions, compiled where that computes the same thing."""
