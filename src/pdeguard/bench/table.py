"""What a benchmark returns: measured figures beside the paper's and the targets."""

import operator
from dataclasses import dataclass, field
from typing import Any

COMPARISONS = {"≤": operator.le, "≥": operator.ge}


@dataclass(frozen=True)
class Row:
    """One measured figure. `key` names it in JSON, and `target` is a pair such as ("≤", 1e-5)."""

    key: str
    what: str
    value: float
    paper: str = ""
    target: tuple[str, float] | None = None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else bool(COMPARISONS[self.target[0]](self.value, self.target[1]))

    def cells(self) -> list[str]:
        """The row as text, under `Table.HEADER`."""
        value = str(self.value) if isinstance(self.value, int) else f"{self.value:.3g}"
        target = f"{self.target[0]} {self.target[1]:g}" if self.target else ""
        return [self.what, value, self.paper, target, {True: "yes", False: "NO", None: ""}[self.met]]


@dataclass(frozen=True)
class Table:
    """A benchmark's rows, with notes on how they were measured."""

    HEADER = ("what", "measured", "paper", "target", "met")

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        rows = {row.key: vars(row) | {"value": float(row.value), "met": row.met} for row in self.rows}
        return {"title": self.title, "rows": rows, "notes": self.notes}
