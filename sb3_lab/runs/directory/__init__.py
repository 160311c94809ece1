"""What a run directory holds, and how it is written and opened."""
