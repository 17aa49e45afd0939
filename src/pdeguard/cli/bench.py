"""`pdeguard bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pdeguard.bench.catalogue import BENCHMARKS
from pdeguard.cli.shared import Device, Json, Minutes, Report, Seed, Steps, print_table, progress_bars


def bench(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(BENCHMARKS)}.")],
    as_json: Json = False,
    report: Report = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only check that every method runs.")] = False,
    methods: Annotated[str, typer.Option(help="Only these methods, separated by commas.")] = "",
    plants: Annotated[str, typer.Option(help="Only these plants, separated by commas.")] = "",
    held_back: Annotated[
        bool, typer.Option("--held-back", help="The plants that are kept to test a finished design.")
    ] = False,
    cache: Annotated[Path, typer.Option(help="A folder that keeps finished training.")] = Path(
        "pdeguard-bench"
    ),
    contexts: Annotated[
        Path | None, typer.Option(help="Test a field problem on this file's contexts.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="The folder of the measured plants.")] = None,
    minutes: Minutes = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train from nothing, and print the measured figures beside the papers' and the targets."""
    from pdeguard.bench.catalogue import run_benchmark

    with progress_bars():
        table = run_benchmark(
            name,
            report=report,
            minutes=minutes,
            steps=steps,
            seed=seed,
            device=device,
            quick=quick,
            methods=_names(methods),
            plants=_names(plants),
            held_back=held_back,
            cache=cache,
            contexts=contexts,
            data=data,
        )
    if as_json:
        print(json.dumps(table.as_json(), indent=2))
    else:
        print_table(table)


def _names(listed: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, listed.split(","))))
