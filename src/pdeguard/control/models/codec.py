"""Compression by principal components, which also removes physical units and offsets.

    code = gain · ((x − mean) / scale) · basis,

where the columns of `basis` are the leading eigenvectors of the scaled values' covariance.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from pdeguard.control.data.runs import Fitted

SAMPLE_VALUES = 2**24  # components come from a sample of about this many values
NOISY, LOSSY = 1e-3, 0.05  # shares of the variance that the most components still miss
FEW = 16  # values that are kept whole
EXACT_UP_TO = 1024  # a wider vector gets a randomised decomposition


def layer(*shape: int, gain: float) -> nn.Parameter:
    """Random weights whose last two axes are inputs and outputs."""
    return nn.Parameter(torch.randn(shape) * gain / max(shape[-2], 1) ** 0.5)


def sample_rows(size: int) -> int:
    """The rows of so many values that a codec is fitted to."""
    return max(SAMPLE_VALUES // size, 4000)


class Codec(Fitted):
    """code = gain · ((x − mean) / scale) · basis. With a gain of 1, all the variances would sum to 1."""

    mean: Tensor  # (n,), float64
    scale: Tensor  # (n,), float64
    basis: Tensor  # (n, rank), with orthonormal columns
    gain: Tensor  # (rank,)
    spread: Tensor  # (rank,), the standard deviation of each component
    usual_loss: Tensor  # what encoding drops from all but a tenth of the rows, squared

    @classmethod
    def fit(
        cls,
        rows: Tensor,
        *,
        unexplained: float,
        most: int,
        units: bool = True,
        extremes: Tensor | None = None,
        moments: Tensor | None = None,
        rotate: bool = True,
    ) -> "Codec":
        """Keep the fewest components, up to `most`, that leave only that share of the variance unexplained.

        With `units`, each value is first scaled on its own, since it may be a quantity of another size.
        `extremes` are the values' lowest and highest, where the rows are only a sample.
        Where even `most` components lose much, as of a moving puff, the code leads with the rows' `moments`.
        Without `rotate`, each value that moves is a component, so that one can be missing alone.
        """
        size = rows.shape[1]
        if not size:
            empty = rows.new_empty(0, dtype=torch.float64)
            codes = {name: empty.float() for name in ("gain", "spread")}
            return cls(
                mean=empty,
                scale=empty,
                basis=empty.view(0, 0).float(),
                usual_loss=empty.float().sum(),
                **codes,
            )
        low, high = torch.stack(rows.aminmax(dim=0)).double() if extremes is None else extremes
        rows = rows[torch.randperm(len(rows))[: sample_rows(size)]].double()
        mean = rows.mean(0).clamp(low, high)
        rows -= mean
        moves = high - low > 1e-12 * mean.abs() + 1e-30
        scale = torch.ones_like(mean)
        if units:  # the range keeps a value that seldom moves from being magnified without end
            scale = torch.maximum(rows.norm(dim=0) / len(rows) ** 0.5, (high - low) / 10).where(moves, scale)
        rows *= moves / scale
        total = float(rows.norm() / len(rows) ** 0.5) or 1.0
        variance, basis = components(rows.div_(total), most)
        left = 1 - variance.cumsum(0)
        rank = min(most, int((left > unexplained).sum()) + 1, int((variance > 1e-11).sum()))
        lossy = float(left[rank - 1]) if rank == most else 0.0
        if units and lossy > NOISY:  # components that barely stand out from the dropped ones are noise
            rank = int((variance > 2 * variance[most - 1]).sum()) or most
        basis, leading = basis[:, :rank], 0
        if moments is not None and lossy > LOSSY:
            leading = moments.shape[1]
            basis = torch.linalg.qr(
                torch.cat([moments * (moves * scale)[:, None], basis[:, : most // 4]], 1)
            ).Q
        if not rotate:
            basis = torch.eye(size).to(rows)[:, moves]
        basis = basis * moves[:, None]
        spread = (rows @ basis).norm(dim=0) / len(rows) ** 0.5
        gain = torch.ones_like(spread)
        if leading:  # moments can be predicted where the rest cannot, so they get most of the variance
            gain = torch.cat([leading**-0.5 / (spread[:leading] + 1e-3), 0.3 * gain[leading:]])
        return cls(
            mean=mean,
            scale=scale * total,
            basis=basis.float(),
            gain=gain.float(),
            spread=(gain * spread).float(),
            usual_loss=_dropped(rows[:2000], basis).quantile(0.9).float(),
        )

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def synthesis(self) -> Tensor:
        """(rank, n): what each component adds to the values."""
        return (self.basis / self.gain).T * self.scale.float()

    def standardise(self, values: Tensor) -> Tensor:
        if values.dtype == torch.float32:  # subtracting the mean in two parts keeps its digits
            rough = self.mean.float()
            return ((values - rough) - (self.mean - rough).float()) / self.scale.float()
        return ((values - self.mean) / self.scale).clamp(-1e6, 1e6).float()  # so that its square is finite

    def encode(self, values: Tensor) -> Tensor:
        return self.standardise(values) @ self.basis * self.gain

    def encode_readings(self, values: Tensor) -> Tensor:
        """The same, with NaN in just the components that a missing value bears on."""
        if not (missing := values.isnan()).any():
            return self.encode(values)
        code = self.encode(self.mean.to(values).where(missing, values))
        return code.masked_fill(missing.float() @ self.basis.abs() > 0, torch.nan)

    def surplus(self, values: Tensor) -> Tensor:
        """The squared size of what encoding drops from these values, beyond what it drops from usual ones."""
        return (_dropped(self.standardise(values), self.basis) - self.usual_loss).relu()

    def decode(self, code: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return (code @ self.synthesis).to(dtype) + self.mean.to(dtype)


def _dropped(standard: Tensor, basis: Tensor) -> Tensor:
    return (standard - standard @ basis @ basis.T).square().sum(-1)


def components(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading variances and directions of centred float64 rows, largest first."""
    if rows.shape[1] > EXACT_UP_TO:  # on the CPU, since it draws random numbers
        _, singular, basis = torch.svd_lowrank(rows.float().cpu(), q=min(most + 16, len(rows)), niter=2)
        return singular.to(rows).square() / len(rows), basis.to(rows)
    variance, basis = torch.linalg.eigh(rows.T @ rows / len(rows))
    return variance.flip(0).clamp_min(0), basis.flip(1)


def whitening(rows: Tensor, most: int, floor: float = 1e-4) -> Tensor:
    """An affine map to unit variance, with each direction taken to have at least `floor` of the most."""
    centre = rows.mean(0)
    variance, basis = components((rows - centre).double(), most)
    matrix = (basis / (variance + floor * variance[0] + 1e-20).sqrt())[:, :most].float()
    return torch.cat([matrix, -centre[None] @ matrix])


def regress(inputs: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Ridge regression in float64. The last row of the result is the intercept; see `affine`."""
    inputs, targets = inputs.double(), targets.double()
    centre = inputs.mean(0)
    inputs = inputs - centre
    gram = inputs.T @ inputs / len(inputs)
    gram.diagonal().add_(ridge * gram.trace() + 1e-20)
    slope = torch.linalg.solve(gram, inputs.T @ targets / len(inputs))
    return torch.cat([slope, (targets.mean(0) - centre @ slope)[None]]).float()


def affine(inputs: Tensor, coefficients: Tensor) -> Tensor:
    return linear(inputs, coefficients[:-1].T, coefficients[-1])
