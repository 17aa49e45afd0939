"""One case of a `Program`, by sequential quadratic programming.

Each iteration linearises the model along the present plan, takes the step of `qp.py`, and searches along it
on an exact penalty. A linear model needs one iteration.

In a closed loop the last plan's readings are known. Full steps along those, by multiple shooting, are tried
first (Diehl, Bock and Schlöder, 2005): they are quicker, and hold an unstable plant.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from pdeguard.control.optimize.constraints import Constraints
from pdeguard.control.optimize.qp import gauss_newton_step, moved
from pdeguard.control.optimize.quadratic import Instance, Planned, Program

Array = np.ndarray

STEP_LENGTHS = np.array([0, 1.0]), np.array([0, 0.5, 0.2, 0.05])  # the second are tried if the first fails
CLOSE = 0.05  # a move of the codes over the first steps, whose square is too small to matter
FAR = 0.05  # a plan whose J is more than this share of a typical run's may lie in a poor basin
SAMPLED_WORK, MOST_SAMPLES = 600_000, 96  # multiplications, and plans tried, in one look for a better one


def solve(
    program: Program,
    case: Instance,
    start: Array,
    iterations: int,
    *,
    tolerance: float = 1e-4,
    first: Array | None = None,
    random: np.random.Generator | Sequence[int] | None = None,
    proceed: Callable[[], bool] = lambda: True,
) -> Planned:
    """From the controls `start` (steps, actuators), until a step moves none by `tolerance` of its range.

    Those of the `first` step that are not NaN are held. With `random` numbers or their seed, a model that is
    not linear is also searched for a better basin. `proceed` allows each iteration.
    """
    search, affine = _Search(program, case, start, first, proceed), program.dynamics.affine
    w, z = search.followed(iterations) if case.nominal is not None or affine else (search.start, None)
    if not iterations:
        search.linearised(w, None)
    settled, z = z is not None, search.predict(w[None])[0] if z is None else z
    if random is not None and not affine and (other := search.explored(w, z, random)) is not None:
        w, z, settled = other, search.predict(other[None])[0], False
    if not settled:
        w, z = search.descended(w, z, iterations, tolerance)
    return search.planned(w, z)


def restored(program: Program, case: Instance, plan: Planned, iterations: int) -> Planned:
    """A plan nearby that keeps the limits, if Newton's shortest steps toward them find one.

    Where a limit curves sharply, as near an unstable point, steps that also lower J stall just outside it.
    """
    search = _Search(program, case, plan.control, None, lambda: True)
    w, z, size = search.start, plan.z, search.start.size
    for _ in range(iterations):
        slopes = search.linearised(w, None)[1]
        step, _ = gauss_newton_step(search.limits, np.eye(size), np.zeros(size), np.zeros(0), w, z, slopes)
        w, z, before = w + step, search.predict((w + step)[None])[0], search.limits.slack(w, z)[0].min()
        if (slack := search.limits.slack(w, z)[0].min()) >= 0:
            return search.planned(w, z)
        if not slack > before / 2:
            break
    return plan


@lru_cache(maxsize=4)
def _close(frames: int, r: int) -> Array:
    """How far each reading may move in a step that has settled. Later ones will be planned again."""
    return np.where(np.arange(frames) <= frames // 4, CLOSE, 6 * CLOSE)[:, None].repeat(r, 1)


class _Search:
    def __init__(
        self, program: Program, case: Instance, start: Array, first: Array | None, proceed: Callable[[], bool]
    ) -> None:
        self.program, self.case, self.proceed = program, case, proceed
        self.limits = Constraints(program, case, len(start), first)
        self.start = self.limits.within(((start - program.low) / program.span)[None])[0]
        self.cost = (
            program.costs.of(len(start), case.target, case.in_force, case.phase, case.calm, case.held)
            if case.proposed is None
            else program.costs.guard(case.proposed, self.start)
        )
        self.offset = np.empty((len(case.given), program.directions.shape[1]))  # v where w is 0
        self.offset[:, : len(program.origin)], self.offset[:, len(program.origin) :] = (
            program.origin,
            case.given,
        )
        self.size: float | None = None

    def followed(self, iterations: int) -> tuple[Array, Array | None]:
        """Full steps, and their z if those settle. Otherwise the start."""
        w, nominal, affine = self.start, self.case.nominal, self.program.dynamics.affine
        for _ in range(iterations):
            if not self.proceed():
                break
            z, slopes = self.linearised(w, nominal)
            step, _ = self.step(w, z, slopes, self.weight(z))
            w, z = w + step, moved(z, slopes, step)
            if affine or np.count_nonzero(np.abs(z - nominal) < _close(*z.shape)) == z.size:
                return w, z
            nominal = z
        return self.start, None

    def descended(self, w: Array, z: Array, iterations: int, tolerance: float) -> tuple[Array, Array]:
        """Steps that lower the merit of the model's own run."""
        weight = self.weight(z)
        for _ in range(iterations):
            if not self.proceed():
                break
            step, price = self.step(w, z, self.linearised(w, None)[1], weight)
            for lengths in STEP_LENGTHS:
                tried = w + lengths[:, None, None] * step
                zs = np.concatenate([z[None], self.predict(tried[1:])])
                if best := self.merits(tried, zs, weight, price).argmin():
                    break
            w, z = tried[best], zs[best]
            if not best or (np.abs(step).max() < tolerance and self.limits.slack(w, z)[0].min() >= 0):
                break
        return w, z

    def explored(self, w: Array, z: Array, seed: np.random.Generator | Sequence[int]) -> Array | None:
        """A better plan than a poor w, among some that depart from it, near or far, in a few blocks."""
        dynamics, (steps, m) = self.program.dynamics, w.shape
        count = min(SAMPLED_WORK // (dynamics.work * len(z)), MOST_SAMPLES) if dynamics.compiled else 0
        if count < 16 or not (self.size_of(z) > FAR and self.proceed()):
            return None
        random = np.random.default_rng(seed)
        # A few blocks, as a swing-up has, with sizes from a nudge to the whole range.
        block = (random.random((count, steps)) < random.uniform(1, 5, (count, 1)) / steps).cumsum(1) % 6
        levels = random.standard_normal((count, 6, m)) * 2 ** random.uniform(-3, 2, (count, 1, 1))
        levels[0] = 0
        tried = self.limits.within(w + levels[np.arange(count)[:, None], block])
        zs = self.predict(tried, rough=True)
        merits = self.merits(np.concatenate([tried, w[None]]), np.concatenate([zs, z[None]]), 1.0, 1.0)
        best = merits.argmin() % count  # the plan itself stands first, roughly predicted, and last
        return tried[best] if best else None

    def planned(self, w: Array, z: Array) -> Planned:
        w = np.minimum(np.maximum(w, self.limits.low), self.limits.high)
        return Planned(self.program.low + self.program.span * w, z, *self.limits.slack(w, z))

    def size_of(self, z: Array) -> float:
        """|J| of the first run that is asked about."""
        if self.size is None:
            self.size = abs(float(self.cost.of_readings(z[None])[0]))
        return self.size

    def weight(self, z: Array) -> float:
        """Of J, so that a far target does not outweigh the limits."""
        return 1 / max(1, self.size_of(z))

    def step(self, w: Array, z: Array, slopes: Array, weight: float) -> tuple[Array, float]:
        hessian, gradient, extent = self.cost.model(w, z, slopes)
        return gauss_newton_step(self.limits, 2 * weight * hessian, weight * gradient, extent, w, z, slopes)

    def linearised(self, w: Array, nominal: Array | None) -> tuple[Array, Array]:
        program, case = self.program, self.case
        z, slopes = program.dynamics.linearised(
            case.x, self.inputs(w[None])[0], case.drift, program.directions, program.substeps, nominal
        )
        self.limits.linearise(w, z, slopes)
        return z, slopes

    def inputs(self, w: Array) -> Array:
        """v (plans, frames, inputs)."""
        program = self.program
        v = (w @ program.directions).repeat(program.substeps, 1)
        v += self.offset
        return v

    def predict(self, w: Array, rough: bool = False) -> Array:
        return self.program.dynamics.mean(self.case.x, self.inputs(w), self.case.drift, rough)

    def merits(self, w: Array, z: Array, weight: float, price: float) -> Array:
        merits = weight * self.cost(w, z) + self.limits.penalties(w, z, price)
        return np.where(merits < np.inf, merits, np.inf)
