"""A two-link arm in three dimensions that follows a circling goal."""
