"""The user's own model of one step, f(state, control[, disturbance]) in physical units, as a kind of
dynamics.

    z⁻ = f(z, v; θ) + c(z, v) + b      c is a polynomial correction, and b an unmeasured disturbance
    z ← z⁻ + k e,   b ← ρ b + l e      the observer, with e the error of z⁻

Each control in v is that of its stated delay earlier, so the state also holds the controls yet to act.
A module with many parameters, or frozen ones, is taken to be trained already.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from pdeguard.control.data.runs import Layout, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import BOUND, Coded, Dynamics, Rollout, delayed, without
from pdeguard.control.models.folds import FOLDS, JACKKNIFE
from pdeguard.control.task.sections import Function
from pdeguard.errors import InputError

MOST_PARAMETERS = 64  # more than these are a surrogate's weights, and not physical constants
NOISY = 2  # rollouts with logged errors, for each member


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
    delay: tuple[int, ...]  # of each input
    opening: Tensor  # (m,), the inputs that are taken to come before any that are known

    @property
    def memory(self) -> int:
        return max(self.window, *self.delay)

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
        """The observer starts at the first step whose acting inputs are all known, or else at the last."""
        wait = max(self.delay)
        v = torch.cat(
            [self.opening.expand(len(past), max(wait - past.v.shape[1], 0), -1), past.v.double()], 1
        )
        start = min(wait, past.v.shape[1])
        first, seen = self._first(interpolated(past.z)[:, start:]), past.z[:, start + 1 :]
        _, x = self._run(self.theta.mean(0), self.correction.mean(0), first, delayed(v, self.delay), seen)
        return torch.cat([x, v[:, v.shape[1] - wait :].flatten(1)], 1)

    def simulate(
        self, x: Tensor, v: Tensor, drift: Tensor | None = None, fold: Tensor | None = None
    ) -> Rollout:
        members, noisy = self._runs(x, v, drift, NOISY).split([1, NOISY], 1)
        own = JACKKNIFE * (members - members.mean((0, 1))).square().mean((0, 1))
        variance = own + (noisy - members).square().mean((0, 1))
        # The user's physics is trusted past the logs; the margin still grows there.
        return Rollout(
            without(fold, members[:, 0].transpose(0, 1)).to(v), variance.to(v) + 1e-16, v.new_ones(len(x))
        )

    def pushed(self, x: Tensor, v: Tensor, drift: Tensor, fold: Tensor | None) -> Tensor:
        return without(fold, self._runs(x, v, drift, 0)[:, 0].transpose(0, 1)).to(v)

    def _runs(self, x: Tensor, v: Tensor, drift: Tensor | None, noisy: int) -> Tensor:
        """(FOLDS, 1 + noisy, batch, steps, r): each member's run, and then some with logged errors."""
        count, steps = len(x), torch.arange(v.shape[1]) % self.innovations.shape[1]
        noise = self.innovations[:, steps].unflatten(0, (FOLDS, NOISY))
        push = torch.cat([0 * noise[:, :1], noise[:, :noisy]], 1)[:, :, None]
        push = (push if drift is None else push + drift[:, None]).expand(-1, -1, count, -1, -1).flatten(1, 2)
        x, pending = x.tensor_split([2 * self.bounds.shape[1]], 1)
        felt = delayed(
            torch.cat([pending.view(count, max(self.delay), v.shape[2]), v.double()], 1), self.delay
        )
        x, felt = x.repeat(1 + noisy, 1), felt.repeat(1 + noisy, 1, 1)
        runs = [
            self._run(theta, correction, x, felt, push=pushed)[0]
            for theta, correction, pushed in zip(self.theta, self.correction, push, strict=True)
        ]
        return torch.stack(runs).unflatten(1, (-1, count))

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
        stated = {"delay": torch.tensor(self.delay), "opening": self.opening} if any(self.delay) else {}
        return stored | own | stated | {"window": torch.tensor(self.window)}

    @classmethod
    def restore(
        cls, tensors: dict[str, Tensor], function: Function, layout: Layout, coding: Coding
    ) -> "Physics":
        function, free = copied(function, coding), set(tensors["theta"].shape[1:])
        if isinstance(module := function.call, nn.Module):
            try:
                module.load_state_dict(
                    {k.removeprefix("module."): t for k, t in tensors.items() if k.startswith("module.")}
                )
            except RuntimeError:
                free = set()
        none = tensors["theta"].new_zeros(coding.control.rank + coding.disturbance.rank)
        own = {"delay": none.long(), "opening": none}
        own |= {name: tensor for name, tensor in tensors.items() if not name.startswith("module.")}
        numbers = {"window": int(own["window"]), "delay": tuple(own["delay"].tolist())}
        physics = cls(function, layout, coding, **own | numbers)  # type: ignore[arg-type]
        if free != {sum(p.numel() for p in physics.unknowns.values())}:
            raise InputError(
                f"{function.name!r} has other parameters than it was trained with. Supply the same module."
            )
        return physics

    def errors(
        self, theta: Tensor, correction: Tensor, z: Tensor, v: Tensor, free_from: int | None
    ) -> Tensor:
        """Here v holds each input at the step where it acts, and NaN for one from before the logs."""
        predicted, _ = self._run(theta, correction, self._first(z), self.filled(v), z[:, 1:][:, :free_from])
        return (z[:, 1:] - predicted).nan_to_num()

    def filled(self, v: Tensor) -> Tensor:
        return self.opening.where(v.isnan(), v)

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
            prior = self.step(theta, z, v[:, t]) + b
            if len(correction):
                prior = prior + self.features(z, v[:, t], len(correction)) @ correction
            e = torch.zeros_like(prior) if push is None else push[:, t]
            predictions.append((prior + e)[:, None])
            if seen is not None and t < seen.shape[1]:
                e = (seen[:, t] - prior).nan_to_num()
            z, b = prior + gain * e, decay * b + learning * e
        return torch.cat(predictions, 1), torch.cat([z, b], 1)

    def features(self, z: Tensor, v: Tensor, size: int) -> Tensor:
        """(z, v, 1) or all their products, with z held within the logs so that the correction stays tame."""
        linear = torch.cat([z.clamp(*self.bounds), v, torch.ones_like(z[:, :1])], 1)
        first, second = torch.triu_indices(linear.shape[1], linear.shape[1], device=z.device)
        return linear if size == linear.shape[1] else linear[:, first] * linear[:, second]

    def step(self, theta: Tensor, z: Tensor, v: Tensor) -> Tensor:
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


def copied(function: Function, coding: Coding) -> Function:
    """The user's own module is never changed."""
    if not isinstance(function.call, nn.Module):
        return function
    return function.model_copy(
        update={"call": copy.deepcopy(function.call).to(coding.control.mean.device).eval()}
    )
