"""A predicted profile before and after the update, and where its shock is."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from pdeguard.report.page import AFTER, BEFORE, TRUTH, Section

__all__ = ["field_section"]

STAGES = (("prior_", "Before the update", BEFORE), ("", "After the update", AFTER))


def field_section(
    title: str,
    x: np.ndarray,
    prediction: Mapping[str, np.ndarray],
    *,
    total: float | None = None,
    truth: np.ndarray | None = None,
    true_shock: float | None = None,
    paragraphs: tuple[str, ...] = (),
    shown: tuple[float, float] | None = None,
) -> Section:
    """Show the first case of what `predict_field` gave for a single time, with `shock_draws`.

    `total`, `truth` and `true_shock` belong to that case. `shown` limits the profiles to a range of x.
    """
    order = np.argsort(x)
    x, truth = x[order], None if truth is None else truth[order]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *panels, histogram = figure.subplots(1, 3)
    panels[1].sharey(panels[0])
    shocks = [prediction[f"{prefix}shock"][0] for prefix, _, _ in STAGES]
    shocks = [draws[np.isfinite(draws)] for draws in shocks]
    bins = np.histogram_bin_edges(np.concatenate(shocks), 40)

    table = [["", "integral", "shock position"] + ([] if truth is None else ["mean squared error"])]
    for panel, draws, (prefix, label, colour) in zip(panels, shocks, STAGES, strict=True):
        mean, variance = (prediction[prefix + name][0][order] for name in ("mean", "variance"))
        band = 1.96 * np.sqrt(variance)
        panel.fill_between(x, mean - band, mean + band, color=colour, alpha=0.25, lw=0, label="95% band")
        panel.plot(x, mean, color=colour, lw=2, label="mean")
        if truth is not None:
            panel.plot(x, truth, color=TRUTH, lw=1, ls="--", label="truth")
        panel.set(title=label, xlabel="x", ylabel="u")
        if shown is not None:
            panel.set_xlim(shown)
        panel.legend(frameon=False)
        histogram.hist(draws, bins, color=colour, alpha=0.7, label=label.split()[0].lower())
        integral = np.diff(x) @ (mean[1:] + mean[:-1]).astype(float) / 2
        position = f"{draws.mean():.4g} ± {draws.std():.2g}" if draws.size else "none"
        error = [] if truth is None else [f"{np.mean((mean - truth) ** 2):.2e}"]
        table.append([label, f"{integral:.7g}", position, *error])

    if true_shock is not None:
        histogram.axvline(true_shock, color=TRUTH, lw=1, ls="--", label="truth")
    histogram.set(title="Position of the shock", xlabel="x", ylabel="draws")
    histogram.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if total is not None:
        known = ["Known", f"{total:.7g}", "" if true_shock is None else f"{true_shock:.4g}", ""]
        table.append(known[: len(table[0])])
    caption = "The predicted profile with its band, and the position of the steepest jump in posterior draws."
    return Section(title, paragraphs, [(figure, caption)], table)
