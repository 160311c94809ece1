"""Stepping a vector environment with a policy, and exploration."""
