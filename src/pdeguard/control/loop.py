"""What all the controllers of one planner share, worked out once."""

from dataclasses import dataclass

import numpy as np
import torch

from pdeguard.control.data.live import Signals
from pdeguard.control.data.runs import READINGS, Selection, flat
from pdeguard.control.model import Model
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.observer import Observer, Track
from pdeguard.control.models.parametric.stack import LEEWAY
from pdeguard.control.optimize.quadratic import Instance
from pdeguard.control.optimize.receding import Receding
from pdeguard.control.safety.adaptive import LoopMargin
from pdeguard.control.safety.hindcast import Hindcast
from pdeguard.control.settings import Settings
from pdeguard.control.task.criteria import Side

Array = np.ndarray


@dataclass(frozen=True)
class Loop:
    """Its limited values are those of all the task's sides, side by side."""

    observer: Observer
    solver: Receding
    margin: LoopMargin
    signals: Signals
    sides: list[Side]  # of each limited value
    watched: Array  # (r, limited values): how z moves each toward its limit; 0 for a Python score
    spread: Array  # (limited values,)
    span: Array  # of each control

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, settings: Settings) -> "Loop":
        plant, sides, layout = model.plant, model.criteria.sides, model.plant.layout
        observer = Observer(plant, *_noise_and_reach(model))
        solver, frames, r = (
            Receding(model.problem(settings), observer.reach),
            layout.steps * layout.substeps,
            len(observer.noise),
        )
        watched = np.hstack(
            [
                side.sign * plant.decoder.of_readings(side.watched)[0]
                if isinstance(side.watched, Selection)
                else np.zeros((r, 1))
                for side in sides
            ]
        )
        error = np.hstack(
            [scale.error.cpu().numpy().repeat(frames // len(scale.error), 0) for scale in model.margin.scales]
        )
        # The controls' authority is their step response from the mean logged state, to half of their range.
        moves = 3**0.5 * plant.coding.control.spread.double().cpu().numpy()
        if len(model.actuators.rate):
            moves = np.minimum(
                moves, model.actuators.rate.cpu().numpy() @ np.abs(observer.codecs["control"].analysis)
            )
        m = len(moves) + plant.coding.disturbance.rank + plant.clock.shape[1]
        x = observer.state(Track(np.zeros((1, r)), np.zeros((0, m)), Disturbance.none(r)))
        _, responses = plant.dynamics.linearised(
            x, np.zeros((frames, m)), np.zeros(r), moves[:, None] * np.eye(len(moves), m), frames
        )
        authority = np.abs(watched.T @ responses).sum(2)
        margin = LoopMargin.of(
            error, authority, _ignorance(model), model.task.margin.coverage, layout.substeps
        )
        ranges = {
            name: getattr(model.support, name).cpu().numpy() for name in (*READINGS, "control", "disturbance")
        }
        return cls(
            observer,
            solver,
            margin,
            Signals(model.criteria, ranges, LEEWAY),
            [side for side, count in zip(sides, solver.counts, strict=True) for _ in range(count)],
            watched,
            model.margin.size.cpu().numpy().repeat(solver.counts),
            np.ptp(ranges["control"], axis=0),
        )

    @property
    def longest_coast(self) -> int:
        """The steps without a reading for which a plan is still accepted."""
        return max(2, self.observer.plant.layout.steps // 4)

    def predicted(self, case: Instance, control: Array) -> Array:
        """z under controls (steps, actuators)."""
        plant = self.observer.plant
        code = self.observer.codecs["control"].encode(control).repeat(plant.layout.substeps, 0)
        return plant.dynamics.mean(case.x, np.concatenate([code, case.given], 1)[None], case.drift)[0]


def _ignorance(model: Model) -> Array:
    """For each length of history, how many times larger the first step's error is than with all of it."""
    plant, windows = model.plant, model.held_out[:: len(model.held_out) // 100 + 1]
    if not (enough := min(plant.layout.history, plant.memory)):
        return np.ones(1)
    lengths, errors = sorted({0, enough, *(2**power for power in range(enough.bit_length()))}), []
    for history in lengths:
        sides = Hindcast.of(windows.pieces(), plant, model.criteria, history=history).sides
        errors.append(
            torch.stack([(side.true - side.predicted)[:, 0].square().nanmean().sqrt() for side in sides])
        )
    ratios = (torch.stack(errors) / errors[-1]).nan_to_num(1.0).amax(1).clamp_min(1).cpu().numpy()
    return ratios[np.searchsorted(lengths, np.arange(enough + 1), "right") - 1]


def _noise_and_reach(model: Model) -> tuple[Array, Array]:
    """The codes' error in one step out of fold, and the box around them that the model is asked about."""
    plant, layout, errors, codes = model.plant, model.plant.layout, [], []
    for piece in model.held_out[:: len(model.held_out) // 500 + 1].pieces():
        forecast, runs = (
            plant.hindcast(piece.runs, model.criteria, piece.fold)[1],
            piece.runs.to(plant.device),
        )
        codes.append(
            torch.cat(
                [getattr(plant.coding, name).encode_readings(flat(getattr(runs, name))) for name in READINGS],
                2,
            )
        )
        predicted = torch.cat([forecast.codes[name][:, layout.substeps - 1] for name in READINGS], 1)
        errors.append(codes[-1][:, (layout.history + 1) * layout.substeps] - predicted)
    error, z = (torch.cat(parts).double().cpu().numpy() for parts in (errors, codes))
    low, high = np.nanmin(z, (0, 1)), np.nanmax(z, (0, 1))
    reach = np.stack([low - LEEWAY * (high - low), high + LEEWAY * (high - low)])
    return np.sqrt(
        np.nanmean(error**2, 0)
    ) + 1e-6, reach if plant.dynamics.box is None else plant.dynamics.box
