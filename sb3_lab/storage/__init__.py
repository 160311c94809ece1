"""Files that hold data and never code: models, buffers and checkpoints."""
