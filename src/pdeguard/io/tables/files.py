"""Reads and writes a table in the format that its suffix names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from pdeguard.errors import InputError
from pdeguard.io.arrays import TABLE_SUFFIXES, check_destination, check_size, check_suffix, reading
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.tables.delimited import read_text
from pdeguard.io.tables.table import FORMULA, Table


def read_table(path: PathLike, decimal: str | None = None) -> Table:
    """The rows under a table's header. The `decimal` mark is needed only where no cell shows it."""
    parquet = check_suffix(path, TABLE_SUFFIXES) == ".parquet"
    with reading(path):
        table = _read_parquet(Path(path), decimal) if parquet else read_text(Path(path), decimal)
    if not len(table):
        raise InputError(f"{path} has no rows under its header. Export the table again.")
    return table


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
    return Table(path, stored.column_names, columns, np.arange(len(stored)) + 1, decimal)
