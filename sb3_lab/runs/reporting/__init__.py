"""What a run shows its user: text, plots, videos and spreadsheets."""
