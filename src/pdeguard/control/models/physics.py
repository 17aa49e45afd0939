"""The user's own model of one step, f(state, control[, disturbance]) in physical units, as a kind of
dynamics.

    z⁻ = f(z, v; θ) + c(z, v) + b      c is a polynomial correction, and b an unmeasured disturbance
    z ← z⁻ + k e,   b ← ρ b + l e      the observer, with e the error of z⁻

θ, k, l and ρ are fitted by least squares on prediction errors, and then c on what is left. A module with many
parameters, or frozen ones, is taken to be trained already.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor, nn
from torch.func import functional_call

from pdeguard.control.data.runs import Layout, flat
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import BOUND, Coded, Dynamics, Rollout
from pdeguard.control.models.folds import FOLDS, JACKKNIFE, Folds
from pdeguard.control.task.sections import Function
from pdeguard.errors import InputError

MOST_PARAMETERS = 64  # more than these are a surrogate's weights, and not physical constants
MOST_PRODUCTS = 300  # of a quadratic correction; past that it is linear
FITTED_VALUES = 2**15  # predicted in each trial of θ, which calls the user's module
NUDGE = 2e-3  # of a parameter, for differences that single precision can resolve
NOISY = 2  # rollouts with logged errors, for each member
RIDGES = 10.0 ** np.arange(-10, 1, 2)  # of the correction; the error out of fold chooses


def function_of(dynamics: Any) -> Function:
    """A module with its name and version: those given by `pdeguard.named`, or its class's name."""
    if isinstance(dynamics, Function):
        return dynamics
    if not callable(dynamics):
        raise InputError(
            f"`dynamics` must be a torch module that gives the next state, not {type(dynamics).__name__}."
        )
    name = getattr(dynamics, "__name__", type(dynamics).__name__)
    return Function(name=name, version=getattr(dynamics, "version", 1), call=dynamics)


