"""Compression by principal components, which also removes physical units and offsets."""

import torch
from torch import Tensor, nn

SAMPLE_VALUES = 2**24  # components come from a sample of about this many values
EXACT_UP_TO = 1024  # a wider vector gets a randomised decomposition


class Fitted(nn.Module):
    """A module that is nothing but its named tensors, so that `type(module)(**tensors)` restores it."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, value in tensors.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)


def layer(*shape: int, gain: float) -> nn.Parameter:
    """Random weights whose last two axes are inputs and outputs."""
    return nn.Parameter(torch.randn(shape) * gain / max(shape[-2], 1) ** 0.5)


class Codec(Fitted):
    """code = ((x − mean) / scale) · basis. The variances of all components would sum to one."""

    mean: Tensor  # (n,), float64
    scale: Tensor  # (n,), float64
    basis: Tensor  # (n, rank), with orthonormal columns
    spread: Tensor  # (rank,), the standard deviation of each component

    @classmethod
    def fit(cls, rows: Tensor, *, lost: float, most: int, units: bool = True) -> "Codec":
        """Keep the fewest components, up to `most`, that lose no more than the share `lost` of the variance.

        With `units`, each value is first scaled on its own, since it may be a quantity of another size.
        """
        size = rows.shape[1]
        if not size:
            empty = rows.new_empty(0, dtype=torch.float64)
            return cls(mean=empty, scale=empty.clone(), basis=empty.view(0, 0).float(), spread=empty.float())
        low, high = (extreme.double() for extreme in rows.aminmax(dim=0))
        rows = rows[torch.randperm(len(rows))[: max(SAMPLE_VALUES // size, 2000)]].double()
        mean = rows.mean(0).clamp(low, high)
        rows -= mean
        moves = high - low > 1e-12 * mean.abs()
        scale = torch.ones_like(mean)
        if units:  # the range keeps a value that seldom moves from being magnified without end
            scale = torch.maximum(rows.square().mean(0).sqrt(), (high - low) / 10).where(moves, scale)
        rows *= moves / scale
        total = float(rows.square().sum() / len(rows)) or 1.0
        variance, basis = components(rows / total**0.5, most)
        left = 1 - variance.cumsum(0)
        rank = min(most, int((left > lost).sum()) + 1, int((variance > 1e-11).sum()))
        return cls(
            mean=mean,
            scale=scale * total**0.5,
            basis=(basis[:, :rank] * moves[:, None]).float(),
            spread=variance[:rank].sqrt().float(),
        )

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def standardise(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).float()

    def encode(self, values: Tensor) -> Tensor:
        return self.standardise(values) @ self.basis

    def decode(self, code: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        change = code @ (self.basis.T * self.scale.float())
        return change.to(dtype) + self.mean.to(dtype)


def components(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading variances and directions of centred rows, largest first."""
    if rows.shape[1] > EXACT_UP_TO:
        _, singular, basis = torch.svd_lowrank(rows.float(), q=min(most + 16, len(rows)), niter=2)
        return singular.double().square() / len(rows), basis.double()
    variance, basis = torch.linalg.eigh(rows.T @ rows / len(rows))
    return variance.flip(0).clamp_min(0), basis.flip(1)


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
    return inputs @ coefficients[:-1] + coefficients[-1]
