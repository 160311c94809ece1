"""The monitor CSV: one row a training episode, in the layout that SB3's ``load_results`` reads."""

import contextlib
import csv
import io
import json
import os
import time
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

COLUMNS = ("r", "l", "t", "timesteps")


class MonitorWriter:
    """Appends to ``path``. ``t`` is seconds on the run's clock, which stands still while the run is stopped.

    :param keywords: More columns, from ``info["episode"]``. A file that has begun keeps the ones that it has.
    """

    def __init__(self, path: Path, env_id: str, keywords: Sequence[str] = ()) -> None:
        columns = _truncate_partial_row(path) if path.exists() else None
        self._keywords = [key for key in dict.fromkeys(columns or keywords) if key not in COLUMNS]
        self._file = path.open("ab")
        if columns is None:
            header = json.dumps({"t_start": time.time(), "env_id": env_id})
            self._file.write(f"#{header}\n".encode() + _format_row([*COLUMNS, *self._keywords]))

    def write(self, episode: Mapping[str, Any], seconds: float, timesteps: int) -> None:
        rest = _format_row(["", *map(episode.get, self._keywords)]) if self._keywords else b"\n"
        self._file.write(b"%.8g,%d,%.3f,%d%b" % (episode["r"], episode["l"], seconds, timesteps, rest))

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> int:
        """Put every row on the disk, and return the file's size."""
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


def _format_row(values: Iterable[Any]) -> bytes:
    """The values on one line, however they print."""
    line = io.StringIO()
    csv.writer(line).writerow(
        "" if value is None else " ".join(str(escape_cell(value)).splitlines()) for value in values
    )
    return f"{line.getvalue().removesuffix(csv.excel.lineterminator)}\n".encode(errors="replace")


def _truncate_partial_row(path: Path) -> list[str] | None:
    """Drop a last row that a crash left unfinished. Returns the columns; without them the file is emptied."""
    with path.open("rb+") as file:
        file.readline()
        header, end = file.readline(), file.tell()
        has_header = header.endswith(b"\n")
        file.truncate(end + sum(len(line) for line in file if line.endswith(b"\n")) if has_header else 0)
    return next(csv.reader([header.decode(errors="replace")]), []) if has_header else None


def read_monitor(path: Path) -> dict[str, np.ndarray]:
    """One array for each of `COLUMNS`, with an entry an episode. Lines that are not whole rows are passed over."""
    values = array("d")
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if len(row := list(map(float, line.split(b",")[: len(COLUMNS)]))) == len(COLUMNS):
                    values.extend(row)
    return dict(zip(COLUMNS, np.array(values).reshape(-1, len(COLUMNS)).T, strict=True))


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def escape_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
