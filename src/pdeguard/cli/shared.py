"""Options and progress bars that several commands share."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pdeguard.bench.table import Table
from pdeguard.progress import listening
from pdeguard.training.budget import Budget

START_AND_EXIT = 1.0  # seconds that Python itself takes, before and after a command

Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]
Minutes = Annotated[float | None, typer.Option(help="Wall-clock budget for training.")]
Steps = Annotated[int | None, typer.Option(help="Train for this many steps instead, reproducibly.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
Device = Annotated[str, typer.Option(help="'cpu', 'cuda', or 'auto' for a GPU where there is one.")]
Scheduler = Annotated[
    str | None, typer.Option(help="A Dask scheduler's address, whose workers share the job.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report here.")]


def allow_any_text() -> None:
    """Write files and pipes in UTF-8, where Windows would choose a code page that lacks ≤ and σ."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show a bar on standard error for each job that the block announces."""
    from rich.console import Console
    from rich.progress import Progress, TaskID, TimeElapsedColumn

    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bars:

        def show(job: str, done: float) -> None:
            if job not in tasks:
                tasks[job] = bars.add_task(job, total=1.0)
            bars.update(tasks[job], completed=done)

        with listening(show):
            yield


def after_imports(minutes: float | None, steps: int | None) -> Callable[[], float | None]:
    """Start a command's clock. The result gives the minutes left, since importing torch counts too."""
    if minutes is None:
        return lambda: None
    budget = Budget.of(minutes, steps, default_minutes=minutes).less(START_AND_EXIT)
    return lambda: max(budget.seconds or 0, 1e-3) / 60


def print_grid(title: str, cells: list[list[str]]) -> None:
    """Print a table of text, whose first line is its header."""
    from rich import box, console, table

    allow_any_text()
    screen = console.Console(markup=False, highlight=False)
    screen.width = screen.width if screen.is_terminal else 200
    grid = table.Table(*cells[0], title=title, box=box.SIMPLE_HEAD)
    for line in cells[1:]:
        grid.add_row(*line)
    screen.print(grid)


def print_table(table: Table) -> None:
    """Print a benchmark's figures and notes."""
    for comparison in table.comparisons:
        print_grid(comparison.title, comparison.cells())
    print_grid(table.title, table.cells())
    print(*table.notes, sep="\n")
