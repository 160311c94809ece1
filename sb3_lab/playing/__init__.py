"""Games in a window: people at the controls, or an agent to watch."""
