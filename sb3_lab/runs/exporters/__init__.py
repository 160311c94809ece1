"""Writing an agent as a file that runs without this package."""
