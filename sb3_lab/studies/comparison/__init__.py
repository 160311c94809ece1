"""Comparing agents over several seeds."""
