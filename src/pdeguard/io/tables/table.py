"""A table's columns, as text or as numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdeguard.errors import InputError
from pdeguard.io.columns import key
from pdeguard.io.tables import decimals

FORMULA = r"[=+\-@\t\r']"  # a spreadsheet may run text that starts so, unless an apostrophe comes first


@dataclass(frozen=True)
class DataTable:
    """Columns by name, whatever its letter case and spaces. Errors point to the line of the file."""

    path: Path
    names: list[str]
    columns: list[pa.Array]
    lines: np.ndarray
    decimal: str | None = None
    separator: str = ""  # of a text file, as is the line of its header
    header_line: int = 1
    commented: bool = False  # whether that line is a comment, and so never a row
    empty_above: np.ndarray | int = 0  # for each row, how many rows of empty cells were left out above it
    comments: Sequence[list[str]] = ()  # the cells of each comment above the table that is as wide as it
    has_settings: bool = True  # whether its reader can be told the decimal mark
    _parsed: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    _proved: dict[int, dict[str, int]] = field(default_factory=dict, init=False)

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
            if self.separator and not (name.isascii() or "".join(self.names).isascii()):
                listed += ". If those look garbled, save the table as CSV in UTF-8"
            raise InputError(f"{self.path} has no column {name!r}.{hint} Its columns: {listed}.")
        return self.columns[positions[0]]

    def named_for(self, wanted: Sequence[str]) -> "DataTable":
        """The table, named by a comment or by position if it has no header. `wanted` columns hold numbers."""
        for names in self.comments if not any(name in self for name in wanted) else ():
            if wanted and {*map(key, wanted)} <= {*map(key, names)} and not decimals.all_numbers([*wanted]):
                return replace(self if self.commented else self.headless(), names=names)
        positions = [str(position) for position in range(len(self.names))]
        if not self.separator or not self._lacks_header(wanted, positions):
            names = [name or ("" if k in self else k) for name, k in zip(self.names, positions, strict=True)]
            return replace(self, names=names)
        if not set(wanted) <= set(positions) or not wanted:
            raise InputError(
                f"{self.path} has no header, so its columns are named by position, 0 to {positions[-1]}. "
                "Name them so under [table], as in `state = [1]`, or add a header."
            )
        return replace(self, names=positions) if self.commented else self.headless()

    def headless(self) -> "DataTable":
        """The table with its header as a first row, and with positions for names."""
        positions = [str(position) for position in range(len(self.names))]
        cells = [
            pa.concat_arrays([pa.array([name], column.type), column])
            for name, column in zip(self.names, self.columns, strict=True)
        ]
        lines, empty = np.r_[self.header_line, self.lines], np.r_[0, self.empty_above + 0 * self.lines]
        return replace(self, names=positions, columns=cells, lines=lines, empty_above=empty)

    def without(self, rows: Sequence[int]) -> "DataTable":
        """The table less some rows."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self)), rows)
        columns, empty = [column.take(kept) for column in self.columns], self.empty_above + 0 * self.lines
        return replace(self, columns=columns, lines=self.lines[kept], empty_above=empty[kept])

    def row(self, row: int) -> list[str]:
        """The cells of a row, as text."""
        return [str(column[row]) if column[row].is_valid else "" for column in self.columns]

    def first_cell(self, name: str) -> str:
        """The first cell of a column that is not empty, as text."""
        column = self.columns[self._positions[key(name)][0]] if name in self else self.column(name)
        return next((str(cell) for cell in column if cell.is_valid and str(cell)), "")

    def cells(self, name: str) -> pa.Array:
        """A column as Arrow strings, which are empty where it has no value."""
        column = self.column(name)
        if pa.types.is_nested(column.type):
            raise InputError(
                f"Column {name!r} of {self.path} holds lists. Give each value a column of its own."
            )
        return _as_text(column)

    def text(self, name: str) -> np.ndarray:
        """A column as strings, less the apostrophe that guards a formula."""
        cells = self.cells(name)
        if self.separator:
            cells = pc.replace_substring_regex(cells, f"^'({FORMULA})", r"\1", max_replacements=1)
        return cells.to_numpy(zero_copy_only=False)

    def filled(self, name: str) -> np.ndarray:
        """Which cells of a column are not empty."""
        column = self.column(name)
        return np.array(column.is_valid() if _is_numeric(column) else pc.not_equal(self.cells(name), ""))

    def matches(self, name: str, pattern: str) -> np.ndarray:
        """Which cells of a column match a regular expression."""
        return decimals.matches(self.cells(name), pattern)

    def numbers(self, name: str, *, strict: bool = True) -> np.ndarray:
        """A column as float64. An empty cell is NaN, and so is other text unless `strict`."""
        column = self.column(name)
        if _is_numeric(column):  # a decimal goes through its digits, which gives the nearest float
            exact = column.cast(pa.string()) if pa.types.is_decimal(column.type) else column
            return np.array(exact.cast(pa.float64(), safe=False))
        if name not in self._parsed and self.decimal != ",":
            with suppress(pa.ArrowInvalid):  # plain numbers need no closer look
                cells = self.cells(name)
                plain = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float64())
                if self.decimal or "." in decimals.decimal_marks(cells[:1000]) or not _has(cells, "."):
                    self._parsed[name] = np.array(plain)
        if name not in self._parsed:
            self._parsed[name] = decimals.parse(self.cells(name), self.decimal or self._decimal_mark(name))
        values = self._parsed[name].copy()
        if strict and np.isnan(values).any():
            self.refuse(np.isnan(values) & ~self.matches(name, decimals.BLANK), name, "is not a number")
        return values

    def decimal_marks(self) -> list[str]:
        """The mark to write in each column: the one that it shows, or else the one that the others do."""
        shown = [[*self._proofs(position)] for position in range(len(self.columns))]
        usual = next((marks[0] for marks in shown if marks), "," if self.separator == ";" else ".")
        return [marks[0] if marks else usual for marks in shown]

    def refuse(self, wrong: np.ndarray, name: str, fault: str, remedy: str = "Correct it.") -> None:
        """Raise an error for the first cell of a column that is `wrong`, if any is."""
        if wrong.any():
            row, count = int(wrong.argmax()), int(wrong.sum())
            others = f", the first of {count:,} such cells" if count > 1 else ""
            cell = self.cells(name)[row].as_py()[:60]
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
        texts = [
            k for k, column in enumerate(self.columns) if column.type in (pa.string(), pa.large_string())
        ]
        return {mark for position in texts for mark in self._proofs(position)}

    def _lacks_header(self, wanted: Sequence[str], positions: list[str]) -> bool:
        """Whether the first row holds readings. Numbers may be names too, such as the 0, 1, 2 of pandas."""
        if self.names == positions:
            return not all(_has(column, ".") for column in self.columns)
        if self.names == ["", *positions[:-1]]:
            return False
        if wanted and set(wanted) <= set(positions):
            if self.commented or decimals.all_numbers(self.names):
                return True
            if any(name in self for name in ("step", "case", "time", "run")):
                return False
            titled = decimals.is_number(self.row(0)[0]) and not decimals.all_numbers(self.names[:1])
            return not titled and any(decimals.is_number(self.names[int(name)]) for name in wanted)
        return decimals.all_numbers(self.names) and not (wanted and all(name in self for name in wanted))

    def _proofs(self, position: int) -> dict[str, int]:
        if position not in self._proved:
            self._proved[position] = decimals.decimal_marks(_as_text(self.columns[position]))
        return self._proved[position]

    def _decimal_mark(self, name: str) -> str:
        """The mark that the column proves, or else the one that the rest of the table does."""
        cells, proofs = self.cells(name), self._proofs(self._positions[key(name)][0])
        if len(proofs) == 2:
            wrong = np.arange(len(self)) == max(proofs.values())
            self.refuse(wrong, name, "has another decimal mark than the cells above", "Use one mark.")
        if proofs:
            return next(iter(proofs))
        unclear = decimals.matches(cells, r"^\D?\d+[.,]\d\d\d(\D|$)")
        if unclear.any() and len(self._marks) == 1:
            return next(iter(self._marks))
        if self.separator != ";" and not (unclear.any() and self._marks):
            unclear &= decimals.matches(cells, ",")
        setting = ', or set `decimal` to "." or ","' if self.has_settings else ""
        remedy = f"Save the table with decimal points and commas between cells{setting}."
        self.refuse(unclear, name, "may hold decimals or thousands", remedy)
        return "."


def _is_numeric(column: pa.Array) -> bool:
    kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    return any(is_kind(column.type) for is_kind in kinds)


def _has(cells: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, text)).as_py())


def _as_text(column: pa.Array) -> pa.Array:
    return column.cast(pa.large_string()).fill_null("")
