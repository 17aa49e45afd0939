"""Identify a plant: fit the kinds of model that its logs can support, and keep the one that predicts best.

Parametric models come first. Networks are tried where the logs are plentiful and leave room for them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.logs import LONGEST_HISTORY, Logs
from pdeguard.control.data.runs import Runs, flat
from pdeguard.control.models.coding import Coding, fits_program
from pdeguard.control.models.dynamics import Coded, Dynamics
from pdeguard.control.models.feedback import under_feedback, unidentified
from pdeguard.control.models.folds import Folds
from pdeguard.control.models.neural.fit import fit_network
from pdeguard.control.models.parametric.candidates import Candidates
from pdeguard.control.models.parametric.for_a_loop import for_a_loop
from pdeguard.control.models.parametric.least_squares import Regression
from pdeguard.control.models.parametric.search import extend
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.parametric.stacking import stacked
from pdeguard.control.models.parametric.state_space import StateSpace
from pdeguard.control.models.physics_fit import fit_physics
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.task.criteria import Criteria, spread
from pdeguard.control.task.sections import Function
from pdeguard.progress import announce
from pdeguard.training.budget import Budget, now

PLENTIFUL = 60  # independent windows, from which networks and diffusion can learn
SAMPLE_VALUES, SAMPLE_ROWS = 2**25, 100_000  # of whole runs, for the parametric models
SHARES = 0.04, 0.5  # of the time for parametric models, if networks may follow: on a large plant, and a small
NONLINEAR = 0.5  # the share of a series' error that its curves must cause, for a network to be worth a try
NETWORK_WINS = 1.0, 0.7  # its error beside theirs: on a large plant, and a small, where they plan far faster
LOOP_BEARS = 0.5  # a rollout's error, beside the logs' spread, that feedback makes up for
JOB = "Identifying the plant"


@dataclass(frozen=True)
class Identified:
    plant: PlantModel
    reference: Stack  # the best ARX model, to compare with
    loop_stack: Stack | None  # what a closed loop uses instead, if anything
    unseen: np.ndarray  # the windows on which errors can be measured
    fold: np.ndarray  # for each window, the fold that left it out, or −1 if all did
    feedback: bool
    obstacles: list[str]  # why no plan can be trusted


def identify(
    logs: Logs, coding: Coding, criteria: Criteria, budget: Budget, share: float, module: Function | None
) -> Identified:
    """`module` is the user's own model of one step, which is then the only candidate.

    It or a network may take that `share` of the budget, since they plan from proposals, which need the rest.
    """
    layout, task = criteria.layout, criteria.task
    folds, sampled = _folds(logs, coding)
    clock = _clock(folds, coding) if logs.series is None and module is None else torch.zeros(1, 0)
    folds, fold = _with_clock(folds, clock), np.full(len(logs), -1)
    fold[sampled] = folds.fold
    admits, known = _signs(criteria, coding, folds), _delays(criteria, coding, folds)
    began = now()
    candidates = Candidates.start(folds, known, admits)
    rest = budget.less(seconds=now() - began)  # calibration rolls out about as much as these first fits
    reference = Stack.of([candidates.best()[0]], np.ones(1), folds)

    def chosen(
        dynamics: Dynamics, unseen: np.ndarray, obstacles: list[str], loop_stack: Stack | None = None
    ) -> Identified:
        announce(JOB, 1.0)
        plant = PlantModel(layout, coding, dynamics, clock.to(coding.control.mean.device)).conserving(
            task.budget
        )
        return Identified(plant, reference, loop_stack, unseen, fold, candidates.one_step, obstacles)

    delay = tuple(known.tolist())
    if module is not None:
        proceed = _allowance(budget.share(share))
        physics = fit_physics(module, layout, coding, folds, delay, candidates.one_step, proceed)
        return chosen(physics, np.arange(len(logs)), [])
    plentiful, small = logs.shares.sum() >= PLENTIFUL and layout.substeps == 1, fits_program(criteria, coding)
    extend(
        candidates,
        known,
        _allowance(budget.share(SHARES[small]) if plentiful and budget.steps is None else rest),
    )
    stack = stacked(candidates)
    loop_stack = for_a_loop(candidates) if small else None
    obstacles = _open_questions(candidates, stack, coding, criteria)
    if not all(map(admits, stack.models)):
        obstacles.append(
            "they contradict [plant] gain. Check its signs, or log steps of each control in open loop."
        )
    curved = candidates.nonlinearity > NONLINEAR or not candidates.observable or logs.series is None
    if plentiful and curved and not candidates.exact and task.plant.gain is None:
        training, steering, final = _split(logs)
        runs, checked = (_coded(logs[part], coding, clock) for part in (training, steering))
        network = fit_network(runs, checked, layout.history, delay, candidates.one_step, budget.share(share))
        own, parametric = (
            _error(dynamics, checked, layout.history, torch.from_numpy(fold[steering]), candidates.one_step)
            for dynamics in (network, stack)
        )
        if own < NETWORK_WINS[small] * parametric:
            loop_stack = loop_stack if not obstacles and parametric < LOOP_BEARS else None
            # What feedback hides of an actuator, it hides from any model. A field always has faint modes.
            obstacles = obstacles if candidates.one_step and small else []
            return chosen(network, np.r_[steering, final], obstacles, loop_stack)
    loop_stack = None if loop_stack is None or loop_stack.models == stack.models else loop_stack
    return chosen(stack, np.arange(len(logs)), obstacles, loop_stack)


def reference_of(windows: Runs, plant: PlantModel) -> Stack:
    """The best ARX model of some windows, with the plant's inputs."""
    logs = Logs(
        {name: part.numpy() for name, part in windows.tensors().items()},
        np.arange(len(windows)),
        plant.layout.history,
    )
    folds = _with_clock(_folds(logs, plant.coding)[0], plant.clock.cpu())
    return Stack.of(
        [Candidates.start(folds, np.zeros(folds.v.shape[1], int), lambda _: True).best()[0]],
        np.ones(1),
        folds,
    )


