"""Logged windows that a model was not fitted to, and its errors on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdeguard.control.data.runs import Batch, Runs, Selection
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.task.criteria import Criteria, Side

PIECE_VALUES = 2**19  # predicted together


@dataclass(frozen=True)
class HeldOut:
    runs: Runs  # windows of a history and a horizon, at the model's own steps
    fold: Tensor  # the fold that left each out, or −1
    share: Tensor  # what each counts for: less than 1 where windows overlap

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: slice | Tensor) -> "HeldOut":
        return HeldOut(self.runs[index], self.fold[index], self.share[index])

    def pieces(self) -> list["HeldOut"]:
        size = max(2, PIECE_VALUES // sum(part[0].numel() for part in self.runs.tensors().values()))
        return [self[start : start + size] for start in range(0, len(self), size)]

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(
            Runs.join([p.runs for p in parts]),
            torch.cat([p.fold for p in parts]),
            torch.cat([p.share for p in parts]),
        )


@dataclass(frozen=True)
class Watched(Batch):
    """One side's values (runs, frames, values), signed so that up is toward the limit."""

    true: Tensor  # NaN where there was no reading
    predicted: Tensor
    shift: Tensor  # of the prediction, were the model's bias to recur at every step
    variance: Tensor  # the model's own
    amplification: Tensor  # of a lasting error


def risks(side: Side, forecast: Forecast) -> tuple[Tensor, Tensor]:
    """A forecast's variance and amplification at a side's values."""
    return forecast.variance(side.watched, side.final), forecast.amplification(side.watched, side.final)


@dataclass(frozen=True)
class Totals(Batch):
    """One number for each run."""

    share: Tensor
    cost: Tensor  # predicted; with a target, for that of another run
    cost_error: Tensor  # of the predicted J, with the run's own target
    novelty: Tensor
    reconstruction_error: Tensor


@dataclass(frozen=True)
class Hindcast:
    sides: list[Watched]
    totals: Totals
    own_share: float  # see `Dynamics`
    optimism: float = 1.0  # likewise

    def scores(self, sides: Sequence[Side]) -> Tensor:
        """ŝ − s₀ for each run and side."""
        pairs = zip(sides, self.sides, strict=True)
        return torch.stack([runs.predicted.amax((1, 2)) - side.sign * side.bound for side, runs in pairs], 1)

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        pieces: Iterable[HeldOut],
        plant: PlantModel,
        criteria: Criteria,
        sides: Sequence[Side] | None = None,
        history: int | None = None,
    ) -> "Hindcast":
        """For the task's sides or others, with at most so much `history`."""
        layout, sides = plant.layout, criteria.sides if sides is None else sides
        watched: list[list[Watched]] = [[] for _ in sides]
        totals = []
        for piece in pieces:
            estimate, forecast = plant.hindcast(piece.runs, criteria, piece.fold, history)
            fine = piece.runs.to(plant.device).between(layout.history * layout.substeps)
            true = criteria.with_own_target(fine.coarsened(layout.substeps).map(interpolated))
            biased = forecast.biased(plant.bias)
            for parts, side in zip(watched, sides, strict=True):
                seen = side.values(fine if isinstance(side.watched, Selection) else true).double()
                expected = side.values(forecast).double()
                shift = side.values(biased) - expected
                parts.append(Watched(side.sign * seen, side.sign * expected, shift, *risks(side, forecast)))
            own, other = (
                replace(forecast, start=replace(forecast.start, target=target))
                for target in (
                    true.target,
                    None if true.target is None else true.target.roll(len(true) // 2, 0),
                )
            )
            costs = criteria.cost(other).double(), (criteria.cost(own) - criteria.cost(true)).abs().double()
            totals.append(
                Totals(piece.share.to(plant.device), *costs, forecast.novelty, estimate.reconstruction_error)
            )
        joined = [Watched.join(parts) for parts in watched]
        return cls(joined, Totals.join(totals), plant.dynamics.own_share, plant.dynamics.optimism)
