"""A weighted sum of state-space models, as one kind of dynamics.

Its variance along a run has three parts: the jackknife's over the members, the models' disagreement, and the
spread that logged one-step errors cause when they are rolled through this very run.
"""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.models.dynamics import Coded, Dynamics, Rollout, without
from pdeguard.control.models.folds import FOLDS, JACKKNIFE, Folds, every_member
from pdeguard.control.models.parametric import kernels
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

NOISY = 2 * FOLDS  # rollouts with logged errors. All runs get the same, so ratios of variances are smooth
MEAN = np.full((1, FOLDS), 1 / FOLDS)  # over the members
LEEWAY = 0.25  # of a value's logged range, past which a run counts as novel


@dataclass(frozen=True, eq=False)
class Stack(Dynamics):
    models: list[StateSpace]
    shares: Array  # (models,), which sum to 1
    innovations: Array  # (models, NOISY, steps, r)
    window: int  # the steps for which an observer runs
    box: Array = field()
    own_share: float = 1.0
    optimism: float = 1.0
    stops: Array | None = None

    compiled = True

    @classmethod
    def of(cls, models: list[StateSpace], shares: Array, folds: Folds) -> "Stack":
        windows = np.resize(folds.spaced(NOISY), NOISY)
        innovations = np.stack([model.errors(folds, True, windows) for model in models])
        low, high = folds.range
        box = np.stack([low - LEEWAY * (high - low), high + LEEWAY * (high - low)])
        window = max(
            max(folds.history, folds.longest) if model.observes else model.memory for model in models
        )
        stack, (z, v) = (
            cls(models, shares, innovations, window, box),
            map(torch.from_numpy, folds.cut(folds.spaced(100))),
        )
        x = stack.estimate(Coded(z[:, : folds.history + 1], v[:, : folds.history]))
        own, noise = (part.sum((1, 2)).median() for part in stack._rolled(x, v[:, folds.history :], None)[2:])
        stops = folds.stops if np.isfinite(folds.stops).any() else None
        return replace(stack, own_share=float(own / (own + noise + 1e-30)) ** 0.5, stops=stops)

    @cached_property
    def affine(self) -> bool:  # type: ignore[override]
        return not any(len(model.terms) for model in self.models)

    @property
    def memory(self) -> int:
        return self.window

    @property
    def error(self) -> Tensor:
        return torch.from_numpy(np.sqrt(np.square(self.innovations).mean((0, 1, 2))) + 1e-8)

    @property
    def description(self) -> str:
        kinds: Counter[str] = Counter()
        for share, model in zip(self.shares, self.models, strict=True):
            kinds[model.description] += share
        return ", ".join(f"{share:.0%} " * (len(kinds) > 1) + kind for kind, share in kinds.most_common())

    def estimate(self, past: Coded) -> Tensor:
        return torch.from_numpy(self._observed(_array(past.z), _array(past.v))).to(past.z.device)

    def latest(self, z: Array, v: Array, device: torch.device) -> Tensor:
        x = torch.from_numpy(self._observed(z[None], v[None]))
        return x if device.type == "cpu" else x.to(device)

    def _observed(self, z: Array, v: Array) -> Array:
        case, member = every_member(len(z))
        states = [model.observe(z, v, member, case)[1].reshape(len(z), -1) for model in self.models]
        return np.concatenate(states, 1)

    def _runs(self, x: Tensor, v: Tensor, drift: Tensor | None, noisy: int) -> Tensor:
        """(models, batch, FOLDS + noisy, steps, r): each member's run, and then some with logged errors."""
        count, r = len(x), self.box.shape[1]
        case, path = np.divmod(np.arange(count * (FOLDS + noisy)), FOLDS + noisy)
        runs = []
        for model, states, noise in zip(self.models, self._states(x), self.innovations, strict=True):
            push = np.concatenate([np.zeros((FOLDS, *noise.shape[1:])), noise[:noisy]])
            if drift is not None:
                push = (push + _array(drift)[:, None, None]).reshape(-1, *noise.shape[1:])
            paths = np.stack([path % FOLDS, case, 0 * case, np.arange(len(case)) % len(push)], 1)
            runs.append(_Rollouts.apply(v, model, paths, states[case, path % FOLDS], push))
        return torch.stack(runs).view(len(runs), count, -1, v.shape[1], r)

    def _rolled(self, x: Tensor, v: Tensor, drift: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean, each member's run, and the variances that are the model's own and the noise's."""
        each = self._runs(x, v, drift, NOISY)
        shares = torch.from_numpy(self.shares).view(-1, 1, 1, 1)
        members, noisy = (each * shares[..., None]).sum(0).split([FOLDS, NOISY], 1)
        mean = members.mean(1)
        own = JACKKNIFE * (members - mean[:, None]).square().mean(1) + (
            shares * (each[:, :, :FOLDS].mean(2) - mean).square()
        ).sum(0)
        noise = (noisy - members.repeat(1, NOISY // FOLDS, 1, 1)).square().mean(1)
        return mean, members, own, noise

    def simulate(
        self, x: Tensor, v: Tensor, drift: Tensor | None = None, fold: Tensor | None = None
    ) -> Rollout:
        mean, members, own, noise = self._rolled(x, v, drift)
        low, high = torch.from_numpy(self.box)
        novelty = ((2 * mean - low - high) / (high - low + 1e-30)).square().amax((1, 2)).clamp_min(1)
        return Rollout(*(part.to(v) for part in (without(fold, members), own + noise + 1e-16, novelty)))

    def pushed(self, x: Tensor, v: Tensor, drift: Tensor, fold: Tensor | None) -> Tensor:
        members = torch.tensordot(torch.from_numpy(self.shares), self._runs(x, v, drift, 0), 1)
        return without(fold, members).to(v)

    def mean(self, x: Tensor, v: Array, drift: Array, rough: bool = False) -> Array:
        total, push, unread = (
            np.zeros((*v.shape[:2], len(drift))),
            drift[None, None],
            np.empty((1, 0, len(drift))),
        )
        for model, states, share in self._merged(x):
            members = 1 if rough else len(states)
            paths = _paths(members, len(v))
            runs = kernels.rollouts(model.arrays, paths, states[paths[:, 0]], v, unread, push)
            total += share / members * (runs.reshape(members, *total.shape).sum(0) if members > 1 else runs)
        return total

    def linearised(
        self, x: Tensor, v: Array, drift: Array, directions: Array, hold: int, nominal: Array | None = None
    ) -> tuple[Array, Array]:
        total = np.zeros((len(v), len(drift), 1 + len(v) // hold * len(directions)))
        nominal = np.empty((0, len(drift))) if nominal is None else nominal
        for model, states, share in self._merged(x):
            kernels.linearised(model.arrays, states, v, nominal, drift[None], directions, hold, share, total)
        return total[..., 0].copy(), total[..., 1:].copy()

    @lru_cache(maxsize=1)  # noqa: B019  (a search asks about one state many times)
    def _merged(self, x: Tensor) -> list[tuple[StateSpace, Array, float]]:
        """Each model with one case's states and its share.

        Members that differ in W alone act as their mean.
        """
        return [
            (
                model,
                states[0].copy() if len(model.weights) > 1 else MEAN.dot(states[0]),
                share,
            )
            for model, states, share in zip(self._central, self._states(x), self.shares, strict=True)
        ]

    @cached_property
    def _central(self) -> list[StateSpace]:
        return [
            model
            if model.observes or model.smooth
            else replace(model.members(np.zeros(1, int)), weights=model.weights.mean(0, keepdims=True))
            for model in self.models
        ]

    @cached_property
    def work(self) -> int:  # type: ignore[override]
        return sum(model.weights[0].size + model.project[0].size for model in self.models)

    def tensors(self) -> dict[str, Tensor]:
        arrays = {
            name: getattr(self, name) for name in ("shares", "innovations", "box", "window", "own_share")
        }
        arrays |= {"optimism": self.optimism} if self.optimism > 1 else {}
        arrays |= {} if self.stops is None else {"stops": self.stops}
        for i, model in enumerate(self.models):
            arrays |= {f"{i}.{part.name}": getattr(model, part.name) for part in fields(model)}
        return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}

    @classmethod
    def restore(cls, tensors: dict[str, Tensor]) -> "Stack":
        arrays: dict[str, Any] = {
            name: t.cpu().numpy() if t.ndim else t.item() for name, t in tensors.items()
        }
        models = [
            StateSpace(*(arrays[f"{i}.{part.name}"] for part in fields(StateSpace)))
            for i in range(len(arrays["shares"]))
        ]
        return cls(
            models,
            arrays["shares"],
            arrays["innovations"],
            arrays["window"],
            arrays["box"],
            arrays["own_share"],
            arrays.get("optimism", 1.0),
            arrays.get("stops"),
        )

    def _states(self, x: Tensor) -> list[Array]:
        """For each model, (batch, FOLDS, state)."""
        flat, start, states = _array(x), 0, []
        for model in self.models:
            end = start + FOLDS * model.opening.shape[2]
            states.append(flat[:, start:end].reshape(len(flat), FOLDS, -1))
            start = end
        return states


class _Rollouts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, v: Tensor, model: StateSpace, paths: Array, states: Array, push: Array
    ) -> Tensor:
        inputs = _array(v)
        context.call, context.like = (model.arrays, paths, states, inputs, push), v.detach()
        unread = np.empty((1, 0, push.shape[2]))
        return torch.from_numpy(kernels.rollouts(model.arrays, paths, states.copy(), inputs, unread, push))

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple:
        gradient = kernels.gradient(*context.call, _array(cotangent))
        return torch.from_numpy(gradient).to(context.like), None, None, None, None


@lru_cache(maxsize=32)
def _paths(members: int, cases: int) -> Array:
    """Every member on every case, with no readings and the one push."""
    return np.pad(np.stack(np.divmod(np.arange(members * cases), cases), 1), ((0, 0), (0, 2))).copy()


def _array(values: Tensor) -> Array:
    return np.ascontiguousarray(values.numpy(force=values.requires_grad or not values.is_cpu), np.float64)
