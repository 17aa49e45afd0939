"""The planner: cases in, plans and refusals out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.control import safediffcon, storage
from pdeguard.control.certify import plan_id
from pdeguard.control.certify.certificate import Certificate, Ledger
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.logs import logs_of
from pdeguard.control.data.runs import padded
from pdeguard.control.loop import Loop
from pdeguard.control.model import Model
from pdeguard.control.models.coding import fits_program
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.descent import refine
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.optimize.programmed import programmed
from pdeguard.control.optimize.quadratic import Program
from pdeguard.control.optimize.switching import settle
from pdeguard.control.optimize.verdict import verdict
from pdeguard.control.proposals.diffusion import tokens
from pdeguard.control.proposals.splicing import DRAWS, splice
from pdeguard.control.safety.diagnostics import Account
from pdeguard.control.settings import Settings
from pdeguard.control.task.sections import Function, Task
from pdeguard.control.validation import Validation, predict
from pdeguard.errors import InputError
from pdeguard.io import store
from pdeguard.io.arrays import Arrays, as_array, check_size, joined
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import Columns
from pdeguard.io.plans import read_cases
from pdeguard.progress import announce
from pdeguard.training.threads import threads_for

BATCH, BATCH_VALUES = 256, 2**22  # cases planned together, and the predicted values that they may hold
GPU_BATCHES, GPU_STEPS = 16, 2**17  # a GPU takes so many batches at once, up to so many steps of 16 kB each
SEARCH = "0.3.0"  # the last release to change a stored planner's plans; changing it voids every certificate
REPLACED = ("state", "output")  # of a replay that is given as cases
PROGRAM_SHARE = 10  # iterations of descent that one of the quadratic program stands for

Source = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Planner:
    """A trained `model`, the `settings` that it plans with, and the `ledger` of its audits.

    Its `notes` say what reading the logs left out.
    """

    model: Model
    settings: Settings
    ledger: Ledger = field(default_factory=Ledger)
    notes: list[str] = field(default_factory=list)

    @property
    def task(self) -> Task:
        return self.model.task

    @cached_property
    def fingerprint(self) -> str:
        return storage.fingerprint(self.model)

    @cached_property
    def account(self) -> Account:
        """Its error on held-out runs, its margin, and whether the logs support the task."""
        return Account.of(self.model)

    @cached_property
    def loop(self) -> Loop:
        """What its controllers share."""
        return Loop.of(self.model.for_a_loop, self.settings)

    def using(self, **settings: Any) -> "Planner":
        """The same model with some `settings` changed, by name. A certificate does not carry over."""
        return replace(self, settings=replace(self.settings, **settings))

    def identity(self, seed: int) -> str:
        """A hash of all that decides a plan besides its case. A certificate belongs to one identity."""
        return store.digest([self.fingerprint, asdict(self.settings), seed, SEARCH])[:12]

    def certificate(self, seed: int = 0) -> Certificate | None:
        """The certificate of the latest audit of this very planner with this `seed`, if it has had one."""
        return self.ledger.latest(self.identity(seed))

    def assurance(self, seed: int = 0) -> str:
        """What can be said of the safety of an accepted plan that was made with this `seed`."""
        if certificate := self.certificate(seed):
            return str(certificate)
        if obstacles := self.model.findings.obstacles:
            return f"The logs may not support this task, so plans are refused: {obstacles[0]}"
        return (
            f"The {100 * self.task.margin.coverage:g}% margin is an estimate from logs. "
            "For a bound on the failure rate, replay these plans and run `pdeguard control certify`."
        )

    def plan(self, cases: Source, seed: int = 0, *, run: Callable[..., Iterable[Arrays]] = map) -> Arrays:
        """PLANS for CASES. A plan depends on its case, the planner and the seed, and not on the other cases.

        Arguments:
            cases: A file, or arrays in physical units: `initial` (cases, ...), and all that the task needs.
            seed: For the random numbers of the search.
            run: Maps a function over batches of the cases, and may do so on other machines.
        """
        if not 0 <= seed < 2**63:
            raise InputError(f"The seed must be a whole number from 0, not {seed}.")
        model, layout, cases = self.model, self.model.plant.layout, self._cases(cases)
        if not (model.diffusion or self.settings.refinement):
            raise InputError(
                "This planner has no diffusion model, so it needs refinement. Train it with "
                "method='safediffcon'."
            )
        parsed = Cases.of(cases, model.criteria)
        check_size(f"{len(parsed):,} plans", 16 * len(parsed) * layout.values)
        size, pieces = max(1, min(BATCH, BATCH_VALUES // (layout.values * layout.substeps))), []
        if model.plant.device.type != "cpu":
            size = max(size, min(GPU_BATCHES * size, GPU_STEPS // layout.steps))
        histories = parsed.history.clamp_max(model.plant.memory)
        groups = [
            rows
            for history in histories.unique()
            for rows in (histories == history).nonzero().flatten().split(size)
        ]
        for piece in run(partial(self._plan, seed=seed), (parsed[rows] for rows in groups)):
            pieces.append(piece)
            announce("Planning", len(pieces) / len(groups))
        plans = {name: array[torch.cat(groups).argsort().numpy()] for name, array in joined(pieces).items()}
        plans["plan_id"] = plan_id.issue(model, self.fingerprint, self.identity(seed), parsed, plans)
        return {name: as_array(array) for name, array in cases.items() if name not in REPLACED} | plans

    def predict(self, cases: Source) -> Arrays:
        """PREDICTION: the response to your own controls, with a band at the task's coverage on each edge.

        Arguments:
            cases: CASES with a `control` (cases, steps, ...) of any length, and no need of a target.

        Returns:
            The cases' arrays; `predicted_state`, `lower_state` and `upper_state` (cases, steps + 1, ...), and
            the same for any output; `flagged` for a case outside the logs, and its `reason`.
        """
        cases = self._cases(cases)
        return {name: as_array(array) for name, array in cases.items() if name not in REPLACED} | predict(
            self.model, cases
        )

    def validate(self, runs: Source, table: Columns | None = None) -> Validation:
        """Compare the model with logs that it was not trained on, beside ARX and holding the last reading.

        Arguments:
            runs: RUNS of any length, as for training.
            table: The file's columns, where they differ from the task's.
        """
        return Validation.of(self.model, self.logs(runs, table))

    def logs(self, runs: Source, table: Columns | None = None) -> Mapping[str, Any]:
        """More logs of this plant, at the interval that it was trained at."""
        table, interval = table or self.task.table, self.model.findings.interval
        if not isinstance(runs, Mapping) and interval:
            table = (table or Columns()).model_copy(update={"interval": interval})
        return logs_of(runs, table)

    def _cases(self, cases: Source) -> Mapping[str, Any]:
        return cases if isinstance(cases, Mapping) else read_cases(cases, self.task.table)

    @torch.no_grad()
    def _plan(self, cases: Cases, seed: int) -> Arrays:
        model, count, cases = self.model, len(cases), cases[padded(torch.arange(len(cases)))]
        problem, estimate = (
            model.problem(self.settings, int(cases.history.min())),
            model.plant.estimate(cases),
        )
        randoms = [np.random.default_rng([int(digest, 16), seed]) for digest in cases.digests(model.criteria)]
        with threads_for(len(cases) * model.plant.layout.values):
            control = self._search(problem, estimate, randoms, count)
            return verdict(problem, cases[:count], estimate[:count], control, model.findings.obstacles)

    def _search(
        self, problem: PlanningProblem, estimate: Estimate, randoms: list[np.random.Generator], count: int
    ) -> Tensor:
        """The best control found for the first `count` cases. The rest are padding."""
        plant, iterations = problem.plant, self.settings.refinement
        # With a token for each step, one case has rows enough, and its padding would cost the most.
        proposed = count if tokens(problem.criteria) > 1 else len(estimate)
        code, pending = self._propose(problem, estimate[:proposed], randoms[:proposed]), torch.arange(count)
        box = plant.dynamics.box if iterations and fits_program(problem.criteria, plant.coding) else None
        if box is not None:
            control, again = programmed(
                Program(problem, box),
                estimate[:count],
                code[:count],
                randoms,
                -(-iterations // PROGRAM_SHARE),
            )
            code = plant.coding.control.encode(control)
            # Descent also sees how the margin changes with the plan.
            pending = pending[again]
        if iterations and len(pending) and not self.model.findings.obstacles:
            part, start = estimate[pending], code[pending]
            code[pending] = refine(problem, part, start, iterations)
            if box is not None:
                code[pending] = problem.better(part, code[pending], start)
        code = settle(problem, estimate, code[padded(torch.arange(count))])[:count]
        return plant.decoder.whole("control", code.nan_to_num(0.0, 0.0, 0.0))

    def _propose(
        self, problem: PlanningProblem, estimate: Estimate, randoms: list[np.random.Generator]
    ) -> Tensor:
        """The code of each case's best start: a sample, a join of logged controls, or else their mean."""
        settings, plant = self.settings, problem.plant
        codes = [safediffcon.sample(problem, estimate, randoms, settings)] if problem.diffusion else []
        if settings.joins and len(problem.prior.library):
            draws = torch.from_numpy(np.stack([random.random((settings.joins, DRAWS)) for random in randoms]))
            codes.append(splice(problem, estimate, draws.to(problem.prior.library))[:, None])
        if not codes:
            return estimate.given.new_zeros(len(estimate), plant.layout.steps, plant.coding.control.rank)
        return problem.best(estimate, torch.cat(codes, 1))

    def save(self, folder: PathLike) -> "Planner":
        """Write the planner as a folder, whose audits stay. Returns it as stored, with all of them."""
        config, tensors = storage.parts(self.model)
        config |= {"settings": asdict(self.settings), "notes": self.notes}
        with store.locked(folder):
            ledger = self.ledger.after(Ledger(**store.stored_ledger(folder)))
            store.save(folder, "control", config | {"ledger": asdict(ledger)}, tensors)
        return replace(self, ledger=ledger)

    @classmethod
    def load(cls, folder: PathLike, functions: Iterable[Function], device: torch.device) -> "Planner":
        """Read a folder that `save` wrote. `functions` supplies the task's Python functions again."""
        stored = store.read(folder, "control")
        model, config = storage.restore(stored, list(functions), device), stored.config
        return cls(model, Settings(**config["settings"]), Ledger(**config["ledger"]), config["notes"])
