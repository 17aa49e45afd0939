"""Audits: check that a replay is what this planner planned, count its failures, and certify."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal.failure import failure_bound
from pdeguard.control.certify import episodes
from pdeguard.control.certify.certificate import Certificate, Outcomes
from pdeguard.control.certify.digits import DIGITS, span_of
from pdeguard.control.certify.plan_id import PlanId, case_names, edited
from pdeguard.control.certify.plausibility import Sensors, copied, implausible
from pdeguard.control.certify.sensors import altered, predict, sensors_of, watches_of
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs, flat, tensor
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, as_array, require, without_infinities

if TYPE_CHECKING:
    from pdeguard.control.planner import Planner

START_TOLERANCE = 0.05  # of the logged range, between a run's first state and its case's, beyond noise
SCALES = (2.0, 1.5, 1.0, 0.7, 0.4, 0.0)  # of the margin, tried from cautious to bold


def certify(planner: Planner, replay: Mapping[str, Any], confidence: float, source: str) -> Certificate:
    """Bound a failure rate from a REPLAY of one whole PLANS file, or from EPISODES, in the ledger too."""
    if "episode_id" in replay:
        return episodes.certify(planner, replay, confidence, source)
    return planner.ledger.enter(outcomes(planner, replay), confidence, source)


def choose_margin(
    planner: Planner,
    cases: Mapping[str, Any],
    plant: Callable[[Arrays], Any],
    failure_rate: float,
    *,
    confidence: float = 0.95,
    scales: Sequence[float] = SCALES,
    seed: int = 0,
) -> Planner:
    """The planner with the smallest of the margins `scales` that certifies `failure_rate` (Learn then Test).

    Arguments:
        planner: The planner whose margin is scaled.
        cases: Fresh CASES, with `initial` (cases, ...) and any `target`, in physical units.
        plant: Takes the accepted rows of PLANS, and returns their true states (cases, steps + 1, ...), or a
            mapping with `state` and `output`.
        failure_rate: The most that the chance of an unsafe accepted plan may be.
        confidence: The chance that this bound holds.
        scales: Multiples of the margin. They are tried in this order, from cautious to bold, until one fails.
        seed: For the random numbers of the search.
    """
    if not 0 < failure_rate < 1 or not scales:
        raise InputError(f"Give a failure rate between 0 and 1, not {failure_rate}, and at least one scale.")
    level, passed = planner.ledger.next_confidence(confidence), None
    for scale in scales:
        candidate = planner.using(margin_scale=float(scale))
        plans = candidate.plan(cases, seed)
        failures = runs = 0
        if (accepted := plans["accepted"]).any():
            plans = {name: array[accepted] for name, array in plans.items() if array.ndim}
            response = plant(plans)
            seen = outcomes(
                candidate, plans | (dict(response) if isinstance(response, Mapping) else {"state": response})
            )
            failures, runs = seen.tally(set())
        if (bound := failure_bound(failures, runs, level)) > failure_rate:
            break
        passed = candidate, seen
    if passed is None:
        planner.ledger.failed_looks += 1
        raise InputError(
            f"Even {scale:g} times the margin does not certify {100 * failure_rate:g}%: {failures} unsafe in "
            f"{runs} accepted plans bound the rate by {100 * bound:.3g}%. Give more cases, or ask for less."
        )
    planner.ledger.enter(passed[1], confidence, "the margin's choice", bound=failure_rate)
    return passed[0]


@torch.no_grad()
def outcomes(planner: Planner, replay: Mapping[str, Any]) -> Outcomes:
    """Which accepted plans were safe, and which not. One with a NaN or implausible outcome is neither."""
    model, criteria = planner.model, planner.model.criteria
    layout = criteria.layout
    require(replay, ["state", "plan_id", "accepted", "control", "best_effort"], "REPLAY")
    cases = Cases.of(replay, criteria)

    def take(name: str, frames: int, shape: tuple[int, ...]) -> Tensor:
        wanted = (len(cases), frames, *shape)
        if name == "output" and name not in replay and not criteria.limits_output:
            return torch.full(wanted, torch.nan, dtype=torch.float64)
        require(replay, [name], "REPLAY")
        values = tensor({name: without_infinities(replay[name])}, name, "REPLAY", allow_nan=True)
        if values.shape != wanted:
            raise InputError(f"`{name}` has shape {tuple(values.shape)}, and these plans need {wanted}.")
        return values.to(torch.float64, copy=True)

    control, planned = (take(name, layout.steps, layout.control) for name in ("control", "best_effort"))
    state, output = (take(name, layout.steps + 1, getattr(layout, name)) for name in ("state", "output"))
    ids, accepted = _check_ids(planner, replay, cases, planned.numpy())
    not_run = flat(state)[:, 1:].isnan().all((1, 2)) & flat(control).isnan().all((1, 2))
    _refuse(
        accepted & ~not_run & altered(model, control, planned),
        "have a control that is not the planned one",
        "Replay the plans as they are; if the plant rounds set-points, state [control] resolution.",
    )

    # A first frame that was not recorded again is the case's own, which was checked when it was accepted.
    start = cases.state[:, -1:]
    offset = flat(state[:, :1] - start)[:, 0].numpy()
    state[:, :1] = start.where(state[:, :1].isnan(), state[:, :1])
    runs = Runs(state, control, output, cases.forecast, cases.target, cases.in_force, cases.phase)
    later = criteria.scores(runs)
    failed = accepted & ((criteria.scores(runs, first=0) > 0).any(1) | (later > 0).any(1))
    safe = accepted & (later <= 0).all(1) & ~failed & ~not_run

    faults: list[str] = []
    if safe.any():
        sensors = sensors_of(model)
        _refuse(
            safe & _starts_elsewhere(offset, flat(start)[:, 0].numpy(), sensors["state"]),
            "do not start from their case's initial state",
            "Check that `state` is in the plans' order and units.",
        )
        # Failed runs still show how a sensor behaves, but no finding on them can change their count.
        rows = accepted & ~not_run
        reasons = np.full(len(cases), "", object)
        for name, known in sensors.items():
            if f"predicted_{name}" in replay:
                predicted = take(f"predicted_{name}", layout.steps + 1, getattr(layout, name))[rows]
            else:
                predicted = getattr(predict(model, cases[rows], planned[rows]), name)
            evidence = flat(getattr(runs, name)[rows]).numpy(), flat(predicted).numpy()
            watches = watches_of(model, name)
            _refuse(
                safe & rows.masked_scatter(rows, torch.from_numpy(copied(*evidence, known, watches))),
                f"have a `{name}` that is a copy of `predicted_{name}`",
                "Give what the plant or its simulator did.",
            )
            found = implausible(*evidence, known, watches)
            reasons[rows.numpy()] = np.where(found != "", found, reasons[rows.numpy()])
        suspect = safe & torch.from_numpy(reasons != "")
        faults = [f"in row {row}, {reasons[row]}" for row in suspect.nonzero().flatten().tolist()]
        if 2 * len(faults) > safe.sum() and not failed.any():  # nothing is lost by asking for a better file
            raise InputError(
                f"{len(faults)} rows of REPLAY have readings that the plant could not have given: "
                f"{faults[0]}. Check the units and the sensors, and leave empty what was not measured."
            )
        safe &= ~suspect

    def named(chosen: Tensor) -> list[str]:
        return sorted(ids[row].case for row in chosen.nonzero().flatten().tolist())

    first = ids[0]
    as_saved = (name for name, kept in zip(case_names(model, cases), accepted, strict=True) if kept)
    return Outcomes(
        first.planner,
        first.batch,
        first.cases,
        first.accepted,
        named(safe),
        named(failed),
        faults=faults,
        rounded=sorted(set(as_saved) - {plan.case for plan in ids}),
    )


def _check_ids(
    planner: Planner, replay: Mapping[str, Any], cases: Cases, planned: np.ndarray
) -> tuple[list[PlanId], Tensor]:
    """Each row's id, and whether it was accepted."""
    texts, accepted = np.asarray(replay["plan_id"]).astype(str), as_array(replay["accepted"]).astype(bool)
    if not texts.shape == accepted.shape == (len(cases),):
        raise InputError(
            f"REPLAY has {len(cases)} cases, {texts.size} ids and {accepted.size} verdicts. Keep all."
        )
    parsed = [PlanId.read(text) for text in texts]
    foreign = [
        plan is None or plan.sealed(planner.fingerprint, kept) != text
        for plan, text, kept in zip(parsed, texts, accepted, strict=True)
    ]
    advice = "Add `state` to the PLANS file and change nothing else"
    _refuse(
        torch.tensor(foreign),
        "were not planned by this model as it now is, or were edited afterwards",
        f"{advice}.",
    )
    ids = [plan for plan in parsed if plan]
    _refuse(
        torch.from_numpy(edited(planner.model, ids, cases, planned)),
        "have a case or a `best_effort` that was edited after planning",
        f"{advice}, and save it with at least {DIGITS} significant digits.",
    )
    repeated = torch.ones(len(ids), dtype=torch.bool)
    repeated[np.unique(texts, return_index=True)[1]] = False
    _refuse(repeated, "are repeated", "Give each plan once.")
    batches = {(plan.planner, plan.batch, plan.accepted) for plan in ids}
    if len(batches) > 1:
        raise InputError(f"REPLAY mixes {len(batches)} PLANS files. Plan an audit's cases in one call.")
    return ids, torch.from_numpy(accepted)


def _starts_elsewhere(offset: np.ndarray, initial: np.ndarray, sensors: Sensors) -> Tensor:
    """The rows whose first reading, `offset` from the case's (cases, values), is off by more than noise."""
    span, given = span_of(sensors.logged), ~np.isnan(offset).all(1)
    gap = np.sqrt(np.mean(np.nan_to_num(offset / span) ** 2, 1))
    noise = np.median(gap[given]) if given.any() else 0.0
    if noise > np.sqrt(np.mean(np.var(initial / span, 0))) / 2:  # about as near to any other case's start
        noise = np.median(sensors.typical_error / span)
    return torch.from_numpy(gap > START_TOLERANCE + 6 * noise)


def _refuse(rows: Tensor, fault: str, advice: str) -> None:
    if rows.any():
        raise InputError(
            f"{int(rows.sum())} rows of REPLAY {fault} (the first is row {int(rows.nonzero()[0])}). {advice}"
        )
