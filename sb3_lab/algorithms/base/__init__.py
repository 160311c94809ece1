"""The SB3-compatible base classes."""
