"""Isotonic regression: minimises Σ weightᵢ (uᵢ - yᵢ)² within bounds, with no child above its parent.

Each node in turn absorbs the highest pool below it, for as long as that pool is higher than its own.
"""

import numpy as np

from pdeguard.jit import compiled


@compiled
def pool_adjacent(
    y: np.ndarray,
    weight: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    lines: np.ndarray,
    parents: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives each cell its value, the top cell of its pool, and whether the pool is clear of the bounds.

    Each of `lines` lists the cells of one forest, children first. The bounds must themselves be in order.
    """
    point, labels, free = np.empty_like(y), np.empty(y.shape, np.int64), np.empty(y.shape, np.bool_)
    length = lines.shape[1]
    below, beside, owner = (
        np.empty(length + 1, np.int64),
        np.empty(length, np.int64),
        np.empty(length, np.int64),
    )
    mass, average, ceiling = np.empty(length), np.empty(length), np.empty(length)
    for row in range(len(y)):
        for cell in range(y.shape[1]):
            point[row, cell], labels[row, cell] = (
                min(max(y[row, cell], lower[row, cell]), upper[row, cell]),
                cell,
            )
            free[row, cell] = lower[row, cell] < y[row, cell] < upper[row, cell]
        for line in lines:
            below.fill(-1)  # the first of the pools under each pool, which `beside` links into a list
            for top, cell in enumerate(line):
                mass[top], average[top], ceiling[top] = weight[row, cell], y[row, cell], upper[row, cell]
                owner[top] = top
                while True:
                    highest, level, pool = -1, point[row, cell], below[top]
                    while pool >= 0:
                        if point[row, line[pool]] > level:
                            highest, level = pool, point[row, line[pool]]
                        pool = beside[pool]
                    if highest < 0:
                        break
                    joint = mass[top] + mass[highest]
                    average[top] = mass[top] / joint * average[top] + mass[highest] / joint * average[highest]
                    mass[top], ceiling[top], owner[highest] = joint, min(ceiling[top], ceiling[highest]), top
                    point[row, cell] = min(max(average[top], lower[row, cell]), ceiling[top])
                    others, below[top] = below[top], below[highest]
                    while others >= 0:
                        pool, others = others, beside[others]
                        if pool != highest:
                            beside[pool], below[top] = below[top], pool
                free[row, cell] = lower[row, cell] < average[top] < ceiling[top]
                beside[top], below[parents[top]] = below[parents[top]], top
            for node in range(length - 1, -1, -1):
                cell, head = line[node], line[owner[node]]
                point[row, cell], labels[row, cell] = point[row, head], labels[row, head]
                free[row, cell] = free[row, head]
    return point, labels, free
