"""Reads and writes a table in the format that its suffix names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from pdeguard.errors import InputError
from pdeguard.io.arrays import TABLE_SUFFIXES, Arrays, check_destination, check_size, check_suffix, reading
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.tables.delimited import read_text
from pdeguard.io.tables.encoding import decode
from pdeguard.io.tables.table import FORMULA, DataTable
from pdeguard.io.tables.workbook import sheet_as_text, write_sheet


def read_table(path: PathLike, decimal: str | None = None, sheet: str | None = None) -> DataTable:
    """The rows under a table's header, in any of `TABLE_SUFFIXES`.

    The `decimal` mark is needed only where no cell shows it, and the `sheet` where a workbook has several.
    """
    suffix, path = check_suffix(path, TABLE_SUFFIXES), Path(path)
    with reading(path):
        if suffix == ".parquet":
            table = _read_parquet(path, decimal)
        elif suffix == ".xlsx":
            table = read_text(path, sheet_as_text(path, sheet), decimal, ",")
        else:
            table = read_text(path, decode(path).text, decimal)
    if not len(table):
        raise InputError(f"{path} has no rows under its header. Export the table again.")
    return table


def table_of_vectors(path: PathLike, arrays: Arrays) -> DataTable:
    """The longest vectors of a file of arrays, as columns.

    Column k of a matrix `m` is `m_k`, or just `k` if the file has no other array of that length.
    """
    if Path(path).suffix.lower() == ".nc":  # its times have units and a calendar, which a table would lose
        raise InputError(
            f"{path} has no `state` of shape (runs, steps + 1, ...). Save a series as CSV or Parquet."
        )
    numbers = {name: np.squeeze(array) for name, array in arrays.items() if array.dtype.kind in "biufMm"}
    numbers = {name: array for name, array in numbers.items() if array.ndim in (1, 2) and array.size}
    if not numbers:
        raise InputError(f"{path} has no `state`, and no vectors of numbers. It holds: {list(arrays)}.")
    rows = max(max(array.shape) for array in numbers.values())
    numbers = {n: a if len(a) >= rows - 1 else a.T for n, a in numbers.items() if max(a.shape) >= rows - 1}
    columns = {}
    for path_in_file, array in numbers.items():
        last = path_in_file.rpartition("/")[2]  # a field of a struct needs no more, unless others share it
        name = last if sum(n.rpartition("/")[2] == last for n in numbers) == 1 else path_in_file
        for k, vector in enumerate(array.reshape(len(array), -1).T):
            column = pa.array(np.ascontiguousarray(vector), from_pandas=True)
            label = name if array.ndim == 1 else f"{name}_{k}" if len(numbers) > 1 else str(k)
            columns[label] = pa.concat_arrays([column, pa.nulls(rows - len(column), column.type)])
    return DataTable(Path(path), list(columns), list(columns.values()), np.arange(rows) + 1)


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
        elif suffix == ".xlsx":
            write_sheet(table.rename_columns([*map(_inert, stored)]), draft)
        else:
            options = pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
            pyarrow.csv.write_csv(table.rename_columns([*map(_inert, stored)]), draft, options)


def _inert(text: object) -> str:
    return re.sub(f"^(?={FORMULA})", "'", str(text))


def _read_parquet(path: Path, decimal: str | None) -> DataTable:
    with pq.ParquetFile(path) as file:
        check_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns)
        stored = file.read()
    columns = [column.combine_chunks() for column in stored.columns]
    return DataTable(path, stored.column_names, columns, np.arange(len(stored)) + 1, decimal)
