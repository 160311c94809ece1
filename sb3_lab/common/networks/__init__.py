"""Layers and heads that several algorithms share."""
