"""A window of past observations and actions as the input of a policy."""
