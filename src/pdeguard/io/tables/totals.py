"""Rows that a spreadsheet adds to sum up the others. They are neither cases nor readings."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pdeguard.errors import InputError
from pdeguard.io.tables import spelling
from pdeguard.io.tables.table import Table

TOTAL = r"(grand |sub-? ?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|ergebnis|итого|合计|合計)"
STATISTIC = r"average|avg|mean|median|min(imum)?|max(imum)?|count|std\.? ?(dev)?|mittelwert|moyenne"
ROUNDING = 1e-3  # how far a sum, as a sheet shows it, may be from the sum of the cells as it shows them


def without_footer(table: Table) -> Table:
    """A log less its last rows, where those are labelled as a total or another statistic."""
    label, end = re.compile(rf"(?i)({TOTAL}|{STATISTIC}):?"), len(table)
    while end > 1 and any(label.fullmatch(str(column[end - 1])) for column in table.columns):
        end -= 1
    return _refusing_sums(table.without(range(end, len(table))))


def without_totals(table: Table) -> Table:
    """Cases less each row that is labelled as a total and is one. A case may well be named "Max"."""
    texts = [column for column in table.columns if column.type in (pa.string(), pa.large_string())]
    rows = np.flatnonzero(np.any([spelling.matches(cells, rf"(?i)^{TOTAL}:?$") for cells in texts], 0))
    rest = table.without(rows.tolist())
    if len(rows):
        sums, stated = np.nansum(_matrix(rest), 0), _matrix(table)[rows[-1]]
        if not len(rest) or (np.isfinite(stated).any() and not np.isclose(stated, sums, ROUNDING, 0).any()):
            raise InputError(
                f"{table.place(rows[-1])} is labelled as a total, and is not the sum of the other rows. "
                "Remove it, or rename it if it is a case."
            )
    return _refusing_sums(rest)


def _refusing_sums(table: Table) -> Table:
    """Whatever its label, a last row may be a total if each of its numbers is the sum of three or more."""
    if len(table) < 4:
        return table
    shown = 0
    for column in table.columns:
        if spelling.all_numbers([last := str(column[-1])]) and last:
            values = _matrix(replace(table, columns=[column]))[:, 0]
            if np.isfinite(values[-1]) and not np.isclose(values[-1], np.nansum(values[:-1]), ROUNDING, 0):
                return table
            shown += np.count_nonzero(np.nan_to_num(values[:-1])) > 2 and np.isfinite(values[-1])
    if shown:
        raise InputError(
            f"{table.place(-1)} is the sum of the rows above. Remove it if it is a total, or else move it up."
        )
    return table


def _matrix(table: Table) -> np.ndarray:
    """The cells (rows, columns) as numbers, and NaN for the rest."""
    columns = []
    for column in (column for column in table.columns if not pa.types.is_nested(column.type)):
        cells = column.cast(pa.large_string()).fill_null("")
        mark = table.decimal or next(iter(spelling.decimal_marks(cells[:1000])), ".")
        columns.append(spelling.parse(cells, mark))
    return np.stack(columns, -1)
