"""A model as JSON and tensors, and back. Formats 1 and 2 are migrated as they are read."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pdeguard.control.data.marks import distinctive, marks_of
from pdeguard.control.data.runs import Layout, Runs
from pdeguard.control.model import Findings, Model, calibration
from pdeguard.control.models.codec import Codec
from pdeguard.control.models.coding import Coding, Readout
from pdeguard.control.models.dynamics import Dynamics
from pdeguard.control.models.neural.predictor import Predictor
from pdeguard.control.models.neural.recurrent import Recurrent
from pdeguard.control.models.neural.stepper import Stepper
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.physics import Physics
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.optimize.problem import CostScale
from pdeguard.control.proposals.diffusion import Denoiser, Diffusion
from pdeguard.control.proposals.prior import ControlPrior
from pdeguard.control.safety.bias import with_errors
from pdeguard.control.safety.diagnostics import obstacles_of
from pdeguard.control.safety.hindcast import HeldOut
from pdeguard.control.safety.margin import Margin
from pdeguard.control.safety.support import Support
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Function, Task
from pdeguard.io import store
from pdeguard.io.columns import ROLES

KINDS: dict[str, type[Dynamics]] = {
    "stepper": Stepper,
    "recurrent": Recurrent,
    "predictor": Predictor,
    "stack": Stack,
    "physics": Physics,
}
STACKS = {"reference": "reference", "quick": "loop_stack"}  # groups of tensors, and the fields that they fill
UNHASHED = ("held_out", "reference")  # groups of tensors that no plan depends on directly


def parts(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The JSON and the tensors that `restore` takes."""
    plant, held_out = model.plant, model.held_out
    modules = {
        **{f"coding.{name}": part for name, part in vars(plant.coding).items()},
        **{
            f"diffusion.{name}": part
            for name, part in (vars(model.diffusion) if model.diffusion else {}).items()
        },
        **{name: getattr(model, name) for name in ("prior", "support", "scale")},
    }
    groups = {name: module.state_dict() for name, module in modules.items()} | {
        "dynamics": plant.dynamics.tensors(),
        "clock": {"times": plant.clock},
        "margin": model.margin.parts(),
        "errors": {"error": plant.error, "bias": plant.bias},
        **{group: stack.tensors() for group, name in STACKS.items() if (stack := getattr(model, name))},
        "held_out.runs": held_out.runs.tensors(),
        "held_out": {"fold": held_out.fold, "share": held_out.share, "marks": torch.from_numpy(model.marks)},
    }
    tensors = {
        f"{group}/{name}": value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for group, values in groups.items()
        for name, value in values.items()
    }
    config = {
        "task": model.task.model_dump(mode="json", exclude_defaults=True),
        "layout": asdict(plant.layout),
        "dynamics": next(name for name, kind in KINDS.items() if type(plant.dynamics) is kind),
        "module": plant.dynamics.function.model_dump() if isinstance(plant.dynamics, Physics) else None,
        "findings": asdict(model.findings),
        "origin": model.origin,
    }
    return config, tensors


def fingerprint(model: Model) -> str:
    """A hash of the weights, the margin and the task. A migrated model has the same one on every machine."""
    if model.origin:
        return model.origin
    config, tensors = parts(model)
    learned = {name: value for name, value in tensors.items() if not name.startswith(UNHASHED)}
    return store.digest([config, hashlib.sha256(safetensors.torch.save(learned)).hexdigest()])


def restore(stored: store.StoredModel, functions: Sequence[Function], device: torch.device) -> Model:
    config, tensors, version = stored

    def group(name: str, where: torch.device | str = device) -> dict[str, Tensor]:
        return {
            key.partition("/")[2]: tensors[key].to(where) for key in tensors if key.startswith(f"{name}/")
        }

    def codecs(owner: str, *names: str) -> dict[str, Any]:
        return {name: Codec(**group(f"{owner}.{name}")) for name in names}

    task = Task.of(config["task"]).with_functions(functions)
    shapes = {name: tuple(config["layout"][name]) for name in ROLES}
    layout = Layout(**{"history": task.plant.history} | config["layout"] | shapes)
    coding = Coding(**codecs("coding", *ROLES), readout=Readout(**group("coding.readout")))
    dynamics: Dynamics
    if (kind := KINDS[config["dynamics"]]) is Physics:
        dynamics = Physics.restore(
            group("dynamics"), Function(**config["module"]).among(functions), layout, coding
        )
    elif kind is Stack:
        dynamics = Stack.restore(group("dynamics", "cpu"))
    else:
        dynamics = kind(**group("dynamics")).eval()  # type: ignore[attr-defined]
    criteria, plant = (
        Criteria(task, layout),
        PlantModel(layout, coding, dynamics, group("clock")["times"]).conserving(task.budget),
    )
    diffusion = None
    if group("diffusion.denoiser"):
        denoisers: dict = {
            name: Denoiser(**group(f"diffusion.{name}")) for name in ("denoiser", "pretrained")
        }
        diffusion = Diffusion(**codecs("diffusion", "known", "target", "remainder"), **denoisers)

    if version < 3:  # these keep their networks, and their held-out runs give the rest
        runs, old = Runs.join([Runs(**group(f"held_out.{i}", "cpu")) for i in range(2)]), group("support")
        held_out = HeldOut(runs, torch.full((len(runs),), -1), torch.ones(len(runs), dtype=torch.float64))
        support, prior = Support(reconstruction_error=old.pop("lost"), **old), ControlPrior(**group("habits"))
        marks = distinctive(marks_of(runs, support.state, support.control))
    else:
        extra, support, prior = (
            group("held_out", "cpu"),
            Support(**group("support")),
            ControlPrior(**group("prior")),
        )
        held_out = HeldOut(Runs(**group("held_out.runs", "cpu")), extra["fold"], extra["share"])
        marks = extra["marks"].numpy()
    if errors := group("errors", "cpu"):
        plant, origin = replace(plant, error=errors["error"], bias=errors["bias"]), config["origin"]
        margin, scale = Margin.restore(group("margin"), criteria.sides), CostScale(**group("scale"))
    else:  # the stored margin is an older kind
        plant, origin = with_errors(plant, held_out), _origin(stored)
        margin, scale, _ = calibration(held_out.pieces(), plant, criteria)
    findings = config.get("findings") or {
        "feedback": False,
        "obstacles": obstacles_of(held_out, plant, criteria, support),
        "interval": task.table.interval if task.table else None,
    }
    stacks = {
        name: Stack.restore(stack) if (stack := group(key, "cpu")) else None for key, name in STACKS.items()
    }
    return Model(
        criteria=criteria,
        plant=plant,
        **stacks,
        diffusion=diffusion,
        prior=prior,
        support=support,
        margin=margin,
        scale=scale,
        held_out=held_out,
        marks=marks,
        findings=Findings(**findings),
        origin=origin,
    )


def _origin(stored: store.StoredModel) -> str:
    config, tensors, _ = stored
    return store.digest([3, config["task"], hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()])
