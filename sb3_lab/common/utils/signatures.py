"""Signatures of user code."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """``inspect.signature`` with annotations as source text, since they may name a ``TYPE_CHECKING`` import."""
    return inspect.signature(function, annotation_format=Format.STRING)
