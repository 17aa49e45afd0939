"""A Gaussian process over (t, x), with a Matérn-3/2 kernel fitted to the whole population of solutions.

Along a profile, the posterior covariance C is kept as a diagonal plus a low rank. The factor is Nyström's,
C(·, A) C(A, A)^(-1/2) for some anchors A among the points, and the diagonal restores each point's variance.
"""

import torch
from torch import Tensor, nn

from pdeguard.errors import InputError
from pdeguard.fields.belief import Belief

__all__ = ["GaussianProcess"]

ANCHORS, NOISE_FLOOR = 32, 1e-6
MOST_POINTS = 4000  # the cost is cubic in the context


class GaussianProcess(nn.Module):
    """Takes (t, x) scaled to [-1, 1] and u scaled to zero mean and unit variance."""

    rate = 0.1
    enough_steps = 300  # it has four parameters

    def __init__(self) -> None:
        import gpytorch

        super().__init__()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=2))
        self.log_noise = nn.Parameter(torch.tensor(-5.0))
        self.double()

    def forward(self, context: Tensor, points: Tensor) -> Belief:
        """The belief at `points` (cases, times, n, 2), given `context` (cases, m, 3)."""
        if context.shape[1] > MOST_POINTS:
            raise InputError(
                f"A Gaussian process takes up to {MOST_POINTS:,} context points, not {context.shape[1]:,}. "
                "Thin them, or train an 'anp' model."
            )
        context, points = context.double(), points.double()
        root, score = self._whiten(context)
        cross = self.kernel(context[..., :2], points.flatten(1, 2)).to_dense()
        reach = torch.linalg.solve_triangular(root, cross, upper=False).mT.unflatten(1, points.shape[1:3])
        mean = (reach @ score[:, None])[..., 0]
        variance = self.kernel.outputscale - reach.square().sum(-1)

        n = points.shape[2]
        anchors = torch.linspace(0, n - 1, min(n, ANCHORS), device=points.device).round().long()
        columns = self.kernel(points, points[:, :, anchors]).to_dense() - reach @ reach[:, :, anchors].mT
        corner = torch.linalg.cholesky(self._noisy(columns[:, :, anchors]))
        factor = torch.linalg.solve_triangular(corner.mT, columns, upper=True, left=False)
        return Belief.gaussian(
            mean, (variance - factor.square().sum(-1)).clamp_min(0) + self._noise(), factor
        )

    def loss(self, context: Tensor, targets: Tensor, done: float) -> Tensor:
        """The negative log marginal likelihood per point, of a few rows' context and targets together."""
        root, score = self._whiten(torch.cat([context[:4], targets[:4, :32]], 1).double())
        return (score.square() / 2).mean() + root.diagonal(0, -2, -1).log().mean()

    def _whiten(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The Cholesky factor L of the observations' covariance, and L⁻¹u."""
        root = torch.linalg.cholesky(self._noisy(self.kernel(observed[..., :2]).to_dense()))
        return root, torch.linalg.solve_triangular(root, observed[..., 2:], upper=False)

    def _noise(self) -> Tensor:
        return NOISE_FLOOR + self.log_noise.exp()

    def _noisy(self, covariance: Tensor) -> Tensor:
        return covariance + self._noise() * torch.eye(covariance.shape[-1], device=covariance.device)
