"""Gauss-Newton curvature for descent. Most of its total is a sum of squares, whose Hessian is about 2 Rᵀ R.

The rows of R are the slopes of the objective's errors, and of the hinges that are pressed hardest. The
gradient stays exact, so what R leaves out costs only iterations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pdeguard.control.data.runs import Selection
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import STIFFNESS, PlanningProblem

HINGES = 32  # rows for the limits. Few of a field's are pressed, and neighbours say much the same
MOST_ERRORS = 128  # rows for the objective, past which they cost more than the iterations that they save
BLOCK_VALUES = 2**17  # in the rows that a CPU works on together


@dataclass(frozen=True)
class Curvature:
    """Until it is pulled back through the model, a row has a slope for each code: (steps, r + m)."""

    problem: PlanningProblem

    @property
    def pays(self) -> bool:
        """Where the objective is a few squared errors, and the model's slopes are cheap."""
        criteria = self.problem.criteria
        return (
            self.problem.plant.dynamics.sloped
            and criteria.quadratic
            and bool(criteria.objective.follows)
            and len(self._frames) * len(self._factor) <= MOST_ERRORS
        )

    def rows(self, estimate: Estimate, code: Tensor, weight: Tensor, hardening: float, count: int) -> Tensor:
        """R (count, rows, steps, m) for the first `count` cases, with J multiplied by their `weight`."""
        plant, m = self.problem.plant, code.shape[2]
        forecast = plant.predict_code(estimate, code)
        z = torch.cat([forecast.codes["state"], forecast.codes["output"]], -1)
        v, root = torch.cat([code, estimate.given], -1), weight.sqrt().to(z)[:, None, None, None]
        errors = (self._frames[:, None, :, None] * self._factor[:, None]).flatten(0, 1)
        when, slopes = self._pressed(estimate, forecast, hardening)
        size = max(BLOCK_VALUES // (errors.numel() + when[0].numel() * slopes.shape[2]), 1)

        def pulled(i: Tensor) -> Tensor:
            rows = torch.cat([root[i] * errors, when[i][..., None] * slopes[i][:, :, None]], 1)
            through = plant.dynamics.pulled_back(estimate.x[i], v[i], z[i], rows[..., :-m])
            return (rows[..., -m:] + through[..., :m]).nan_to_num(0.0, 0.0, 0.0)

        blocks = torch.arange(count, device=z.device).split(size if z.is_cpu else count)
        return torch.cat([pulled(i) for i in blocks])

    @cached_property
    def _frames(self) -> Tensor:
        """(frames, steps): those that the objective reads."""
        plant = self.problem.plant
        every = torch.eye(plant.layout.steps, device=plant.device)
        return every if self.problem.criteria.objective.every_step else every[-1:]

    @cached_property
    def _factor(self) -> Tensor:
        """The objective's rows at one frame, which are no more than the codes that it reads."""
        criteria = self.problem.criteria
        matrix = self.problem.plant.decoder.readout(criteria.wanted)[0].T.double()
        weights = torch.ones(len(matrix)) if criteria.weights is None else criteria.weights
        shares = weights.to(matrix) / (len(matrix) * len(self._frames) * self.problem.scale.size)
        return self._placed(torch.linalg.qr(shares.sqrt()[:, None] * matrix).R.float(), criteria.wanted)

    def _pressed(self, estimate: Estimate, forecast: Forecast, hardening: float) -> tuple[Tensor, Tensor]:
        """The hinges' rows, as a factor for each step (cases, rows, steps) and for each code."""
        pasts, roots, slopes, moves = zip(*self._hinges(estimate, forecast, hardening), strict=True)
        past, steps = torch.cat(pasts, 2), torch.arange(forecast.steps, device=slopes[0].device)
        top = past.flatten(1).topk(min(HINGES, past[0].numel())).indices
        step, value = (top // past.shape[2])[..., None], top % past.shape[2]
        when = (steps == step).float() - (steps == step - 1) * torch.cat(moves)[value][..., None]
        return when * torch.cat(roots, 2).flatten(1).gather(1, top)[..., None], torch.cat(slopes)[value]

    def _hinges(
        self, estimate: Estimate, forecast: Forecast, hardening: float
    ) -> Iterator[tuple[Tensor, ...]]:
        """For each kind: how far it is passed, the root of its weight there, its slopes in the codes, and
        whether it is on a value's move from the step before.
        """
        problem, actuators = self.problem, self.problem.actuators
        stiffness, kinds = hardening * STIFFNESS, []
        for side, (hard, soft, size, room) in zip(
            problem.criteria.sides, problem.hinges(forecast), strict=True
        ):
            weight = stiffness * (hard > 0) + problem.lean * (size / room).square() * (soft > 0)
            unread = forecast.steps - hard.shape[1]
            past, weight = pad(hard, (0, 0, unread, 0), value=-torch.inf), pad(weight, (0, 0, unread, 0))
            kinds.append((side.watched, past, weight / size.square(), False))
        size = actuators.size[actuators.watched.index]
        for moves, past in enumerate(actuators.excesses(forecast, estimate.in_force)):
            kinds.append((actuators.watched, past, stiffness * (past > 0) / size.square(), bool(moves)))
        for selection, past, weight, moves in kinds:
            assert isinstance(selection, Selection)
            slopes = self._placed(problem.plant.decoder.readout(selection)[0].T, selection)
            root = (weight / len(slopes)).sqrt().float()
            yield past.float(), root, slopes, slopes.new_full((len(slopes),), moves)

    def _placed(self, slopes: Tensor, selection: Selection) -> Tensor:
        """Slopes in a selection's own code, as slopes in all the codes."""
        ranks = {
            name: getattr(self.problem.plant.coding, name).rank for name in ("state", "output", "control")
        }
        before = sum(list(ranks.values())[: list(ranks).index(selection.of)])
        return pad(slopes, (before, sum(ranks.values()) - before - slopes.shape[1]))
