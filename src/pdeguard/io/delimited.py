"""CSV, TSV and Parquet tables, read as people and spreadsheets save them.

This module imports pandas and pyarrow. Import it after `check_suffix`, which says when they are missing.
"""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import median_high

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from pdeguard.errors import InputError
from pdeguard.io import spelling
from pdeguard.io.arrays import TABLE_SUFFIXES, check_destination, check_size, check_suffix, reading
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.columns import key

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the first that can decode a file is taken
SAMPLE_ROWS = 50  # in which the separator and the header are looked for
FORMULA = r"[=+\-@\t\r']"  # a spreadsheet may run text that starts so, unless an apostrophe comes first


@dataclass(frozen=True)
class Table:
    """Columns by name, whatever its letter case and spaces. Errors point to the line of the file."""

    path: Path
    names: list[str]
    columns: list[pa.Array]
    lines: np.ndarray
    separator: str | None = None
    decimal: str | None = None
    has_settings: bool = True  # whether its reader can be told the decimal mark

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return key(name) in self._positions

    def column(self, name: str) -> pa.Array:
        """The cells of a column as stored: text, unless the file is Parquet."""
        positions = self._positions.get(key(name), [])
        if len(positions) > 1:
            raise InputError(f"{self.path} has {len(positions)} columns named {name!r}. Keep one.")
        if not positions:
            nearest = get_close_matches(name, self.names, n=1)
            hint = f" The nearest is {nearest[0]!r}." if nearest else ""
            listed = ", ".join(map(repr, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
            raise InputError(f"{self.path} has no column {name!r}.{hint} Its columns: {listed}.")
        return self.columns[positions[0]]

    def text(self, name: str) -> np.ndarray:
        """A column as strings, less the apostrophe that guards a formula."""
        cells = self._cells(name)
        if self.separator:
            cells = pc.replace_substring_regex(cells, f"^'({FORMULA})", r"\1", max_replacements=1)
        return cells.to_numpy(zero_copy_only=False)

    def filled(self, name: str) -> np.ndarray:
        """Which cells of a column are not empty."""
        return self.matches(name, ".")

    def matches(self, name: str, pattern: str) -> np.ndarray:
        """Which cells of a column match a regular expression."""
        return spelling.matches(self._cells(name), pattern)

    def numbers(self, name: str, *, strict: bool = True) -> np.ndarray:
        """A column as float64. An empty cell is NaN, and so is other text unless `strict`."""
        column = self.column(name)
        if pa.types.is_floating(column.type) or pa.types.is_boolean(column.type):
            return np.array(column.cast(pa.float64()))
        cells = self._cells(name)
        values = spelling.parse(cells, self.decimal or self._decimal_mark(name, cells))
        if strict and np.isnan(values).any():
            self.refuse(np.isnan(values) & ~self.matches(name, spelling.BLANK), name, "is not a number")
        return values

    def refuse(self, wrong: np.ndarray, name: str, fault: str, remedy: str = "Correct it.") -> None:
        """Raise an error for the first cell of a column that is `wrong`, if any is."""
        if wrong.any():
            row, count = int(wrong.argmax()), int(wrong.sum())
            others = f", the first of {count:,} such cells" if count > 1 else ""
            cell = self._cells(name)[row].as_py()[:60]
            raise InputError(f"{self.place(row)}: {cell!r} in column {name!r} {fault}{others}. {remedy}")

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.path}, {'line' if self.separator else 'row'} {self.lines[row]}"

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(key(name), []).append(position)
        return positions

    @cached_property
    def _marks(self) -> set[str]:
        texts = [column for column in self.columns if column.type in (pa.string(), pa.large_string())]
        return {mark for cells in texts for mark in spelling.decimal_marks(cells.fill_null(""))}

    def _cells(self, name: str) -> pa.Array:
        column = self.column(name)
        if pa.types.is_nested(column.type):
            raise InputError(
                f"Column {name!r} of {self.path} holds lists. Give each value a column of its own."
            )
        return column.cast(pa.large_string()).fill_null("")

    def _decimal_mark(self, name: str, cells: pa.Array) -> str:
        """The mark that the column proves, or else the one that the rest of the table does."""
        proofs = spelling.decimal_marks(cells)
        if len(proofs) == 2:
            wrong = np.arange(len(self)) == max(proofs.values())
            self.refuse(wrong, name, "has another decimal mark than the cells above", "Use one mark.")
        if proofs:
            return next(iter(proofs))
        unclear = spelling.matches(cells, r"^\D?\d+[.,]\d\d\d(\D|$)")
        if unclear.any() and len(self._marks) == 1:
            return next(iter(self._marks))
        if self.separator != ";" and not (unclear.any() and self._marks):
            unclear &= spelling.matches(cells, ",")
        setting = ', or set `decimal` to "." or ","' if self.has_settings else ""
        remedy = f"Save the table with decimal points and commas between cells{setting}."
        self.refuse(unclear, name, "may hold decimals or thousands", remedy)
        return "."


def read_table(path: PathLike, decimal: str | None = None) -> Table:
    """The rows under a table's header. The `decimal` mark is needed only where no cell shows it."""
    parquet = check_suffix(path, TABLE_SUFFIXES) == ".parquet"
    with reading(path):
        table = _read_parquet(Path(path), decimal) if parquet else _read_text(Path(path), decimal)
    if not len(table):
        raise InputError(f"{path} has no rows under its header. Export the table again.")
    return table


def decode(path: Path) -> tuple[str, str]:
    """The text of a file, and the encoding that gives its bytes back."""
    check_size(path, 8 * path.stat().st_size)
    decodings = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=np.inf)
    best = min(decodings, key=lambda decoding: ENCODINGS.index(decoding.encoding), default=None)
    if best is None or not (text := str(best)).strip() or "\0" in text:
        raise InputError(f"{path} is empty, or is not text. Save the table as CSV in UTF-8.")
    return text, "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding


