"""The peer's plans: ARX with a margin from its residuals.

    minimise ‖ŷ(u) − target‖²  subject to  ŷ_k(u) + Q σ_k ≤ limit  and the controls' ranges

ŷ is affine in u, so this is a quadratic program. The limit is a stiff penalty, which leaves a best effort
where it cannot be kept.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdeguard.bench.series.arx import ARX, SAMPLES, margin, series_of
from pdeguard.bench.series.qp import solve_qp
from pdeguard.problems.process.logs import Arrays, CaseSet
from pdeguard.problems.process.process import COVERAGE

STIFFNESS = 300.0  # the weight of an excess, beside 1 for a tracking error
TOLERANCE = 0.01  # the share of the margin that the penalty may give away in an accepted plan
DAMPING = 1e-3  # on moves from the control in force, beside the largest gain, so that the plan is unique


def plan_with_arx(runs: Mapping[str, Any], case_set: CaseSet, seed: int = 0) -> Arrays:
    """`best_effort` (cases, horizon, m) and `accepted` (cases,). The model runs at the logs' own rate."""
    process, fine, past = case_set.process, case_set.substeps, case_set.past
    horizon, (low, high) = process.horizon, np.tile(np.transpose(process.controls), process.horizon)
    model = ARX.select(series_of(runs), process.history * fine, horizon * fine)
    errors = model.sample_errors(horizon * fine, SAMPLES, np.random.default_rng(seed))[:, fine - 1 :: fine]
    back_off = margin(process.excess(errors) - process.excess(0 * errors), COVERAGE)

    def predict(cases: np.ndarray, control: np.ndarray) -> np.ndarray:
        ahead = np.concatenate([control.reshape(len(cases), horizon, -1), case_set.forecast[cases]], 2)
        before = np.concatenate([past["control"][cases], past["disturbance"][cases]], 2)
        inputs = np.concatenate([before, ahead.repeat(fine, 1)], 1)
        return model.predict(past["state"][cases], inputs)[:, fine - 1 :: fine]

    size, count = len(low), len(case_set.forecast)
    probes = predict(np.zeros(size + 1, int), np.eye(size + 1, size))
    tracking = (probes[:-1] - probes[-1])[..., process.tracked].reshape(size, -1).T
    excess = (process.excess(probes[:-1]) - process.excess(probes[-1])).T
    damping = DAMPING * np.linalg.norm(tracking, 2)
    matrix = np.vstack([tracking, damping * np.eye(size)])
    free, plans = predict(np.arange(count), np.zeros((count, size))), []
    for response, in_force in zip(free, past["control"][:, -1], strict=True):
        wanted = np.r_[
            (process.target - response)[:, process.tracked].ravel(), damping * np.tile(in_force, horizon)
        ]
        room = -process.excess(response) - back_off
        plans.append(solve_qp(matrix, wanted, STIFFNESS * excess, STIFFNESS * room, low, high))
    control = np.array(plans)
    worst = process.excess(free) + control @ excess.T + (1 - TOLERANCE) * back_off
    return {"best_effort": control.reshape(count, horizon, -1), "accepted": (worst <= 0).all(1)}
