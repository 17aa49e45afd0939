"""An animation of the smoke in its room, under several controls side by side."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pdeguard.problems.smoke.room import BUCKETS, HAZARD, SIDE, SOLID, TARGET
from pdeguard.report.page import AFTER, LIMIT, TRUTH, Animation

EXTENT = (0, SIDE, 0, SIDE)


def puffs(runs: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Animation:
    """For each title, a run's densities (frames, 64, 64) and its outputs g and h (frames, 2)."""
    figure = Figure(figsize=(4.2 * len(runs), 4.7), dpi=90)
    figure.subplots_adjust(0.02, 0.02, 0.98, 0.88, wspace=0.05)
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    images = []
    for axes, (state, _) in zip(panels, runs.values(), strict=True):
        images.append(axes.imshow(state[0], "Greys", PowerNorm(0.5, 0, 1), origin="lower", extent=EXTENT))
        _room(axes)

    def show(frame: int) -> None:
        for axes, image, (title, (state, output)) in zip(panels, images, runs.items(), strict=True):
            image.set_data(state[frame])
            g, h = output[frame]
            axes.set_title(f"{title}\n{g:.0%} in the target, {h:.0%} through the hazard")

    return Animation(figure, show, frames=min(len(state) for state, _ in runs.values()))


def _room(axes: Axes) -> None:
    walls = np.ma.masked_equal(SOLID.astype(int), 0)
    axes.imshow(walls, ListedColormap([TRUTH]), origin="lower", extent=EXTENT, interpolation="nearest")
    regions = [(bucket, "#999999", "") for bucket in BUCKETS if bucket != BUCKETS[TARGET]]
    for (bottom, top, left, right), colour, name in (
        *regions,
        (BUCKETS[TARGET], AFTER, "target"),
        (HAZARD, LIMIT, "hazard"),
    ):
        axes.add_patch(Rectangle((left, bottom), right - left, top - bottom, color=colour, alpha=0.2, lw=0))
        axes.text(left - 1, (bottom + top) / 2, name, color=colour, ha="right", va="center")
    axes.set(xticks=[], yticks=[])
