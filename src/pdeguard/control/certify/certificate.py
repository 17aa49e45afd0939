"""Certificates, and the ledger that makes each further audit pay for its look."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from pdeguard.conformal.failure import confidence_of_look, failure_bound
from pdeguard.errors import InputError
from pdeguard.io.store import digest


@dataclass(frozen=True)
class Certificate:
    """A bound on the chance that the next accepted plan, for a case from the same source, is unsafe."""

    runs: int
    unsafe: int  # with the missing
    missing: int
    confidence: float
    failure_bound: float
    refused_share: float
    audit: int
    planner: str
    source: str

    def __str__(self) -> str:
        missing = f", counting {self.missing} with no outcome" if self.missing else ""
        return (
            f"Certified: with {100 * self.confidence:g}% confidence, an accepted plan is unsafe with "
            f"probability at most {100 * self.failure_bound:.3g}% ({self.unsafe} unsafe in {self.runs} runs"
            f"{missing}; audit {self.audit}). This covers open-loop plans for cases like those of "
            f"{self.source}, of which {100 * self.refused_share:.3g}% were refused, on the plant or "
            "simulator that replayed them, at the logged instants only."
        )


@dataclass(frozen=True)
class Outcomes:
    """What a replay shows of one batch of plans."""

    planner: str
    batch: str
    cases: int
    accepted: int
    safe: list[str]  # the digests of the cases
    unsafe: list[str]

    @property
    def missing(self) -> int:
        return self.accepted - len(self.safe) - len(self.unsafe)

    def tally(self, failed_before: set[str]) -> tuple[int, int]:
        """Failures and runs. A repeated case is no new evidence of safety, and no failure is forgotten."""
        failed = failed_before | set(self.unsafe)
        safe = Counter(self.safe)
        failures = len(self.unsafe) + self.missing + sum(n for case, n in safe.items() if case in failed)
        return failures, failures + len(safe.keys() - failed)


@dataclass
class Ledger:
    """Every audit of one model. The j-th spends 1 / (j (j + 1)) of the chance of being wrong."""

    audits: list[dict[str, Any]] = field(default_factory=list)
    failed_looks: int = 0  # searches for a margin that certified nothing

    @property
    def looks(self) -> int:
        return len(self.audits) + self.failed_looks

    def latest(self, planner: str) -> Certificate | None:
        own = [audit for audit in self.audits if audit["certificate"]["planner"] == planner]
        return Certificate(**own[-1]["certificate"]) if own else None

    def next_confidence(self, confidence: float) -> float:
        return confidence_of_look(self.looks + 1, confidence)

    def enter(
        self, outcomes: Outcomes, confidence: float, source: str, bound: float | None = None
    ) -> Certificate:
        """Certify from `outcomes`, and record it. A `bound` that was tested for replaces their own."""
        key = digest([asdict(outcomes), confidence, bound])
        own = [audit for audit in self.audits if audit["certificate"]["planner"] == outcomes.planner]
        cases = {*outcomes.safe, *outcomes.unsafe}
        for audit in own:
            if audit["key"] == key:
                return Certificate(**audit["certificate"])
            if audit["batch"] != outcomes.batch and (used := cases.intersection(audit["cases"])):
                raise InputError(
                    f"{len(used)} of these cases were in audit {audit['certificate']['audit']}, "
                    "whose outcome is known. Plan and replay fresh cases."
                )
        for audit in self.audits:
            if audit["batch"] != outcomes.batch and cases & {*audit["cases"]} and {*audit["unsafe"]} - cases:
                raise InputError(
                    f"These cases repeat audit {audit['certificate']['audit']} without those that failed in "
                    "it. Plan and replay fresh cases."
                )
        failures, runs = outcomes.tally({case for audit in own for case in audit["unsafe"]})
        certificate = Certificate(
            runs=runs,
            unsafe=failures,
            missing=outcomes.missing,
            confidence=confidence,
            failure_bound=bound or failure_bound(failures, runs, self.next_confidence(confidence)),
            refused_share=1 - outcomes.accepted / outcomes.cases,
            audit=self.looks + 1,
            planner=outcomes.planner,
            source=source,
        )
        record = {"key": key, "batch": outcomes.batch, "cases": sorted(cases), "unsafe": outcomes.unsafe}
        self.audits.append(record | {"certificate": asdict(certificate)})
        return certificate
