"""Audits of a loop: which of its whole episodes were safe.

An episode's id names its audit and its place there, and seals its record. The seal catches mix-ups and edits,
and is no defence against a forger.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pdeguard.conformal.failure import check_confidence
from pdeguard.control.certify.certificate import Certificate, Sample, Verdict
from pdeguard.control.certify.plausibility import followed, implausible
from pdeguard.control.certify.sensors import altered, predict_each_step, sensors_of, watches_of
from pdeguard.control.data.runs import Runs, flat
from pdeguard.control.task.criteria import Criteria
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, as_array, numeric, require
from pdeguard.io.store import digest

if TYPE_CHECKING:
    from pdeguard.control.model import Model
    from pdeguard.control.planner import Planner

PATTERN = re.compile(r"e(\w{12})-(\d{1,9})-\w{12}", re.ASCII)
HAPPENED = ("state", "output", "control", "disturbance", "target", "phase")  # the same in a repeated episode
NEEDED = ("state", "control", "best_effort", "predicted_state", "accepted", "steps", "ended", "phase")
SEALED = (*sorted({*HAPPENED, *NEEDED}), "proposed")


def episode_id(fingerprint: str, batch: str, number: int, episode: Arrays) -> str:
    """The id of one episode's record, in a model's audit."""
    return f"e{batch}-{number}-{digest([fingerprint, batch, number, _hash(episode, SEALED)])[:12]}"


def identified(planner: Planner, arrays: Mapping[str, Any]) -> tuple[str, Sample, list[int]]:
    """The batch that EPISODES belong to, its sample, and each row's number in it."""
    require(arrays, ["episode_id", *NEEDED], "EPISODES")
    texts = np.atleast_1d(as_array(arrays["episode_id"])).astype(str)
    sealed = {name: numeric(arrays[name], name, allow_nan=True) for name in SEALED if name in arrays}
    if not texts.size or any(array.shape[:1] != texts.shape for array in sealed.values()):
        raise InputError(
            f"EPISODES has {texts.size} ids, and needs one for each row of its arrays. Keep all."
        )
    batches, numbers = set(), []
    for row, text in enumerate(texts):
        episode, match = {name: array[row] for name, array in sealed.items()}, PATTERN.fullmatch(text)
        if not match or text != episode_id(planner.fingerprint, match[1], int(match[2]), episode):
            raise InputError(
                f"Row {row} of EPISODES was not run in an audit of this model as it now is, or was edited "
                "afterwards. Give the episodes as `LoopAudit` recorded them."
            )
        batches.add(match[1])
        numbers.append(int(match[2]))
    if len(batches) > 1:
        raise InputError(f"EPISODES mixes {len(batches)} audits. Certify each by itself.")
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{len(numbers) - len(set(numbers))} rows of EPISODES are repeated. Give each once.")
    if (sample := planner.ledger.sample(batch := batches.pop())) is None:
        raise InputError(
            "This model's ledger lacks the audit that these episodes were run for. Give the folder or the "
            "planner that it was opened on, or save that planner first."
        )
    return batch, sample, numbers


