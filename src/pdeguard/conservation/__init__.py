"""Priors, laws and the update that makes one meet the other.

`conserve(prior, *laws)` takes any array, checks it, and raises where the laws cannot be met.

`project(field, *laws, variance=None, factor=None, ndim=1)` is the same update for tensors inside a model.
It returns `(field, met)`, where `met` has the shape of the batch: the axes in front of the last `ndim` and of
all that a law reads. It raises for wrong shapes only. A problem with laws that cannot hold, or with NaN in a
cell, weight or total that counts, has `met` false, a finite best effort and finite gradients, and leaves the
other problems alone. With `Integral` and `Linear` laws nothing branches on data, so it traces under
`torch.compile(fullgraph=True)`. Laws from weights or a dense matrix may be built in the compiled function.

What is asked:     laws, region and invariant, on the cell sizes of grids; priors, or else default.
The answer:        update is the way in; posterior and mixture hold it, and refusal says why there is none.
The general path:  problem brings all to one layout, as equations and covariance (or smoothing, with banded).
                   linear and iterative meet the equations; projection and bounded do so within a region.
The fast path:     fused hands common cases to the loops in compiled; pieces serves fields held in chunks.
For a model:       layer, total and buffers wrap it; error_model and error_fit learn its prior.
"""

from .invariant import Invariant
from .laws import Integral, Law, Linear, budget
from .posterior import Posterior
from .priors import Gaussian, Mixture, smooth
from .region import Bounds, Monotone
from .update import conserve, project

__all__ = [
    "Bounds",
    "Gaussian",
    "Integral",
    "Invariant",
    "Law",
    "Linear",
    "Mixture",
    "Monotone",
    "Posterior",
    "budget",
    "conserve",
    "project",
    "smooth",
]
