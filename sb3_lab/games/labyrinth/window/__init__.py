"""Labyrinth in a pygame window."""
