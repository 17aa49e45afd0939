"""A plan's id. It ties the plan to its planner, its case, its control and the batch that it was planned in.

A hash of the numbers would not survive a spreadsheet's rounding, so the id holds a sketch of them instead:

    s = W (x − low) / span,

where x is the case or the control, low and span are its logged range, and W has two rows of random weights
±[1, 2]. Rounding each xᵢ to a unit uᵢ moves s by at most Σ|wᵢuᵢ| / 2 spanᵢ, and by Hoeffding's inequality
hardly ever by more than 7 ‖w u / 2 span‖. A larger move is an edit. The digits of a replay show its uᵢ, so a
file that kept all its digits is held to single precision.

A seal, which is a hash, covers the id's own fields. It catches mix-ups, and is no defence against a forger.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from pdeguard.control.certify.digits import SINGLE, saving_unit, span_of
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import flat
from pdeguard.io.store import digest

if TYPE_CHECKING:
    from pdeguard.control.model import Model

PATTERN = re.compile(
    r"p(\w{12})-(\w{12})-(\d{1,9})-(\d{1,9})-(\d{1,9})-(\w{16})-([0-9a-f]{32})-\w{12}", re.ASCII
)
DEVIATIONS = 7  # rounding passes this with a chance under 2 exp(−7² / 2) = 5e-11
RANGES = {"forecast": "disturbance", "in_force": "control"}  # other parts of a case have their own names'

Group = list[tuple[np.ndarray, np.ndarray]]  # values (cases, frames, n), each with their logged range (2, n)


@dataclass(frozen=True)
class PlanId:
    """The fields of an id. Any one row of a replay says how many accepted plans there should be."""

    planner: str  # its identity
    batch: str
    row: int
    cases: int
    accepted: int
    case: str  # the start of its digest, as it was planned
    sketch: str  # of the case and then of the control, as four float32

    def sealed(self, fingerprint: str, accepted: bool) -> str:
        """The id as text, sealed with the model's fingerprint and the plan's verdict."""
        seal = digest([astuple(self), fingerprint, bool(accepted)])[:12]
        return "p" + "-".join([*map(str, astuple(self)), seal])

    @classmethod
    def read(cls, text: str) -> Self | None:
        """The fields of a text that has the form of an id. Its seal is not checked."""
        if not (match := PATTERN.fullmatch(text)):
            return None
        return cls(match[1], match[2], int(match[3]), int(match[4]), int(match[5]), match[6], match[7])


def case_names(model: Model, cases: Cases) -> list[str]:
    """What ids and ledgers call each case."""
    return [text[:16] for text in cases.digests(model.criteria)]


def issue(
    model: Model, fingerprint: str, planner: str, cases: Cases, plans: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The id of each plan of a batch, from its `accepted` (cases,) and `best_effort` (cases, steps, ...)."""
    names, accepted = case_names(model, cases), plans["accepted"]
    batch, count = digest([planner, names])[:12], int(accepted.sum())
    sketches = np.hstack([_sketch(group) for group in _groups(model, cases, plans["best_effort"])]).astype(
        ">f4"
    )
    ids = (
        PlanId(planner, batch, row, len(names), count, name, sketches[row].tobytes().hex())
        for row, name in enumerate(names)
    )
    return np.array([plan.sealed(fingerprint, accepted[plan.row]) for plan in ids])


def edited(model: Model, ids: list[PlanId], cases: Cases, planned: np.ndarray) -> np.ndarray:
    """Whether each case, or its `planned` control, differs from its id's by more than rounding."""
    issued = np.array([np.frombuffer(bytes.fromhex(plan.sketch), ">f4") for plan in ids], float)
    groups = _groups(model, cases, planned)
    sketches, tolerance = (np.hstack(list(map(measure, groups))) for measure in (_sketch, _tolerance))
    return ~(np.abs(sketches - issued) <= tolerance + SINGLE * np.abs(issued)).all(1)


def _groups(model: Model, cases: Cases, control: np.ndarray) -> list[Group]:
    """What is sketched of the cases, and of their controls."""
    parts, criteria = cases.tensors(), model.criteria
    case = [
        (flat(part if name != "in_force" else part[:, None]), getattr(model.support, RANGES.get(name, name)))
        for name, part in parts.items()
        if name not in ("target", "phase")
    ]
    if cases.phase is not None:
        case.append((cases.phase[:, None, None], torch.tensor([[0.0], [1.0]])))
    if cases.target is not None:  # of which only the values that are read matter
        logged = getattr(model.support, criteria.wanted.of).cpu().double()
        case.append((criteria.read(cases.target), criteria.wanted.pick(logged[None])[0]))
    return [
        [(values.double().numpy(), logged.cpu().double().numpy()) for values, logged in group]
        for group in (case, [(flat(torch.tensor(control)), model.support.control)])
    ]


def _sketch(group: Group) -> np.ndarray:
    """s, (cases, 2). A value that was not given counts as one far outside the logs."""
    scaled = ((values - logged[0]) / span_of(logged) for values, logged in group)
    x = np.hstack([np.nan_to_num(part, nan=-10.0).reshape(len(part), -1) for part in scaled])
    return x @ _weights(x.shape[1])


def _tolerance(group: Group) -> np.ndarray:
    """How far rounding may have moved s."""
    units = (saving_unit(values, span_of(logged)) / span_of(logged) for values, logged in group)
    error = np.hstack([np.nan_to_num(part).reshape(len(part), -1) for part in units]) / 2 + SINGLE
    weights = _weights(error.shape[1])
    return np.minimum(2 * error @ np.abs(weights), DEVIATIONS * np.sqrt(error**2 @ weights**2))


def _weights(count: int) -> np.ndarray:
    """Wᵀ. Unlike a random generator's stream, a hash is the same in every release of every library."""
    uniform = np.frombuffer(hashlib.shake_128(b"plan").digest(8 * count), "<i4").reshape(-1, 2) / 2**31
    return uniform + np.sign(uniform)
