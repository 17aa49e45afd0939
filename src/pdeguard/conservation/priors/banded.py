"""Symmetric positive-definite pentadiagonal systems in linear time, batched and differentiable.

Pairs of rows form a tridiagonal matrix of 2 × 2 blocks. Cyclic reduction eliminates every other block, which
leaves a matrix of the same form and half the size.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .covariance import identity


class Pentadiagonal:
    """A, from its diagonal and its two upper bands, which are all of length n and padded with zeros."""

    def __init__(self, diagonal: Tensor, first: Tensor, second: Tensor) -> None:
        self.n = diagonal.shape[-1]
        d0, d1 = _pairs(diagonal, 1.0).unbind(-1)
        (e0, e1), (f0, f1) = _pairs(first).unbind(-1), _pairs(second).unbind(-1)
        self.blocks = _Blocks(_matrix(d0, e0, e0, d1), _matrix(f0, torch.zeros_like(f0), e1, f1))

    def solve(self, x: Tensor) -> Tensor:
        return self.blocks.solve(_pairs(x)[..., None]).flatten(-3)[..., : self.n]

    def log_det(self) -> Tensor:
        return self.blocks.log_det()

    def inverse_bands(self) -> list[Tensor]:
        """The diagonal and the two upper bands of A⁻¹."""
        on, above = self.blocks.inverse()
        first = torch.stack([on[..., 0, 1], above[..., 1, 0]], -1)
        bands = on.diagonal(dim1=-2, dim2=-1), first, above.diagonal(dim1=-2, dim2=-1)
        return [band.flatten(-2)[..., : self.n] for band in bands]


class _Blocks:
    """A block-tridiagonal matrix, from its diagonal blocks and those above them: (..., count, 2, 2) each."""

    def __init__(self, on: Tensor, above: Tensor) -> None:
        self.count, self.rest = on.shape[-3], None
        if self.count == 1:
            self.w, self.determinant = _invert(on)
            return
        if self.count % 2:
            on, above = torch.cat([on, identity(on).expand_as(on[..., :1, :, :])], -3), _even(above)
        left, right = above[..., ::2, :, :], above[..., 1::2, :, :]
        self.w, self.determinant = _invert(on[..., 1::2, :, :])
        self.p, self.q = self.w @ left.mT, self.w @ right
        self.rest = _Blocks(on[..., ::2, :, :] - left @ self.p - _previous(right.mT @ self.q), -left @ self.q)

    def solve(self, x: Tensor) -> Tensor:
        if self.rest is None:
            return self.w @ x
        x = _even(x)
        even, odd = x[..., ::2, :, :], x[..., 1::2, :, :]
        even = self.rest.solve(even - self.p.mT @ odd - _previous(self.q.mT @ odd))
        return self._weave(even, self.w @ odd - self.p @ even - self.q @ _next(even))

    def log_det(self) -> Tensor:
        own = self.determinant.log().sum(-1)
        return own if self.rest is None else own + self.rest.log_det()

    def inverse(self) -> tuple[Tensor, Tensor]:
        """The blocks of the inverse on the diagonal, and above it."""
        if self.rest is None:
            return self.w, torch.zeros_like(self.w)
        on, above = self.rest.inverse()
        before, after = -self.p @ on - self.q @ above.mT, -self.p @ above - self.q @ _next(on)
        return self._weave(on, self.w - before @ self.p.mT - after @ self.q.mT), self._weave(before.mT, after)

    def _weave(self, even: Tensor, odd: Tensor) -> Tensor:
        return torch.stack([even, odd], -3).flatten(-4, -3)[..., : self.count, :, :]


def _invert(blocks: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c, d = blocks.flatten(-2).unbind(-1)
    determinant = a * d - b * c
    return _matrix(d, -b, -c, a) / determinant[..., None, None], determinant


def _matrix(*entries: Tensor) -> Tensor:
    return torch.stack(entries, -1).unflatten(-1, (2, 2))


def _pairs(x: Tensor, fill: float = 0.0) -> Tensor:
    return pad(x, (0, x.shape[-1] % 2), value=fill).unflatten(-1, (-1, 2))


def _even(blocks: Tensor) -> Tensor:
    return pad(blocks, (0, 0, 0, 0, 0, blocks.shape[-3] % 2))


def _previous(blocks: Tensor) -> Tensor:
    return pad(blocks[..., :-1, :, :], (0, 0, 0, 0, 1, 0))


def _next(blocks: Tensor) -> Tensor:
    return pad(blocks[..., 1:, :, :], (0, 0, 0, 0, 0, 1))
