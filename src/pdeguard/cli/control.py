"""`pdeguard control`."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import (
    Device,
    Json,
    Minutes,
    Output,
    Report,
    Scheduler,
    Seed,
    Steps,
    after_imports,
    progress_bars,
)

app = typer.Typer(help="Plan safe controls for a plant from its logs.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="MODEL", help="The folder that `control train` wrote.")]
REFUSED = 3


@app.command()
def train(
    runs: Annotated[list[Path], typer.Argument(help="The logs: one file, or several.")],
    task: Annotated[str, typer.Option(metavar="PROBLEM|FILE.toml", help="The objective and the limits.")],
    output: Output,
    method: Annotated[
        str, typer.Option(help="'default', or 'safediffcon' for the paper's alone.")
    ] = "default",
    minutes: Minutes = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Learn a planner from logs, for up to 4 minutes by default, and give an account of it."""
    left = after_imports(minutes, steps)
    from pdeguard.workflows.control import train_planner

    with progress_bars():
        planner = train_planner(
            runs, task, output, method=method, minutes=left(), steps=steps, seed=seed, device=device
        )
    print(*planner.notes, planner.account, f"Wrote {output}.", sep="\n")


@app.command()
def validate(
    model: Folder,
    runs: Annotated[Path, typer.Argument(help="Logs that the model was not trained on.")],
    task: Annotated[
        str | None, typer.Option(help="A task file whose table section names these logs' columns.")
    ] = None,
    as_json: Json = False,
    report: Report = None,
    device: Device = "auto",
) -> None:
    """Compare the model with later logs, beside ARX and holding the last reading."""
    from pdeguard.workflows import control

    validation = control.validate(model, runs, task=task, report=report, device=device)
    print(json.dumps(validation.figures()) if as_json else validation)


@app.command()
def predict(
    model: Folder,
    cases: Annotated[Path, typer.Argument(help="The initial states, and a control for each.")],
    output: Output,
    device: Device = "auto",
) -> None:
    """Predict the response to your own controls, with a band."""
    from pdeguard.workflows import control

    prediction = control.predict(model, cases, output, device=device)
    flagged = prediction["flagged"]
    print(f"Wrote {output}: {len(flagged):,} predictions.")
    if flagged.any():
        print(
            f"{flagged.sum():,} flagged, such as row {flagged.argmax()}: "
            f"{prediction['reason'][flagged.argmax()]}."
        )


@app.command()
def plan(
    model: Folder,
    cases: Annotated[Path, typer.Argument(help="The initial states, and their targets.")],
    output: Output,
    report: Report = None,
    seed: Seed = 0,
    device: Device = "auto",
    scheduler: Scheduler = None,
) -> None:
    """Plan a control for each case, or refuse it. The exit status is 3 if any case was refused."""
    from pdeguard.workflows import control

    planner = control.load_planner(model, device=device)
    with progress_bars():
        plans = control.plan(planner, cases, output, report=report, seed=seed, scheduler=scheduler)
    accepted = plans["accepted"]
    print(f"Wrote {output}: {accepted.sum():,} of {len(accepted):,} cases have a plan.")
    refusals = {row: str(reason) for row, reason in enumerate(plans["reason"]) if reason}
    for kind, count in Counter(reason.partition(":")[0] for reason in refusals.values()).items():
        row = next(row for row, reason in refusals.items() if reason.startswith(kind))
        print(f"{count:,} refused, such as row {row}: {refusals[row]}.")
    print(planner.assurance(seed))
    if refusals:
        raise typer.Exit(REFUSED)


@app.command()
def calibrate(
    model: Folder,
    task: Annotated[str | None, typer.Option(help="A task file with the new limits or ranges.")] = None,
    coverage: Annotated[float | None, typer.Option(help="A new coverage, such as 0.95.")] = None,
    runs: Annotated[Path | None, typer.Option(help="More calibration runs, unseen in training.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save here instead of in MODEL.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Work the margin out again for a changed limit or coverage, with no training."""
    from pdeguard.workflows import control

    planner = control.calibrate(model, task, output, coverage=coverage, runs=runs, device=device)
    print(planner.account, planner.assurance(), f"Wrote {output or model}.", sep="\n")


@app.command()
def certify(
    model: Folder,
    replay: Annotated[Path, typer.Argument(help="One whole PLANS file with the true `state`, or EPISODES.")],
    confidence: Annotated[float, typer.Option(help="The confidence of the bound.")] = 0.95,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Bound the chance that an accepted plan is unsafe, and store the bound with the model."""
    from pdeguard.workflows import control

    certificate = control.certify(model, replay, confidence=confidence, device=device)
    print(json.dumps(asdict(certificate)) if as_json else certificate)
