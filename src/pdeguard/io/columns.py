"""The `[table]` section of a task file: which column of a user's table holds what."""

import math
import re
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

ROLES = ("state", "control", "output", "disturbance")
HELD = ("control", "disturbance")  # a value for each step; the other roles have one for each instant
FLAGS = ("accepted", "flagged")  # true or false for each plan or prediction
RESERVED = ("case", "steps", "accepted", "reason", "plan_id", "margin")


def _position_as_name(value: Any) -> Any:
    return str(value) if type(value) is int and value >= 0 else value


Name = Annotated[str, BeforeValidator(_position_as_name)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def key(name: str) -> str:
    """A column's name without what a retyped header changes: letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


class Columns(BaseModel):
    """A table's columns, by name or, where it has no header, by position from 0.

    Attributes:
        state, control, output, disturbance: the columns of each role, in the order of its array's last axis.
            A role that names none is looked for as `state_0`, `state_1`, and so on.
        run: the column that labels the experiments. Without it a table is one series.
        step: the column that counts steps.
        time: the column of seconds or dates, or "" if the rows are evenly spaced whatever they hold.
        decimal: the decimal mark, where no cell shows it.
        date_format: as for `strptime`, where the stamps can be read in two ways.
        timezone: of stamps that have no offset.
        sheet: the worksheet, where a workbook has several.
        bad: numbers that stand for a failed reading.
        valid: the range of good readings of a column, or of a whole role.
        interval: seconds in one step of a plan; by default the usual spacing of the stamps.
        window: steps in a plan.
        max_gap: the most seconds to bridge between good readings; three intervals by default.
        max_hold: the same for a control or disturbance with no bad reading between; `max_gap` by default.
        tag, value: in a table with a row for each reading, the columns of its signal's name and its value.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    state: Names = ()
    control: Names = ()
    output: Names = ()
    disturbance: Names = ()
    run: Name = "run"
    step: Name = "step"
    time: Name = "time"
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    timezone: str | None = None
    sheet: str | None = None
    bad: tuple[float, ...] = ()
    valid: dict[Name, tuple[float, float]] = {}
    interval: Seconds | None = None
    window: PositiveInt | None = None
    max_gap: Seconds | None = None
    max_hold: Seconds | None = None
    tag: Name | None = None
    value: Name = "value"

    def names(self, role: str) -> tuple[str, ...]:
        """The columns named for one of `ROLES`."""
        return getattr(self, role)

    def signals(self) -> dict[str, tuple[str, ...]]:
        """The columns of each role that names some."""
        return {role: self.names(role) for role in ROLES if self.names(role)}

    def is_named(self, setting: str) -> bool:
        """Whether the user named the `run`, `step` or `time` column, which must then exist."""
        stored = {"run", "step", "time", "value"} <= self.model_fields_set  # a stored task lists defaults too
        return getattr(self, setting) != setting or (setting in self.model_fields_set and not stored)

    def valid_range(self, name: str) -> tuple[float, float]:
        """The least and the greatest good reading of a column or a role; infinite if none is declared."""
        ranges = {key(column): span for column, span in self.valid.items()}
        role = next((role for role, names in self.signals().items() if name in names), name)
        return ranges.get(key(name)) or ranges.get(re.sub(r"(_\d+)+$", "", role), (-math.inf, math.inf))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        signals = [name for names in self.signals().values() for name in names]
        taken = {key(name) for name in (*RESERVED, self.run, self.step, self.time)}
        for name in signals:
            if key(name) in taken:
                raise ValueError(
                    f"The column {name!r} is named twice, or has a name that plans use. Rename it"
                )
            taken.add(key(name))
        for name, (low, high) in self.valid.items():
            if key(name) not in map(key, (*signals, *ROLES)):
                raise ValueError(f"`valid` names {name!r}, which is no role, and not among {signals}")
            if not low < high:
                raise ValueError(f"The valid range of {name!r} must rise, and is [{low}, {high}]")
        if self.tag and not (self.state and self.control):
            raise ValueError("A table with a `tag` column also needs the tags of `state` and `control`")
        return self
