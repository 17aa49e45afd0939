"""TREBI (Lin et al., 2023): a diffusion model of whole runs, guided by J, and by the cost past its budget.

It samples the default planner's denoiser as it was before the reweighting, and has no calibrated margin.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from pdeguard.baselines.baseline import Baseline, Course
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.proposals.sampling import propose
from pdeguard.control.settings import Settings

DENOISING, PROPOSALS = 16, 2


@dataclass(frozen=True)
class Budgeted(Judge):
    cushion: float = 0.0  # the budget lies this far inside the limits, beside the watched values' spread

    def penalty(self, situation: Situation, code: Tensor) -> Tensor:
        model, forecast = self.model, self.model.surrogate.predict_code(situation, code)
        total = model.margin.shortfall(model.criteria.cost(forecast)) + model.actuators.strain(forecast, None)
        for side, size in zip(model.criteria.sides, model.margin.size, strict=True):
            # Each step adds its cost.
            total = total + (side.excess(forecast).amax(2) / size + self.cushion).relu().sum(1)
        return total


class Trebi(Baseline):
    feedback = False
    search: ClassVar[Mapping[str, Sequence[float]]] = {"cushion": (0.03, 0.1, 0.3), "guidance": (0.03, 0.1)}

    def steer(self, course: Course, cushion: float, guidance: float) -> Iterator[Tensor]:
        model, steps = self.model, self.at_most(DENOISING)
        settings = Settings(
            PROPOSALS, post_training=False, denoising=steps, guidance=guidance, tuning=0, joins=0
        )
        randoms = [np.random.default_rng(int(digest, 16)) for digest in course.digests]
        code = propose(
            Budgeted(model, cushion=cushion), model.surrogate.situate(course.cases), randoms, settings
        )
        yield from map(self.decode, code.unbind(1))
