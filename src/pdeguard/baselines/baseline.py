"""What the control baselines share: what they learn from, what they see of a run, and their interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.logs import Logs
from pdeguard.control.data.runs import Batch, Runs
from pdeguard.control.model import Model
from pdeguard.control.proposals.diffusion import target_of
from pdeguard.io.arrays import Arrays
from pdeguard.training.budget import Budget

AHEAD = 4  # the frames of a tracked target that a step is shown


@dataclass(frozen=True)
class Demonstrations(Batch):
    """The logged runs, compressed by the default planner's codecs."""

    features: Tensor  # (runs, steps, ·), from `features`
    control: Tensor  # (runs, steps, m)
    excess: Tensor  # (runs, steps): the worst s − s₀ still to come, beside the spread of the watched values
    shortfall: Tensor  # J, on a scale where the best runs have about 0 and a typical one 1
    safe: Tensor


@dataclass(frozen=True)
class Lessons:
    """All that a baseline may learn from: the logs, and the default planner's parts, which come from them."""

    model: Model
    logs: Mapping[str, Any]
    most_iterations: int | None = None  # a cap on each inner loop

    @cached_property
    def runs(self) -> Demonstrations:
        logs = Logs.of(self.logs)
        return Demonstrations.join([self._compress(chunk) for chunk in logs[logs.rows.argsort()].chunks()])

    @torch.no_grad()
    def _compress(self, runs: Runs) -> Demonstrations:
        model, criteria = self.model, self.model.criteria
        runs = criteria.with_own_target(runs.to(model.plant.device))
        coded = model.plant.coding.encode(runs, history=0)
        sides = [side.excess(runs).amax(2).expand(coded.v.shape[:2]) for side in criteria.sides]
        excess = (torch.stack(sides, -1) / model.margin.size).amax(-1)
        before = pad(coded.v[:, :-1], (0, 0, 1, 0))
        return Demonstrations(
            features=features(model, coded.z[:, :-1], before, goals(model, runs.target, coded.z)),
            control=coded.v,
            excess=excess.flip(1).cummax(1).values.flip(1).float(),
            shortfall=model.scale(criteria.cost(runs)).float(),
            safe=criteria.safe(runs),
        )


def goals(model: Model, target: Tensor | None, batch: Tensor) -> Tensor:
    """For each step, the code of the target: of the last state, or of the next few frames to track."""
    assert model.diffusion is not None, "the papers' tasks have logs enough for one"
    code = model.diffusion.target.encode(target_of(target, batch, model.criteria))
    steps = model.criteria.layout.steps
    if code.shape[1] == 1:
        return code.expand(-1, steps, -1)
    return code[:, (torch.arange(steps)[:, None] + torch.arange(AHEAD)).clamp_max(steps - 1)].flatten(2)


def features(model: Model, z: Tensor, before: Tensor, goal: Tensor) -> Tensor:
    """What a policy network sees at each step.

    It is shown the control `before` only where the plant has memory, since it is quick to copy that instead.
    """
    return torch.cat([z, before, goal] if model.plant.memory else [z, goal], -1)


class Course:
    """A batch of runs under way. Its lists grow by one at each step, the latest last."""

    def __init__(self, model: Model, cases: Cases) -> None:
        self.model, self.cases = model, cases.to(model.plant.device)
        self.digests = cases.digests(model.criteria)  # to draw each case's own noise from
        self.states = [self.cases.state[:, -1]]
        self.controls: list[Tensor] = []  # as they were applied
        z = model.plant.coding.encode(self.cases.past, history=0).z
        self._goal = goals(model, self.cases.target, z)
        before = z.new_zeros(len(z), 1, model.plant.coding.control.rank)
        self.features = [features(model, z, before, self._goal[:, :1])[:, 0]]

    def observe(self, control: np.ndarray, seen: Arrays) -> None:
        """Move on a step: this control led to that `state` and any `output`."""
        coding, step = self.model.plant.coding, len(self.states)
        frames = {
            name: torch.tensor(a).to(self.states[0]) for name, a in (seen | {"control": control}).items()
        }
        codes = {
            name: getattr(coding, name).encode(frame.flatten(1))[:, None] for name, frame in frames.items()
        }
        z = torch.cat([codes[name] for name in ("state", "output") if name in codes], -1)
        self.states.append(frames["state"])
        self.controls.append(frames["control"])
        self.features.append(features(self.model, z, codes["control"], self._goal[:, step, None])[:, 0])


class Baseline(nn.Module, ABC):
    """A method to compare with. It never meets a simulator: the benchmark steps the plant for it."""

    feedback: ClassVar[bool] = True  # whether it sees the plant's state as it goes
    search: ClassVar[Mapping[str, Sequence[float]]] = {}  # the values to try for each setting of `steer`

    def __init__(self, lessons: Lessons) -> None:
        super().__init__()
        self.lessons, self.model = lessons, lessons.model

    def learn(self, budget: Budget) -> None:
        """Train the method's own networks, if it has any."""

    @abstractmethod
    def steer(self, course: Course, *settings: Any, **named: Any) -> Iterator[Tensor]:
        """Yield each step's control in physical units. With feedback, `course` then moves on a step."""

    @classmethod
    def candidates(cls) -> list[dict[str, float]]:
        return [dict(zip(cls.search, values, strict=True)) for values in product(*cls.search.values())]

    def at_most(self, iterations: int) -> int:
        return min(iterations, self.lessons.most_iterations or iterations)

    def decode(self, code: Tensor) -> Tensor:
        """The control of one step, from its code (cases, m)."""
        return self.model.plant.decoder.whole("control", code[:, None])[:, 0]


class Driver:
    """A baseline as a policy for `Plant.steer`. It holds the controls to the range that our planner has."""

    def __init__(self, baseline: Baseline, cases: Arrays, settings: Mapping[str, float]) -> None:
        self.baseline = baseline
        self.course = Course(baseline.model, Cases.of(cases, baseline.model.criteria))
        self.controls = baseline.steer(self.course, **settings)

    @torch.no_grad()
    def __call__(self, step: int, seen: Arrays) -> np.ndarray:
        if step and self.baseline.feedback:
            self.course.observe(self.applied, seen)
        control = self.baseline.model.actuators.project(next(self.controls).nan_to_num()[:, None], None)[:, 0]
        self.applied: np.ndarray = control.float().cpu().numpy()
        return self.applied
