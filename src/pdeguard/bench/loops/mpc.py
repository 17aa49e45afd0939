"""Model predictive control on any model z' = f(z, u), y = g(z), for the peers and two of the oracles.

minimise Σ_k mean(weights · (y_k − target)²) + effort · mean(u_k²)
subject to  lower + back-off ≤ y_k ≤ upper − back-off,  and the controls' ranges
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdeguard.bench.loops.environment import Scenario
from pdeguard.bench.series.qp import solve_qp

STIFFNESS = 100.0  # the weight of an excess, beside the largest effect of a control on the errors
FIRST_ITERATIONS = 6  # at the first step, which has no plan to start from
WATCHED_ROWS = 60  # the values nearest their limits, which alone constrain a step of the search
NUDGE = 1e-5
SAMPLES, KNOTS = 256, 6


@dataclass(frozen=True)
class Stepwise:
    """Both functions take a batch along the first axis, and `read` is affine."""

    step: Callable[[np.ndarray, np.ndarray], np.ndarray]
    read: Callable[[np.ndarray], np.ndarray]

    def roll(self, z: np.ndarray, plans: np.ndarray) -> np.ndarray:
        """The states (count, steps + 1, n) from z (n,) under plans (count, steps, m)."""
        states = [np.tile(z, (len(plans), 1))]
        for control in plans.swapaxes(0, 1):
            states.append(self.step(states[-1], control))
        return np.stack(states, 1)


class MPC:
    """Each call improves the last plan, shifted by a step: by Gauss-Newton, or else by sampling."""

    def __init__(self, scenario: Scenario, idle: np.ndarray, back_off: np.ndarray | float = 0.0) -> None:
        self.scenario, self.back_off = scenario, back_off
        self.plan, self.iterations = np.tile(idle, (scenario.horizon, 1)), FIRST_ITERATIONS
        self.random = np.random.default_rng(0)
        steps, knots = np.arange(scenario.horizon), np.linspace(0, scenario.horizon - 1, KNOTS)
        self.hats = np.transpose([np.interp(steps, knots, peak) for peak in np.eye(KNOTS)])

    def __call__(self, model: Stepwise, z: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The control (m,) for the state z (n,)."""
        improve = self._gauss_newton if self.scenario.local else self._sample
        for _ in range(self.iterations):
            self.plan = improve(model, z, target)
        control, self.plan, self.iterations = self.plan[0], np.r_[self.plan[1:], self.plan[-1:]], 1
        return control

    def _gauss_newton(self, model: Stepwise, z: np.ndarray, target: np.ndarray) -> np.ndarray:
        scenario, plan = self.scenario, self.plan
        states = model.roll(z, plan[None])[0]
        y, slope = model.read(states[1:]), _sensitivities(model, states, plan)
        scale = np.sqrt(np.divide(scenario.weights, len(scenario.tracked)))
        tracking = (slope[:, scenario.tracked] * scale[:, None]).reshape(-1, plan.size)
        errors = ((target - y)[:, scenario.tracked] * scale).ravel()
        gain = np.linalg.norm(tracking, axis=0).max()
        effort = scenario.effort / plan.shape[1]
        ridge = np.sqrt(effort + (scenario.damping * gain) ** 2)  # effort and damping, as one square

        outward = np.sign(y[:, scenario.watched] - np.mean(scenario.limits))
        rows = (outward[..., None] * slope[:, scenario.watched]).reshape(-1, plan.size)
        excess = (scenario.excess(y) + self.back_off).ravel()
        stiffness, nearest = STIFFNESS * gain / np.linalg.norm(rows, axis=0).max(), np.argsort(-excess)
        low, high = (scenario.ranges[:, None] - plan).reshape(2, -1)
        move = solve_qp(
            np.vstack([tracking, ridge * np.eye(plan.size)]),
            np.r_[errors, -effort / ridge * plan.ravel()],
            stiffness * rows[nearest[:WATCHED_ROWS]],
            -stiffness * excess[nearest[:WATCHED_ROWS]],
            low,
            high,
        )
        return plan + move.reshape(plan.shape)

    def _sample(self, model: Stepwise, z: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The best of smooth changes to the plan, whose sizes run from none to the controls' whole range."""
        scenario, (low, high) = self.scenario, self.scenario.ranges
        sizes = np.linspace(0, 1, SAMPLES)[:, None, None] ** 2 * (high - low)
        changes = self.hats @ self.random.normal(size=(SAMPLES, KNOTS, len(low)))
        plans = (self.plan + sizes * changes).clip(low, high)
        y = model.read(model.roll(z, plans)[:, 1:])
        cost = scenario.error(y, target).mean(1) + scenario.effort * np.square(plans).mean((1, 2))
        cost += STIFFNESS * (scenario.excess(y) + self.back_off).clip(0).mean((1, 2))
        return plans[cost.argmin()]


def _sensitivities(model: Stepwise, states: np.ndarray, plan: np.ndarray) -> np.ndarray:
    """∂y/∂u (steps, k, steps · m), from one batch of nudged steps."""
    (steps, m), n = plan.shape, states.shape[1]
    points = np.hstack([states[:-1], plan])[:, None] + NUDGE * np.eye(n + m)
    nudged = model.step(*np.split(points.reshape(-1, n + m), [n], 1)).reshape(steps, n + m, n)
    jacobians = (nudged - states[1:, None]) / NUDGE
    slopes = np.zeros((steps, steps * m, n))
    for k, jacobian in enumerate(jacobians):
        slopes[k, : k * m] = slopes[k - 1, : k * m] @ jacobian[:n]
        slopes[k, k * m : (k + 1) * m] = jacobian[n:]
    return (slopes @ (model.read(np.eye(n)) - model.read(np.zeros((1, n))))).swapaxes(1, 2)
