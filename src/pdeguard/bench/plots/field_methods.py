"""The pictures beside the table of field methods: exact profiles, and shock posteriors."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pdeguard.problems.families import FAMILIES
from pdeguard.report.page import AFTER, TRUTH, Section

__all__ = ["profiles_section", "shock_section"]

EASY_TO_HARD = (
    ("heat", 1, "Easy: heat"),
    ("pme", 3, "Medium: porous medium"),
    ("stefan", 0.6, "Hard: Stefan"),
)


def profiles_section() -> Section:
    """Figure 1 of Hansen et al. (2023)."""
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for panel, (name, parameter, title) in zip(figure.subplots(1, 3), EASY_TO_HARD, strict=True):
        family = FAMILIES[name]
        x = np.linspace(*family.domain[1], 1001)
        for share in (0.1, 0.3, 0.5, 0.7, 0.9):
            t = share * family.domain[0][1]
            panel.plot(x, family.solution(parameter, t, x), c=colormaps["viridis"](share), label=f"t = {t:g}")
        panel.set(title=f"{title}, {family.symbol} = {parameter:g}", xlabel="x", ylabel="u")
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False, fontsize="small", loc="upper right")
    caption = (
        "Exact solutions of u_t = (k(u) u_x)_x. A constant k keeps the profile smooth, k = u³ gives it a "
        "sharp front, and a step in k makes the front a jump."
    )
    return Section("From easy to hard", figures=[(figure, caption)])


def shock_section(title: str, posteriors: Mapping[str, np.ndarray], truth: float) -> Section:
    """A histogram for each method's draws of the shock's position."""
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    panels = figure.subplots(1, len(posteriors), sharex=True, sharey=True, squeeze=False)[0]
    bins = np.histogram_bin_edges(np.concatenate([*posteriors.values(), [truth]]), 40)
    for panel, (name, draws) in zip(panels, posteriors.items(), strict=True):
        panel.hist(draws, bins, color=AFTER)
        panel.axvline(truth, color=TRUTH, lw=1, ls="--")
        panel.set(title=name, xlabel="x")
        panel.locator_params("x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("draws")
    caption = "The steepest jump of profiles drawn for the second context. The dashed line is the truth."
    return Section(title, figures=[(figure, caption)])
