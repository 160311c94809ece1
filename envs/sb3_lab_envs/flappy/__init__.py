"""Flappy Bird, from a state vector or from pixels."""
