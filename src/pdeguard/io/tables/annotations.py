"""Rows that annotate a table, such as units under the header and totals below. They are not data."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdeguard.errors import InputError
from pdeguard.io.tables import decimals
from pdeguard.io.tables.table import DataTable

TOTAL = r"(grand |sub-? ?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|ergebnis|итого|合计|合計)"
STATISTIC = r"average|avg|mean|median|min(imum)?|max(imum)?|count|std\.? ?(dev)?|mittelwert|moyenne"
ROUNDING = 1e-3  # how far a sum, as a sheet shows it, may be from the sum of the cells as it shows them


def logged_rows(table: DataTable) -> DataTable:
    """A log less its units, its notes, its header where that recurs, and last rows that are statistics."""
    table = table.without(_headers(table))
    first, end = int(_is_wordy(table, 0)), len(table)
    while end > first + 1 and (_is_wordy(table, end - 1) or _is_statistic(table, end - 1, first)):
        end -= 1
    return _refusing_sums(table.without([*range(first), *range(end, len(table))]))


def case_rows(table: DataTable) -> DataTable:
    """Cases less their units, and each row that is labelled as a total. A case may well be named "Max"."""
    if "case" in table and not table.text("case")[0] and _is_wordy(table, 0):
        table = table.without([0])
    texts = [column for column in table.columns if column.type in (pa.string(), pa.large_string())]
    rows = np.flatnonzero(np.any([decimals.matches(cells, rf"(?i)^{TOTAL}:?$") for cells in texts], 0))
    rest = table.without(rows.tolist())
    if len(rows):
        stated = np.array([_numbers(table, name)[rows[-1]] for name in table.names])
        sums = [np.nansum(_numbers(rest, name)) for name in table.names]
        if not len(rest) or (np.isfinite(stated).any() and not np.isclose(stated, sums, ROUNDING, 0).any()):
            raise InputError(
                f"{table.place(rows[-1])} is labelled as a total, and is not the sum of the other rows. "
                "Remove it, or rename it if it is a case."
            )
    return _refusing_sums(rest)


def _headers(table: DataTable) -> list[int]:
    """The rows that repeat the header, as where exports were joined. A column may have had no name."""
    worded = next((k for k, name in enumerate(table.names) if not decimals.all_numbers([name])), None)
    if worded is None or not table.separator:
        return []
    rows = np.flatnonzero(pc.equal(table.columns[worded], table.names[worded])).tolist()
    return [k for k in rows if all(c in (n, "") for c, n in zip(table.row(k), table.names, strict=True))]


def _is_wordy(table: DataTable, row: int) -> bool:
    """Whether a row, which is not the only one, has words and no number or date. A unit may be 1/s."""
    cells = table.row(row)
    numbered = any(re.match(r"[-+−.,]*\d(?!/[^\W\d])", cell) for cell in cells)
    return len(table) > 1 and not numbered and not decimals.all_numbers(cells)


def _is_statistic(table: DataTable, row: int, first: int) -> bool:
    """Whether a row is labelled so where the `first` is not, as it might be in a column of modes."""
    label = re.compile(rf"(?i)({TOTAL}|{STATISTIC}):?")
    pairs = zip(table.row(first), table.row(row), strict=True)
    return any(label.fullmatch(cell) and not label.fullmatch(above) for above, cell in pairs)


def _refusing_sums(table: DataTable) -> DataTable:
    """Whatever its label, a last row may be a total if each of its numbers is the sum of three or more."""
    if len(table) < 4:
        return table
    shown = False
    for name, last in zip(table.names, table.row(-1), strict=True):
        if decimals.all_numbers([last]) and np.isfinite((values := _numbers(table, name))[-1]):
            if not np.isclose(values[-1], np.nansum(values[:-1]), ROUNDING, 0):
                return table
            shown |= bool(np.count_nonzero(np.nan_to_num(values[:-1])) > 2)
    if shown:
        raise InputError(
            f"{table.place(-1)} is the sum of the rows above. Remove it if it is a total, or else move it up."
        )
    return table


def _numbers(table: DataTable, name: str) -> np.ndarray:
    with suppress(InputError):  # the column may be one that nothing reads
        return table.numbers(name, strict=False)
    return np.full(len(table), np.nan)
