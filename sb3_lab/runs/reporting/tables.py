"""Result tables as text, HTML and CSV, in which names stay text, and the files that hold them."""

import base64
import contextlib
import csv
import html
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from sb3_lab.runs.directory.monitor import escape_cell
from sb3_lab.storage.atomic import write_text


def align_columns(rows: Sequence[Sequence[str]], sides: str = "", gap: int = 2) -> list[str]:
    """Pad each column to its widest cell. ``sides`` has a ``<`` or ``>`` for each; by default all are ``<``."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides or "<" * len(widths), widths, strict=True)]
    return [(" " * gap).join(map(format, row, forms, strict=False)).rstrip() for row in rows]


def strip_main_prefix(name: str) -> str:
    """An algorithm or environment from a notebook, as its author calls it."""
    return name.removeprefix("__main__:")


def render_html_page(
    title: str, table: Sequence[Sequence[str]], notes: Iterable[str], pictures: Iterable[bytes]
) -> str:
    """``table`` begins with its header, and ``pictures`` are PNG files."""
    rows = [
        _render_element("tr", "".join(_render_text("td" if index else "th", cell) for cell in row))
        for index, row in enumerate(table)
    ]
    images = (f'<img alt="plot" src="data:image/png;base64,{base64.b64encode(png).decode()}">' for png in pictures)
    paragraph = f'<p style="white-space: pre-wrap">{"<br>".join(map(html.escape, notes))}</p>'
    body = [_render_text("h4", title), _render_element("table", "".join(rows)), paragraph, *images]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'  # or $ would begin a formula


def _render_text(tag: str, text: str) -> str:
    return _render_element(tag, html.escape(text))


def _render_element(tag: str, content: str) -> str:
    return f"<{tag}>{content}</{tag}>"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write atomically. ``None`` gives an empty cell, and text that looks like a formula a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_cell, row) for row in [header, *rows])
    write_text(path, text.getvalue())


_MAX_COPIES = 20


class ResultFiles:
    """``paths`` says where each file that has been written really is."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.paths: dict[str, Path] = {}

    def write(self, name: str, writer: Callable[[Path], object]) -> Path:
        """Have ``writer`` write ``name``, or if that file cannot be replaced, a numbered one beside it."""
        default = self.directory / name
        for path in [default, *(default.with_stem(f"{default.stem}-{number}") for number in range(2, _MAX_COPIES))]:
            try:
                writer(path)
            except PermissionError:
                if not path.exists():  # the directory itself is at fault
                    raise
                continue
            if path not in (default, self.paths.get(name)):
                print(
                    f"{default} is open in another program or read-only; the new one is {path.name}.", file=sys.stderr
                )
            earlier, self.paths[name] = self.paths.get(name), path
            if earlier and earlier not in (default, path):
                with contextlib.suppress(PermissionError):
                    earlier.unlink(missing_ok=True)
            return path
        raise PermissionError(f"Cannot replace {default}. Close the programs that have it and its copies open.")

    def restore_names(self) -> None:
        """Give each numbered file its usual name, if that is free by now."""
        for name, path in self.paths.items():
            with contextlib.suppress(PermissionError):
                self.paths[name] = path if path.name == name else path.replace(self.directory / name)
