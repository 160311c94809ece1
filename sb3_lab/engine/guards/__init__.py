"""The guard layer: which of a model's code may be compiled, and whether the model has changed since it was traced."""
