"""The nearest monotone profile."""

import numpy as np

from .common import compiled_exactly


@compiled_exactly
def pool_adjacent(
    y: np.ndarray, weight: np.ndarray, lower: np.ndarray, upper: np.ndarray, chains: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted isotonic regression within bounds that rise along the chains, by pooling adjacent violators.

    Gives each cell its value, the first cell of its pool, and whether the pool is clear of the bounds.
    """
    point, labels, free = np.empty_like(y), np.empty(y.shape, np.int64), np.empty(y.shape, np.bool_)
    length = chains.shape[1]
    first = np.empty(length + 1, np.int64)
    mass, average, level = np.empty(length), np.empty(length), np.empty(length)
    for row in range(len(y)):
        for chain in chains:
            top = -1
            for position, cell in enumerate(chain):
                top += 1
                first[top], mass[top], average[top] = position, weight[row, cell], y[row, cell]
                while True:
                    level[top] = min(max(average[top], lower[row, cell]), upper[row, chain[first[top]]])
                    if top == 0 or level[top - 1] <= level[top]:
                        break
                    top -= 1
                    joint = mass[top] + mass[top + 1]
                    average[top] = mass[top] / joint * average[top] + mass[top + 1] / joint * average[top + 1]
                    mass[top] = joint
            first[top + 1] = length
            for pool in range(top + 1):
                head, tail = chain[first[pool]], chain[first[pool + 1] - 1]
                clear = lower[row, tail] < average[pool] < upper[row, head]
                for position in range(first[pool], first[pool + 1]):
                    cell = chain[position]
                    point[row, cell], labels[row, cell], free[row, cell] = level[pool], head, clear
    return point, labels, free
