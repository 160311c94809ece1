"""Labyrinth in the browser: a small server, and in `page/` the page that it serves."""
