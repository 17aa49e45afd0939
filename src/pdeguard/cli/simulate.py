"""`pdeguard simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from pdeguard.cli.shared import Device, Output, Scheduler, Seed, progress_bars
from pdeguard.errors import InputError
from pdeguard.problems.catalogue import PLANTS


def simulate(
    problem: Annotated[str, typer.Argument(help=f"{', '.join(PLANTS)}; or a field problem, for contexts.")],
    output: Output,
    count: Annotated[int | None, typer.Option("-n", help="How many runs or cases to draw.")] = None,
    cases: Annotated[bool, typer.Option("--cases", help="Draw test cases instead of logged runs.")] = False,
    controls: Annotated[Path | None, typer.Option(help="Replay the plans in this file instead.")] = None,
    seed: Seed = 0,
    scheduler: Scheduler = None,
    device: Device = "auto",
) -> None:
    """Draw logged runs or test cases of a built-in problem, or replay plans in its simulator.

    The simulators run on the CPU whatever the device, so that a seed gives the same runs everywhere.
    """
    if (controls is None) == (count is None) or (controls and cases):
        raise InputError("Give either -n, for runs or cases, or --controls, to replay plans.")
    from pdeguard.training.device import choose_device
    from pdeguard.workflows.simulate import replay, write_simulated

    choose_device(device)
    with progress_bars():
        if controls is not None:
            count = len(replay(problem, controls, output, scheduler=scheduler)["state"])
        elif count is not None:
            write_simulated(problem, count, output, seed=seed, cases=cases, scheduler=scheduler)
    print(f"Wrote {count:,} {'replays' if controls else 'cases' if cases else 'runs'} to {output}.")
