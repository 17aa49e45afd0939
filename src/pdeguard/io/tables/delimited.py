"""Delimited text: reads the table in it, and rewrites single cells of it.

DuckDB finds the separator, and pandas splits the cells. What they cannot tell is settled here: decimal
commas, runs of spaces, and titles, which spreadsheets fill out with separators so that they look like rows.
"""

import io
import re
import tempfile
from collections.abc import Iterable
from functools import cache
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from statistics import median_high

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size
from pdeguard.io.tables.decimals import all_numbers, is_number, matches
from pdeguard.io.tables.encoding import decode
from pdeguard.io.tables.table import FORMULA, DataTable

Edit = tuple[int, int, float]  # a line, a column and the number to write there

SAMPLE_LINES = 50  # in which the separator and the header are looked for
_COMMENT = r"^#(\s|$)"
_COMMENTS = re.compile(r"(?:[ \t]*#(?:[ \t].*)?\n)*")
_DECIMAL_COMMA = re.compile(r"(?m)(?:^(?=.*[;\t|])|(?<=[;\t|]))([^;\t|,\n]*\d),(?=\d[^,\n;\t|]*([;\t|]|$))")
_QUOTED = re.compile(r'(?<![^,;\t| \n])"(?:[^"]|"")*+"')
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)")
_CELL = r' *(?:"(?:[^"]|"")*+")?[^{0}\r\n]*'  # for the separator {0}
_SNIFF = """SELECT Delimiter, len(Columns)
FROM sniff_csv(?, quote = '"', escape = '"', null_padding = true, strict_mode = false, max_line_size = ?)"""


def read_text(path: Path, text: str, decimal: str | None, separator: str | None = None) -> DataTable:
    """The rows under the header, which may have titles and comments above it. `text` is that of `path`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    start = _COMMENTS.match(text).end()  # type: ignore[union-attr]
    comments = [line.lstrip()[1:] for line in text[:start].split("\n")[:-1]]
    sample = [line[0][:-1] for line in islice(_LINE.finditer(text + "\n", start), SAMPLE_LINES)]
    separator = separator or _separator(sample)
    rows = [[cell.strip(' \t"') for cell in _split(line, separator)] for line in comments + sample]
    header = _header(path, rows, len(comments), gaps=separator != " ")
    commented = header < len(comments)
    widest = max(map(len, rows[header:]))
    check_size(path, 8 * widest * text.count("\n"))  # short lines are filled out
    text = text.split("\n", header)[-1]
    data = (text.lstrip()[1:] if commented else text).encode()
    frame = pd.read_csv(
        io.BytesIO(data),
        sep=separator,
        names=range(widest + 1),
        dtype="string[pyarrow]",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    columns = [pc.utf8_trim_whitespace(c.combine_chunks()) for c in pa.Table.from_pandas(frame).columns]
    names = [re.sub(f"^'(?={FORMULA})", "", column[0].as_py()) for column in columns]
    filled = np.array([pc.not_equal(column, "") for column in columns])
    for row in np.flatnonzero(matches(columns[0][1:], _COMMENT)) + 1:  # a label may start so too
        filled[:, row] &= separator != " " and any(is_number(column[row].as_py()) for column in columns)
    width = _extent([*filled.sum(1)] if all_numbers(names) else names)
    if (beyond := filled[width:].any(0)).any():
        raise InputError(
            f"{path}, line {header + beyond.argmax() + 1}: the row has more cells than the header on "
            f"line {header + 1}. Name every column, and quote any cell that holds {separator!r}."
        )
    used = np.flatnonzero(filled.any(0))[1:]
    for row in used[~filled[width - 1, used]] if separator == " " else ():
        if any(is_number(column[row].as_py()) for column in columns):  # or else it is a note
            raise InputError(
                f"{path}, line {header + row + 1}: the row has fewer cells than line {header + 1}, and "
                "spaces do not show which is missing. Write nan there, or put commas between cells."
            )
    empty = np.zeros(len(frame), bool)  # a blank line is no row, and a line of separators is an empty one
    if used.size + 1 < len(frame) and separator != " " and re.search(f"\n[{separator}]+\n", text):
        records = islice(_records(text, separator), len(frame))
        empty = ~filled.any(0) & np.array([separator in row[1] and "#" not in row[1] for row in records])
    columns = [column.take(used) for column in columns[:width]]
    lines, empty_above = header + used + 1, empty.cumsum()[used]
    wide = [row[:width] for row in rows[: len(comments)] if _extent(row) == width]
    return DataTable(
        path, names[:width], columns, lines, decimal, separator, header + 1, commented, empty_above, wide
    )


def write_copy(table: DataTable, draft: Path, edits: Iterable[Edit]) -> None:
    """Copy a table's file as it is, but for some cells. The `edits` come in the order of their lines."""
    text, encoding, mark = decode(table.path)
    separator, marks = table.separator, table.decimal_marks()
    titles = [*islice(_LINE.finditer(text), table.header_line - 1)]
    records = enumerate(_records(text, separator, titles[-1].end() if titles else 0), table.header_line)
    with draft.open("w", encoding=encoding, newline="") as file:
        file.write(mark)
        copied = 0
        for line, of_line in groupby(edits, itemgetter(0)):
            match = next(match for number, match in records if number == line)
            cells = _split(match[1], separator)
            for _, column, value in of_line:
                cell = repr(float(value)).replace(".", marks[column])
                cells[column] = f'"{cell}"' if separator in cell else cell
            file.write(text[copied : match.start()] + separator.join(cells))
            copied = match.end(1)
        file.write(text[copied:])


