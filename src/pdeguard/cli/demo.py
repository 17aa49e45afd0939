"""`pdeguard demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import Device, Minutes, Seed, Steps, print_grid, progress_bars


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder for the report and models.")
    ] = Path("demo"),
    minutes: Minutes = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a conserving field model, a planner and a controller from nothing, and write a report."""
    from pdeguard.bench.demo import REPORT, demo

    with progress_bars():
        results = demo(output, minutes=minutes, steps=steps, seed=seed, device=device)
    for result in results:
        print_grid(result.title, result.cells())
    print(f"Open {output / REPORT} in a browser.")
