"""A plan's id. It ties the plan to its planner, its case, its control and the batch that it was planned in.

The id is `planner-batch-row-cases-accepted-seal`. Any one row of a replay thus says how many accepted plans
there should be. The seal is a hash that catches edits and mix-ups; it is no defence against a forger.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np

from pdeguard.io.store import digest

PATTERN = re.compile(r"p([0-9a-f]{12})-([0-9a-f]{12})-(\d{1,9})-(\d{1,9})-(\d{1,9})-[0-9a-f]{12}")


@dataclass(frozen=True)
class Ticket:
    planner: str
    batch: str
    row: int
    cases: int
    accepted: int

    def sealed(self, fingerprint: str, case: str, control: np.ndarray, accepted: bool) -> str:
        content = hashlib.sha256((control.astype(np.float32) + 0.0).tobytes()).hexdigest()
        seal = digest([astuple(self), fingerprint, case, content, bool(accepted)])[:12]
        return "p" + "-".join([*map(str, astuple(self)), seal])

    @classmethod
    def read(cls, text: str) -> "Ticket | None":
        match = PATTERN.fullmatch(text)
        return cls(match[1], match[2], int(match[3]), int(match[4]), int(match[5])) if match else None


def issue(fingerprint: str, planner: str, cases: list[str], plans: Mapping[str, np.ndarray]) -> np.ndarray:
    """The id of each plan of a batch, given the digests of its cases."""
    batch, accepted = digest([planner, cases])[:12], plans["accepted"]
    tickets = (Ticket(planner, batch, row, len(cases), int(accepted.sum())) for row in range(len(cases)))
    rows = zip(tickets, cases, plans["best_effort"], accepted, strict=True)
    return np.array([ticket.sealed(fingerprint, case, control, kept) for ticket, case, control, kept in rows])
