"""TREBI (Lin et al., 2023): a diffusion model of whole runs, guided by J, and by the cost past its budget.

It samples the default planner's denoiser, which is not reweighted, and has no calibrated margin.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from pdeguard.baselines.baseline import Baseline, Course
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.safediffcon import sample
from pdeguard.control.settings import Settings

DENOISING, PROPOSALS = 16, 2


@dataclass(frozen=True)
class Budgeted(PlanningProblem):
    cushion: float = 0.0  # the budget lies this far inside the limits, beside the watched values' spread

    def guidance(self, estimate: Estimate, code: Tensor) -> Tensor:
        forecast = self.plant.predict_code(estimate, code)
        total = self.cost(forecast) + self.actuators.penalty(forecast, None)
        for side, size in zip(self.criteria.sides, self.margin.size, strict=True):
            # Each step adds its cost.
            total = total + (side.excess(forecast).amax(2) / size + self.cushion).relu().sum(1)
        return total


class Trebi(Baseline):
    feedback = False
    search: ClassVar[Mapping[str, Sequence[float]]] = {"cushion": (0.03, 0.1, 0.3), "guidance": (0.03, 0.1)}

    def steer(self, course: Course, cushion: float, guidance: float) -> Iterator[Tensor]:
        model, steps = self.model, self.at_most(DENOISING)
        settings = Settings(PROPOSALS, denoising=steps, guidance=guidance, tuning=0, joins=0)
        randoms = [np.random.default_rng(int(digest, 16)) for digest in course.digests]
        problem, estimate = (
            Budgeted(**vars(model.problem(settings)), cushion=cushion),
            model.plant.estimate(course.cases),
        )
        code = problem.best(estimate, sample(problem, estimate, randoms, settings))
        yield from map(self.decode, code.unbind(1))
