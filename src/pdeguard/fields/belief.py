"""What a model believes about a profile u(x): a Gaussian field on one of two levels at each point.

    uᵢ = mean[c]ᵢ + √variance[c]ᵢ ηᵢ + factor[c]ᵢ · z,    c = 1 if U < σ(logitᵢ), else 0

The η are independent normals. The normal vector z and the uniform U are latent, and shared by all points.
A model learns each point's chance σ(logitᵢ) alone. Tying the points by one U, the *comonotone approximation*,
keeps those chances and makes each draw a single sharp front, where independent choices would give speckle.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Belief"]


@dataclass(frozen=True)
class Belief:
    """`logit` is (..., n); `mean` and `variance` are (2, ..., n); `factor` is (2, ..., n, rank)."""

    logit: Tensor
    mean: Tensor
    variance: Tensor
    factor: Tensor

    @classmethod
    def gaussian(cls, mean: Tensor, variance: Tensor, factor: Tensor) -> "Belief":
        """One level only, with covariance diag(variance) + factor factorᵀ."""
        return cls(
            torch.zeros_like(mean), *(part.expand(2, *part.shape) for part in (mean, variance, factor))
        )

    def scaled(self, shift: float, scale: float, widen: float = 1.0) -> "Belief":
        """The belief about shift + scale u, in float64, with each level's spread multiplied by `widen`."""
        return Belief(
            self.logit.double(),
            shift + scale * self.mean.double(),
            (scale * widen) ** 2 * self.variance.double(),
            scale * widen * self.factor.double(),
        )

    def pooled(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, variance and factor, each averaged over the two levels."""
        p = self.logit.sigmoid()
        return (
            torch.lerp(self.mean[0], self.mean[1], p),
            torch.lerp(self.variance[0], self.variance[1], p),
            torch.lerp(self.factor[0], self.factor[1], p[..., None]),
        )

    def level_variance(self) -> Tensor:
        """The variance that comes from not knowing the level, which `pooled` leaves out."""
        means = (self.mean[1] - self.mean[0]).square()
        factors = (self.factor[1] - self.factor[0]).square().sum(-1)
        return self.logit.sigmoid() * (-self.logit).sigmoid() * (means + factors)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each point's mean and variance."""
        mean, variance, factor = self.pooled()
        return mean, variance + factor.square().sum(-1) + self.level_variance()

    def sample(self, count: int) -> Tensor:
        """Whole profiles, along a new first axis."""
        *batch, n = self.logit.shape
        dtype, device = self.mean.dtype, self.mean.device
        eta = torch.randn(count, 1, *batch, n, dtype=dtype).to(device)
        z = torch.randn(count, *batch, self.factor.shape[-1], dtype=dtype).to(device)
        levels = self.mean + self.variance.sqrt() * eta + torch.einsum("c...nr,s...r->sc...n", self.factor, z)
        upper = torch.rand(count, *batch, 1, dtype=dtype).to(device) < self.logit.sigmoid()
        return torch.where(upper, levels[:, 1], levels[:, 0])
