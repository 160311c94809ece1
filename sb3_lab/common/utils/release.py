"""The release, apart from ``sb3_lab/__init__.py``, which refers to every layer."""

RELEASE = "0.3.0"
