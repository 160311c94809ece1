"""Searching for better settings with Optuna, which no other package of ours imports."""

import warnings

warnings.filterwarnings("ignore", "IProgress not found")  # about Optuna's own progress bar, which is never shown
