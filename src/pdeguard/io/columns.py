"""The `[table]` section of a task file: which column of a user's table holds what."""

import re
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

ROLES = ("state", "control", "output", "disturbance")
RESERVED = ("case", "steps", "accepted", "reason", "plan_id", "margin")

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def key(name: str) -> str:
    """A column's name without what a retyped header changes: letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


class Columns(BaseModel):
    """A table's columns. A role that names none is looked for as `state_0`, `state_1`, and so on."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    state: Names = ()
    control: Names = ()
    output: Names = ()
    disturbance: Names = ()
    run: str = "run"
    step: str = "step"
    time: str = "time"  # seconds or dates; orders a run's rows where there is no step column
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None  # as for strptime
    timezone: str | None = None  # of stamps that have no offset
    bad: tuple[float, ...] = ()  # numbers that stand for a failed reading
    valid: dict[str, tuple[float, float]] = {}  # the range of a column's good readings

    # A historian's export is one long series, to be resampled and cut into runs.
    interval: Seconds | None = None  # of a step
    window: PositiveInt | None = None  # steps in a run
    max_gap: Seconds | None = None  # between good readings; three intervals by default
    max_hold: Seconds | None = None  # of a control or disturbance with no new reading; max_gap by default
    tag: str | None = None  # in the long form, the column that names what `value` measures
    value: str = "value"

    def names(self, role: str) -> tuple[str, ...]:
        """The columns named for one of `ROLES`."""
        return getattr(self, role)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        signals = [name for role in ROLES for name in self.names(role)]
        taken = {key(name) for name in (*RESERVED, self.run, self.step, self.time)}
        for name in signals:
            if key(name) in taken:
                raise ValueError(
                    f"The column {name!r} is named twice, or has a name that plans use. Rename it"
                )
            taken.add(key(name))
        for name, (low, high) in self.valid.items():
            if key(name) not in map(key, signals):
                raise ValueError(f"`valid` names {name!r}, which is not among the columns {signals}")
            if not low < high:
                raise ValueError(f"The valid range of {name!r} must rise, and is [{low}, {high}]")
        if any((self.interval, self.window, self.max_gap, self.max_hold, self.tag)):
            if missing := [
                name for name in ("interval", "window", "state", "control") if not getattr(self, name)
            ]:
                raise ValueError(f"A historian's series also needs {' and '.join(missing)}")
            if self.run != "run":
                raise ValueError(
                    "A historian's series has no run column. Remove `run`, or `interval` and `window`"
                )
        return self
