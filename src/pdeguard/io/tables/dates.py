"""The dates and times in a table."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.tables.decimals import all_numbers
from pdeguard.io.tables.table import DataTable

TIME_OF_DAY = r"^((\d+ days? )?\d+:\d\d:\d\d(\.\d+)?)?$"  # or a duration, as pandas writes it
REMEDY = 'Set `date_format` under [table], such as "%d/%m/%Y %H:%M:%S", or correct the cell.'


def holds_dates(table: DataTable, name: str) -> bool:
    """Whether a column starts with a date or a time of day."""
    cell = table.first_cell(name)
    if all_numbers([cell]) or not re.search(r"\d", cell):
        return False
    return bool(re.match(TIME_OF_DAY, cell) or _readings(pd.Series([cell]), _formats(cell))[0].count())


def read_seconds(table: DataTable, name: str, columns: Columns) -> tuple[np.ndarray, bool]:
    """A column's seconds, and whether they are dates, which count from 1970.

    An empty stamp is NaN, as is a local one that a clock change makes ambiguous.
    """
    column = table.column(name)
    if pa.types.is_duration(column.type):
        return column.to_pandas().dt.total_seconds().to_numpy(), False
    if pa.types.is_timestamp(column.type):
        dates = column.to_pandas()
    elif not columns.date_format and all_numbers([table.first_cell(name)]):
        return table.numbers(name), False
    elif not columns.date_format and table.matches(name, TIME_OF_DAY).all():
        return pd.to_timedelta(table.text(name), errors="coerce").total_seconds().to_numpy(), False
    else:
        dates = _parse(table, name, columns)
    if dates.dt.tz is None:
        try:
            dates = dates.dt.tz_localize(columns.timezone or "UTC", ambiguous="NaT", nonexistent="NaT")
        except (KeyError, ValueError):
            raise InputError(
                f"Unknown timezone {columns.timezone!r}. Use a name like 'Europe/Oslo'."
            ) from None
    return _seconds(dates), True


def in_time_order(stamps: Sequence[str], source: Path) -> np.ndarray | None:
    """Seconds that order distinct dates, or None if they are not dates.

    Where they can be read in several ways, the way is taken in which they rise or fall as they stand.
    """
    readings = [dates for dates in _readings(pd.Series(stamps), _formats(stamps[0])) if dates.notna().all()]
    rising = [dates for dates in readings if dates.is_monotonic_increasing]
    readings = rising or [dates for dates in readings if dates.is_monotonic_decreasing] or readings
    if len({dates.argmin() for dates in readings}) > 1:
        raise InputError(
            f"The dates in {source}, such as {stamps[0]!r}, may have the day or the month first, so the "
            "earliest is unknown. Sort them by time, or write them as 2024-01-31."
        )
    return _seconds(readings[0]) if readings else None


def _parse(table: DataTable, name: str, columns: Columns) -> pd.Series:
    """The dates, in the one format that reads every cell."""
    text, filled = table.cells(name).to_pandas(), table.filled(name)
    forms = [columns.date_format] if columns.date_format else _formats(text[filled.argmax()])
    try:  # offsets, which may be summer's and winter's, leave nothing for `timezone` to say
        has_offset = _readings(text[filled][:1], forms, utc=False)[0].dt.tz is not None
        best, *rivals = _readings(text, forms, utc=has_offset or not columns.timezone)
    except ValueError as error:
        raise InputError(
            f"Cannot read the dates of {table.path}. Check `date_format` and `timezone`: {error}"
        ) from None
    table.refuse(filled & best.isna().to_numpy(), name, "is not a date in a known format", REMEDY)
    for rival in rivals:
        differ = filled & (best != rival).to_numpy()
        table.refuse(differ, name, "may have the day or the month first, or a short year", REMEDY)
    return best


def _readings(text: pd.Series, forms: list[str], *, utc: bool = True) -> list[pd.Series]:
    """The dates in each of the formats that read most of them."""
    readings = [pd.to_datetime(text, format=form, errors="coerce", utc=utc) for form in forms]
    return [dates for dates in readings if dates.count() == max(map(pd.Series.count, readings))]


def _formats(stamp: str) -> list[str]:
    """The formats that a stamp may have. pandas knows no short year, and a 12-hour clock only before noon."""
    stamp, short = re.subn(r"^(\d\d?([-/. ])\w+\2)\d\d\b", r"\g<1>2000", stamp)
    stamp = re.sub(r"(?i)\d+(:.*)[AP]M", r"11\1AM", stamp)
    with warnings.catch_warnings(action="ignore"):  # pandas warns when a stamp allows only the other order
        guesses = {guess_datetime_format(stamp, dayfirst=dayfirst) for dayfirst in (False, True)}
    forms = sorted(form for form in guesses if form and not form.startswith("%Y"))
    if short:  # which may also come first
        forms = [form.replace("%Y", "%y") for form in forms]
        forms += [re.sub("^%d(.*)%y", r"%y\1%d", form) for form in forms if re.match("%d.%m", form)]
    return forms or ["ISO8601"]


def _seconds(dates: pd.Series) -> np.ndarray:
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
