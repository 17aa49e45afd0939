"""The planning problem as matrices, for a plant with few actuators. `sqp.py` solves one case of it."""

from dataclasses import dataclass
from functools import lru_cache
from math import lcm

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Selection
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.optimize.quadratic_cost import Costs
from pdeguard.jit import compiled

Array = np.ndarray


@dataclass(slots=True)
class Instance:
    """One case. Its frames are the model's steps."""

    x: Tensor  # (1, size), the hidden state
    given: Array  # (frames, inputs)
    drift: Array  # (r,)
    margin: Array  # (frames, limited values), in physical units
    target: Array | None = None  # (steps or 1, wanted values)
    in_force: Array | None = None
    phase: int = 0
    proposed: Array | None = None  # the first control to stay nearest to, in place of J
    nominal: Array | None = None  # (frames, r), the readings that the plan to start from was expected to give
    open_loop: Array | None = None  # the wider margin that a loop needs where it cannot correct any more
    held: bool = False  # whether the run goes on past the plan, which must then end where it can stay
    leeway: float = 0.0  # the share of the margin that the `proposed` control may use up
    calm: float = 1.0  # multiplies the small price on its moves


@dataclass(slots=True)
class Planned:
    control: Array  # (steps, actuators)
    z: Array  # (frames, r), the predicted readings
    slack: Array  # (frames, limited values), how far inside the margin
    margin: Array  # the same shape


class Program:
    """A problem's matrices, for controls w = (control − low) / span.

    Its constrained values z · matrix are in units of their spread: first the `limited` ones, and then those
    of preferred bands and of the box `reach` (2, r) around the logged codes, which are only penalised.
    A loop gives the `move_error` of `Replay`, by which its moves are priced.
    """

    def __init__(self, problem: PlanningProblem, reach: Array, move_error: Array | None = None) -> None:
        criteria, plant, actuators = problem.criteria, problem.plant, problem.actuators
        self.problem, self.dynamics, self.substeps = problem, plant.dynamics, plant.layout.substeps
        self.low, high, rate = (_array(part) for part in (actuators.low, actuators.high, actuators.rate))
        self.span, self.top = np.where(high > self.low, high - self.low, 1), 1.0 * (high > self.low)
        self.rate = rate / self.span if len(rate) else None
        self.stride = (
            np.ones(len(self.span)) if self.rate is None else self.rate
        )  # the most that w moves in a step
        codec = plant.coding.control
        encoder = _array(codec.basis * codec.gain) / _array(codec.scale)[:, None]
        self.encoder, self.origin = self.span[:, None] * encoder, (self.low - _array(codec.mean)) @ encoder
        given = plant.coding.disturbance.rank + plant.clock.shape[1]
        self.directions = np.pad(self.encoder, ((0, 0), (0, given)))  # how w moves the model's inputs
        self.costs = Costs(
            problem, self.low, self.span, self._readout(criteria.wanted), move_error, self.encoder
        )

        sides, r = criteria.sides + criteria.preferred, reach.shape[1]
        readouts = [self._readout(side.watched) for side in sides]  # type: ignore[arg-type]
        spreads = [
            *problem.margin.size.tolist(),
            *(float(plant.decoder.spread(side.watched)) for side in criteria.preferred),  # type: ignore[arg-type]
        ]
        counts, width = [len(offset) for _, offset in readouts], np.tile((reach[1] - reach[0]) / 4 + 1e-9, 2)
        self.limited, self.spread = (
            sum(counts[: len(criteria.sides)]),
            np.r_[np.repeat(spreads, counts), width],
        )
        signed = (side.sign * matrix for side, (matrix, _) in zip(sides, readouts, strict=True))
        self.matrix = np.hstack([*signed, np.eye(r), -np.eye(r)]) / self.spread
        # Each has a row for every step of its schedule.
        self._bounds = [
            side.sign * (side.schedule.numpy()[:, None] - offset)
            for side, (_, offset) in zip(sides, readouts, strict=True)
        ]
        self._bounds.append(np.r_[reach[1], -reach[0]][None])
        self._final = np.repeat([*(side.final for side in sides), False], [*counts, 2 * r])
        self.period = lcm(*map(len, self._bounds))
        self._middle, self._half_width = reach.mean(0), (reach[1] - reach[0]) / 2 + 1e-30

    def bounds(self, phase: int, steps: int) -> Array:
        """(frames, constrained values), with ∞ where a side does not apply."""
        return self._bounds_from(phase % self.period, steps)

    def margins(self, widths: list[Tensor], frames: int) -> Array:
        """Each side's margins (..., frames or 1, values) side by side."""
        return np.concatenate(
            [np.broadcast_to(_array(w), (*w.shape[:-2], frames, w.shape[-1])) for w in widths], -1
        )

    def novelty(self, z: Array) -> float:
        """The squared distance of a run from the middle of the box, whose faces are at 1."""
        return _furthest(z, self._middle, self._half_width) ** 2

    @lru_cache(maxsize=4)  # noqa: B019  (a loop asks for the same at every step)
    def _bounds_from(self, phase: int, steps: int) -> Array:
        at = (phase + np.arange(steps)).repeat(self.substeps)
        bounds = np.concatenate([bound.take(at, 0, mode="wrap") for bound in self._bounds], 1)
        bounds[:-1, self._final] = np.inf
        return bounds / self.spread

    def _readout(self, selection: Selection) -> tuple[Array, Array]:
        """The matrix and offset that give a selection's values from z, or for the control from w."""
        decoder = self.problem.plant.decoder
        if selection.of != "control":
            return decoder.of_readings(selection)
        matrix, offset = map(_array, decoder.readout(selection))
        return self.encoder @ matrix, self.origin @ matrix + offset


@compiled
def _furthest(z: Array, middle: Array, half_width: Array) -> float:
    return np.abs((z - middle) / half_width).max()


def _array(values: Tensor) -> Array:
    return values.detach().to("cpu", torch.float64).numpy()
