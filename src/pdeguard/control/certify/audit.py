"""Audits: check that a replay is what this planner planned, count its failures, and certify."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal.failure import failure_bound
from pdeguard.control.certify.certificate import Certificate, Outcomes
from pdeguard.control.certify.plan_id import Ticket
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs, flat, tensor
from pdeguard.control.planner import Planner
from pdeguard.control.task.criteria import spread
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, as_array, require, without_infinities

ROUNDING, COARSEST_ROUNDING = 1e-3, 0.02  # of an actuator's logged range
START_TOLERANCE = 0.25  # between a run's first state and its case's, beside a typical state's 1
PAST_LUCK = 16  # values that match to the last bit
SCALES = (2.0, 1.5, 1.0, 0.7, 0.4, 0.0)


def certify(planner: Planner, replay: Mapping[str, Any], confidence: float, source: str) -> Certificate:
    """Bound the planner's failure rate from a REPLAY of one whole PLANS file, and enter it in the ledger."""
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

    `plant` takes the accepted rows of PLANS, and returns their true states, or a mapping with `state` and
    `output`. Margins are tried in the order given, from cautious to bold, until one fails.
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
    """Which accepted plans were safe, and which not. One with a NaN outcome is neither, and so missing."""
    criteria, layout = planner.model.criteria, planner.model.surrogate.layout
    require(replay, ["state", "plan_id", "accepted", "control", "best_effort"], "REPLAY")
    cases = Cases.of(replay, criteria)
    digests = cases.digests(criteria)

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
    ticket, accepted = _check_tickets(planner, replay, digests, planned.numpy())
    not_run = flat(state)[:, 1:].isnan().all((1, 2)) & flat(control).isnan().all((1, 2))
    _refuse(
        accepted & ~not_run & _altered(planner, control, planned),
        "have a control that is not the planned one",
        "Replay the plans as they are; if the plant rounds set-points, state [control] resolution.",
    )

    start = cases.state[:, -1:]
    codec = planner.model.surrogate.coding.state
    gap = (flat(state[:, :1] - start)[:, 0] / codec.scale.cpu()).nan_to_num().norm(dim=1)
    _refuse(
        accepted & (gap > START_TOLERANCE),
        "do not start from their case's initial state",
        "Check that `state` is in the plans' order and units.",
    )
    for name, true in (("state", state), ("output", output)):
        if f"predicted_{name}" in replay:
            predicted = take(f"predicted_{name}", layout.steps + 1, getattr(layout, name))
            _refuse(
                _copied(true, predicted, accepted),
                f"have a `{name}` that is a copy of `predicted_{name}`",
                "Give what the plant or its simulator did.",
            )

    # A first frame that was not recorded again is the case's own, which was checked when it was accepted.
    state[:, :1] = start.where(state[:, :1].isnan(), state[:, :1])
    runs = Runs(state, control, output, cases.forecast, cases.target)
    later = criteria.scores(runs)
    failed = (criteria.scores(runs, first=0) > 0).any(1) | (later > 0).any(1)
    safe = (later <= 0).all(1) & ~failed & ~not_run

    def named(rows: Tensor) -> list[str]:
        return sorted(digests[i][:16] for i in (rows & accepted).nonzero().flatten().tolist())

    return Outcomes(ticket.planner, ticket.batch, ticket.cases, ticket.accepted, named(safe), named(failed))


def _check_tickets(
    planner: Planner, replay: Mapping[str, Any], digests: list[str], planned: np.ndarray
) -> tuple[Ticket, Tensor]:
    """The batch's ticket, and which rows were accepted."""
    ids, accepted = np.asarray(replay["plan_id"]).astype(str), as_array(replay["accepted"]).astype(bool)
    if not ids.shape == accepted.shape == (len(digests),):
        raise InputError(
            f"REPLAY has {len(digests)} cases, {ids.size} ids and {accepted.size} verdicts. Keep all."
        )
    tickets = [Ticket.read(text) for text in ids]
    foreign = [
        ticket is None or ticket.sealed(planner.fingerprint, digests[i], planned[i], accepted[i]) != ids[i]
        for i, ticket in enumerate(tickets)
    ]
    _refuse(
        torch.tensor(foreign),
        "were not planned by this model as it now is, or were edited afterwards",
        "Add `state` to the PLANS file and change nothing else.",
    )
    repeated = torch.ones(len(ids), dtype=torch.bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    _refuse(repeated, "are repeated", "Give each plan once.")
    batches = {replace(ticket, row=0) for ticket in tickets if ticket}
    if len(batches) > 1:
        raise InputError(f"REPLAY mixes {len(batches)} PLANS files. Plan an audit's cases in one call.")
    return batches.pop(), torch.from_numpy(accepted)


def _copied(true: Tensor, predicted: Tensor, accepted: Tensor) -> Tensor:
    """The accepted rows that equal their prediction in more values than a good model would by luck."""
    same = accepted & (true == predicted)[:, 1:].reshape(len(true), -1).all(1)
    telling = (flat(predicted).diff(dim=1) != 0).sum((1, 2))
    return same & ((telling[same].sum() if same.equal(accepted) else telling) >= PAST_LUCK)


def _altered(planner: Planner, control: Tensor, planned: Tensor) -> Tensor:
    """The rows whose control differs from the plan by more than a plant's rounding of set-points."""
    layout, (low, high) = planner.model.surrogate.layout, planner.model.support.control.cpu()
    control, span = flat(control), (high - low).where(high > low, high.abs())
    gap = (control - flat(planned)).abs()
    stated = spread(planner.task.control.resolution or 0.0, layout.control, "[control] resolution").flatten()
    single = torch.finfo(torch.float32).eps * control.abs()
    near = gap <= torch.maximum(stated, ROUNDING * span) + single
    place = 10 ** (COARSEST_ROUNDING * span).log10().floor()
    for unit in (place, place / 10):  # rounded or cut to some decimal place
        near |= (gap <= unit) & ((control - unit * (control / unit).round()).abs() < 1e-3 * unit + single)
    return ~near.flatten(1).all(1)


def _refuse(rows: Tensor, fault: str, advice: str) -> None:
    if rows.any():
        raise InputError(
            f"{int(rows.sum())} rows of REPLAY {fault} (the first is row {int(rows.nonzero()[0])}). {advice}"
        )