@torch.no_grad()
def certify(planner: Planner, arrays: Mapping[str, Any], confidence: float, source: str) -> Certificate:
    """Enter the verdicts on some or all of an audit's EPISODES in the ledger."""
    check_confidence(confidence)
    batch, sample, numbers = identified(planner, arrays)
    model, episodes = planner.model, {name: as_array(arrays[name]) for name in SEALED if name in arrays}
    runs, steps = runs_of(episodes, model.criteria), episodes["steps"].astype(int)
    whole = episodes["ended"].astype(bool) & (steps == sample.steps)
    excess = excesses(runs, model.criteria, whole)
    past_limit = np.any([(side > 0).any(1) for side in excess], 0)
    unread = np.any([np.isnan(side[:, -sample.steps :]).any(1) for side in excess], 0)
    proposed = episodes.get("proposed", np.full((len(runs), runs.steps), np.nan))
    alone = np.isnan(proposed.reshape(len(runs), runs.steps, -1)).all(2)
    # A proposal that is no move is refused, so an accepted step without one was the controller's own.
    unguarded = alone.all(1) | (alone & episodes["accepted"].astype(bool)).any(1)
    unknown, given = (
        flat(runs.control).isnan().any(2).any(1),
        torch.tensor(episodes["best_effort"]).nan_to_num(),
    )
    runs = replace(runs, control=given.where(runs.control.isnan(), runs.control))
    findings = {
        "it was cut short": ~whole,
        "a reading that a limit needs is missing": unread,
        "another control than the best effort was applied": (
            unknown | altered(model, runs.control, given)
        ).numpy(),
        "no move was proposed": unguarded & bool(sample.guarding),
        "a move was proposed": ~alone.all(1) & (not sample.guarding),
    }
    faults = np.select(list(findings.values()), list(findings), "").astype(object)
    if (clean := (faults == "") & ~past_limit).any():
        # Failed episodes still show how a sensor behaves.
        reasons = np.full(len(runs), "", object)
        reasons[whole] = _implausible(model, runs[whole], episodes["predicted_state"][whole], clean[whole])
        suspect = np.flatnonzero(clean & (reasons != ""))
        if 2 * len(suspect) > clean.sum() and not past_limit.any():
            raise InputError(
                f"{len(suspect)} episodes have readings that the plant could not have given: in episode "
                f"{numbers[suspect[0]]}, {reasons[suspect[0]]}. Check the units and the sensors."
            )
        faults[suspect] = reasons[suspect]

    verdicts = {
        str(number): Verdict(
            name=_hash({name: array[row] for name, array in episodes.items()}, HAPPENED)[:16],
            safe=not (past_limit[row] or faults[row]),
            past_limit=bool(past_limit[row]),
            fault=f"in episode {number}, {faults[row]}" if faults[row] and not past_limit[row] else "",
            steps=int(steps[row]),
            refused=int(steps[row] - episodes["accepted"][row].sum()),
        )
        for row, number in enumerate(numbers)
        if episodes["ended"][row] or past_limit[row]  # any other may still be running
    }
    return planner.ledger.settle(batch, verdicts, confidence, source)


def runs_of(episodes: Mapping[str, Any], criteria: Criteria) -> Runs:
    """EPISODES as limits and objectives read them, with NaN past each one's end."""
    runs = Runs.of(episodes, missing=True).map(torch.Tensor.double)
    target = None
    if follows := criteria.objective.follows:
        target = torch.tensor(episodes["target"])[:, -1 if follows == "final" else slice(None)]
    return Runs(**runs.tensors(), target=target, phase=torch.tensor(episodes["phase"]))


def excesses(runs: Runs, criteria: Criteria, whole: np.ndarray) -> list[np.ndarray]:
    """For each side, its worst value's excess in each frame that it applies to: (episodes, frames).

    It is NaN where a value was not read, unless another passed the limit. A limit on the last frame, or on a
    Python score, is judged for `whole` episodes only.
    """
    found = []
    for side in criteria.sides:
        excess = side.excess(runs, first=0).detach().numpy()
        worst = np.fmax.reduce(excess, 2)
        worst = np.where(worst > 0, worst, excess.max(2))
        found.append(worst if side.from_start else np.where(whole[:, None], worst, np.nan))
    return found


def _implausible(model: Model, runs: Runs, expected: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Why the plant could not have given each whole episode's readings. A `clean` one's copy is an error.

    The controller's `expected` states follow a frozen sensor, whose error it takes for a disturbance. So the
    readings are compared with what the model alone predicts from the frames before.
    """
    predicted, reasons = predict_each_step(model, runs), np.full(len(runs), "", object)
    for name, sensors in sensors_of(model, steps=1).items():
        readings, own = (flat(getattr(part, name)).numpy() for part in (runs, predicted))
        for prediction in (own, expected.reshape(own.shape)) if name == "state" else (own,):
            if (copies := clean & followed(readings, prediction, sensors)).any():
                raise InputError(
                    f"In {copies.sum()} episodes, `{name}` is a copy of the model's prediction. Give the "
                    "controller what the plant or its simulator did."
                )
        found = implausible(readings, own, sensors, watches_of(model, name))
        reasons = np.where(found != "", found, reasons)
    return reasons


def _hash(episode: Arrays, names: Iterable[str]) -> str:
    """Of the values of these arrays, whatever their types."""
    found = hashlib.sha256()
    for name in (name for name in names if name in episode):
        values = np.asarray(episode[name], float)
        found.update(f"{name}{values.shape}".encode())
        found.update(np.where(np.isnan(values), np.inf, values + 0.0).astype("<f8").tobytes())
    return found.hexdigest()
