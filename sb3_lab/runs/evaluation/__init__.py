"""Evaluating agents, and the statistics of their results."""
