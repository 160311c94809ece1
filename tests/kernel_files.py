"""The source files that hold numba kernels."""

import hashlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = sorted([*ROOT.glob("envs/**/*.py"), *ROOT.glob("sb3_lab/**/*.py")])
_DECORATOR = re.compile(rb"^@(njit|kernel|helper|arithmetic|intrinsic|FixedTypes)\b", re.MULTILINE)
KERNEL_FILES = [path for path in SOURCES if _DECORATOR.search(path.read_bytes())]


def kernel_sources_digest():
    """numba's own cache misses an edit to a helper in another file."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in KERNEL_FILES)).hexdigest()[:16]
