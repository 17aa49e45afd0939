"""The planner: cases in, plans and refusals out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from pdeguard.control.certify import plan_id
from pdeguard.control.certify.certificate import Certificate, Ledger
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import padded
from pdeguard.control.model import Model
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.optimize.refine import refine
from pdeguard.control.optimize.switching import settle
from pdeguard.control.proposals.sampling import propose
from pdeguard.control.safety.account import Account
from pdeguard.control.safety.verdict import verdict
from pdeguard.control.settings import Settings
from pdeguard.control.task.sections import Function, Task
from pdeguard.errors import InputError
from pdeguard.io import store
from pdeguard.io.arrays import Arrays, as_array, check_size, joined
from pdeguard.io.atomic import PathLike
from pdeguard.progress import announce
from pdeguard.training.device import threads_for

BATCH, BATCH_VALUES = 256, 2**22  # cases planned together, and the predicted values that they may hold
GPU_BATCHES, GPU_STEPS = 16, 2**17  # a GPU takes so many batches at once, up to so many steps of 16 kB each
SEARCH = "0.1.0"  # the last release to change a stored planner's plans; changing it voids every certificate
REPLACED = ("state", "output")  # of a replay that is given as cases


@dataclass(frozen=True)
class Planner:
    """A trained model, the settings that it plans with, and the audits that it has had."""

    model: Model
    settings: Settings
    ledger: Ledger = field(default_factory=Ledger)
    notes: list[str] = field(default_factory=list)  # on what reading the logs left out

    @property
    def task(self) -> Task:
        return self.model.task

    @cached_property
    def fingerprint(self) -> str:
        return self.model.fingerprint()

    @cached_property
    def account(self) -> Account:
        """Its error on held-out runs, its margin, and whether the logs support the task."""
        return Account.of(self.model)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.model, self.settings.margin_scale, self.settings.caution)

    def using(self, **settings: Any) -> "Planner":
        """The same model with some of its `Settings` changed. A certificate does not carry over."""
        return replace(self, settings=replace(self.settings, **settings))

    def identity(self, seed: int) -> str:
        """A hash of all that decides a plan besides its case. A certificate belongs to one identity."""
        return store.digest([self.fingerprint, asdict(self.settings), seed, SEARCH])[:12]

    def certificate(self, seed: int = 0) -> Certificate | None:
        """The certificate of the latest audit of this very planner, if it has had one."""
        return self.ledger.latest(self.identity(seed))

    def assurance(self, seed: int = 0) -> str:
        """What can be said of an accepted plan's safety."""
        if certificate := self.certificate(seed):
            return str(certificate)
        if self.model.margin.outdated:
            return (
                "This planner was saved by pdeguard 0.1.0, whose margins were often too narrow. "
                "Run `pdeguard control calibrate` on it, and plan again."
            )
        return (
            f"The {100 * self.task.margin.coverage:g}% margin is an estimate from logs. "
            "For a bound on the failure rate, replay these plans and run `pdeguard control certify`."
        )

    def plan(
        self, cases: Mapping[str, Any], seed: int = 0, *, run: Callable[..., Iterable[Arrays]] = map
    ) -> Arrays:
        """PLANS for CASES. A plan depends on its case, the planner and the seed, and not on the other cases.

        `run` maps a function over batches of the cases, and may do so on other machines.
        """
        if not 0 <= seed < 2**63:
            raise InputError(f"The seed must be a whole number from 0, not {seed}.")
        model, layout = self.model, self.model.surrogate.layout
        parsed = Cases.of(cases, model.criteria)
        check_size(f"{len(parsed):,} plans", 16 * len(parsed) * layout.values)
        size, pieces = max(1, min(BATCH, BATCH_VALUES // layout.values)), []
        if model.surrogate.device.type != "cpu":
            size = max(size, min(GPU_BATCHES * size, GPU_STEPS // layout.steps))
        batches = (parsed[start : start + size].map(torch.clone) for start in range(0, len(parsed), size))
        for piece in run(partial(self._plan, seed=seed), batches):
            pieces.append(piece)
            announce("Planning", min(len(pieces) * size / len(parsed), 1))
        plans = joined(pieces)
        plans["plan_id"] = plan_id.issue(model, self.fingerprint, self.identity(seed), parsed, plans)
        return {name: as_array(array) for name, array in cases.items() if name not in REPLACED} | plans

    @torch.no_grad()
    def _plan(self, cases: Cases, seed: int) -> Arrays:
        model, settings = self.model, self.settings
        count, cases = len(cases), cases[padded(torch.arange(len(cases)))]
        situation = model.surrogate.situate(cases)
        randoms = [np.random.default_rng([int(digest, 16), seed]) for digest in cases.digests(model.criteria)]
        with threads_for(len(cases) * model.surrogate.layout.values):
            code = propose(self.judge, situation, randoms, settings)
            if settings.refinement:
                code = refine(self.judge, situation, code, settings.refinement)
            code = settle(self.judge, situation, code)
        return {name: array[:count] for name, array in verdict(self.judge, cases, situation, code).items()}

    def save(self, folder: PathLike) -> "Planner":
        """Write the planner as a folder, whose audits stay. Returns it as stored, with all of them."""
        config, tensors = self.model.parts()
        config |= {"settings": asdict(self.settings), "notes": self.notes}
        with store.locked(folder):
            ledger = self.ledger.after(Ledger(**store.stored_ledger(folder)))
            store.save(folder, "control", config | {"ledger": asdict(ledger)}, tensors)
        return replace(self, ledger=ledger)

    @classmethod
    def load(cls, folder: PathLike, functions: Iterable[Function], device: torch.device) -> "Planner":
        """Read a folder that `save` wrote. `functions` supplies the task's Python functions again."""
        config, tensors = store.load(folder, "control")
        model = Model.restore(config, tensors, functions, device)
        return cls(model, Settings(**config["settings"]), Ledger(**config["ledger"]), config["notes"])
