"""Fit the user's module: θ and the observer by least squares on prediction errors, and then c."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from pdeguard.control.data.runs import Layout
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import BOUND
from pdeguard.control.models.folds import FOLDS, Folds
from pdeguard.control.models.physics import NOISY, Physics, copied
from pdeguard.control.task.sections import Function
from pdeguard.errors import InputError

MOST_PRODUCTS = 300  # of a quadratic correction; past that it is linear
FITTED_VALUES = 2**15  # predicted in each trial of θ, which calls the user's module
NUDGE = 2e-3  # of a parameter, for differences that single precision can resolve
RIDGES = 10.0 ** np.arange(-10, 1, 2)  # of the correction; the error out of fold chooses


@torch.no_grad()
def fit_physics(
    function: Function,
    layout: Layout,
    coding: Coding,
    folds: Folds,
    delay: tuple[int, ...],
    one_step: bool,
    proceed: Callable[[], bool],
) -> Physics:
    """With errors of `one_step`, or of whole rollouts."""
    device, r = coding.control.mean.device, folds.z.shape[1]
    windows = folds.spaced(max(FITTED_VALUES // ((folds.history + folds.horizon) * r), 50))
    acting = np.stack([np.roll(values, steps) for values, steps in zip(folds.v.T, delay, strict=True)], 1)
    folds = replace(folds, v=np.where(folds.age[:, None] >= delay, acting, np.nan))
    z, v = (torch.from_numpy(part).to(device) for part in folds.cut(windows))
    used = (
        torch.from_numpy(~folds.excluded[:, folds.rows(windows)[:, 1:]]).to(device)[..., None]
        & z[:, 1:].isfinite()
    )
    fold = torch.from_numpy(folds.fold[windows]).to(device)
    bounds, nothing = z.nan_to_num().flatten(0, 1).aminmax(dim=0), z.new_zeros(FOLDS, 0, r)
    model = Physics(
        copied(function, coding),
        layout,
        coding,
        nothing[..., 0],
        z.new_zeros(3),
        nothing,
        nothing,
        torch.stack(bounds),
        folds.longest,
        delay,
        v.new_zeros(len(delay)),
    )
    model = _identified(model, z, v, used, None if one_step else folds.history, proceed)
    _check(model, z[:, :-1].flatten(0, 1).nan_to_num(), model.filled(v).flatten(0, 1))

    def errors(model: Physics, free_from: int | None) -> Tensor:
        """Out of fold."""
        found = torch.zeros_like(z[:, 1:])
        for i, rows in enumerate(fold == i for i in range(FOLDS)):
            found[rows] = model.errors(model.theta[i], model.correction[i], z[rows], v[rows], free_from)
        return found[:, folds.history :]

    def score(model: Physics) -> float:
        return float(errors(model, None if one_step else folds.history).square().mean())

    best, least = model, 0.95 * score(model)  # the physics alone is preferred on a tie
    for candidate in _corrected(model, z, v, used):
        if (error := score(candidate)) < least:
            best, least = candidate, error
    picked = torch.linspace(0, len(z) - 1, NOISY * FOLDS).long()
    return replace(best, innovations=errors(best, None)[picked])


@torch.enable_grad()
def _check(model: Physics, z: Tensor, v: Tensor) -> None:
    """Refuse a module that gives a plan no slope to follow, from these logged steps."""
    inputs, name = (z.requires_grad_(), v.requires_grad_()), model.function.name
    codes = model.step(model.theta[0], *inputs)[:, : model.coding.state.rank]
    if not (codes.abs() < BOUND).any():
        raise InputError(
            f"{name!r} gives NaN, or a state far outside the logs, at every logged step. Check its units, "
            "and the first guesses of its parameters."
        )
    slopes = torch.autograd.grad(codes.sum(), inputs, materialize_grads=True)
    if not any(slope.any() for slope in slopes):
        raise InputError(
            f"{name!r} gives a state with no gradient, so no plan could be found. Write it in torch's "
            "operations, without `detach` or `no_grad`."
        )


def _identified(
    model: Physics, z: Tensor, v: Tensor, used: Tensor, free_from: int | None, proceed: Callable[[], bool]
) -> Physics:
    """θ, the observer and the opening. Each member is one Gauss-Newton step from the fit to all the rows."""
    start = np.concatenate([[], *(p.detach().double().cpu().flatten() for p in model.unknowns.values())])
    unit, count = np.where(start != 0, np.abs(start), 1), len(start)
    unlogged = v.isnan().flatten(0, 1).any(0)

    def with_(values: np.ndarray) -> Physics:
        opening = model.opening.masked_scatter(unlogged, z.new_tensor(values[count:-3]))
        return replace(model, opening=opening, observer=z.new_tensor(values[-3:]))

    def errors(values: np.ndarray, free_from: int | None) -> np.ndarray:
        theta = z.new_tensor(start + unit * values[:count])
        return with_(values).errors(theta, model.correction[0], z, v, free_from).cpu().numpy()

    free = np.full(count + int(unlogged.sum()), np.inf)
    values, ranges = np.r_[np.zeros(len(free)), 0.9, 0.05, 0.9], (np.r_[-free, 0, 0, 0], np.r_[free, 1, 1, 1])
    for stage in dict.fromkeys([None, free_from]):  # single steps find the basin
        for _ in range(4):
            variance = np.square(errors(values, stage)).mean(0)
            weight = (variance + np.median(variance, 0) + 1e-14) ** -0.5

            def weighted(
                values: np.ndarray, weight: np.ndarray = weight, stage: int | None = stage
            ) -> np.ndarray:
                return (weight * errors(values, stage)).ravel()

            def slopes(values: np.ndarray, weighted: Callable = weighted) -> np.ndarray:
                base = weighted(values)
                return np.stack(
                    [(weighted(values + nudge) - base) / NUDGE for nudge in NUDGE * np.eye(len(values))],
                    1,
                )

            solution = least_squares(weighted, values, slopes, ranges, max_nfev=8, ftol=1e-3)
            values = solution.x
            if solution.njev <= 2 or not proceed():
                break
    members = [
        values[:count] - np.linalg.lstsq(solution.jac[rows, :count], solution.fun[rows], rcond=1e-6)[0]
        for rows in used.flatten(1).cpu().numpy()
    ]
    return replace(with_(values), theta=z.new_tensor(start + unit * np.array(members)))


def _corrected(model: Physics, z: Tensor, v: Tensor, used: Tensor) -> list[Physics]:
    """With a linear or a quadratic correction of the module's error from one reading to the next."""
    now, rows = z[:, :-1].flatten(0, 1), (used.all(-1) & z[:, :-1].isfinite().all(-1)).flatten(1)
    inputs, candidates = model.filled(v).flatten(0, 1), []
    missed = torch.stack(
        [z[:, 1:].flatten(0, 1) - model.step(theta, now.nan_to_num(), inputs) for theta in model.theta]
    )
    linear = now.shape[1] + inputs.shape[1] + 1
    for size in {linear, linear * (linear + 1) // 2 if linear**2 < 2 * MOST_PRODUCTS else linear}:
        features = model.features(now.nan_to_num(), inputs, size)
        grams = torch.stack([features[kept].T @ features[kept] for kept in rows])
        moments = torch.stack(
            [features[kept].T @ miss[kept] for kept, miss in zip(rows, missed, strict=True)]
        )
        for ridge in RIDGES:
            penalty = ridge * len(features) * torch.eye(size).to(grams)
            candidates.append(replace(model, correction=torch.linalg.solve(grams + penalty, moments)))
    return candidates
