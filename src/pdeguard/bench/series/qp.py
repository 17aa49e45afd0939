"""The quadratic program behind the peers' plans.

    minimise ‖A x − b‖² + ‖s‖²  subject to  G x − s ≤ h,  low ≤ x ≤ high

With AᵀA = RᵀR and z = R (x − x*), where x* is the free minimum, this is the shortest (z, s) in a polyhedron.
Its dual is a non-negative least-squares problem (Lawson and Hanson, 1974). The slack s keeps it feasible.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls


def solve_qp(
    a: np.ndarray, b: np.ndarray, g: np.ndarray, h: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """x (n,), for A (·, n) of full column rank and G (rows, n). Larger G and h make the limits stiffer."""
    size = len(low)
    inverse = solve_triangular(np.linalg.cholesky(a.T @ a).T, np.eye(size))
    free = inverse @ (inverse.T @ (a.T @ b))
    excess = np.r_[g @ free - h, free - high, low - free]
    if (excess <= 0).all():
        return free
    rows = np.hstack([np.vstack([g @ inverse, inverse, -inverse]), -np.eye(len(excess), len(h))])
    lengths = np.linalg.norm(rows, axis=1)
    scale = (excess / lengths).max()
    dual = np.vstack([-rows.T, excess / scale]) / lengths
    unit = np.eye(len(dual))[-1]
    residual = dual @ nnls(dual, unit, maxiter=30 * len(excess))[0] - unit
    return (free - scale * inverse @ residual[:size] / residual[-1]).clip(low, high)
