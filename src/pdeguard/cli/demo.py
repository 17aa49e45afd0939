"""`pdeguard demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import Device, Minutes, Seed, Steps, print_table, progress_bars


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder for the report and models.")
    ] = Path("demo"),
    minutes: Minutes = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a conserving Stefan model and a safe Burgers planner from nothing, and write a report."""
    from pdeguard.bench.demo import REPORT, demo

    with progress_bars():
        tables = demo(output, minutes=minutes, steps=steps, seed=seed, device=device)
    for table in tables:
        print_table(table)
    print(f"Open {output / REPORT} in a browser.")
