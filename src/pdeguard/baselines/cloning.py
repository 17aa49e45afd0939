"""Behaviour cloning: a network from the state, the target and the time to the next logged control."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pdeguard.baselines.baseline import Baseline, Course, Lessons
from pdeguard.control.codec import Fitted, affine, layer, regress, whitening
from pdeguard.control.dynamics import SAMPLE_ROWS, gate
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

WIDTH, BLOCKS, BATCH, WAVES = 128, 3, 512, 10
MOST_EPOCHS = 40  # further passes only learn the logs by heart


class Reading(Fitted):
    """What a network reads of each step's features, and a least-squares control for it to correct."""

    whiten: Tensor
    trend: Tensor
    waves: Tensor  # (steps, WAVES), which tell the time
    scale: Tensor  # the size of what the trend misses

    @classmethod
    def fit(cls, features: Tensor, control: Tensor) -> "Reading":
        """From a sample of runs: (runs, steps, ·) each."""
        steps, rows, wanted = control.shape[1], features.flatten(0, 1), control.flatten(0, 1)
        whiten = whitening(rows, 160)
        trend = regress(affine(rows, whiten), wanted, ridge=1e-5)
        missed = (wanted - affine(affine(rows, whiten), trend)).square().mean(0)
        waves = torch.cos(torch.pi * torch.arange(WAVES) * (torch.arange(steps)[:, None] + 0.5) / steps)
        return cls(
            whiten=whiten, trend=trend, waves=waves.to(rows), scale=(missed + 0.1 * missed.mean()).sqrt()
        )

    @property
    def size(self) -> int:
        return self.whiten.shape[1] + WAVES

    def forward(self, features: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input, and the control's code by least squares."""
        x = affine(features, self.whiten).clamp(-12, 12)
        return torch.cat([x, self.waves[step].expand(*x.shape[:-1], -1)], -1), affine(x, self.trend)


class Cloning(Baseline):
    """BC. Each logged run is taken as a demonstration of how to reach what it reached."""

    def __init__(self, lessons: Lessons) -> None:
        super().__init__(lessons)
        runs = lessons.runs[self.teachers()[: SAMPLE_ROWS // lessons.runs.control.shape[1]]]
        self.reading = Reading.fit(torch.cat([runs.z[:, :-1], runs.goal], -1), runs.control)
        self.entry = layer(self.reading.size, WIDTH, gain=1.0)
        self.widen = nn.ParameterList(
            layer(WIDTH + self.reading.size, 2 * WIDTH, gain=0.7) for _ in range(BLOCKS)
        )
        self.exit = layer(WIDTH, runs.control.shape[-1], gain=0.0)

    def teachers(self) -> Tensor:
        """The runs to imitate."""
        return torch.ones_like(self.lessons.runs.safe).nonzero()[:, 0]

    def forward(self, z: Tensor, goal: Tensor, step: Tensor) -> Tensor:
        x, trend = self.reading(torch.cat([z, goal], -1), step)
        hidden = x @ self.entry
        for widen in self.widen:
            hidden = hidden + self._block(torch.cat([hidden, x], -1), widen)
        return trend + self.reading.scale * (hidden @ self.exit)

    def _block(self, x: Tensor, widen: Tensor) -> Tensor:
        with low_precision(x.device):
            return gate(x @ widen)

    def learn(self, budget: Budget) -> None:
        runs, teachers = self.lessons.runs, self.teachers()
        steps, device = runs.control.shape[1], teachers.device

        def loss(_: float) -> Tensor:
            which = teachers[torch.randint(len(teachers), (BATCH,), device=device)]
            step = torch.randint(steps, (BATCH,), device=device)
            code = self(runs.z[which, step], runs.goal[which, step], step)
            return (
                (code - runs.control[which, step]).norm(dim=1).mean()
            )  # unsquared, so that sure steps count

        budget = budget.at_most(MOST_EPOCHS * len(teachers) * steps // BATCH + 1)
        fit(self, loss, budget, job="Cloning the logged behaviour", rate=5e-3)

    def steer(self, course: Course) -> Iterator[Tensor]:
        for step in torch.arange(course.goal.shape[1], device=course.goal.device):
            yield self.decode(self(course.z[-1], course.goal[:, step], step))


class SafeCloning(Cloning):
    """BC-Safe: the same, from the safe logs alone."""

    def teachers(self) -> Tensor:
        return self.lessons.runs.safe.nonzero()[:, 0]
