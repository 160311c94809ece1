"""Tracing a function, and running its trace faster than torch does eagerly."""
