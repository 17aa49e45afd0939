"""A table's time column, as seconds."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.delimited import Table

REMEDY = 'Set `date_format` under [table], such as "%d/%m/%Y %H:%M:%S", or correct the cell.'


def read_seconds(table: Table, columns: Columns) -> np.ndarray:
    """Numbers as they are, and dates as seconds since 1970. An empty or ambiguous local stamp is NaN."""
    column = table.column(columns.time)
    if pa.types.is_duration(column.type):
        return column.to_pandas().dt.total_seconds().to_numpy()
    if pa.types.is_timestamp(column.type):
        dates = column.to_pandas()
    elif not columns.date_format and np.isfinite(table.numbers(columns.time, strict=False)).mean() > 0.5:
        return table.numbers(columns.time)
    else:
        dates = _parse(table, columns)
    if dates.dt.tz is None:
        try:
            dates = dates.dt.tz_localize(columns.timezone or "UTC", ambiguous="NaT", nonexistent="NaT")
        except (KeyError, ValueError):
            raise InputError(
                f"Unknown timezone {columns.timezone!r}. Use a name like 'Europe/Oslo'."
            ) from None
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _parse(table: Table, columns: Columns) -> pd.Series:
    """The dates, in the one format that reads every cell."""
    text = pd.Series(table.text(columns.time))
    filled = (text != "").to_numpy()
    forms = [columns.date_format] if columns.date_format else _formats(text[filled.argmax()])
    try:
        readings = [pd.to_datetime(text, format=f, errors="coerce", utc=not columns.timezone) for f in forms]
    except ValueError as error:
        raise InputError(
            f"Cannot read the dates of {table.path}. Check `date_format` and `timezone`: {error}"
        ) from None
    readings.sort(key=lambda dates: -dates.count())
    table.refuse(
        filled & readings[0].isna().to_numpy(), columns.time, "is not a date in a known format", REMEDY
    )
    if len(readings) > 1 and readings[1].count() == readings[0].count():
        differ = filled & (readings[0] != readings[1]).to_numpy()
        table.refuse(differ, columns.time, "may have the day or the month first", REMEDY)
    return readings[0]


def _formats(stamp: str) -> list[str]:
    stamp = re.sub(r"(?i)\d+(:.*)[AP]M", r"11\1AM", stamp)  # pandas knows a 12-hour clock only in the morning
    with warnings.catch_warnings(action="ignore"):  # pandas warns when a stamp allows only the other order
        guesses = {guess_datetime_format(stamp, dayfirst=dayfirst) for dayfirst in (False, True)}
    return sorted(form for form in guesses if form and not form.startswith("%Y")) or ["ISO8601"]
