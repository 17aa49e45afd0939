"""The planning problem by sequential quadratic programming, for one case of a plant with few actuators.

Each iteration linearises the model along the present plan, solves the Gauss-Newton QP for the controls, and
searches along the step on an exact penalty. Every step has a slack variable, so where the limits cannot be
kept the result is the quickest way back toward them. A linear model needs one iteration.

In a closed loop the last plan's readings are known. Full steps along those, by multiple shooting, are tried
first (Diehl, Bock and Schlöder, 2005): they are quicker, and hold an unstable plant.
"""

import time
from dataclasses import dataclass

import daqp
import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Selection
from pdeguard.control.optimize.problem import STIFFNESS, PlanningProblem
from pdeguard.control.optimize.quadratic_cost import Costs

Array = np.ndarray

HARD = 1e6  # the weight of a squared slack beside a typical J's 1
CUSHION = 0.01, 1e-4  # of the margin and of the spread: room for that slack, and for what linearising misses
NEAR = 0.3  # of a value's spread: limits further off than this join the QP only if its step would break them
ROUNDS = 5  # of adding those
STEP_LENGTHS = np.array([0, 1.0]), np.array([0, 0.5, 0.2, 0.05])  # the second are tried if the first fails
CLOSE = 0.05  # a move of the codes over the first steps, whose square is too small to matter
FAR = 0.05  # a plan whose J is more than this share of a typical run's may lie in a poor basin
SAMPLED_WORK, MOST_SAMPLES = 600_000, 96  # multiplications, and plans tried, in one look for a better one


@dataclass(frozen=True)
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
    reserve: float = 0.0  # of each end of the controls' ranges, that steps after the first leave unused
    held: bool = False  # whether the plan should end where the plant is not running toward a limit


@dataclass(frozen=True)
class Solution:
    control: Array  # (steps, actuators)
    z: Array  # (frames, r), the predicted readings
    slack: Array  # (frames, limited values), how far inside the margin


class Program:
    """A problem's matrices, for controls w = (control − low) / span.

    Its constrained values z · matrix are in units of their spread: first the `limited` ones, and then those
    of preferred bands and of the box `reach` (2, r) around the logged codes, which are only penalised.
    """

    def __init__(self, problem: PlanningProblem, reach: Array) -> None:
        criteria, plant, actuators = problem.criteria, problem.plant, problem.actuators
        self.problem, self.dynamics, self.substeps, self.reach = (
            problem,
            plant.dynamics,
            plant.layout.substeps,
            reach,
        )
        self.low, high, rate = (_array(part) for part in (actuators.low, actuators.high, actuators.rate))
        self.span, self.top = np.where(high > self.low, high - self.low, 1), 1.0 * (high > self.low)
        self.rate = rate / self.span if len(rate) else None
        codec = plant.coding.control
        encoder = _array(codec.basis * codec.gain) / _array(codec.scale)[:, None]
        self.encoder, self.origin = self.span[:, None] * encoder, (self.low - _array(codec.mean)) @ encoder
        self.costs = Costs(problem, self.low, self.span, self._readout(criteria.wanted))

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

    def bounds(self, case: Instance, steps: int) -> Array:
        """(frames, constrained values), less the margins, and ∞ where a side does not apply."""
        at = (case.phase + np.arange(steps)).repeat(self.substeps)
        bounds = np.concatenate([bound.take(at, 0, mode="wrap") for bound in self._bounds], 1)
        bounds[:-1, self._final] = np.inf
        bounds[:, : self.limited] -= case.margin
        return bounds / self.spread

    def margins(self, widths: list[Tensor], frames: int) -> Array:
        """Each side's margins (..., frames or 1, values) side by side."""
        return np.concatenate(
            [np.broadcast_to(_array(w), (*w.shape[:-2], frames, w.shape[-1])) for w in widths], -1
        )

    def novelty(self, z: Array) -> float:
        """The squared distance of a run from the middle of the box, whose faces are at 1."""
        low, high = self.reach
        return float(np.square((2 * z - high - low) / (high - low + 1e-30)).max())

    def solve(
        self,
        case: Instance,
        start: Array,
        iterations: int,
        *,
        tolerance: float = 1e-4,
        first: Array | None = None,
        random: np.random.Generator | None = None,
        deadline: float = np.inf,
    ) -> Solution:
        """From the controls `start` (steps, actuators), until a step moves none by `tolerance` of its range.

        Those of the `first` step that are not NaN are held. With `random` numbers, a model that is not linear
        is first searched for a better basin.
        """
        return _Search(self, case, start, first).run(iterations, tolerance, random, deadline)

    def _readout(self, selection: Selection) -> tuple[Array, Array]:
        """The matrix and offset that give a selection's values from z, or for the control from w."""
        decoder = self.problem.plant.decoder
        if selection.of != "control":
            return decoder.of_readings(selection)
        matrix, offset = map(_array, decoder.readout(selection))
        return self.encoder @ matrix, self.origin @ matrix + offset


