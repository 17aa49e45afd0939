"""Estimates of the parts of an error model. Errors have shape (cases, *field), and are 0 where unobserved.

Shrinkage and rank are chosen by fitting one half of the cases and scoring the other. The halves are the
first and the last cases, so that neighbouring frames of a run do not vouch for each other.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

SHORTEST_AXIS = 8  # shorter axes are taken for channels, which have no slope
POOLING = (0.0, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0)
RIDGE = 1e-3
SAMPLE = 200_000  # values to which the few coefficients of the state are fitted
LEAST_SHARE = 1e-3  # of the variance, kept on the diagonal
TINY = 1e-300


def features(u: Tensor, axes: int) -> Iterator[Tensor]:
    """What the variance may grow with: 1, |u|, u², and the squared slope and curvature along each axis."""
    finite = u.nan_to_num(0.0, 0.0, 0.0)
    yield torch.ones_like(u)
    yield finite.abs()
    yield finite.square()
    for axis in range(-axes, 0):
        if (n := u.shape[axis]) >= SHORTEST_AXIS:
            step = u.diff(dim=axis).nan_to_num(0.0, 0.0, 0.0)
            left = torch.cat([step.narrow(axis, 0, 1), step], axis)
            right = torch.cat([step, step.narrow(axis, n - 2, 1)], axis)
            yield left.square() + right.square()
            yield (right - left).square()


def bias(errors: Tensor, observed: Tensor) -> Tensor:
    """The mean error, shrunk by the share of it that the two halves disagree on (James and Stein).

    It is zero unless the last cases lean the way of the first by three standard errors. A false bias
    would spoil the cells that the model gets exactly right.
    """
    first, last = (_mean(*half) for half in _halves(errors, observed))
    mean = _mean(errors, observed)
    size = _mean(errors.square(), observed).clamp_min(TINY)
    agreed = (first * last / size).sum() / ((first + last).square() / 4 / size).sum().clamp_min(TINY)
    lean = errors.tensor_split(2)[1].flatten(1) @ (first / size).flatten()
    return mean * agreed.clamp(0, 1) * (lean.mean() > 3 * lean.std() / math.sqrt(len(lean)))


def offset_and_gain(errors: Tensor, observed: Tensor, u: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """A and B of the factor A + B u, each with shape (*rows, 1, rank), and the errors that it leaves.

    Each row of each case is regressed on 1 and u. A and B hold principal components of the coefficients.
    """
    u = torch.where(observed, u, 0.0)
    size, level = (_row_mean(part.square(), observed).sqrt().clamp_min(TINY) for part in (errors, u))
    basis = torch.stack([torch.ones_like(u), u / level], dim=-1) * observed[..., None]
    ridge = RIDGE * u.shape[-1] * torch.eye(2, dtype=u.dtype, device=u.device)
    fitted = torch.linalg.solve(basis.mT @ basis + ridge, basis.mT @ (errors / size)[..., None])
    components = _components(fitted.flatten(1), rank)
    scores = fitted.flatten(1) @ components
    explained = size * (basis @ (scores @ components.T).reshape(fitted.shape))[..., 0]
    loadings = (components * scores.square().mean(dim=0).sqrt()).unflatten(0, fitted.shape[1:-1])
    offset, gain = (loadings * size[..., None]).split(1, dim=-2)
    return offset, gain / level[..., None], errors - explained


def variance(errors: Tensor, observed: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """c and θ of the variance c · Σₖ θₖ fₖ(u), by turns, to maximise the Gaussian likelihood.

    c has the field's shape. θ has one value for each feature and each row along the last axis, since
    features are measured against their mean over the row.
    """
    squares, axes = errors.square(), u.ndim - 1
    varies = observed & (_row_mean(squares, observed) > 0)
    chosen = varies.flatten().nonzero()[:, 0]
    if len(chosen) > SAMPLE:
        picks = torch.randint(len(chosen), (SAMPLE,), generator=torch.Generator().manual_seed(0))
        chosen = chosen[picks.to(chosen.device)]
    units, columns = [], []
    for feature in features(u, axes):
        typical = _row_mean(feature * observed, observed)
        units.append(torch.where(typical > 0, 1 / typical, 0.0))
        columns.append((feature * units[-1]).take(chosen))
    table = torch.stack(columns, dim=1)

    theta = table.new_full((len(units),), 1 / len(units))
    for turn in range(4):
        coefficients = torch.stack([t * unit for t, unit in zip(theta, units, strict=True)])
        cells = _pooled(squares / state_variance(u, coefficients).clamp_min(TINY), observed)
        if turn < 3 and len(chosen):
            theta = _coefficients(table, (squares / cells.clamp_min(TINY)).take(chosen), theta)
    return cells, coefficients


def state_variance(u: Tensor, coefficients: Tensor) -> Tensor:
    """Σₖ θₖ fₖ(u)."""
    total = torch.zeros_like(u)
    for theta, feature in zip(coefficients, features(u, coefficients.ndim - 1), strict=True):
        total = total.addcmul(theta, feature)
    return total


def correlation(z: Tensor, cells: int, max_rank: int) -> tuple[Tensor, Tensor]:
    """d and U of a correlation matrix diag(d) + U Uᵀ, from standardised errors of shape (cases, n).

    U holds principal components. Each has the variance that it shows on cases that did not choose it,
    and is kept if that pays for itself in likelihood. `cells` of the n cells are not always zero.
    """
    first, last = z.tensor_split(2)
    most = max(min(max_rank, len(last), cells - 1), 0)
    if most == 0:
        return z.new_ones(z.shape[1]), z.new_zeros(z.shape[1], 0)
    along = torch.cat([last @ _components(first, most), first @ _components(last, most)]).square().mean(0)
    total = z.square().sum() / len(z)
    ranks = torch.arange(most + 1, device=z.device)
    rest = (total - _running(along)) / (cells - ranks)
    rest = rest.clamp_min(LEAST_SHARE * total / cells)
    deviance = _running(along.maximum(rest[1:]).log()) + (cells - ranks) * rest.log()
    rank = int((deviance + ranks * 2 * math.log(len(z)) / len(z)).argmin())

    factor = _components(z, rank) * (along[:rank] - rest[rank]).clamp_min(0).sqrt()
    marginal = rest[rank] + factor.square().sum(dim=1)
    return rest[rank] / marginal, factor / marginal.sqrt()[:, None]


def _coefficients(table: Tensor, squares: Tensor, theta: Tensor) -> Tensor:
    """Multiplicative steps, which keep θ ≥ 0 and raise the likelihood of variances `table @ θ`."""
    for _ in range(30):
        precision = 1 / (table @ theta)
        theta = theta * ((squares * precision.square()) @ table / (precision @ table).clamp_min(TINY)).sqrt()
        theta[0] = theta[0].maximum(1e-6 * theta.sum())
    return theta / theta.sum()


def _pooled(squares: Tensor, observed: Tensor) -> Tensor:
    """Each cell's mean square, moved toward its row's as far as the likelihood of the other half asks."""
    row = _row_mean(squares, observed)
    halves = [(_mean(*half), _row_mean(*half), half[1].sum(dim=0)) for half in _halves(squares, observed)]

    def deviance(share: float) -> float:
        total = 0.0
        for (own, pool, _), (held_out, _, count) in (halves, halves[::-1]):
            guess = own.lerp(pool, share).maximum(1e-30 * row)
            total += float(torch.where(pool > 0, count * (guess.log() + held_out / guess), 0.0).sum())
        return total

    return _mean(squares, observed).lerp(row, min(POOLING, key=deviance)) * observed.any(dim=0)


def _components(z: Tensor, rank: int) -> Tensor:
    """The leading right singular vectors, as columns, through the Gram matrix of z's shorter side."""
    wide = len(z) < z.shape[1]
    vectors = torch.linalg.eigh(z @ z.T if wide else z.T @ z).eigenvectors.flip(1)[:, :rank]
    return torch.linalg.qr(z.T @ vectors).Q if wide else vectors


def _running(values: Tensor) -> Tensor:
    return torch.cat([values.new_zeros(1), values.cumsum(dim=0)])


def _halves(values: Tensor, observed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(values.tensor_split(2), observed.tensor_split(2), strict=True)


def _mean(values: Tensor, observed: Tensor) -> Tensor:
    return values.sum(dim=0) / observed.sum(dim=0).clamp_min(1)


def _row_mean(values: Tensor, observed: Tensor) -> Tensor:
    return (values.sum(dim=(0, -1)) / observed.sum(dim=(0, -1)).clamp_min(1))[..., None]
