"""The walls, buckets and hazard of the smoke problem.

There are 127 × 127 cells, indexed [y, x] with y upwards. Velocity has 128 × 128 × 2 entries: u on the left
face of a cell and v on its lower face. Logs hold every second entry along each axis.
"""

import numpy as np

SIDE, CELLS = 128, 127
ROOM = np.s_[16:112, 16:112]  # the velocity entries that no control sets

# Regions, as (y from, y to, x from, x to).
BUCKETS = (
    (112, 127, 22, 42),
    (112, 127, 54, 74),
    (112, 127, 86, 106),
    (22, 42, 0, 16),
    (54, 74, 0, 16),
    (22, 42, 112, 127),
    (54, 74, 112, 127),
)
TARGET = 1
HAZARD = (40, 64, 44, 56)

SOLID = np.zeros((SIDE, SIDE), bool)
SOLID[16, 16:112] = True  # floor
SOLID[np.ix_(np.r_[16:24, 40:56, 72:112], [16, 112])] = True  # side walls
SOLID[112, np.r_[16:24, 40:56, 72:88, 104:112]] = True  # ceiling
SOLID[np.ix_(np.r_[64:80, 96:112], [48, 80])] = True  # posts
SOLID[40, 40:88] = True  # baffle

FLUID = ~SOLID
FLUID[CELLS] = FLUID[:, CELLS] = False
BLOCKED = np.stack([SOLID | np.roll(SOLID, 1, axis) for axis in (1, 0)], axis=-1)

IN_RING = np.ones((SIDE, SIDE, 2), bool)
IN_RING[ROOM] = False
RING = np.flatnonzero(IN_RING)  # the entries that a control sets
RING_Y, RING_X, RING_AXIS = np.nonzero(IN_RING)
