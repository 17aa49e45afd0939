"""A page that shows one episode of a loop against its target and limits."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pdeguard.control.certify.episodes import NEEDED, excesses, runs_of
from pdeguard.control.data.runs import Runs, Selection
from pdeguard.control.planner import Planner
from pdeguard.control.task.criteria import Side, scheduled
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, as_array, require
from pdeguard.io.atomic import PathLike
from pdeguard.report.page import AFTER, BEFORE, LIMIT, TRUTH, Section, write_page

MOST_PANELS = 4  # for tracked values, and for actuators; more are drawn together
Panel = tuple[str, Callable[[Axes], None]]


def write_episode_page(
    path: PathLike, planner: Planner, episodes: Mapping[str, Any], chosen: int | None = None
) -> None:
    """One of EPISODES in pictures, by default the nearest to a limit, and a table of them all."""
    require(episodes, [*NEEDED, "proposed", "margin", "slack", "cause", "first_refusal"], "EPISODES")
    arrays, model = {name: as_array(array) for name, array in episodes.items()}, planner.model
    criteria, layout, steps = model.criteria, model.plant.layout, arrays["steps"]
    if (shapes := (arrays["state"].shape[2:], arrays["control"].shape[2:])) != (layout.state, layout.control):
        raise InputError(f"These episodes' state and control have shapes {shapes}. Give their own planner.")
    runs = runs_of(arrays, criteria)
    whole = arrays["ended"].astype(bool) & (steps == runs.steps)
    worst = np.stack([np.fmax.reduce(side, 1) for side in excesses(runs, criteria, whole)], 1)
    shares = np.nan_to_num(worst / model.margin.size.cpu().numpy(), nan=-np.inf)
    row = int(shares.max(1).argmax()) if chosen is None else chosen
    if row not in range(len(runs)):
        raise InputError(f"There is no episode {row}. Choose from 0 to {len(runs) - 1}.")

    proposed, given = (
        arrays[name].reshape(len(runs), runs.steps, -1) for name in ("proposed", "best_effort")
    )
    guarded = ~np.isnan(proposed).all((1, 2))
    changed = ((proposed != given) & ~np.isnan(given)).any(2).sum(1) * guarded
    table = [["episode", "steps", "refused", "changed", "nearest limit", "room left"]]
    for i, side in enumerate(shares.argmax(1)):
        room = "not read" if np.isnan(excess := worst[i, side]) else f"{-excess:.3g}"
        table.append(
            [
                str(i),
                f"{steps[i]}{'' if whole[i] else ', cut short'}",
                str(steps[i] - arrays["accepted"][i].sum()),
                str(changed[i]) if guarded[i] else "no guard",
                criteria.sides[side].label,
                f"{room}, past it" if excess > 0 else room,
            ]
        )

    one = {name: array[row] for name, array in arrays.items() if array.ndim}
    causes = Counter(str(cause) for cause in one["cause"] if cause)
    words = [f"It ran {steps[row]} of {runs.steps} steps, and {causes.total()} were refused."]
    if steps[row]:
        margins = one["margin"][: steps[row]]
        words.append(f"The margin lay between {margins.min():.3g} and {margins.max():.3g}.")
    if guarded[row]:
        words.append(f"The guard changed {changed[row]} of the proposed moves.")
    words += [f"{str(cause).capitalize()}: {count} steps." for cause, count in causes.most_common()]
    words += [f"The first refusal was at {one['first_refusal']}."] if causes else []
    caption = (
        "Refused steps are shaded. The margin is that of the tightest limit in each step's plan, and the "
        "slack is how far inside the margin that plan was predicted to stay."
    )
    figure = _draw(planner, runs[row : row + 1], one)
    summary = (
        f"{(worst > 0).any(1).sum()} of {len(runs)} passed a limit, and {(~whole).sum()} were cut short."
    )
    sections = [
        Section(f"Episode {row}", [" ".join(words)], [(figure, caption)]),
        Section("All episodes", [summary], table=table),
    ]
    write_page(path, "Guarded loop" if guarded.any() else "Closed loop", sections)


def _draw(planner: Planner, run: Runs, episode: Arrays) -> Figure:
    groups: dict[str, list[Side]] = {}
    for side in planner.model.criteria.sides:
        if isinstance(side.watched, Selection):
            groups.setdefault(side.name, []).append(side)
    panels: list[Panel] = [
        *_tracked(planner, run, episode),
        *((f"limit on {name}", partial(_draw_limit, sides, run)) for name, sides in groups.items()),
        *_controls(planner, episode),
        ("tightest limit", partial(_draw_margin, episode)),
    ]
    figure = Figure(figsize=(8.5, 0.4 + 1.55 * len(panels)), layout="constrained")
    refused = np.r_[~episode["accepted"].astype(bool)[: episode["steps"]], False]
    for axes, (title, draw) in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
        draw(axes)
        for first, last in np.flatnonzero(np.diff(refused, prepend=False)).reshape(-1, 2):
            axes.axvspan(first, last, color=LIMIT, alpha=0.15, lw=0)
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        named = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        axes.legend(named.values(), named, frameon=False, fontsize="small", loc=6, bbox_to_anchor=(1, 0.5))
    axes.set(xlabel="step", xlim=(0, max(episode["steps"], 1)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _tracked(planner: Planner, run: Runs, episode: Arrays) -> list[Panel]:
    criteria = planner.model.criteria
    wanted, size = criteria.wanted, criteria.layout.size(criteria.wanted.of)
    if wanted.of == "control" or criteria.objective.kind == "price":
        return []
    values = run.values(wanted, 0)[0].numpy()
    target = np.full_like(values, np.nan)
    if criteria.objective.follows:
        target = wanted.pick(torch.tensor(episode["target"])[None])[0].numpy()
        if np.isnan(target).all():  # a guard that was given none
            return []

    def draw(column: int, axes: Axes) -> None:
        axes.plot(values[:, column], color=AFTER, label="reading")
        if np.isfinite(target[:, column]).any():
            axes.stairs(target[1:, column], baseline=None, color=TRUTH, ls="--", label="target")
            if criteria.band is not None:
                low, high = (target[1:, column] + sign * criteria.band[column].item() for sign in (-1, 1))
                axes.stairs(high, baseline=low, fill=True, color=TRUTH, alpha=0.15, label="band")

    def draw_together(axes: Axes) -> None:
        aimed = np.isfinite(target).any()
        shown, name = (values - target, "reading − target") if aimed else (values, "reading")
        axes.fill_between(range(len(shown)), shown.min(1), shown.max(1), color=AFTER, alpha=0.4, label=name)

    if values.shape[1] > MOST_PANELS:
        return [(f"{wanted.of}, from its lowest value to its highest", draw_together)]
    labels = [planner.task.labels(wanted.of, size)[i] for i in torch.arange(size)[wanted.index]]
    names = labels if wanted.summing is None else [f"{criteria.objective.reduce} of {wanted.of}"]
    return [(name, partial(draw, column)) for column, name in enumerate(names)]


def _draw_limit(sides: list[Side], run: Runs, axes: Axes) -> None:
    """The watched value nearest to each bound."""
    frames = torch.arange(run.steps + 1)
    for side in sides:
        assert isinstance(side.watched, Selection)
        values = side.sign * np.fmax.reduce(side.sign * run.values(side.watched, 0)[0].numpy(), 1)
        bound = scheduled(side.schedule, run.phase, frames - 1)[0].numpy()
        if side.final:
            bound = np.where(frames == run.steps, bound, np.nan)
        axes.plot(values, color=AFTER, label="reading")
        axes.plot(bound, "_" if side.final else "-", ms=20, color=LIMIT, drawstyle="steps-pre", label="limit")
        if len(past := np.flatnonzero(side.sign * (values - bound) > 0)):
            axes.plot(past, values[past], "x", color=LIMIT, label="past it")


def _controls(planner: Planner, episode: Arrays) -> list[Panel]:
    applied, proposed = (episode[name].reshape(len(episode[name]), -1) for name in ("control", "proposed"))

    def draw(columns: slice, axes: Axes) -> None:
        for values, colour, name in ((proposed, BEFORE, "proposed"), (applied, AFTER, "applied")):
            if np.isfinite(shown := values[:, columns]).any():
                for edge in (shown.min(1), shown.max(1)):
                    width = 3 if name == "proposed" else 1.5
                    axes.stairs(edge, baseline=None, color=colour, lw=width, label=name)
        axes.use_sticky_edges = False

    if applied.shape[1] > MOST_PANELS:
        return [("control, its lowest and highest value", partial(draw, slice(None)))]
    names = planner.task.labels("control", applied.shape[1])
    return [(name, partial(draw, slice(i, i + 1))) for i, name in enumerate(names)]


def _draw_margin(episode: Arrays, axes: Axes) -> None:
    axes.axhline(0, color=TRUTH, lw=0.5)
    for name, colour in (("margin", LIMIT), ("slack", AFTER)):
        axes.stairs(episode[name], baseline=None, color=colour, lw=1.5, label=name)
