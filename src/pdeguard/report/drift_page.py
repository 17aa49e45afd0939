"""The report of a corrected file."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from pdeguard.io.atomic import PathLike
from pdeguard.report.drift import Drift
from pdeguard.report.drift_maps import maps_figure
from pdeguard.report.page import AFTER, BEFORE, Section, write_page

_MOST_LINES = 50
_CAPTION = (
    "Each total's excess over its target, as a share of Σ|w u|. The drift after is read from the output."
)


def write_drift_page(path: PathLike, source: str, drifts: Sequence[Drift]) -> None:
    """A section for each corrected variable of the file named `source`."""
    sections = [
        Section(drift.variable, figures=[(drift_figure(drift), _CAPTION), *_maps(drift)], table=drift.rows())
        for drift in drifts
    ]
    write_page(path, f"Conservation in {source}", sections)


def drift_figure(drift: Drift) -> Figure:
    """The drift through time, signed and by size, with a line for each of the series that drifted most."""
    before, after = (_series(drift, tally.drift(drift.target)) for tally in (drift.before, drift.after))
    worst = np.argsort(-np.nan_to_num(np.abs(before)).max(0))[:_MOST_LINES]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    signed, sized = figure.subplots(1, 2)
    style = ".-" if len(before) < 50 else "-"
    for label, colour, series in (("before", BEFORE, before), ("after", AFTER, after)):
        signed.plot(series[:, worst], style, color=colour, linewidth=1)[0].set_label(label)
        sized.semilogy(np.maximum(np.abs(series[:, worst]), 1e-17), style, color=colour, linewidth=1)
    along = "time step" if drift.time else "slice"
    signed.set(xlabel=along, ylabel="relative drift")
    sized.set(xlabel=along, ylabel="size of relative drift")
    signed.legend(frameon=False)
    return figure


def _maps(drift: Drift) -> list[tuple[Figure, str]]:
    if drift.maps is None:
        return []
    caption = f"The weights and the correction{drift.maps.where}. Grey cells are missing or masked."
    return [(maps_figure(drift.maps, drift.unit), caption)]


def _series(drift: Drift, values: np.ndarray) -> np.ndarray:
    """As (times, series)."""
    if drift.time is None:
        return values.reshape(-1, 1)
    values = np.moveaxis(values, drift.dims.index(drift.time), 0)
    return values.reshape(len(values), -1)
