"""The benchmarks by name. Each loads when it is run."""

from importlib import import_module
from typing import Any

from pdeguard.bench.table import Table
from pdeguard.errors import unknown
from pdeguard.io.atomic import PathLike, check_page

# The module, its function, and the arguments that come before the options.
BENCHMARKS: dict[str, tuple[str, ...]] = {
    **{
        name: ("fields.tables", "bench_field", name)
        for name in ("stefan", "heat", "pme", "advection", "burgers-shock")
    },
    "speed": ("speed.tables", "bench_speed"),
    "large": ("speed.files", "bench_large"),
    "bands": ("bands", "bench_bands"),
    **{name: (f"control.{name}", f"bench_{name}") for name in ("burgers", "tokamak", "smoke")},
    **{name: ("control.plants", "bench_plant", name) for name in ("aquifer", "tanks", "exchanger", "beam")},
    "measured": ("series.measured", "bench_measured"),
    "feedback": ("series.feedback", "bench_feedback"),
    "loops": ("loops.tables", "bench_loops"),
}


def run_benchmark(name: str, *, report: PathLike | None = None, **options: Any) -> Table:
    """Run the benchmark `name`, and write its tables to the HTML page `report` if that is given.

    `options` are those of `pdeguard bench` as keywords, with tuples for its lists.
    """
    from pdeguard.bench.options import Options

    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    if report is not None:
        check_page(report)
    module, function, *arguments = BENCHMARKS[name]
    table = getattr(import_module(f"pdeguard.bench.{module}"), function)(*arguments, Options(**options))
    if report is not None:
        from pdeguard.report.page import Section, write_page

        compared = [Section(comparison.title, table=comparison.cells()) for comparison in table.comparisons]
        write_page(report, table.title, [*compared, table.section("Targets"), *table.sections])
    return table
