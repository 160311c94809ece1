"""Flappy Bird's spec, policy and window."""
