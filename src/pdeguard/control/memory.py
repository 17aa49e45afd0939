"""All that a controller carries from one step to the next, and how a reading moves it on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.live import Upcoming
from pdeguard.control.data.series import interpolated
from pdeguard.control.loop import Loop
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.observer import Track
from pdeguard.control.optimize.verdict import starts_unsafe
from pdeguard.control.safety.adaptive import Adaptation
from pdeguard.io.arrays import Arrays

Array = np.ndarray

PARTS = {"track": Track, "disturbance": Disturbance, "adapted": Adaptation, "upcoming": Upcoming}


@dataclass
class Memory:
    """Its methods leave it as it is, so a step that is interrupted has changed nothing."""

    track: Track
    adapted: Adaptation
    upcoming: Upcoming
    plan: Array  # (steps, actuators), whose first move was given last
    nominal: Array  # (frames, r), the codes that it was expected to give; none at first
    safe_plan: Array  # what is left of the last plan that was accepted
    taken: int = 0
    unread: int = 0  # steps since the last reading

    @classmethod
    def start(cls, loop: Loop, batch: Arrays, upcoming: Upcoming) -> "Memory":
        """From CASES with one case. Its plan holds the control in force."""
        observer, plant = loop.observer, loop.observer.plant
        cases = Cases.of(batch, loop.signals.criteria)
        cases = cases.latest(min(int(cases.history), observer.window + 1))
        past = plant.coding.encode(cases.past.to(plant.device), plant.layout.history)
        z, v = (part[0].double().cpu().numpy() for part in (interpolated(past.z), past.v))
        v = np.c_[v, plant.times(-len(v), 0).cpu().numpy()]
        track = Track(z, v, Disturbance.none(observer.persistence))
        in_force = loop.signals.applied(batch.get("current_control"), [])
        if in_force is None:
            in_force = (cases.control[0, -1:] if cases.in_force is None else cases.in_force).numpy().ravel()
        phase = 0 if cases.phase is None else int(cases.phase)
        upcoming = replace(upcoming, in_force=in_force, phase=phase)
        plan = np.tile(_held(loop, upcoming), (plant.layout.steps, 1))
        return cls(track, Adaptation(), upcoming, plan, z[:0], plan[:0])

    def observed(
        self,
        loop: Loop,
        x: Tensor | None,
        readings: Array,
        applied: Array | None,
        recede: bool,
        faults: list[str],
    ) -> tuple["Memory", list[str]]:
        """Moved on to the present step, and why no plan from these readings can be accepted.

        `x` is the hidden state at the last step, if it is at hand.
        """
        observer, signals, track = loop.observer, loop.signals, self.track
        expected = track.z[-1]
        if self.taken:
            used = self.plan[0] if applied is None else applied
            given = observer.given(self.upcoming.forecast[:1], self.taken - 1)[0]
            v = np.concatenate([observer.codecs["control"].encode(used), given])
            predicted = observer.expect(observer.state(track) if x is None else x, v)
            expected = predicted + observer.lasting(track.disturbance)
        elif signals.wild(initial := observer.sensors.decode(expected)).any():
            # The case's own readings are in doubt, so they are judged against the logs' mean.
            readings, expected = np.where(np.isnan(readings), initial, readings), 0 * expected
            track = replace(track, z=expected[None], v=track.v[:0])

        objections = []
        if np.count_nonzero(signals.outside(readings)):
            readings = signals.believed(readings, observer.sensors.decode(expected), faults)
            if (outside := signals.outside(readings)).any():
                objections.append(f"outside the logs: {signals.described(readings, outside)}")
        z, unread = observer.code(readings, expected)

        if self.taken:
            error, errors, missing = z - predicted, (z - expected).dot(loop.monitored), False
            if unread is not None:
                error[unread], errors[unread @ (loop.monitored != 0)] = np.nan, np.nan
                missing = bool(unread.all() or unread @ loop.monitored.any(1))
            memory = Memory(
                observer.advance(track, v, z, error),
                self.adapted if self.unread else loop.margin.after(errors, self.adapted),
                self.upcoming.next(used),
                _onward(self.plan, 1, recede),
                _onward(self.nominal, observer.plant.layout.substeps, recede),
                self.safe_plan[1:],
                self.taken,
                (self.unread + 1) * missing,
            )
        else:
            memory = replace(self, track=replace(track, z=np.concatenate([track.z[:-1], z[None]])))
        if signals.passed(readings, memory.upcoming.phase):
            noise = loop.margin.noise_in((z - expected) @ loop.watched)
            objections += [
                starts_unsafe(*found) for found in signals.passed(readings, memory.upcoming.phase, noise)
            ]
        return memory, objections

    def decided(self, plan: Array, z: Array, accepted: bool, held_back: bool) -> "Memory":
        """After a step that gave this plan, which the margin may have `held_back`."""
        safe_plan, adapted = plan if accepted else self.safe_plan, self.adapted.staying(held_back)
        return Memory(self.track, adapted, self.upcoming, plan, z, safe_plan, self.taken + 1, self.unread)

    def fallback(self, loop: Loop) -> Array:
        """The rest of the last safe plan, whose last move holds; or else the control in force."""
        rest = self.safe_plan if len(self.safe_plan) else _held(loop, self.upcoming)[None]
        return rest.take(np.arange(len(self.plan)), 0, mode="clip")

    def parts(self) -> dict[str, Any]:
        """Its arrays and numbers by name, for `restore`."""
        return _flattened(self)

    @classmethod
    def restore(cls, parts: Mapping[str, Any]) -> "Memory":
        return _built(cls, parts)


def _held(loop: Loop, upcoming: Upcoming) -> Array:
    """The control in force, or the mean logged one if that is unknown."""
    return loop.observer.codecs["control"].mean if upcoming.control is None else upcoming.control


def _onward(rows: Array, step: int, recede: bool) -> Array:
    """Rows over a horizon, one step later."""
    return np.concatenate([rows[step:]] + [rows[-1:]] * step) if recede else rows[step:]


def _flattened(whole: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for name, value in ((field.name, getattr(whole, field.name)) for field in fields(whole)):
        parts |= _flattened(value) if name in PARTS else {name: value}
    return parts


def _built(kind: Any, parts: Mapping[str, Any]) -> Any:
    names = [field.name for field in fields(kind) if field.name in PARTS or field.name in parts]
    return kind(**{name: _built(PARTS[name], parts) if name in PARTS else parts[name] for name in names})
