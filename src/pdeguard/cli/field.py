"""`pdeguard field`."""

from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import Device, Minutes, Output, Report, Seed, Steps, after_imports, progress_bars

app = typer.Typer(help="Predict a field from a few of its points and its total.", no_args_is_help=True)


@app.command()
def train(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PROBLEM|FILE",
            help="heat, pme, stefan, advection, burgers-shock, or a file with t, x and u (functions, t, x).",
        ),
    ],
    output: Output,
    model: Annotated[str, typer.Option(help="'anp' (a neural process), 'gp' or 'ensemble'.")] = "anp",
    minutes: Minutes = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a model on a family of solutions, for 2 minutes by default."""
    left = after_imports(minutes, steps)
    from pdeguard.workflows.field import train_field

    with progress_bars():
        trained = train_field(
            source, output, model=model, minutes=left(), steps=steps, seed=seed, device=device
        )
    print(
        f"Wrote {output} after {trained.training['steps']:,} steps. Its mean squared error on held-out "
        f"points is {trained.training['held_out_mse']:.3g}, where the data's variance is "
        f"{trained.units.scale[2] ** 2:.3g}."
    )


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="The folder that `field train` wrote.")],
    contexts: Annotated[
        Path,
        typer.Argument(help="A file with t, x, u (cases, points), query_t, query_x and optionally total."),
    ],
    output: Output,
    lower: Annotated[float | None, typer.Option(help="The least value that the field can take.")] = None,
    upper: Annotated[float | None, typer.Option(help="The greatest value that the field can take.")] = None,
    shock_draws: Annotated[int, typer.Option(min=0, help="Add this many draws of the shock's position.")] = 0,
    report: Report = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Predict each case's field, with its variance, and hold it to its total."""
    from pdeguard.workflows.field import predict_field

    with progress_bars():
        arrays = predict_field(
            model, contexts, output,
            lower=lower, upper=upper, shock_draws=shock_draws, report=report, seed=seed, device=device,
        )  # fmt: skip
    print(f"Wrote {output}: {', '.join(arrays)}. The field has shape {arrays['mean'].shape}.")
