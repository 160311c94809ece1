"""Reacher's policy, and its rule for a solved task."""
