"""A mixture's posterior: component k is updated, and its weight multiplied by N(b; G μₖ, G Σₖ Gᵀ + σ_G²)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .arrays import Array, carry_gradient
from .laws import Law
from .layout import align
from .posterior import GaussianPosterior, Posterior, lazy
from .priors import Mixture
from .priors.covariance import Diagonal
from .solvers.conditioning import Metric
from .solvers.refusal import require_met


class MixturePosterior(Posterior):
    """`components` are the posteriors of the prior's components."""

    def __init__(self, prior: Mixture, laws: Sequence[Law]) -> None:
        super().__init__()
        ndim = max(component.ndim for component in prior.components)
        self.components = [GaussianPosterior(component, laws, ndim) for component in prior.components]
        self.problem, self.kind, self.pooling = (
            self.components[0].problem,
            self.components[0].kind,
            prior.pooling,
        )
        layout, count = self.problem.layout, len(self.components)

        given = prior.weights.to(layout.device).movedim(0, -1)
        given = align(
            given, (*layout.batch, count), "weights, with the components last,", "the batch's shape"
        )
        scores = torch.where(given > 0, given.clamp(min=1e-300).log(), -math.inf).expand(*layout.batch, count)
        if prior.pooling == "evidence":
            evidence = torch.stack([one.log_evidence for one in self.components], -1).clamp(min=-1e300)
            scores = scores + (evidence - evidence.detach().amax(-1, keepdim=True))
        self.log_shares = scores.log_softmax(-1).movedim(-1, 0)
        self.shares = self.log_shares.exp()

        self.means = torch.stack([one.solution.field for one in self.components])
        pooled = self._average(self.means)
        # Rounding must not take the average past a bound that every component meets.
        self.pooled = carry_gradient(pooled.clamp(self.means.amin(0), self.means.amax(0)), pooled)
        mean = self.pooled
        if self.problem.invariants:  # which an average of solutions does not meet
            mean = require_met(self.problem, self.problem.solve(mean, Metric(Diagonal(self.marginal))))
        self.field = self.problem.restore(mean)

    @lazy
    def weights(self) -> Array:
        """The probability of each component, of shape (components, *batch)."""
        return self.kind.restore(self.shares.to(self._summary_dtype))

    @lazy
    def marginal(self) -> Tensor:
        count = len(self.components)
        between = self._average((self.means - self.pooled) ** 2)
        unbias = count / max(count - 1, 1) if self.pooling == "equal" else 1.0
        return self._average([one.marginal for one in self.components]) + unbias * between

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        shares = self.shares.detach().reshape(len(self.components), -1).T
        choice = torch.multinomial(shares, count, replacement=True, generator=generator).T
        choice = choice.reshape(count, *self.problem.layout.batch, 1)
        draws = self.pooled.expand(count, *self.pooled.shape)
        for index, component in enumerate(self.components):
            chosen = choice == index
            if needed := int(chosen.sum(0).max()):
                turn = (chosen.cumsum(0) - 1).clamp(min=0).expand_as(draws)
                draws = torch.where(chosen, component.draw(needed, generator).gather(0, turn), draws)
        return draws

    def pointwise(self, u: Tensor) -> Tensor:
        terms = zip(self.log_shares, self.components, strict=True)
        return torch.stack([share[..., None] + one.pointwise(u) for share, one in terms]).logsumexp(0)

    def joint(self, u: Tensor) -> Tensor:
        terms = zip(self.log_shares, self.components, strict=True)
        return torch.stack([share + one.joint(u) for share, one in terms]).logsumexp(0)

    def _average(self, values: Tensor | list[Tensor]) -> Tensor:
        """Adds in the same order in every cell, which keeps a monotone profile monotone."""
        terms = [share[..., None] * value for share, value in zip(self.shares, values, strict=True)]
        return sum(terms[1:], terms[0])
