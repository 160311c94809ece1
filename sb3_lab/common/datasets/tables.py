"""Named numeric columns from CSV, Parquet and ``.npz`` files."""

import csv
import io
import itertools
import re
import unicodedata
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import polars as pl

from sb3_lab.errors import UserError

MAX_PREAMBLE_LINES = 200
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_SPACES = " \t\xa0\u202f"
_GROUPED = r"^[+-]?[1-9]\d{0,2}(?:[%s]\d{3})+(?:[%s]\d+)?$"  # with a thousands separator, and a decimal mark


class Table(NamedTuple):
    """``read_numbers`` gives an array for each column index, and ``read_labels`` one column of any type."""

    names: list[str]
    row_numbers: np.ndarray  # as the user's editor counts them
    read_numbers: Callable[[Sequence[int]], list[np.ndarray]]
    read_labels: Callable[[int], pl.Series]


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def read_table(path: Path, expected_names: Sequence[str]) -> Table:
    """The header of a text file is the line with the most of ``expected_names``."""
    try:
        if path.suffix.lower() == ".npz":
            return _read_npz(path)
        if path.suffix.lower() in (".parquet", ".pq"):
            frame = pl.read_parquet(path.resolve(), glob=False)
            return _make_table(path, frame, frame.columns, first_row=1)
        return _read_csv(path, set(map(normalize_name, expected_names)))
    except UserError:
        raise
    except (pl.exceptions.PolarsError, csv.Error, zipfile.BadZipFile, ValueError, EOFError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None


def _read_npz(path: Path) -> Table:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        names = list(archive)

    def read_array(index: int) -> np.ndarray:
        try:
            with np.load(path, allow_pickle=False) as archive:
                values = np.atleast_1d(archive[names[index]])
        except (ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot read the array {names[index]!r} of {path}: {error}") from None
        return values

    def read_numbers(indices: Sequence[int]) -> list[np.ndarray]:
        arrays = [read_array(index) for index in indices]
        for index, values in zip(indices, arrays, strict=True):
            if values.dtype.kind not in "biuf":
                raise UserError(f"{path}: the array {names[index]!r} has dtype {values.dtype}; expected numbers.")
        return arrays

    return Table(names, np.zeros(0), read_numbers, lambda index: pl.Series(read_array(index).ravel()))


def _read_utf8(path: Path) -> bytes:
    match = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match is None or zipfile.is_zipfile(path):
        raise UserError(f"{path} is not a text file. Expected CSV, .parquet or .npz.")
    return str(match).removeprefix("\ufeff").encode()


def _read_csv(path: Path, expected_names: set[str]) -> Table:
    content = _read_utf8(path).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = list(itertools.islice(io.BytesIO(content), MAX_PREAMBLE_LINES + 1)) or [b""]
    candidates = [
        (
            index,
            delimiter,
            next(csv.reader([line.decode()], delimiter=delimiter, skipinitialspace=True), []),
        )
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
    ]
    header_index, delimiter, names = max(
        candidates, key=lambda line: (len(expected_names.intersection(map(normalize_name, line[2]))), len(line[2]))
    )
    # A field beyond the header's, as from a decimal comma between commas, would shift the row's values.
    schema = dict.fromkeys(map(str, range(len(names) + 1)), pl.String)
    content = f"{delimiter.join(schema)}\n".encode() + content[sum(map(len, lines[: header_index + 1])) :]
    frame = pl.read_csv(content, separator=delimiter, schema=schema, truncate_ragged_lines=True)
    del content  # as large as the file
    frame = frame.select(pl.all().str.strip_chars(_SPACES).replace("", None))
    if len(overflows := frame.to_series(len(names)).is_not_null().arg_true()):
        row = header_index + 2 + overflows[0]
        raise UserError(f"{path}, row {row}: it has more fields than the {len(names)} of the header.")
    return _make_table(path, frame, names, first_row=header_index + 2)


def _make_table(path: Path, frame: pl.DataFrame, names: list[str], first_row: int) -> Table:
    is_filled = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    frame, row_numbers = frame.filter(is_filled), is_filled.arg_true().to_numpy() + first_row

    def reject(index: int, is_invalid: pl.Series, problem: str) -> None:
        if is_invalid.any():
            row = is_invalid.arg_true()[0]
            value = frame.to_series(index)[row]
            cause = "the cell is empty" if value is None else f"{value!r} {problem}"
            raise UserError(f"{path}, row {row_numbers[row]}, column {names[index]!r}: {cause}.")

    def read_labels(index: int) -> pl.Series:
        reject(index, frame.to_series(index).is_null(), "")
        return frame.to_series(index)

    def read_numbers(indices: Sequence[int]) -> list[np.ndarray]:
        columns = {index: read_labels(index) for index in indices}
        text = {index: column for index, column in columns.items() if column.dtype == pl.String}
        arrays: dict[int, np.ndarray] = {}
        for index, column in (columns | _parse_numbers(text, reject)).items():
            if isinstance(column.dtype, pl.List) and len(column):
                reject(
                    index, column.list.len() != len(column[0]), f"does not have the first row's {len(column[0])} items"
                )
                column = column.list.to_array(len(column[0]))
            arrays[index] = column.to_numpy()
            if arrays[index].dtype.kind not in "biuf" and not column.dtype.is_decimal():
                raise UserError(f"{path}: column {names[index]!r} has the type {column.dtype}; expected numbers.")
        return [arrays[index].astype(np.float64, copy=False) for index in indices]

    return Table(names, row_numbers, read_numbers, read_labels)


def _parse_numbers(columns: dict[int, pl.Series], reject: Callable[[int, pl.Series, str], None]) -> dict[int, Any]:
    """A file has one decimal mark, which a value such as ``1,234`` does not reveal."""
    numbers = {index: column.cast(pl.Float64, strict=False) for index, column in columns.items()}
    has_commas = any(columns[index].str.contains(",").any() for index in columns if numbers[index].has_nulls())

    def is_decimal_mark(mark: str, other: str) -> bool:
        grouped = _GROUPED % (mark, other)
        cells = (column.str.contains(mark, literal=True) & ~column.str.contains(grouped) for column in columns.values())
        return any(is_evidence.any() for is_evidence in cells)

    is_comma, is_point = has_commas and is_decimal_mark(",", "."), not has_commas or is_decimal_mark(".", ",")
    mark, separator = ",." if is_comma and not is_point else ".,"
    for index, column in columns.items():
        if not (has_commas or numbers[index].has_nulls()):
            continue
        if not (is_comma or is_point):
            reject(index, column.str.contains(","), "has a decimal comma or a thousands separator. Write 1.234 or 1234")
        text = column.str.to_lowercase().replace(_BOOLEANS).str.replace_all("\u2212", "-")
        is_grouped = text.str.contains(_GROUPED % (separator + _SPACES, mark))
        text = text.str.replace_all(f"[{separator}{_SPACES}]", "").zip_with(is_grouped, text)
        numbers[index] = text.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
        reject(index, numbers[index].is_null(), f"is not a number with the file's decimal mark {mark!r}")
    return numbers
