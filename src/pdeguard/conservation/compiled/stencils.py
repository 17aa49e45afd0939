"""y = A x, for a matrix whose diagonals are runs of equal entries, as a stencil's are on an even grid."""

import numpy as np

from pdeguard.jit import compiled


@compiled
def add_product(runs: np.ndarray, values: np.ndarray, transposed: bool, x: np.ndarray, y: np.ndarray) -> None:
    """Adds A x or Aᵀ x to y, for each row of both. `runs` holds a first row, first column and length each."""
    for one in range(len(x)):
        given, found = x[one], y[one]
        for k, value in enumerate(values):
            i, j = (runs[k, 1], runs[k, 0]) if transposed else (runs[k, 0], runs[k, 1])
            for step in range(runs[k, 2]):
                found[i + step] += value * given[j + step]
