"""Commands that we print or record, quoted for the shells of this system."""

import ctypes
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-][\w+=:./\\~-]*")


def join(words: Iterable[str], platform: str = sys.platform) -> str:
    if platform != "win32":
        return shlex.join(words)
    return " ".join(word if _PLAIN_ON_WINDOWS.fullmatch(word) else _quote_word(word) for word in words)


def get_program_path(path: Path) -> Path:
    """On Windows, by names that need no quotes: PowerShell wants ``&`` before a quoted program, and cmd refuses it."""
    if sys.platform != "win32" or _PLAIN_ON_WINDOWS.fullmatch(str(path)) or path == path.parent:
        return path
    short = ctypes.create_unicode_buffer(2**15)  # such as JANEDO~1 for "Jane Doe"
    ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short))
    is_kept = _PLAIN_ON_WINDOWS.fullmatch(path.name) or not short.value
    return get_program_path(path.parent) / (path if is_kept else Path(short.value)).name


def _quote_word(word: str) -> str:
    """Double quotes are the only kind that cmd and PowerShell both read. Before one, backslashes count in pairs."""
    escaped = re.sub(r'(\\+)("|\Z)', r"\1\1\2", word).replace('"', '""')
    return f'"{escaped}"'