class _Search:
    def __init__(self, program: Program, case: Instance, start: Array, first: Array | None) -> None:
        self.deadline, self.began = np.inf, 0.0
        self.program, self.case, limited = program, case, program.limited
        self.low, self.high = np.zeros(start.shape), np.zeros(start.shape) + program.top
        self.low[1:], self.high[1:] = case.reserve * program.top, (1 - case.reserve) * program.top
        if first is not None:
            held = ~np.isnan(first)
            self.low[0, held] = self.high[0, held] = ((first - program.low) / program.span)[held]
        self.before = (
            None
            if case.in_force is None or program.rate is None
            else (case.in_force - program.low) / program.span
        )
        self.start = self.within(((start - program.low) / program.span)[None])[0]
        self.bounds = program.bounds(case, len(start))
        self.aims = self.bounds - CUSHION[1]
        self.aims[:, :limited] -= CUSHION[0] * case.margin / program.spread[:limited]
        costs = program.costs
        self.cost = (
            costs.of(len(start), case.target, case.in_force, case.phase)
            if case.proposed is None
            else costs.guard(case.proposed, self.start)
        )

    def run(
        self, iterations: int, tolerance: float, random: np.random.Generator | None, deadline: float
    ) -> Solution:
        program, affine = self.program, self.program.dynamics.affine
        self.deadline, self.began = deadline, time.perf_counter()
        w, z = self.followed(iterations) if self.case.nominal is not None or affine else (self.start, None)
        settled, z = z is not None, self.predict(w[None])[0] if z is None else z
        far = (
            random is not None
            and not affine
            and self.weight(z) * abs(self.cost.of_readings(z[None])[0]) > FAR
        )
        if far and random is not None and (other := self.explored(w, z, random)) is not None:
            w, z, settled = other, self.predict(other[None])[0], False
        if not settled:
            w, z = self.descended(w, z, iterations, tolerance)
        control = program.low + program.span * w.clip(self.low, self.high)
        return Solution(control, z, self.slack(z) * program.spread[: program.limited])

    def followed(self, iterations: int) -> tuple[Array, Array | None]:
        """Full steps, and their z if those settle. Otherwise the start."""
        w, nominal, affine = self.start, self.case.nominal, self.program.dynamics.affine
        for _ in range(iterations):
            if not self.in_time():
                break
            z, slopes = self.linearised(w, nominal)
            step, _ = self.step(w, z, slopes, self.weight(z if nominal is None else nominal))
            w, z = w + step, z + slopes @ step.ravel()
            if affine or (
                (change := np.abs(z - nominal).max(1))[: len(z) // 4 + 1].max() < CLOSE
                and change.max() < 6 * CLOSE
            ):
                return w, z
            nominal = z
        return self.start, None

    def descended(self, w: Array, z: Array, iterations: int, tolerance: float) -> tuple[Array, Array]:
        """Steps that lower the merit of the model's own run."""
        weight = self.weight(z)
        for _ in range(iterations):
            if not self.in_time():
                break
            step, price = self.step(w, z, self.linearised(w, None)[1], weight)
            for lengths in STEP_LENGTHS:
                tried = w + lengths[:, None, None] * step
                zs = np.concatenate([z[None], self.predict(tried[1:])])
                if best := self.merits(tried, zs, weight, price).argmin():
                    break
            w, z = tried[best], zs[best]
            if not best or (np.abs(step).max() < tolerance and self.slack(z).min() >= 0):
                break
        return w, z

    def in_time(self) -> bool:
        """Whether another iteration, as long as the one before it, would end by the deadline."""
        before, self.began = self.began, time.perf_counter()
        self.deadline = self.deadline if 2 * self.began - before < self.deadline else -np.inf
        return self.deadline > -np.inf

    def weight(self, z: Array) -> float:
        """Of J, so that a far target does not outweigh the limits."""
        return 1 / max(1, abs(float(self.cost.of_readings(z[None])[0])))

    def linearised(self, w: Array, nominal: Array | None) -> tuple[Array, Array]:
        program, v = self.program, self.inputs(w[None])[0]
        directions = np.zeros((w.shape[1], v.shape[1]))
        directions[:, : len(program.origin)] = program.encoder
        return program.dynamics.linearised(
            self.case.x, v, self.case.drift, directions, program.substeps, nominal
        )

    def slack(self, z: Array) -> Array:
        return (self.bounds - z @ self.program.matrix)[:, : self.program.limited]

    def inputs(self, w: Array) -> Array:
        """v (plans, frames, inputs)."""
        program, given = self.program, self.case.given
        v = np.empty((len(w), len(given), len(program.origin) + given.shape[1]))
        v[..., : len(program.origin)] = (w @ program.encoder + program.origin).repeat(program.substeps, 1)
        v[..., len(program.origin) :] = given
        return v

    def predict(self, w: Array, rough: bool = False) -> Array:
        return self.program.dynamics.mean(self.case.x, self.inputs(w), self.case.drift, rough)

    def merits(self, w: Array, z: Array, weight: float, price: float) -> Array:
        """J, and each step's worst excess: over the limits at a `price`, and squared over what is only
        preferred.
        """
        excess = np.maximum(z @ self.program.matrix - self.aims, 0)
        hard, soft = np.maximum.reduceat(excess, [0, self.program.limited], 2).transpose(2, 0, 1)
        merits = weight * self.cost(w, z) + (price * hard + STIFFNESS * soft * soft).sum(1)
        return np.where(merits < np.inf, merits, np.inf)

    def within(self, w: Array) -> Array:
        """Plans brought within the range and the rate limits. Where those clash, the range wins."""
        w, before, rate = w.clip(self.low, self.high), self.before, self.program.rate
        for k in range(0 if before is None else w.shape[1]):
            w[:, k] = before = w[:, k].clip(before - rate, before + rate).clip(self.low[k], self.high[k])  # type: ignore[operator]
        return w

    def explored(self, w: Array, z: Array, random: np.random.Generator) -> Array | None:
        """A better plan than w, among some that depart from it in a few blocks of time, near or far."""
        dynamics, (steps, m) = self.program.dynamics, w.shape
        if (
            not (dynamics.compiled and self.in_time())
            or (count := min(SAMPLED_WORK // (dynamics.work * len(self.bounds)), MOST_SAMPLES)) < 16
        ):
            return None
        block = (random.random((count, steps)) < random.uniform(1, 5, (count, 1)) / steps).cumsum(1) % 6
        levels = random.standard_normal((count, 6, m)) * 2 ** random.uniform(-3, 2, (count, 1, 1))
        levels[0] = 0
        tried = self.within(w + levels[np.arange(count)[:, None], block])
        zs = self.predict(tried, rough=True)
        merits = self.merits(np.concatenate([tried, w[None]]), np.concatenate([zs, z[None]]), 1.0, 1.0)
        best = merits.argmin() % count  # the plan itself stands first, roughly predicted, and last
        return tried[best] if best else None

    def step(self, w: Array, z: Array, slopes: Array, weight: float) -> tuple[Array, float]:
        """The Gauss-Newton step, and a price of excess under which it lowers the merit."""
        program, case, n, m = self.program, self.case, w.size, w.shape[1]
        hessian, gradient, extent = self.cost.model(w, z, slopes)
        size = len(gradient)
        hessian = 2 * weight * hessian
        hessian.flat[:: size + 1] += 1e-9 * hessian.trace() / size + 1e-10
        edges = [
            np.concatenate([(edge - w).ravel(), sign * extent])
            for edge, sign in ((self.low, -1), (self.high, 1))
        ]
        moves, reach = np.zeros((0, size)), np.zeros((2, 0))
        if self.before is not None and program.rate is not None:
            made = np.diff(w, axis=0, prepend=self.before[None])
            rate = np.maximum(program.rate, np.abs(made))
            moves, reach = (
                np.eye(n, size) - np.eye(n, size, -m),
                np.stack([-rate - made, rate - made]).reshape(2, -1),
            )

        room = self.aims - z @ program.matrix
        if (
            case.held and len(z) > 1
        ):  # the last step's trend, kept for a quarter of the horizon, stays inside too
            ahead = len(z) / 4
            room = np.concatenate([room, room[-1:] - ahead * (z[-1] - z[-2]) @ program.matrix])
            slopes = np.concatenate([slopes, slopes[-1:] + ahead * (slopes[-1] - slopes[-2])])
            room[-1, program.limited :] = np.inf
        included, step, price = _least(room, NEAR, n), np.zeros(n), 1.0
        for _ in range(ROUNDS):
            frame, value = included.nonzero()
            soft = (value >= program.limited) | (frame >= len(z))
            groups, group = np.unique(2 * (frame // program.substeps) + soft, return_inverse=True)
            root, whole = np.where(groups % 2, STIFFNESS, HARD) ** 0.5, 2 * np.eye(size + len(groups))
            whole[:size, :size] = hessian
            rows = np.zeros((len(frame) + len(moves), len(whole)))
            rows[: len(frame), :n] = (program.matrix.T[value, None] @ slopes[frame])[:, 0]
            rows[np.arange(len(frame)), size + group] = -1 / root[group]
            rows[len(frame) :, :size] = moves
            free = np.full(len(groups) + len(frame), 1e30)
            upper = np.concatenate([edges[1], free[: len(groups)], room[included].clip(max=1e30), reach[1]])
            linear, lower = (
                np.concatenate([weight * gradient, 0 * root]),
                np.concatenate([edges[0], -free, reach[0]]),
            )
            x, _, status, _ = daqp.solve(whole, linear, rows, upper, lower, primal_tol=1e-8)
            if status < 1 or not np.isfinite(x).all():
                break
            step, price = x[:n], 4 * (x[size:] * root).max(initial=0, where=groups % 2 == 0) + 0.1
            left = np.where(included, np.inf, room - (slopes @ step) @ program.matrix)
            if not (missed := _least(left, 0, n)).any():
                break
            included |= missed
        return step.reshape(w.shape), price


def _least(values: Array, below: float, most: int) -> Array:
    """Which values are `below`, and of a field's many only the lowest."""
    chosen = values < below
    return chosen if chosen.sum() <= most else values <= np.partition(values.ravel(), most)[most]


def _array(values: Tensor) -> Array:
    return values.detach().to("cpu", torch.float64).numpy()
