"""CSV, long (a row for each point) or wide (a column for each). Only the corrected cells are rewritten."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.io.columns import key as plain
from pdeguard.io.gridded.names import HORIZONTAL, MEASURE_NAMES, TEMPORAL, role_of_name
from pdeguard.io.gridded.stored import Contents, Stored
from pdeguard.io.tables.delimited import Edit, write_copy
from pdeguard.io.tables.formats import read_table
from pdeguard.io.tables.table import DataTable

from .csv_long import KeyAxis, arrange, find_keys, holds_numbers
from .csv_wide import find_wide_fields, with_header


@dataclass(frozen=True)
class _CellArray:
    """A table's cells as an array: the row and the column of each value. Row -1 stands for a gap."""

    table: DataTable
    rows: np.ndarray
    columns: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape + self.columns.shape

    @cached_property
    def dtype(self) -> np.dtype:
        numbers = self.columns.ndim or holds_numbers(self.table, self.table.names[self.columns])
        return np.dtype(float if numbers else object)

    @cached_property
    def values(self) -> np.ndarray:
        matrix = np.stack([self.table.numbers(self.table.names[k]) for k in self.columns.flat], -1)
        return np.r_[matrix, np.full_like(matrix[:1], np.nan)][self.rows].reshape(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[index]

    def edits(self, new: np.ndarray) -> Iterator[Edit]:
        """The cells in which `new` differs, in the order of the file."""
        lines = self.table.lines[self.rows].reshape(self.rows.shape + (1,) * self.columns.ndim)
        changed = (new != self.values) & ~np.isnan(new)
        lines, columns, values = (array[changed] for array in np.broadcast_arrays(lines, self.columns, new))
        order = np.lexsort((columns, lines))
        return zip(lines[order].data, columns[order].data, values[order].data, strict=True)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    stored = with_header(replace(read_table(path), has_settings=False))
    series, table = find_wide_fields(stored), _with_distinct_names(stored)
    spread = {column for field in series for column in field.columns}
    single = {name: column for column, name in enumerate(table.names) if column not in spread}
    candidates = [name for name in single if not series or role_of_name(name) or single[name] == 0]
    keys = find_keys(table, candidates) or [KeyAxis("time" if series else "row", np.arange(len(table)), [])]
    rows, dims = arrange(keys), tuple(key.name for key in keys)

    titles = {stored.names[k]: k for k in single.values()}
    variables = {name: Stored(name, _CellArray(table, rows, np.array(k)), dims) for name, k in titles.items()}
    measures = [name for name in variables if name.lower() in MEASURE_NAMES]
    variables |= {name: replace(variables[name], attrs={"standard_name": "cell_area"}) for name in measures}
    variables |= {axis.name: axis for key in keys for axis in key.coordinates}
    roles = {role_of_name(dim) for dim in dims}
    if roles & {*TEMPORAL} and roles & {*HORIZONTAL}:  # any further key tells runs apart
        runs = {"standard_name": "realization"}
        variables |= {dim: replace(variables[dim], attrs=runs) for dim in dims if not role_of_name(dim)}
    for field in series:
        variables[field.axis.name] = field.axis
        cells = _CellArray(table, rows, np.array(field.columns))
        variables[field.name] = Stored(field.name, cells, (*dims, field.axis.name))
    yield variables


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[np.ndarray]]:
    arrays = [np.empty(field.shape) for field in fields]
    yield arrays
    edits = [field.data.edits(new) for field, new in zip(fields, arrays, strict=True)]
    write_copy(fields[0].data.table, draft, heapq.merge(*edits))


def _with_distinct_names(table: DataTable) -> DataTable:
    """Columns such as `t` and `T` can then be told apart. The one in lower case keeps its name."""
    seen: Counter[str] = Counter()
    names = list(table.names)
    for position, name in sorted(enumerate(table.names), key=lambda column: not column[1].islower()):
        names[position] += f".{seen[plain(name)]}" if seen[plain(name)] else ""
        seen[plain(name)] += 1
    return replace(table, names=names)
