"""The `pdeguard` command: arguments, progress and exit codes.

Commands import what they call inside their bodies, so that `--help` stays quick.
"""

import atexit
import gc
import io
import os
import signal
import sys

import typer

from pdeguard.cli import bench, conserve, control, demo, field, simulate
from pdeguard.cli.shared import allow_any_text
from pdeguard.errors import InputError, TrainingError

app = typer.Typer(
    help="Predictions that conserve, controls that stay safe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(conserve.conserve)
app.command()(simulate.simulate)
app.command()(bench.bench)
app.add_typer(field.app, name="field")
app.add_typer(control.app, name="control")

EXTRAS = {"pooch", "distributed", "psutil", "h5py", "netCDF4", "pyarrow", "zarr", "gpytorch"}


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    if arguments is None:
        _set_up_process()
    allow_any_text()
    if os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ:
        sys.stdout = io.StringIO()  # under torchrun, one process speaks
    try:
        app(arguments, prog_name="pdeguard")
    except (InputError, OSError) as error:
        _fail(str(error), 2)
    except MemoryError as error:
        _fail(f"There is not enough memory. {error}".strip(". ") + ". Use a part of the data.", 2)
    except TrainingError as error:
        _fail(str(error), 1)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        _fail(f"This needs {error.name}. Install it, or install pdeguard with its 'all' extra.", 2)


def _set_up_process() -> None:
    # `kill`, `timeout` and batch systems then end a command as Ctrl-C does, and its drafts are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Collecting among the objects that torch and Numba import would take a third of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)


def _fail(message: str, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
