"""`pdeguard conserve`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import Device, Json, Output, Report, Scheduler, progress_bars

_GRID = "Grid (found from the file by default)"


def conserve(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="NetCDF, Zarr, HDF5, .npz, .npy, .mat or CSV. Several are one run, and -o is a folder."
        ),
    ],
    output: Output,
    var: Annotated[
        list[str] | None, typer.Option(help="The field, if the file has several. Repeat it for more.")
    ] = None,
    total: Annotated[
        str, typer.Option(help="'first' for the total at the first time, a number, or a variable of totals.")
    ] = "first",
    lower: Annotated[float | None, typer.Option(help="No value may be below this.")] = None,
    upper: Annotated[float | None, typer.Option(help="No value may be above this.")] = None,
    variance: Annotated[
        str | None, typer.Option(help="A variable of variances: the correction goes where they are large.")
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            help="Cell sizes: a variable, FILE:VARIABLE, a mesh or grid FILE, or 'equal'.",
            rich_help_panel=_GRID,
        ),
    ] = None,
    density: Annotated[
        str | None,
        typer.Option(
            help="A field that multiplies the cell sizes: a variable or FILE.", rich_help_panel=_GRID
        ),
    ] = None,
    mask: Annotated[
        str | None,
        typer.Option(
            help="The cells that count: a variable or FILE, ~NAME, or 'none'.", rich_help_panel=_GRID
        ),
    ] = None,
    missing: Annotated[
        str | None, typer.Option(help="An undeclared marker of missing values, such as -9999, or 'none'.")
    ] = None,
    gaps: Annotated[
        str | None,
        typer.Option(help="Where gaps move in time: 'skip' those slices, or take them as 'empty'."),
    ] = None,
    over: Annotated[
        str, typer.Option(help="The axes to integrate, such as lat,lon.", rich_help_panel=_GRID)
    ] = "",
    time: Annotated[str | None, typer.Option(help="The time axis.", rich_help_panel=_GRID)] = None,
    dims: Annotated[
        str, typer.Option(help="A name for each axis, such as sample,time,x.", rich_help_panel=_GRID)
    ] = "",
    periodic: Annotated[str, typer.Option(help="The axes that wrap around.", rich_help_panel=_GRID)] = "",
    points: Annotated[
        str | None,
        typer.Option(help="Whether coordinates are 'nodes' or centres of 'cells'.", rich_help_panel=_GRID),
    ] = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Write a copy of a file in which a field keeps its total and stays within bounds."""
    from pdeguard.workflows.conserve_file import conserve_file

    with progress_bars():
        drifts = conserve_file(
            files,
            output,
            var=var,
            total=total,
            lower=lower,
            upper=upper,
            variance=variance,
            weights=weights,
            density=density,
            mask=mask,
            missing=missing,
            gaps=gaps,
            over=over,
            time=time,
            dims=dims,
            periodic=periodic,
            points=points,
            report=report,
            scheduler=scheduler,
            device=device,
        )
    if as_json:
        print(json.dumps({"output": str(output), "fields": [drift.as_dict() for drift in drifts]}, indent=2))
        return
    for heading, text in [*(row for drift in drifts for row in drift.rows()), ("wrote", str(output))]:
        print(f"{heading:<17}{''.join(filter(str.isprintable, text))}")
