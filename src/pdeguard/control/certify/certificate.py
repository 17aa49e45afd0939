"""Certificates, and the ledger that makes each further audit pay for its look."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pdeguard.conformal.failure import confidence_of_look, failure_bound
from pdeguard.errors import InputError
from pdeguard.io.store import digest


@dataclass(frozen=True)
class Certificate:
    """A bound on the chance that the next accepted plan, for a case from the same source, is unsafe.

    Attributes:
        runs: The accepted plans that count as evidence.
        unsafe: Those that passed a limit, or are `missing`.
        missing: Those with no outcome, or with readings that the plant could not have given.
        confidence: The chance that this bound and all the model's others hold together.
        failure_bound: The bound, from 0 to 1.
        refused_share: The share of the cases that got no plan, of which the bound says nothing.
        audit: Its place among the model's audits, from 1.
        planner: The identity of the planner that it covers.
        source: The name of the replay.
        fault: The first implausible reading, if there was one.
    """

    runs: int
    unsafe: int
    missing: int
    confidence: float
    failure_bound: float
    refused_share: float
    audit: int
    planner: str
    source: str
    fault: str = ""

    def __str__(self) -> str:
        missing = f", counting {self.missing} with no outcome" if self.missing else ""
        if self.fault:
            missing += f" that the plant could have given: {self.fault}"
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
    faults: list[str] = field(default_factory=list)  # of the runs with implausible readings
    rounded: list[str] = field(default_factory=list)  # the cases' digests as saved, where they differ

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
        evidence = [outcomes.planner, outcomes.batch, outcomes.accepted, outcomes.safe, outcomes.unsafe]
        record: dict[str, Any] = {
            "key": digest([evidence, confidence, bound]),
            "batch": outcomes.batch,
            "cases": sorted({*outcomes.safe, *outcomes.unsafe}),
            "unsafe": outcomes.unsafe,
            "rounded": outcomes.rounded,
        }
        for audit in self.audits:
            if audit["key"] == record["key"]:
                return Certificate(**audit["certificate"])
        if clash := self._clash(record, outcomes.planner):
            raise InputError(f"{clash}. Plan and replay fresh cases.")
        failures, runs = outcomes.tally(self._failed(outcomes.planner))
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
            fault=next(iter(outcomes.faults), ""),
        )
        self.audits.append(record | {"certificate": asdict(certificate)})
        return certificate

    def after(self, earlier: "Ledger") -> "Ledger":
        """All of an `earlier` ledger, and then this one's further audits, which pay for their later place."""
        merged = Ledger(list(earlier.audits), earlier.failed_looks)
        known = {audit["key"] for audit in earlier.audits}
        for place, audit in enumerate(self.audits):
            if audit["key"] in known:
                continue
            old = Certificate(**audit["certificate"])
            if clash := merged._clash(audit, old.planner):
                raise InputError(
                    f"This planner's audit {old.audit} cannot join those in the folder. {clash}. "
                    "Save it in another folder."
                )
            news = merged._failed(old.planner) - Ledger(self.audits[: place + 1])._failed(old.planner)
            unsafe = old.unsafe + len(news.intersection(audit["cases"]))
            merged.failed_looks = max(merged.failed_looks, old.audit - 1 - place)
            bound = failure_bound(unsafe, old.runs, merged.next_confidence(old.confidence))
            new = replace(
                old, unsafe=unsafe, audit=merged.looks + 1, failure_bound=max(bound, old.failure_bound)
            )
            merged.audits.append(audit | {"certificate": asdict(new)})
        merged.failed_looks = max(merged.failed_looks, self.failed_looks)
        return merged

    def _failed(self, planner: str) -> set[str]:
        own = (audit for audit in self.audits if audit["certificate"]["planner"] == planner)
        return {case for audit in own for case in audit["unsafe"]}

    def _clash(self, record: dict[str, Any], planner: str) -> str:
        """How a new audit's cases may have been picked by their known outcomes, or an empty text."""
        cases, picked = set(record["cases"]), ""
        for audit in self.audits:
            used = cases.intersection([*audit["cases"], *audit.get("rounded", [])])
            if audit["batch"] == record["batch"] or not used:
                continue
            number = audit["certificate"]["audit"]
            if audit["certificate"]["planner"] == planner:
                return f"{len(used)} of these cases were in audit {number}, whose outcome is known"
            if {*audit["unsafe"]} - cases and len(used) < len(audit["cases"]):
                picked = f"These cases repeat audit {number} without those that failed in it"
        return picked
