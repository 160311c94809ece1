"""Upgrades of older files to the current format. Each runs once, when a model or checkpoint is loaded."""
