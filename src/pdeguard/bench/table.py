"""What a benchmark returns: measured figures beside the paper's and the targets."""

import operator
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdeguard.report.page import Section

Target = tuple[str, float]
COMPARISONS = {"≤": operator.le, "≥": operator.ge}


@dataclass(frozen=True)
class Row:
    """One measured figure. `key` names it in JSON, and `target` is a pair such as ("≤", 1e-5)."""

    key: str
    what: str
    value: float
    paper: str = ""
    target: Target | None = None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else bool(COMPARISONS[self.target[0]](self.value, self.target[1]))

    def cells(self) -> list[str]:
        """The row as text, under `Table.HEADER`."""
        target = f"{self.target[0]} {self.target[1]:g}" if self.target else ""
        return [
            self.what,
            _text(self.value),
            self.paper,
            target,
            {True: "yes", False: "NO", None: ""}[self.met],
        ]


@dataclass(frozen=True)
class Comparison:
    """Methods side by side: for each method's name, its figures by column. A paper's figures are text."""

    title: str
    methods: dict[str, dict[str, float | str]]

    def cells(self) -> list[list[str]]:
        """A header, then a line of text for each method."""
        columns = list(dict.fromkeys(column for figures in self.methods.values() for column in figures))
        lines = (
            [name, *(_text(figures.get(c, "")) for c in columns)] for name, figures in self.methods.items()
        )
        return [["method", *columns], *lines]


def _text(value: float | str) -> str:
    return str(value) if isinstance(value, int | str) else f"{value:.3g}"


@dataclass(frozen=True)
class Table:
    """A benchmark's rows, with notes on how they were measured."""

    HEADER = ("what", "measured", "paper", "target", "met")

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    sections: list["Section"] = field(default_factory=list)  # pictures for a report
    comparisons: list[Comparison] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        return [list(self.HEADER), *(row.cells() for row in self.rows)]

    def section(self, title: str) -> "Section":
        from pdeguard.report.page import Section

        return Section(title, self.notes, table=self.cells())

    def as_json(self) -> dict[str, Any]:
        rows = {row.key: vars(row) | {"value": float(row.value), "met": row.met} for row in self.rows}
        comparisons = {comparison.title: comparison.methods for comparison in self.comparisons}
        return {"title": self.title, "rows": rows, "comparisons": comparisons, "notes": self.notes}


def peak_memory(most: float) -> list[Row]:
    """A row for this process's peak memory, where the system tells it."""
    if sys.platform == "win32":
        return []
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [Row("peak_memory_gb", "peak memory, GB", peak / 1e9, target=("≤", most))]
