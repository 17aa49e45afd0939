"""J of `task/criteria.py` in the form that a quadratic program takes, scaled, and up to a constant:

    J = wᵀ P w + p · w + Σ weights · (z M + offset − target)²,   or ± Σ weights · z M with no target,

for controls w = (control − low) / span. A band makes the part of each error that lies within it a free
variable.

A loop without end has a terminal cost: its last step's readings count as if they stayed `BEYOND` the horizon.
Otherwise it would put off whatever pays only near the horizon's end.

A loop that tracks also pays for what each move is expected to add to J through the error of the model's
gains. This is cautious control, at a price that the logs give.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pdeguard.control.optimize.problem import PlanningProblem

Array = np.ndarray

SMOOTHING = 0.03  # the price of moves across the whole range at every step, in errors of the predicted J
PROXIMAL = 1e-4  # the price of a step where J is linear, and so has no least value of its own
# What changing all of them costs a guard, beside changing the first. Were they free, its plan would leap
# between extremes, where a model is least to be trusted.
LATER_MOVES = 0.1
BEYOND = 0.25  # of the horizon: how far past it a loop without end looks, for its limits as for J


@dataclass(slots=True)
class QuadraticCost:
    """Of one case."""

    quadratic: Array  # P
    linear: Array  # p
    frames: slice  # of z, that it reads
    counts: Array  # (those frames, 1), how often each counts
    matrix: Array  # M, with no columns where it reads none
    weights: Array
    weighted: Array  # (M · weights)ᵀ
    metric: Array  # (those frames, r, r): M times that, for each count
    target: Array | None = None  # less the offset
    band: Array | None = None

    def __call__(self, w: Array, z: Array) -> Array:
        """For plans w (plans, steps, actuators) and their z (plans, frames, r)."""
        flat = w.reshape(len(w), -1)
        return ((flat @ self.quadratic + self.linear) * flat).sum(1) + self.of_readings(z)

    def of_readings(self, z: Array) -> Array:
        values = z[:, self.frames] @ self.matrix
        if self.target is not None:
            values = values - self.target
            values = np.square(values if self.band is None else values - values.clip(-self.band, self.band))
        return (values @ self.weights).dot(self.counts[:, 0])

    def model(self, w: Array, z: Array, slopes: Array) -> tuple[Array, Array, Array]:
        """H and g of J(w + δ) ≈ J + δᵀ H δ + g · δ, and the extents of any free variables that δ has after
        the controls.
        """
        n, read, none = w.size, slopes[self.frames], np.zeros(0)
        gradient = 2 * self.quadratic.dot(w.ravel()) + self.linear
        if self.target is None:
            return (
                self.quadratic + PROXIMAL / n * np.eye(n),
                gradient + (self.matrix @ self.weights) @ (self.counts[..., None] * read).sum(0),
                none,
            )
        errors = z[self.frames].dot(self.matrix) - self.target
        if self.band is None:
            flat, weighted = read.reshape(-1, n), errors.dot(self.weighted) * self.counts
            curvature = flat.T.dot((self.metric @ read).reshape(-1, n))
            return self.quadratic + curvature, gradient + 2 * weighted.ravel().dot(flat), none
        root = np.sqrt(self.counts * self.weights).ravel()
        flat = np.hstack([root[:, None] * (self.matrix.T @ read).reshape(-1, n), -np.eye(len(root))])
        curvature = flat.T @ flat
        curvature[:n, :n] += self.quadratic
        gradient = np.concatenate([gradient, 0 * root]) + 2 * (root * errors.ravel()) @ flat
        return curvature, gradient, root * np.tile(self.band, len(read))


class Costs:
    """What the costs of all of a problem's cases share.

    `readout` gives the objective's values from z, or from w. `move_error` and `encoder` are `Program`'s.
    """

    def __init__(
        self,
        problem: PlanningProblem,
        low: Array,
        span: Array,
        readout: tuple[Array, Array],
        move_error: Array | None,
        encoder: Array,
    ) -> None:
        criteria, size = problem.criteria, float(problem.scale.size)
        self.objective, self.low, self.span, (self.matrix, self.offset) = (
            criteria.objective,
            low,
            span,
            readout,
        )
        self.substeps, self.smoothing = (
            criteria.layout.substeps,
            SMOOTHING * float(problem.scale.resolution) + 1e-12,
        )
        weights = np.ones(len(self.offset)) if criteria.weights is None else criteria.weights.numpy()
        self.weights = {"raise": -1, "price": 0}.get(self.objective.kind, 1) * weights / len(weights) / size
        self.band = None if criteria.band is None else criteria.band.numpy()
        self.move = span**2 / size * (0 if criteria.move is None else criteria.move.numpy())
        if move_error is not None and self.objective.kind == "track":
            added = max((self.matrix * (move_error @ self.matrix)).sum(0) @ self.weights, 0)
            self.move = self.move + len(low) * added * np.square(encoder).sum(1)
        self._prices_moves = bool(self.move.any())
        self.effort = span**2 / size * self.objective.effort
        self.price = (0 * span[None] if criteria.price is None else criteria.price.numpy()) * span / size
        if self.objective.of == "control":
            self.price = self.price + len(low) * self.matrix @ self.weights
            rank = problem.plant.coding.state.rank + problem.plant.coding.output.rank
            self.matrix, self.weights = np.zeros((rank, 0)), np.zeros(0)

    def of(
        self,
        steps: int,
        target: Array | None,
        in_force: Array | None,
        phase: int,
        calm: float = 1.0,
        endless: bool = False,
    ) -> QuadraticCost:
        """With `target` (steps or 1, wanted values) in physical units."""
        quadratic, linear = self._of_controls(steps, in_force is not None, phase % len(self.price), calm)
        if in_force is not None and self._prices_moves:
            linear = linear.copy()
            linear[: len(in_force)] -= 2 * self.move * (in_force - self.low) / self.span / len(linear)
        every = self.objective.every_step
        return QuadraticCost(
            quadratic,
            linear,
            slice(self.substeps - 1 if every else -1, None, self.substeps),
            *self._weighted(steps if every else 1, endless and every),
            None if target is None else target - self.offset,
            self.band,
        )

    def guard(self, proposed: Array, plan: Array) -> QuadraticCost:
        """The squared distance of the first control from one that was proposed, and of the rest from a `plan`
        of w.
        """
        weights, wanted = np.full_like(plan, LATER_MOVES / plan.size), plan.copy()
        weights[0], wanted[0] = 1, (proposed - self.low) / self.span
        return QuadraticCost(
            np.diag(weights.ravel()),
            -2 * (weights * wanted).ravel(),
            slice(0),
            np.zeros((0, 1)),
            self.matrix[:, :0],
            np.zeros(0),
            self.matrix[:, :0].T,
            np.zeros((len(self.matrix), len(self.matrix))),
        )

    @lru_cache(maxsize=4)  # noqa: B019
    def _weighted(self, frames: int, endless: bool) -> tuple[Array, Array, Array, Array, Array]:
        """The counts of so many frames, M, the weights of a mean over them, and their products with M."""
        counts, weighted = np.ones((frames, 1)), (self.matrix * self.weights / frames).T
        counts[-1] += endless * BEYOND * frames
        return (
            counts,
            self.matrix,
            self.weights / frames,
            weighted,
            counts[..., None] * (self.matrix @ weighted),
        )

    @lru_cache(maxsize=4)  # noqa: B019  (a loop asks for the same at every step)
    def _of_controls(self, steps: int, from_before: bool, phase: int, calm: float) -> tuple[Array, Array]:
        """P, and the part of p that does not depend on the control in force."""
        change, size = np.eye(steps) - np.eye(steps, k=-1), steps * len(self.low)
        moves, rough = change[0 if from_before else 1 :], change[1:].T @ change[1:]
        quadratic = (
            np.kron(moves.T @ moves, np.diag(self.move))
            + np.kron(rough, calm * self.smoothing * np.eye(len(self.low)))
            + np.kron(np.eye(steps), np.diag(self.effort))
        )
        prices = self.price.take(phase + np.arange(steps), 0, mode="wrap")
        return quadratic / size, (prices + 2 * self.effort * self.low / self.span).ravel() / size
