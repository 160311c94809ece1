"""Labyrinth's policy, players, tournaments and window."""
