"""Behaviour cloning: a network from the state, the target and the time to the next logged control."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from pdeguard.baselines.baseline import Baseline, Course, Lessons
from pdeguard.control.data.runs import Fitted
from pdeguard.control.models.codec import affine, layer, regress, whitening
from pdeguard.control.models.neural.network import SAMPLE_ROWS, gate
from pdeguard.control.task.criteria import Criteria
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

WIDTH, BLOCKS, BATCH, WAVES = 128, 3, 512, 10
FLOOR, RIDGE, DECAY = 0.1, 1e-6, 0.3
MOST_EPOCHS = 40  # further passes only learn the logs by heart


class Reading(Fitted):
    """What a network reads of each step's features, and a least-squares control for it to correct.

    On the way to a final target the right gain depends on the time left, so each step is a phase with a fit
    of its own. Otherwise there is one phase.
    """

    whiten: Tensor
    waves: Tensor  # (steps, WAVES), which tell the time
    trend: Tensor  # (inputs + 1, phases, m)
    scale: Tensor  # (phases, m), the size of what the trend misses

    @classmethod
    def fit(cls, features: Tensor, control: Tensor, criteria: Criteria) -> "Reading":
        """From a sample of runs: (runs, steps, ·) each."""
        steps, whiten = control.shape[1], whitening(features.flatten(0, 1), 160, FLOOR)
        phases, trends, scales = steps if criteria.objective.follows == "final" else 1, [], []
        for x, wanted in zip(
            affine(features, whiten).chunk(phases, 1), control.chunk(phases, 1), strict=True
        ):
            trends.append(regress(x.flatten(0, 1), wanted.flatten(0, 1), ridge=RIDGE))
            missed = (wanted - affine(x, trends[-1])).square().mean((0, 1))
            scales.append((missed + 0.1 * missed.mean() + 1e-16).sqrt())
        waves = torch.cos(torch.pi * torch.arange(WAVES) * (torch.arange(steps)[:, None] + 0.5) / steps)
        return cls(
            whiten=whiten, waves=waves.to(whiten), trend=torch.stack(trends, 1), scale=torch.stack(scales)
        )

    @property
    def size(self) -> int:
        return self.whiten.shape[1] + WAVES

    def forward(self, features: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, the control's code by least squares, and the scale of a correction."""
        x, step = affine(features, self.whiten), step.expand(features.shape[:-1])
        phase = step.clamp_max(len(self.scale) - 1)
        trends = affine(x, self.trend.flatten(1)).unflatten(-1, self.scale.shape)
        trend = trends.take_along_dim(phase[..., None, None], -2)[..., 0, :]
        return torch.cat([x.clamp(-6, 6), self.waves[step]], -1), trend, self.scale[phase]


class Cloning(Baseline):
    """BC. Each logged run is taken as a demonstration of how to reach what it reached."""

    search: ClassVar[Mapping[str, Sequence[float]]] = {"shrink": (0, 0.01, 0.03, 0.1, 0.3)}

    def __init__(self, lessons: Lessons) -> None:
        super().__init__(lessons)
        runs = lessons.runs[self.teachers()[: SAMPLE_ROWS // lessons.runs.control.shape[1]]]
        self.reading = Reading.fit(runs.features, runs.control, self.model.criteria)
        self.usual = runs.control.mean(0)
        self.entry = layer(self.reading.size, WIDTH, gain=1.0)
        self.widen = nn.ParameterList(
            layer(WIDTH + self.reading.size, 2 * WIDTH, gain=0.7) for _ in range(BLOCKS)
        )
        self.exit = layer(WIDTH, runs.control.shape[-1], gain=0.0)

    def teachers(self) -> Tensor:
        """The runs to imitate."""
        return torch.ones_like(self.lessons.runs.safe).nonzero()[:, 0]

    def forward(self, features: Tensor, step: Tensor) -> Tensor:
        x, trend, scale = self.reading(features, step)
        hidden = x @ self.entry
        for widen in self.widen:
            hidden = hidden + self._block(torch.cat([hidden, x], -1), widen)
        return trend + scale * (hidden @ self.exit)

    def _block(self, x: Tensor, widen: Tensor) -> Tensor:
        with low_precision(x.device):
            return gate(x @ widen)

    def learn(self, budget: Budget) -> None:
        runs, teachers = self.lessons.runs, self.teachers()
        steps, device = runs.control.shape[1], teachers.device

        def loss(_: float) -> Tensor:
            which = teachers[torch.randint(len(teachers), (BATCH,))]
            step = torch.randint(steps, (BATCH,)).to(device)
            error = self(runs.features[which, step], step) - runs.control[which, step]
            return error.norm(dim=1).mean()  # unsquared, so that the steps that can be foreseen count

        budget = budget.at_most(MOST_EPOCHS * len(teachers) * steps // BATCH + 1)
        fit(self, loss, budget, job="Cloning the logged behaviour", rate=5e-3, weight_decay=DECAY)

    def steer(self, course: Course, shrink: float) -> Iterator[Tensor]:
        """Each control is moved the share `shrink` of the way to the teachers' mean at that step."""
        for step in torch.arange(len(self.reading.waves), device=self.exit.device):
            yield self.decode(self(course.features[-1], step).lerp(self.usual[step], shrink))


class SafeCloning(Cloning):
    """BC-Safe: the same, from the safe logs alone."""

    def teachers(self) -> Tensor:
        return self.lessons.runs.safe.nonzero()[:, 0]