def _separator(lines: list[str]) -> str:
    """DuckDB's choice for the later lines, which are no titles, less quoted cells and decimal commas."""
    lines = [line for line in _QUOTED.sub("text", "\n".join(lines)).split("\n") if line.strip()]
    body = "".join(f"{line}\n" for line in lines[len(lines) // 2 :])
    sample = _DECIMAL_COMMA.sub(r"\1.", body).encode() or b"\n0\n"
    with tempfile.TemporaryDirectory() as folder, _database().cursor() as database:
        (file := Path(folder) / "sample.csv").write_bytes(sample)
        try:
            [(separator, width)] = database.execute(_SNIFF, [str(file), len(sample) + 1]).fetchall()
        except duckdb.Error:
            raise ValueError("its lines are not rows of one table") from None
    return separator if width > 1 else " " if re.search(r"\S +\S", body) else ","


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def _header(path: Path, rows: list[list[str]], comments: int, *, gaps: bool) -> int:
    """The index of the header, or else of the first row. A title ends before the last column.

    So may a row of numbers, in a table that can have `gaps`.
    """
    extents = [0] * comments + [_extent(row) for row in rows[comments:]]
    used = [n for n, row in zip(extents, rows, strict=True) if n and not re.match(_COMMENT, row[0])] or [0]
    width = median_high(used[len(used) // 2 :])
    first = next(k for k, extent in enumerate(extents) if extent >= width)
    if not is_number(rows[first][0]):
        return first
    while gaps and first and extents[first - 1] and all_numbers(rows[first - 1]):
        first -= 1
    if len(rows[first]) < width:
        raise InputError(
            f"{path}, line {first + 1} has fewer numbers than the lines below, and may be a title or a row. "
            "Start a title with #, or write nan for what a row lacks."
        )
    # Just above the numbers may stand a header as NumPy writes it, or one that lacks its last name.
    named = first and not all_numbers(rows[first - 1])
    return first - 1 if named and _extent(rows[first - 1]) == width - (first > comments) > 1 else first


def _records(text: str, separator: str, start: int = 0) -> Iterable[re.Match]:
    """Each record, which may span lines. Group 1 lacks its line end."""
    record = re.compile(rf"({_CELL}(?:[{{0}}]{_CELL})*+)(?:\r\n|\r|\n|\Z)".format(separator))
    return record.finditer(text, start)


def _split(record: str, separator: str) -> list[str]:
    """The cells as they are written, with their quotes and padding."""
    if separator != " " and '"' not in record:
        return record.split(separator)
    return re.findall(f"({_CELL})[{{0}}]".format(separator), record + separator)


def _extent(cells: list) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)
