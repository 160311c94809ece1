"""Training runs: building, run directories, checkpoints, evaluation and plots."""
