"""What all the controllers of one planner share, worked out once."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pdeguard.control.data.live import Signals
from pdeguard.control.data.runs import READINGS, Selection, flat
from pdeguard.control.model import Model
from pdeguard.control.models.observer import Observer
from pdeguard.control.models.parametric.stack import LEEWAY
from pdeguard.control.optimize.quadratic import Planned
from pdeguard.control.optimize.receding import TOLERATED, Receding
from pdeguard.control.safety.adaptive import LoopMargin
from pdeguard.control.safety.errors import Errors
from pdeguard.control.safety.hindcast import HeldOut
from pdeguard.control.safety.replay import ORIGINS, Followed, Replay
from pdeguard.control.settings import Settings
from pdeguard.control.task.criteria import Side

Array = np.ndarray

REPLAYED, REPLAYED_VALUES = (16, 300), 2**24  # the windows that the margin is measured on, and their values
PROBED = 9  # those of them along which the controls' effect is measured
PRESSED = 0.1, 1e-3  # of the margin and of the spread: a plan with less slack is held back by its margin


@dataclass(frozen=True)
class Loop:
    """Its limited values are those of all the task's sides, side by side."""

    observer: Observer
    solver: Receding
    margin: LoopMargin
    signals: Signals
    sides: list[Side]  # of each limited value
    watched: Array  # (r, limited values): how z moves each toward its limit; 0 for a Python score
    monitored: Array  # the same, but with every code either way for a Python score, which may read any

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, settings: Settings) -> "Loop":
        reach, sides = _reach(model), model.criteria.sides
        r, counts = reach.shape[1], [scale.error.shape[1] for scale in model.margin.scales]
        readouts = [
            [side.sign * part for part in model.plant.decoder.of_readings(side.watched)]
            if isinstance(side.watched, Selection)
            else [np.zeros((r, 1)), np.array([-np.inf])]
            for side in sides
        ]
        watched, offset = (np.hstack(parts) for parts in zip(*readouts, strict=True))
        limit = np.repeat([side.sign * side.bound for side in sides], counts) - offset
        # A Python score may read any code, so with one, the errors of all are followed.
        every = np.hstack([np.eye(r), -np.eye(r)])[:, : 2 * r * np.isinf(limit).any()]
        monitored = np.hstack([watched[:, np.isfinite(limit)], every])
        logs = Followed(model.plant, _windows(model, sum(watched.shape)))
        observer = logs.observer(reach)
        replay = Replay.of(observer, logs)
        solver = Receding(
            model.problem(settings), reach, counts, replay.move_error(model.plant.layout.substeps)
        )
        margin = _margin(model, observer, logs, replay, watched, limit, settings.margin_scale)
        ranges = {
            name: getattr(model.support, name).cpu().numpy() for name in (*READINGS, "control", "disturbance")
        }
        return cls(
            observer,
            solver,
            margin,
            Signals(model.criteria, ranges, LEEWAY, counts),
            [side for side, count in zip(sides, counts, strict=True) for _ in range(count)],
            watched,
            monitored,
        )

    @property
    def longest_coast(self) -> int:
        """The steps without a reading for which a plan is still accepted."""
        return max(2, self.observer.plant.layout.steps // 4)

    def tightest(self, plan: Planned) -> tuple[Side, float, float, bool]:
        """The side that a plan comes nearest to, the slack and margin there, and whether it is held back."""
        frame, value = divmod(int((plan.slack / self.solver.spread).argmin()), len(self.sides))
        slack, margin = plan.slack.item(frame, value), plan.margin.item(frame, value)
        pressed = slack < PRESSED[0] * margin + PRESSED[1] * self.solver.spread.item(value)
        return self.sides[value], slack, margin, pressed

    def tolerates(self, plan: Planned) -> bool:
        """Whether a plan keeps enough of its margin. Noise may use up more, but never pass the limit."""
        used = TOLERATED * plan.margin + self.margin.uncorrected_noise(len(plan.margin))
        return bool((plan.slack >= -np.minimum(used, plan.margin)).all())

    def states(self, now: Array, z: Array) -> Array:
        """The state (steps + 1, ...), from the code `now` and those of the frames ahead."""
        layout, codec = self.observer.plant.layout, self.observer.codecs["state"]
        frames = np.concatenate([now[None], z[layout.substeps - 1 :: layout.substeps]])
        return codec.decode(frames[:, : len(codec.synthesis)]).reshape(-1, *layout.state)


def _windows(model: Model, values: int) -> HeldOut:
    """As many held-out windows as can be replayed with so many `values` in a frame."""
    layout, held_out = model.plant.layout, model.held_out
    most = REPLAYED_VALUES // (ORIGINS * layout.steps * layout.substeps * values)
    stride = -(-len(held_out) // int(np.clip(most, *REPLAYED)))
    return replace(held_out[::stride], share=(stride * held_out.share[::stride]).clamp_max(1))


def _margin(
    model: Model,
    observer: Observer,
    logs: Followed,
    replay: Replay,
    watched: Array,
    limit: Array,
    scale: float,
) -> LoopMargin:
    """For the values z · `watched` under their `limit`, which is ∞ for a Python score."""
    layout, windows = model.plant.layout, logs.windows
    authority = _authority(model, observer, logs, watched)
    errors = Errors.of(replay, watched, np.nan_to_num(limit), authority, layout.substeps)
    # A score has its error over a whole plan, which a short past widens as it does the codes'.
    ignorance = 1 + np.square(replay.shifts[:, :, 0] / observer.noise).mean((1, 2), keepdims=True)
    further = [
        np.ones_like(ignorance) * _dropped(model, windows, side.watched)
        + (1e-6 * own.spread.cpu().numpy()) ** 2
        if isinstance(side.watched, Selection)
        else ignorance * own.error.item() ** 2
        for side, own in zip(model.criteria.sides, model.margin.scales, strict=True)
    ]
    errors = Errors(
        errors.total + np.concatenate(further, 2), errors.noise * (model.task.margin.on == "plant")
    )
    usual = np.r_[
        np.sqrt(errors.total[-1, layout.substeps - 1, np.isfinite(limit)]),
        np.tile(observer.noise, 2 * np.isinf(limit).any()),
    ]
    return LoopMargin.of(
        errors, replay.lengths, authority, usual, model.task.margin.coverage, scale, layout.substeps
    )


def _authority(model: Model, observer: Observer, logs: Followed, watched: Array) -> Array:
    """(frames, values): how far steps of half the controls' ranges move them, along a typical logged run.

    A response that starts out the wrong way counts only once it has turned. The right way is that of its
    area, and not of its peak, which an oscillation may reach on any swing.
    """
    plant, layout = model.plant, model.plant.layout
    moves, first = (
        3**0.5 * plant.coding.control.spread.double().cpu().numpy(),
        layout.history * layout.substeps,
    )
    if len(model.actuators.rate):
        moves = np.minimum(
            moves, model.actuators.rate.cpu().numpy() @ np.abs(observer.codecs["control"].analysis)
        )
    x, v = logs.states[layout.history], logs.v[:, first:].double().cpu().numpy()
    directions, frames = moves[:, None] * np.eye(len(moves), v.shape[2]), v.shape[1]
    responses = watched.T @ np.stack(
        [
            plant.dynamics.linearised(x[[run]], v[run], 0 * observer.noise, directions, frames)[1]
            for run in np.linspace(0, len(v) - 1, PROBED, dtype=int)
        ]
    )
    return np.median((responses * np.sign(responses.sum(1, keepdims=True))).clip(0).sum(3), 0)


def _dropped(model: Model, windows: HeldOut, watched: Selection) -> Array:
    """The mean square of what compression drops from each watched value."""
    codec, frames = getattr(model.plant.coding, watched.of), getattr(windows.runs, watched.of)
    frames = flat(frames[:, :: -(-frames.shape[1] // ORIGINS)]).to(model.plant.device)
    dropped = frames - codec.decode(codec.encode_readings(frames), torch.float64)
    return watched.pick(dropped).square().nanmean((0, 1)).nan_to_num().cpu().numpy()


def _reach(model: Model) -> Array:
    """(2, r): the box around the logged codes that the model is asked about."""
    plant = model.plant
    if plant.dynamics.box is not None:
        return plant.dynamics.box
    pieces = model.held_out[:: len(model.held_out) // 500 + 1].pieces()
    z = torch.cat([plant.coding.encode(piece.runs.to(plant.device), history=1).z for piece in pieces])
    low, high = (extreme(z.double().cpu().numpy(), (0, 1)) for extreme in (np.nanmin, np.nanmax))
    return np.stack([low - LEEWAY * (high - low), high + LEEWAY * (high - low)])
