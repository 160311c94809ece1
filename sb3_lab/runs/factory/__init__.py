"""From settings to environments, opponents and an agent."""
