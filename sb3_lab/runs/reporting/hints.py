"""Commands for the user to type next, in a form that works when pasted."""

import os
import shutil
import sys
from pathlib import Path

from sb3_lab.common.utils import shell
from sb3_lab.storage.classes import MAIN, Trust, get_trusted_modules


def format_command(name: str, *flags: object, trust: Trust = ()) -> str:
    trusted = (
        ["--trust", *modules] if (modules := sorted(set(map(_get_import_name, get_trusted_modules(trust))))) else []
    )
    words = [_get_python_command(), "-m", f"sb3_lab.{name}", *map(str, flags), *trusted]
    return shell.join(words)


def _get_import_name(module: str) -> str:
    """A command finds a script's classes by importing the script. A notebook's must be moved to a module first."""
    return Path(getattr(sys.modules[module], "__file__", "YOUR_MODULE")).stem if module == MAIN else module


def _get_python_command() -> str:
    """Plain ``python`` only if that is this one: after ``make train`` no virtual environment is active."""
    running, on_path = Path(sys.executable), shutil.which("python")
    if on_path and Path(on_path).parent == running.parent:
        return "python"
    if running.is_relative_to(Path.cwd()):
        return f".{os.sep}{shell.get_program_path(running.relative_to(Path.cwd()))}"
    return str(shell.get_program_path(running))
