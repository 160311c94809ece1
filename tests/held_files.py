import contextlib
import os
import sys
from pathlib import Path


@contextlib.contextmanager
def held_open(monkeypatch, *paths):
    """As a spreadsheet holds a file on Windows, where it then cannot be replaced."""
    replace, held = Path.replace, {os.path.realpath(path) for path in paths}

    def refuse_held(self, target):
        if os.path.realpath(target) in held:
            raise PermissionError(13, "Access is denied", str(target))
        return replace(self, target)

    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(Path(path).open("rb"))
        if sys.platform != "win32":
            stack.enter_context(monkeypatch.context()).setattr(Path, "replace", refuse_held)
        yield
