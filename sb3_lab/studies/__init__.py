"""Commands that train many runs: tuning and comparison."""