def needs_substeps(logs: Logs, coding: Coding, criteria: Criteria) -> bool:
    """Whether finely logged runs hold what a model of whole steps would miss: a faster loop, or peaks."""
    assert logs.series is not None
    windows, s = logs[logs.spaced(min(int(logs.shares.sum()) + 1, 2000))].read(), logs.substeps
    for side in (side for side in criteria.sides if side.from_start):
        values = side.sign * side.values(windows, 0).double()
        ends = torch.maximum(values[:, :-1:s], values[:, s::s])
        peaks = values[:, 1:].unflatten(1, (-1, s)).nan_to_num(-torch.inf).amax(2) - ends
        noise = (values.diff(n=3, dim=1).square().nanmean() / 20).sqrt()  # a smooth signal leaves almost none
        if np.nanquantile(peaks, 0.99) > 5 * noise + 1e-3 * np.nanstd(values):
            return True
    if not flat(windows.control).unflatten(1, (-1, s)).diff(dim=2).any():
        return False
    folds, _ = _folds(logs, coding)
    regression = Regression.of(folds, none := np.zeros(folds.v.shape[1], int))
    return under_feedback(regression, max(lags for lags in regression.orders(none) if lags <= 16))


def _folds(logs: Logs, coding: Coding) -> tuple[Folds, np.ndarray]:
    """The coded logs, and which of their windows those hold."""
    layout, device = logs.layout, coding.control.mean.device
    history, horizon = layout.history * layout.substeps, layout.steps * layout.substeps
    if logs.series is None:
        length = history + horizon + 1
        sampled = logs.spaced(max(min(logs.holding(SAMPLE_VALUES), SAMPLE_ROWS // length), 200))
        coded, starts = _coded(logs[sampled], coding, torch.zeros(1, 0)), np.arange(len(sampled)) * length
        age, longest = np.tile(np.arange(length), len(sampled)), history or min(horizon // 2, LONGEST_HISTORY)
    else:
        coded, starts = coding.encode(logs.series.as_run().to(device), history=1), logs.rows
        sampled, age = np.arange(len(logs)), logs.series.age
        longest = history or min(horizon // 2, LONGEST_HISTORY)
    z, v = (
        part.flatten(0, 1).double().cpu().numpy()
        for part in (coded.z, torch.cat([coded.v, coded.v[:, -1:]], 1))
    )
    return Folds(z, v, age, starts, history, horizon, coding.control.rank, longest), sampled


@torch.no_grad()
def _coded(logs: Logs, coding: Coding, clock: Tensor) -> Coded:
    pieces = []
    for chunk in logs.chunks():
        pieces.append(coding.encode(chunk.to(coding.control.mean.device), logs.history))
        announce("Compressing the logs", sum(map(len, pieces)) / len(logs))
    coded = Coded.join(pieces)
    return Coded(coded.z, torch.cat([coded.v, clock.to(coded.v).expand(*coded.v.shape[:2], -1)], -1))


def _clock(folds: Folds, coding: Coding) -> Tensor:
    """Inputs (steps, 6) that tell the time, for a plant that changes with it. For any other, (1, 0)."""
    steps = folds.history + folds.horizon
    waves = torch.cos(torch.pi * torch.arange(1, 7) * (torch.arange(steps)[:, None] + 0.5) / steps) / 3**0.5
    # Two lags and products, so that neither memory nor a curve passes for a clock.
    lags, errors = min(2, steps), []
    for timed in (folds, _with_clock(folds, waves)):
        regression, delay = Regression(timed, timed.held), np.zeros(timed.v.shape[1], int)
        models = [regression.arx(lags, lags, delay)]
        if timed is folds and (curved := regression.polynomial(lags, lags, delay, 2, 1)):
            models.append(curved)
        errors.append(
            [np.square(model.errors(timed, True)[:, lags - 1 :]).mean() + 1e-12 for model in models]
        )
    # The gain must be clear, since a model with a clock cannot recede.
    return waves if errors[1][0] < 0.7 * min(errors[0]) else torch.zeros(1, 0)


def _with_clock(folds: Folds, clock: Tensor) -> Folds:
    return replace(folds, v=np.c_[folds.v, clock.double().numpy()[folds.age.clip(max=len(clock) - 1)]])


def _delays(criteria: Criteria, coding: Coding, folds: Folds) -> np.ndarray:
    """For each input's code, the dead time that the task states, in the model's steps."""
    layout, delay = criteria.layout, np.zeros(folds.v.shape[1], int)
    stated = spread(criteria.task.plant.delay or 0, layout.control, "[plant] delay").flatten().numpy()
    mixed = coding.control.basis.cpu().numpy().T != 0
    delay[: len(mixed)] = np.minimum([stated[row].min() * layout.substeps for row in mixed], folds.longest)
    return delay


def _signs(criteria: Criteria, coding: Coding, folds: Folds) -> Callable[[StateSpace], bool]:
    """Whether a model's step responses end with the signs that the task states."""
    layout, gain = criteria.layout, criteria.task.plant.gain
    if gain is None:
        return lambda _: True
    signs = spread(gain, (layout.size("state"), layout.size("control")), "[plant] gain").numpy()
    state, control = (part.double().cpu().numpy() for part in (coding.state.synthesis, coding.control.basis))

    @cache
    def admits(model: StateSpace) -> bool:
        response = model.step_responses(folds.controls, folds.horizon)[:, -1, : len(state)].mean(0)
        return bool((state.T @ response @ control.T * signs >= 0).all())

    return admits


def _allowance(budget: Budget) -> Callable[[], bool]:
    """Says whether another step of a fit may be taken, and counts it."""
    taken, seconds = 0, budget.seconds

    def proceed() -> bool:
        nonlocal taken
        taken += 1
        done = (
            taken / (budget.steps + 1)
            if budget.steps is not None
            else 1 - (budget.seconds or 0) / (seconds or 1)
        )
        announce(JOB, min(done, 0.99))
        return done < 1

    return proceed


def _split(logs: Logs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Windows to train on, to stop by, and to calibrate on, in that order. No two parts share a step."""
    windows = logs.spaced(int(4 * logs.shares.sum()))
    count = len(windows)
    # Stopping needs few windows. The margin's 99% quantile needs 150, where the logs can spare them.
    steering, final = np.clip(count // 20, 20, 500), min(max(3 * count // 20, min(count // 3, 150)), 2000)
    parts = np.split(windows, [count - steering - final, count - final])
    reach = 0 if logs.series is None else logs.arrays["control"].shape[1]
    return (
        parts[0][logs.rows[parts[0]] + reach <= logs.rows[parts[1][0]]] if reach else parts[0],
        parts[1],
        parts[2],
    )


@torch.no_grad()
def _error(dynamics: Dynamics, runs: Coded, history: int, fold: Tensor, one_step: bool) -> float:
    """The mean over runs of a rollout's root-mean-square error.

    With `one_step`, of the better of that and a fresh estimate at each step: neither has seen the step's own
    noise. They count once the runs are under way.
    """

    def squares(now: int, steps: int | None) -> Tensor:
        x = dynamics.estimate(Coded(runs.z[:, : now + 1], runs.v[:, :now]))
        predicted = dynamics.simulate(x, runs.v[:, now:][:, :steps], fold=fold).mean
        return (predicted - runs.z[:, now + 1 :][:, :steps]).nan_to_num().square().sum(-1)

    errors = [squares(history, None)]
    if one_step:
        steps = torch.linspace(max(history, runs.v.shape[1] // 2), runs.v.shape[1] - 1, 12).long().unique()
        errors = [errors[0][:, steps - history], torch.cat([squares(now, 1) for now in steps.tolist()], 1)]
    return min(float(error.mean(1).sqrt().mean()) for error in errors)


def _open_questions(candidates: Candidates, stack: Stack, coding: Coding, criteria: Criteria) -> list[str]:
    """An obstacle for the controls whose effect the logs leave open."""
    errors = sum(
        share * model.errors(candidates.folds, False)
        for share, model in zip(stack.shares, stack.models, strict=True)
    )
    moves = coding.control.spread.cpu().numpy()
    # On clean logs of a nonlinear plant the whitest model may be unstable, so open loop takes the best.
    best, _ = candidates.best(lambda model: not (len(model.terms) or model.observes))
    arx, error = candidates.whitest if candidates.one_step else best, np.sqrt(np.square(errors).mean(0))
    open_ = unidentified(candidates.regression, arx, candidates.one_step, error, moves)
    if not open_.any():
        return []
    names = getattr(criteria.task.table, "control", None) or [
        f"actuator {i}" for i in range(criteria.layout.size("control"))
    ]
    which = ", ".join(
        dict.fromkeys(str(names[i]) for i in coding.control.basis.abs().argmax(0).cpu().numpy()[open_])
    )
    cause = "only moved in answer to the readings" if candidates.one_step else "moved too little"
    return [
        f"they cannot show the effect of {which}, which {cause}. Log a test in which it, or its set-point, "
        "takes random steps well above the noise, each held for up to a plan's length."
    ]
