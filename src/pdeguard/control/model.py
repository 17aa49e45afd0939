"""Everything that training learned, and how it is stored."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pdeguard.control.data.runs import Layout, Runs
from pdeguard.control.models.codec import Codec
from pdeguard.control.models.coding import Coding, Readout
from pdeguard.control.models.dynamics import Coded, Dynamics
from pdeguard.control.models.recurrent import Recurrent
from pdeguard.control.models.stepper import Stepper
from pdeguard.control.models.surrogate import Clock, Situation, Surrogate
from pdeguard.control.proposals.diffusion import Denoiser, Diffusion, known_of, target_of
from pdeguard.control.proposals.habits import Habits
from pdeguard.control.safety.frontier import Frontier
from pdeguard.control.safety.margin import Hindcast, Margin
from pdeguard.control.safety.support import Support
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Function, Task
from pdeguard.errors import InputError
from pdeguard.io import store
from pdeguard.io.columns import ROLES

KINDS: dict[str, type[Dynamics]] = {"stepper": Stepper, "recurrent": Recurrent}


@dataclass(frozen=True)
class Model:
    criteria: Criteria
    surrogate: Surrogate
    diffusion: Diffusion
    habits: Habits
    support: Support
    margin: Margin
    frontier: Frontier
    held_out: tuple[Runs, Runs]  # the two calibration splits, kept so that a new limit needs no training
    actuators: Actuators = field(init=False)

    def __post_init__(self) -> None:
        actuators = Actuators.of(
            self.task, self.surrogate.layout, self.support.control, self.held_out[1].control
        )
        object.__setattr__(self, "actuators", actuators.to(self.surrogate.device))

    @property
    def task(self) -> Task:
        return self.criteria.task

    def context(self, situation: Situation) -> Tensor:
        """What the diffusion model is given of each case."""
        known = known_of(Coded(situation.z, situation.v), situation.given, self.criteria)
        target = target_of(situation.target, known, self.criteria)
        return self.diffusion.context(known, self.diffusion.target.encode(target))

    def recalibrated(self, task: Task, more: Runs | None = None) -> "Model":
        """The same networks under new limits or a new coverage, with `more` calibration runs if given."""
        aims = ("of", "channels", "region", "reduce", "follows")
        if task.plant != self.task.plant or any(
            getattr(task.objective, key) != getattr(self.task.objective, key) for key in aims
        ):
            raise InputError(
                "Calibration can change limits, ranges and coverage, but this task also changes [plant] or "
                "what [objective] aims at. Train a new model for it."
            )
        first, second = self.held_out
        if more is not None:
            if Layout.of(more, task.plant.history) != self.surrogate.layout:
                raise InputError(
                    f"The new runs have states {tuple(more.state.shape[1:])} and the model's have "
                    f"{tuple(second.state.shape[1:])}; all arrays must match. Use the same plant's."
                )
            second = Runs.join([second, more])
        criteria = Criteria(task, self.surrogate.layout)
        surrogate = self.surrogate.with_budget(task.budget)
        if surrogate.balance:
            surrogate.balance.check(first.to(surrogate.device))
        steering, final = (Hindcast.of(runs.chunks(), surrogate, criteria) for runs in (first, second))
        margin = Margin.calibrate(steering, final, criteria)
        frontier = Frontier.fit(Runs.join([first, second]).to(surrogate.device), criteria)
        kept = self.diffusion, self.habits, self.support
        return Model(criteria, surrogate, *kept, margin, frontier, (first, second))

    def parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The JSON and the tensors that `restore` takes."""
        modules = {
            **{f"coding.{name}": part for name, part in vars(self.surrogate.coding).items()},
            **{f"diffusion.{name}": part for name, part in vars(self.diffusion).items()},
            "dynamics": self.surrogate.dynamics,
            "clock": self.surrogate.clock,
            "habits": self.habits,
            "support": self.support,
            "margin": self.margin,
            "frontier": self.frontier,
        }
        groups = {name: module.state_dict() for name, module in modules.items()}
        groups |= {f"held_out.{i}": runs.tensors() for i, runs in enumerate(self.held_out)}
        tensors = {
            f"{group}/{name}": value.cpu().clone(memory_format=torch.contiguous_format)
            for group, values in groups.items()
            for name, value in values.items()
        }
        kind = next(name for name, kind in KINDS.items() if isinstance(self.surrogate.dynamics, kind))
        task = self.task.model_dump(mode="json", exclude_none=True)
        return {"task": task, "layout": asdict(self.surrogate.layout), "dynamics": kind}, tensors

    @classmethod
    def restore(
        cls,
        config: dict[str, Any],
        tensors: dict[str, Tensor],
        functions: Iterable[Function],
        device: torch.device,
    ) -> "Model":
        def group(name: str, where: torch.device | str = device) -> dict[str, Tensor]:
            members = (key for key in tensors if key.startswith(f"{name}/"))
            return {key.partition("/")[2]: tensors[key].to(where) for key in members}

        def codecs(owner: str, *names: str) -> dict[str, Any]:
            return {name: Codec(**group(f"{owner}.{name}")) for name in names}

        task = Task.of(config["task"]).with_functions(functions)
        shapes = (tuple(config["layout"][name]) for name in ROLES)
        layout = Layout(**dict(zip(ROLES, shapes, strict=True)), steps=config["layout"]["steps"])
        coding = Coding(
            **codecs("coding", "state", "output", "control", "disturbance"),
            readout=Readout(**group("coding.readout")),
        )
        dynamics, clock = KINDS[config["dynamics"]](**group("dynamics")).eval(), Clock(**group("clock"))
        return cls(
            Criteria(task, layout),
            Surrogate(layout, task.plant.history, coding, dynamics, clock).with_budget(task.budget),
            Diffusion(
                **codecs("diffusion", "known", "target", "remainder"),
                denoiser=Denoiser(**group("diffusion.denoiser")),
                pretrained=Denoiser(**group("diffusion.pretrained")),
            ),
            Habits(**group("habits")),
            Support(**group("support")),
            Margin.restore(group("margin")),
            Frontier(**group("frontier")),
            (Runs(**group("held_out.0", "cpu")), Runs(**group("held_out.1", "cpu"))),
        )

    def fingerprint(self) -> str:
        """A hash of the weights, the margin and the task."""
        config, tensors = self.parts()
        learned = {name: value for name, value in tensors.items() if not name.startswith("held_out")}
        return store.digest([config, hashlib.sha256(safetensors.torch.save(learned)).hexdigest()])
