"""Excel workbooks. A sheet is read as the text that it would be saved as, with its titles and header."""

import csv
import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size

MAX_ROWS, MAX_COLUMNS = 2**20, 2**14  # of a sheet


def sheet_as_text(path: Path, sheet: str | None) -> str:
    """Comma-separated text of `sheet`, or else of the one sheet that has numbers."""
    import openpyxl
    from python_calamine import CalamineError, CalamineWorkbook

    with zipfile.ZipFile(path) as archive:
        check_size(path, 8 * sum(entry.file_size for entry in archive.infolist()))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:  # calamine fills out a sheet's whole rectangle, whose size only openpyxl tells beforehand
            extents = openpyxl.load_workbook(file, read_only=True).worksheets
            check_size(path, sum(64 * (one.max_row or 1) * (one.max_column or 1) for one in extents))
            book = CalamineWorkbook.from_path(str(path))
            sheets = {one.title: book.get_sheet_by_name(one.title) for one in extents}
        except (CalamineError, SyntaxError) as error:
            raise ValueError(error) from None
    rows = {name: cells.to_python(skip_empty_area=False) for name, cells in sheets.items()}
    numeric = [name for name in rows if any(type(cell) is float for row in rows[name] for cell in row)]
    filled = numeric or [name for name in rows if rows[name]]
    chosen = [name for name in rows if name.casefold() == (sheet or "").casefold()] or filled
    if len(chosen) != 1:
        raise InputError(
            f"{path} has data on the sheets {filled}. Name the one to read as `sheet` under [table]."
            if filled
            else f"{path} is empty. Export the table again."
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_spelled, row) for row in rows[chosen[0]])
    return text.getvalue()


def write_sheet(table: pa.Table, draft: Path) -> None:
    """A workbook with one sheet, whose numbers keep all their digits."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(table) >= MAX_ROWS or table.num_columns > MAX_COLUMNS:
        raise InputError(
            f"A sheet cannot hold {len(table):,} rows of {table.num_columns:,} columns. Write .csv or .npz."
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def stored(value: Any) -> Any:
        if not isinstance(value, float | str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", str(value)))
        cell.data_type = "n" if isinstance(value, float) and math.isfinite(value) else "s"
        return cell

    for row in (table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)):
        sheet.append([*map(stored, row)])
    book.save(draft)


def _spelled(cell: Any) -> Any:
    """A sheet has only floats, where a label or a name was typed as a whole number."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
