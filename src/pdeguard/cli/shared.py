"""Options and progress bars that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pdeguard.progress import listening

Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]
Minutes = Annotated[float | None, typer.Option(help="Wall-clock budget for training.")]
Steps = Annotated[int | None, typer.Option(help="Train for this many steps instead, reproducibly.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
Device = Annotated[str, typer.Option(help="'cpu', 'cuda', or 'auto' for a GPU where there is one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report here.")]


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
            if done >= 1:
                del tasks[job]

        with listening(show):
            yield