@dataclass(frozen=True, eq=False)
class Physics(Dynamics):
    function: Function  # with our own copy of the module
    layout: Layout
    coding: Coding
    theta: Tensor  # (members, parameters)
    observer: Tensor  # k, l and ρ
    correction: Tensor  # (members, features, r), with no features where it does not help
    innovations: Tensor  # (NOISY · members, steps, r)
    bounds: Tensor  # (2, r), the logged range of the codes
    window: int

    @property
    def memory(self) -> int:
        return self.window

    @property
    def error(self) -> Tensor:
        return self.innovations.square().mean((0, 1)).sqrt() + 1e-8

    @property
    def description(self) -> str:
        return f"{self.function.name} module{' with a learned correction' * bool(self.correction.numel())}"

    @property
    def unknowns(self) -> dict[str, Tensor]:
        """The module's parameters that are ours to fit."""
        module = self.function.call
        free: dict[str, Tensor] = (
            {name: p for name, p in module.named_parameters() if p.requires_grad}
            if isinstance(module, nn.Module)
            else {}
        )
        return free if sum(p.numel() for p in free.values()) <= MOST_PARAMETERS else {}

    def parameters(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each fitted parameter's value, and its standard error by the jackknife."""
        spread = (
            ((FOLDS - 1) * self.theta.var(0, correction=0)).sqrt() if self.theta.numel() else self.theta[0]
        )
        values, errors = self._named(self.theta.mean(0)), self._named(spread)
        return {name: (values[name].cpu().numpy(), errors[name].cpu().numpy()) for name in values}

    def estimate(self, past: Coded) -> Tensor:
        return self._run(
            self.theta.mean(0), self.correction.mean(0), self._first(past.z), past.v, past.z[:, 1:]
        )[1]

    def simulate(
        self, x: Tensor, v: Tensor, drift: Tensor | None = None, fold: Tensor | None = None
    ) -> Rollout:
        count, steps, runs = len(x), v.shape[1], []
        noise = self.innovations[:, torch.arange(steps) % self.innovations.shape[1]].unflatten(
            0, (FOLDS, NOISY)
        )
        push = torch.cat([0 * noise[:, :1], noise], 1)[:, :, None] + (0 if drift is None else drift[:, None])
        push = push.expand(-1, -1, count, -1, -1).flatten(1, 2)
        x, v_all = x.repeat(1 + NOISY, 1), v.repeat(1 + NOISY, 1, 1)
        for theta, correction, pushed in zip(self.theta, self.correction, push, strict=True):
            runs.append(self._run(theta, correction, x, v_all, push=pushed)[0].unflatten(0, (-1, count)))
        members, noisy = torch.stack(runs).split([1, NOISY], 1)
        mean = members.mean((0, 1))
        variance = JACKKNIFE * (members - mean).square().mean((0, 1)) + (noisy - members).square().mean(
            (0, 1)
        )
        if fold is not None:
            mean = members[fold, 0, torch.arange(count)].where(fold[:, None, None].to(mean) >= 0, mean)
        # The user's physics is trusted past the logs; the margin still grows there.
        return Rollout(mean.to(v), variance.to(v) + 1e-16, v.new_ones(count))

    def tensors(self) -> dict[str, Tensor]:
        module = self.function.call
        stored = (
            {f"module.{name}": t for name, t in module.state_dict().items()}
            if isinstance(module, nn.Module)
            else {}
        )
        own = {
            name: getattr(self, name) for name in ("theta", "observer", "correction", "innovations", "bounds")
        }
        return stored | own | {"window": torch.tensor(self.window)}

    @classmethod
    def restore(
        cls, tensors: dict[str, Tensor], function: Function, layout: Layout, coding: Coding
    ) -> "Physics":
        function, free = _copied(function, coding), set(tensors["theta"].shape[1:])
        if isinstance(module := function.call, nn.Module):
            try:
                module.load_state_dict(
                    {k.removeprefix("module."): t for k, t in tensors.items() if k.startswith("module.")}
                )
            except RuntimeError:
                free = set()
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith("module.")}
        physics = cls(function, layout, coding, **own | {"window": int(own["window"])})  # type: ignore[arg-type]
        if free != {sum(p.numel() for p in physics.unknowns.values())}:
            raise InputError(
                f"{function.name!r} has other parameters than it was trained with. Supply the same module."
            )
        return physics

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        function: Function,
        layout: Layout,
        coding: Coding,
        folds: Folds,
        one_step: bool,
        proceed: Callable[[], bool],
    ) -> "Physics":
        """With errors of `one_step`, or of whole rollouts."""
        device, r = coding.control.mean.device, folds.z.shape[1]
        windows = folds.spaced(max(FITTED_VALUES // ((folds.history + folds.horizon) * r), 50))
        z, v = (torch.from_numpy(part).to(device) for part in folds.cut(windows))
        used = (
            torch.from_numpy(~folds.excluded[:, folds.rows(windows)[:, 1:]]).to(device)[..., None]
            & z[:, 1:].isfinite()
        )
        fold = torch.from_numpy(folds.fold[windows]).to(device)
        bounds, nothing = z.nan_to_num().flatten(0, 1).aminmax(dim=0), z.new_zeros(FOLDS, 0, r)
        model = cls(
            _copied(function, coding),
            layout,
            coding,
            nothing[..., 0],
            z.new_zeros(3),
            nothing,
            nothing,
            torch.stack(bounds),
            folds.longest,
        )
        model = model._identified(z, v, used, None if one_step else folds.history, proceed)

        def errors(model: Physics, free_from: int | None) -> Tensor:
            """Out of fold."""
            found = torch.zeros_like(z[:, 1:])
            for i, rows in enumerate(fold == i for i in range(FOLDS)):
                found[rows] = model._errors(model.theta[i], model.correction[i], z[rows], v[rows], free_from)
            return found[:, folds.history :]

        def score(model: Physics) -> float:
            return float(errors(model, None if one_step else folds.history).square().mean())

        best, least = model, 0.95 * score(model)  # the physics alone is preferred on a tie
        for candidate in model._corrected(z, v, used):
            if (error := score(candidate)) < least:
                best, least = candidate, error
        picked = torch.linspace(0, len(z) - 1, NOISY * FOLDS).long()
        return replace(best, innovations=errors(best, None)[picked])

    def _identified(
        self, z: Tensor, v: Tensor, used: Tensor, free_from: int | None, proceed: Callable[[], bool]
    ) -> "Physics":
        """θ and the observer. Each member is one Gauss-Newton step from the fit to all the rows."""
        start = np.concatenate([[], *(p.detach().double().cpu().flatten() for p in self.unknowns.values())])
        unit, count = np.where(start != 0, np.abs(start), 1), len(start)

        def with_(values: np.ndarray) -> Physics:
            return replace(self, observer=z.new_tensor(values[count:]))

        def errors(values: np.ndarray, free_from: int | None) -> np.ndarray:
            theta = z.new_tensor(start + unit * values[:count])
            return with_(values)._errors(theta, self.correction[0], z, v, free_from).cpu().numpy()

        values, ranges = (
            np.r_[np.zeros(count), 0.9, 0.05, 0.9],
            (np.r_[np.full(count, -np.inf), 0, 0, 0], np.r_[np.full(count, np.inf), 1, 1, 1]),
        )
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

    def _corrected(self, z: Tensor, v: Tensor, used: Tensor) -> list["Physics"]:
        """With a linear or a quadratic correction of the module's error from one reading to the next."""
        now, rows = z[:, :-1].flatten(0, 1), (used.all(-1) & z[:, :-1].isfinite().all(-1)).flatten(1)
        inputs, candidates = v.flatten(0, 1), []
        missed = torch.stack(
            [z[:, 1:].flatten(0, 1) - self._step(theta, now.nan_to_num(), inputs) for theta in self.theta]
        )
        linear = now.shape[1] + inputs.shape[1] + 1
        for size in {linear, linear * (linear + 1) // 2 if linear**2 < 2 * MOST_PRODUCTS else linear}:
            features = self._features(now.nan_to_num(), inputs, size)
            grams = torch.stack([features[kept].T @ features[kept] for kept in rows])
            moments = torch.stack(
                [features[kept].T @ miss[kept] for kept, miss in zip(rows, missed, strict=True)]
            )
            for ridge in RIDGES:
                penalty = ridge * len(features) * torch.eye(size).to(grams)
                candidates.append(replace(self, correction=torch.linalg.solve(grams + penalty, moments)))
        return candidates

    def _errors(
        self, theta: Tensor, correction: Tensor, z: Tensor, v: Tensor, free_from: int | None
    ) -> Tensor:
        predicted, _ = self._run(theta, correction, self._first(z), v, z[:, 1:][:, :free_from])
        return (z[:, 1:] - predicted).nan_to_num()

    def _first(self, z: Tensor) -> Tensor:
        return torch.cat([z[:, 0], torch.zeros_like(z[:, 0])], 1).double()

    def _run(
        self,
        theta: Tensor,
        correction: Tensor,
        x: Tensor,
        v: Tensor,
        seen: Tensor | None = None,
        push: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Predictions and the last state (z, b), following the readings `seen` while there are any."""
        (z, b), v, predictions = x.chunk(2, 1), v.double(), [x[:, :0, None].expand(-1, -1, x.shape[1] // 2)]
        gain, learning, decay = self.observer
        for t in range(v.shape[1]):
            prior = self._step(theta, z, v[:, t]) + b
            if len(correction):
                prior = prior + self._features(z, v[:, t], len(correction)) @ correction
            e = torch.zeros_like(prior) if push is None else push[:, t]
            predictions.append((prior + e)[:, None])
            if seen is not None and t < seen.shape[1]:
                e = (seen[:, t] - prior).nan_to_num()
            z, b = prior + gain * e, decay * b + learning * e
        return torch.cat(predictions, 1), torch.cat([z, b], 1)

    def _features(self, z: Tensor, v: Tensor, size: int) -> Tensor:
        """(z, v, 1) or all their products, with z held within the logs so that the correction stays tame."""
        linear = torch.cat([z.clamp(*self.bounds), v, torch.ones_like(z[:, :1])], 1)
        first, second = torch.triu_indices(linear.shape[1], linear.shape[1], device=z.device)
        return linear if size == linear.shape[1] else linear[:, first] * linear[:, second]

    def _step(self, theta: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """f on codes. The module says nothing of outputs, which are left to the correction."""
        coding, module = self.coding, self.function.call
        assert module is not None
        kinds = (
            [t.dtype for t in module.state_dict().values() if t.is_floating_point()]
            if isinstance(module, nn.Module)
            else []
        )
        codes = z[:, : coding.state.rank], *v.split([coding.control.rank, coding.disturbance.rank], 1)
        arguments = tuple(
            (code @ getattr(coding, name).synthesis.double() + getattr(coding, name).mean)
            .view(len(z), *getattr(self.layout, name))
            .to(kinds[0] if kinds else torch.float32)
            for name, code in zip(("state", "control", "disturbance"), codes, strict=True)
            if self.layout.size(name)
        )
        try:
            if isinstance(module, nn.Module) and len(theta):
                state = functional_call(module, self._named(theta), arguments)
            else:
                state = module(*arguments)
        except (TypeError, RuntimeError, IndexError) as error:
            state = error
        if not isinstance(state, Tensor) or state.shape != arguments[0].shape:
            shapes = ", ".join(str(("batch", *argument.shape[1:])).replace("'", "") for argument in arguments)
            outcome = (
                f"returned shape {tuple(state.shape)}"
                if isinstance(state, Tensor)
                else f"gave {state!r:.200}"
            )
            raise InputError(
                f"{self.function.name!r} {outcome}. It is called with the state, the control and "
                "any disturbance, "
                f"as {shapes}, and must return the next state."
            )
        standard = (flat(state[:, None])[:, 0].double() - coding.state.mean) / coding.state.scale
        code = standard @ (coding.state.basis * coding.state.gain).double()
        return torch.cat([code.nan_to_num(BOUND).clamp(-BOUND, BOUND), z[:, coding.state.rank :]], 1)

    def _named(self, theta: Tensor) -> dict[str, Tensor]:
        unknowns = self.unknowns
        parts = theta.split([p.numel() for p in unknowns.values()]) if unknowns else ()
        return {name: part.view_as(p).to(p) for (name, p), part in zip(unknowns.items(), parts, strict=True)}


def _copied(function: Function, coding: Coding) -> Function:
    """The user's own module is never changed."""
    if not isinstance(function.call, nn.Module):
        return function
    return function.model_copy(
        update={"call": copy.deepcopy(function.call).to(coding.control.mean.device).eval()}
    )