def write_table(path: PathLike, columns: Mapping[str, Sequence | np.ndarray]) -> None:
    """Store columns so that numbers read back exactly. NaN is an empty cell, and text is never a formula."""
    suffix = check_destination(path, TABLE_SUFFIXES)
    stored = {}
    for name, column in columns.items():
        array = np.asarray(column)
        if array.dtype.kind in "OU" and suffix != ".parquet":
            array = np.array([_inert(cell) for cell in array], object)
        stored[name] = pa.array(
            array.astype(np.float64) if array.dtype.kind == "f" else array, from_pandas=True
        )
    table = pa.table(stored)
    with replacing(path) as draft:
        if suffix == ".parquet":
            pq.write_table(table, draft)
        else:
            options = pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
            pyarrow.csv.write_csv(table.rename_columns([*map(_inert, stored)]), draft, options)


def _inert(text: object) -> str:
    return re.sub(f"^(?={FORMULA})", "'", str(text))


def _read_parquet(path: Path, decimal: str | None) -> Table:
    with pq.ParquetFile(path) as file:
        check_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns)
        stored = file.read()
    columns = [column.combine_chunks() for column in stored.columns]
    return Table(path, stored.column_names, columns, np.arange(len(stored)) + 1, decimal=decimal)


def _read_text(path: Path, decimal: str | None) -> Table:
    stream = io.StringIO(decode(path)[0], newline=None)
    separator, title_lines, width = _shape(list(islice(stream, SAMPLE_ROWS)))
    stream.seek(0)
    for _ in range(title_lines):
        stream.readline()
    frame = pd.read_csv(
        stream,
        sep=separator,
        names=range(width + 1),
        dtype="string[pyarrow]",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    columns = [pc.utf8_trim_whitespace(c.combine_chunks()) for c in pa.Table.from_pandas(frame).columns]
    names = [re.sub(f"^'(?={FORMULA})", "", column[0].as_py()) for column in columns]
    filled = np.array([pc.not_equal(column, "") for column in columns])
    beyond = filled[_extent(names) :].any(0)
    if beyond.any():
        raise InputError(
            f"{path}, line {title_lines + beyond.argmax() + 1}: the row has more cells than the header on "
            f"line {title_lines + 1}. Name every column, and quote any cell that holds {separator!r}."
        )
    rows = np.flatnonzero(filled.any(0))[1:]
    columns = [column.take(rows) for column in columns[: _extent(names)]]
    return Table(path, names[: len(columns)], columns, title_lines + rows + 1, separator, decimal)


def _shape(lines: list[str]) -> tuple[str, int, int]:
    """The separator that yields most numbers, the lines above the header, and the widest row."""

    def split(separator: str) -> list[list[str]]:
        return [[cell.strip() for cell in next(csv.reader([line], delimiter=separator))] for line in lines]

    def count_numbers(separator: str) -> int:
        cells = pa.array([cell for row in split(separator) if len(row) > 1 for cell in row], pa.string())
        return int(spelling.matches(cells, "|".join(spelling.NUMBER.values())).sum())

    counts = {separator: count_numbers(separator) for separator in "\t;|,"}
    separator = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    rows = split(separator)
    extents = [
        0 if line.lstrip().startswith("# ") else _extent(row) for line, row in zip(lines, rows, strict=True)
    ]
    used = [extent for extent in extents if extent] or [0]
    body = median_high(used[len(used) // 2 :])  # a title stops short of the columns that the body fills
    return separator, next(k for k, extent in enumerate(extents) if extent >= body), max(map(len, rows))


def _extent(cells: list[str]) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)
