"""Networks made for one game."""
