"""Logged transitions: reading them from tables, and checking them against a task's spaces."""
