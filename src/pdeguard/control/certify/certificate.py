"""Certificates, and the ledger that makes each further audit pay for its look.

An audit of a loop takes its place in the ledger before its first episode is run, with all of them missing.
Episodes that come in can only turn a counted failure into a success, so no bound on the way is below the
whole sample's, and together they are one look.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pdeguard.conformal.failure import confidence_of_look, failure_bound
from pdeguard.errors import InputError
from pdeguard.io.store import digest


@dataclass(frozen=True)
class Certificate:
    """A bound on the chance that the next accepted plan or episode, from the same source, is unsafe.

    Attributes:
        runs: The accepted plans or the episodes that count as evidence.
        unsafe: Those that passed a limit, or are `missing`.
        missing: Those with no outcome, or with readings that the plant could not have given.
        confidence: The chance that this bound and all the model's others hold together.
        failure_bound: The bound, from 0 to 1.
        refused_share: The share of the cases that got no plan, of which the bound says nothing. For a loop,
            that of the steps that fell back on the best effort, which the bound includes.
        audit: Its place among the model's audits, from 1.
        planner: The identity of the planner or the controller that it covers.
        source: The name of the replay, or of the episodes.
        fault: The first implausible reading, if there was one.
        scope: "open loop", "closed loop" or "guard".
        steps: In each episode of a loop.
        guarding: The name of the controller whose moves were guarded.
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
    scope: str = "open loop"
    steps: int = 0
    guarding: str = ""

    def __str__(self) -> str:
        missing = f", counting {self.missing} with no outcome" if self.missing else ""
        refused = f"{100 * self.refused_share:.3g}%"
        if self.steps:
            subject, runs, believed = f"an episode of {self.steps} steps", "episodes", "counts"
            loop = f"the guard around {self.guarding!r}" if self.guarding else "this controller's closed loop"
            covers = (
                f"{loop}, for starts and targets like those of {self.source}, with its best effort applied "
                f"at the {refused} of steps that it refused, on the plant or simulator that ran them"
            )
        else:
            subject, runs, believed = "an accepted plan", "runs", "the plant could have given"
            covers = (
                f"open-loop plans for cases like those of {self.source}, of which {refused} were refused, "
                "on the plant or simulator that replayed them"
            )
        if self.fault:
            missing += f" that {believed}: {self.fault}"
        return (
            f"Certified: with {100 * self.confidence:g}% confidence, {subject} is unsafe with "
            f"probability at most {100 * self.failure_bound:.3g}% ({self.unsafe} unsafe in {self.runs} {runs}"
            f"{missing}; audit {self.audit}). This covers {covers}, at the logged instants only."
        )


@dataclass(frozen=True)
class Outcomes:
    """What a replay shows of one batch of plans, or what episodes show of a loop."""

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


@dataclass(frozen=True)
class Sample:
    """What is fixed before a loop's audit is run."""

    controller: str  # its identity
    episodes: int
    steps: int
    guarding: str


@dataclass(frozen=True)
class Verdict:
    """On an episode that has ended, or passed a limit."""

    name: str  # the digest of what the plant did
    safe: bool
    past_limit: bool
    fault: str  # why it is not safe, if it passed no limit
    steps: int
    refused: int


@dataclass
class Ledger:
    """Every audit of one model. The j-th spends 1 / (j (j + 1)) of the chance of being wrong."""

    audits: list[dict[str, Any]] = field(default_factory=list)
    failed_looks: int = 0  # searches for a margin that certified nothing

    @property
    def looks(self) -> int:
        return len(self.audits) + self.failed_looks

    def latest(self, planner: str, guarding: str = "") -> Certificate | None:
        """For the identity of a planner, or of a controller, alone or `guarding` another by that name."""
        begun = (Certificate(**audit["certificate"]) for audit in self.audits if audit.get("verdicts") != {})
        own = [found for found in begun if (found.planner, found.guarding) == (planner, guarding)]
        return own[-1] if own else None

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

    def open(self, sample: Sample) -> str:
        """Spend a look on episodes that are yet to be run. Returns the name of their batch."""
        batch = digest([asdict(sample), self.looks])[:12]
        record = {"key": batch, "batch": batch, "sample": asdict(sample), "verdicts": {}}
        self.audits.append(_settled(record, {}, self.looks + 1, 0.95, ""))
        return batch

    def sample(self, batch: str) -> Sample | None:
        """What was opened under this name."""
        return next((Sample(**audit["sample"]) for audit in self.audits if audit["key"] == batch), None)

    def settle(
        self, batch: str, verdicts: Mapping[str, Verdict], confidence: float, source: str
    ) -> Certificate:
        """Add verdicts, by their episodes' numbers, to an audit that was opened."""
        place = [audit["key"] for audit in self.audits].index(batch)
        opened = self.audits[place]
        news = {number: asdict(verdict) for number, verdict in verdicts.items()}
        record = _settled(opened, news, opened["certificate"]["audit"], confidence, source)
        if clash := self._clash(record, record["certificate"]["planner"]):
            raise InputError(f"{clash}. Open another audit, and run episodes from fresh starts.")
        self.audits[place] = record
        return Certificate(**record["certificate"])

    def after(self, earlier: "Ledger") -> "Ledger":
        """All of an `earlier` ledger, and then this one's further audits, which pay for their later place."""
        merged = Ledger(list(earlier.audits), earlier.failed_looks)
        known = {audit["key"]: place for place, audit in enumerate(earlier.audits)}
        for place, audit in enumerate(self.audits):
            old = Certificate(**audit["certificate"])
            if audit["key"] in known:
                if audit.get("verdicts"):
                    there = merged.audits[known[audit["key"]]]
                    merged.audits[known[audit["key"]]] = _settled(
                        there, audit["verdicts"], there["certificate"]["audit"], old.confidence, old.source
                    )
                continue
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


def _settled(
    record: dict[str, Any], news: dict[str, Any], look: int, confidence: float, source: str
) -> dict[str, Any]:
    """A loop's record with further verdicts, and its certificate. One that was not safe is never replaced."""
    kept = {number: verdict for number, verdict in record["verdicts"].items() if not verdict["safe"]}
    stored, sample = record["verdicts"] | news | kept, Sample(**record["sample"])
    verdicts = [Verdict(**stored[number]) for number in sorted(stored, key=int)]
    safe = [verdict.name for verdict in verdicts if verdict.safe]
    unsafe = [verdict.name for verdict in verdicts if verdict.past_limit]
    outcomes = Outcomes(sample.controller, record["batch"], sample.episodes, sample.episodes, safe, unsafe)
    failures, runs = outcomes.tally(set())
    steps = sum(verdict.steps for verdict in verdicts)
    certificate = Certificate(
        runs=runs,
        unsafe=failures,
        missing=outcomes.missing,
        confidence=confidence,
        failure_bound=failure_bound(failures, runs, confidence_of_look(look, confidence)),
        refused_share=sum(verdict.refused for verdict in verdicts) / max(steps, 1),
        audit=look,
        planner=sample.controller,
        source=source,
        fault=next((verdict.fault for verdict in verdicts if verdict.fault), ""),
        scope="guard" if sample.guarding else "closed loop",
        steps=sample.steps,
        guarding=sample.guarding,
    )
    found = {"cases": sorted({*safe, *unsafe}), "unsafe": unsafe, "certificate": asdict(certificate)}
    return record | found | {"verdicts": stored}
