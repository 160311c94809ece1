"""Training a run to its end, through interruptions and resumes."""
