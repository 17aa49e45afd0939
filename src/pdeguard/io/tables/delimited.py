"""Delimited text: finds the table in it, and rewrites single cells of it."""

import io
import re
from collections.abc import Iterable
from itertools import groupby, islice, takewhile
from operator import itemgetter
from pathlib import Path
from statistics import median_high

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size
from pdeguard.io.tables.spelling import ANY_NUMBER, all_numbers, matches
from pdeguard.io.tables.table import FORMULA, Table
from pdeguard.io.text import decode

Edit = tuple[int, int, float]  # a line, a column and the number to write there

SAMPLE_ROWS = 50  # in which the separator and the header are looked for
COMMENT = re.compile(r"\s*#(\s|$)")
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)")
_CELL = r' *(?:"(?:[^"]|"")*+")?[^{0}\r\n]*'  # for the separator {0}


def read_text(path: Path, text: str, decimal: str | None) -> Table:
    """The rows under the header, which may have titles and comments above it."""
    data = text.encode()
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8")  # a quarter of the memory of a StringIO
    comments = sum(1 for _ in takewhile(COMMENT.match, stream))
    stream.seek(0)
    sample = [line.rstrip("\n") for line in islice(stream, comments + SAMPLE_ROWS)]
    separator = _separator(sample[comments:])
    header = _header(sample, separator)
    widest = max(len(_split(line, separator)) for line in sample[header:])
    check_size(path, 8 * widest * max(data.count(b"\n"), data.count(b"\r")))  # short lines are filled out
    stream.seek(0)
    stream.read(sum(len(line) + 1 for line in sample[:header]) + _comment_mark(sample[header]))
    frame = pd.read_csv(
        stream,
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
    width = _extent([*filled.sum(1)] if all_numbers(names) else names)
    if (beyond := filled[width:].any(0)).any():
        raise InputError(
            f"{path}, line {header + beyond.argmax() + 1}: the row has more cells than the header on "
            f"line {header + 1}. Name every column, and quote any cell that holds {separator!r}."
        )
    rows = np.flatnonzero(filled.any(0))[1:]
    if separator == " " and (short := rows[~filled[width - 1, rows]]).size:
        raise InputError(
            f"{path}, line {header + short[0] + 1}: the row has fewer cells than line {header + 1}, and "
            "spaces do not show which is missing. Write nan there, or put commas between cells."
        )
    columns = [column.take(rows) for column in columns[:width]]
    return Table(path, names[:width], columns, header + rows + 1, decimal, separator, header + 1)


def write_copy(table: Table, draft: Path, edits: Iterable[Edit]) -> None:
    """Copy a table's file as it is, but for some cells. The `edits` come in the order of their lines."""
    text, encoding = decode(table.path)
    separator, marks = table.separator, table.decimal_marks()
    titles = [*islice(_LINE.finditer(text), table.header_line - 1)]
    record = re.compile(rf"({_CELL}(?:[{{0}}]{_CELL})*+)(?:\r\n|\r|\n|\Z)".format(separator))
    records = enumerate(record.finditer(text, titles[-1].end() if titles else 0), table.header_line)
    with draft.open("w", encoding=encoding, newline="") as file:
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
    """The one that yields most numbers. A space is one only if that is rare, since dates hold spaces too."""

    def count_numbers(separator: str) -> int:
        rows = [_words(line, separator) for line in lines if separator in line]
        cells = pa.array([cell for row in rows for cell in row], pa.string())
        return int(matches(cells, ANY_NUMBER).sum())

    counts = {separator: count_numbers(separator) for separator in "\t;|,"}
    best = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    spaced = sum(" " in line.strip() for line in lines)
    return " " if spaced > 2 * sum(best in line for line in lines) else best


def _header(lines: list[str], separator: str) -> int:
    """The index of the header, or else of the first row. A title stops short of the last column."""
    rows = [_words(line[_comment_mark(line) :], separator) for line in lines]
    extents = [0 if _comment_mark(line) else _extent(row) for line, row in zip(lines, rows, strict=True)]
    used = [extent for extent in extents if extent] or [0]
    body = median_high(used[len(used) // 2 :])
    first = next(
        k
        for k, extent in enumerate(extents)
        if extent >= body or (extent > 1 and len(rows[k]) >= body and all_numbers(rows[k]))
    )
    # Just above the first row of numbers may stand a header as NumPy writes it, or one that lacks a name.
    if first and rows[first][0] and all_numbers(rows[first][:1]) and not all_numbers(rows[first - 1]):
        names = body if _comment_mark(lines[first - 1]) else body - 1
        return first - 1 if _extent(rows[first - 1]) == names > 1 else first
    return first


def _split(record: str, separator: str) -> list[str]:
    """The cells as they are written, with their quotes and padding."""
    if separator != " " and '"' not in record:
        return record.split(separator)
    return re.findall(f"({_CELL})[{{0}}]".format(separator), record + separator)


def _words(line: str, separator: str) -> list[str]:
    return [cell.strip(' \t"') for cell in _split(line, separator)]


def _comment_mark(line: str) -> int:
    """The length of the mark that makes a line a comment, or 0."""
    return mark.end() if (mark := COMMENT.match(line)) else 0


def _extent(cells: list) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)
