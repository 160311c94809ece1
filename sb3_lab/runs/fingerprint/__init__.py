"""Noticing that the code behind some results has changed."""
