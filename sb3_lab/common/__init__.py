"""Components that every algorithm shares."""
