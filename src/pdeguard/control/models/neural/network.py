"""What the kinds of network share. Each is an ensemble, whose state is simply the recent past.

The features of step k are (z[k−p+1..k], v[k−p+1..k]), where p is the number of lags, and each input in v
is taken as many steps earlier as its stated delay.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d

from pdeguard.control.data.runs import Fitted
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.codec import affine, regress, whitening
from pdeguard.control.models.dynamics import Coded, Dynamics, Rollout, delayed

FEATURES = 160  # at most this many whitened features are kept
NEIGHBOURS = 2  # steps on each side whose disagreement counts at a step, so a short excursion still shows
SAMPLE_ROWS = 40_000  # enough for a covariance of FEATURES values


class Network(Fitted, Dynamics):
    """`forward(past, v, drift)` rolls every member out, and gives states (members, batch, steps, r).

    `past` and `v` have a first axis for the members, or are shared by them. `drift` is an unmeasured push.
    """

    whiten: Tensor  # (features + 1, whitened)
    scale: Tensor  # (r,), the size of what the network has to predict
    opening: Tensor  # (r + 1, memory, r + m): the steps before a run's first, as a map of its first state
    exit: Tensor  # (members, ·, r), the last layer

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.delay: tuple[int, ...] = tuple(tensors["dead_time"].tolist()) if "dead_time" in tensors else ()

    @staticmethod
    def shared(runs: Coded, features: Tensor, lags: int, delay: tuple[int, ...]) -> dict[str, Tensor]:
        r, m = runs.z.shape[-1], runs.v.shape[-1]
        opening = nn.Parameter(torch.zeros(r + 1, lags - 1 + max(delay), r + m))
        stated = {"dead_time": torch.tensor(delay)} if any(delay) else {}
        return {"whiten": whitening(features, FEATURES), "opening": opening, **stated}

    @property
    def members(self) -> int:
        return len(self.exit)

    @property
    def lags(self) -> int:
        return self.memory + 1 - max(self.delay, default=0)

    @property
    def memory(self) -> int:
        return self.opening.shape[1]

    @property
    def error(self) -> Tensor:
        return self.scale

    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict()

    def estimate(self, past: Coded) -> Tensor:
        which = torch.arange(len(past), device=past.z.device)
        past = self.recall(
            Coded(interpolated(past.z), past.v), which, torch.full_like(which, past.v.shape[1])
        )
        return torch.cat([past.z.flatten(1), past.v.flatten(1)], 1)

    def simulate(
        self, x: Tensor, v: Tensor, drift: Tensor | None = None, fold: Tensor | None = None
    ) -> Rollout:
        """The variance is one number for each step, pooled over its values and its neighbours.

        So few members could agree on one value by chance, and a search would find where they do.
        """
        past, v = self.felt(self.past_of(x, v.shape[2]), v)
        members = self(past, v, drift)
        z = members.mean(0)
        squares = (members - z).square().sum(-1).mean(0)[:, None]
        variance = avg_pool1d(squares, 2 * NEIGHBOURS + 1, 1, NEIGHBOURS, count_include_pad=False)
        return Rollout(z, variance.mT + 1e-16, self.novelty(past, v, z))

    def recall(self, runs: Coded, which: Tensor, now: Tensor) -> Coded:
        """The present state of the runs `which` at the steps `now`, and the `memory` steps before it.

        Steps before a run's first were never logged, so they are estimated from its first state.
        """
        r, before = runs.z.shape[-1], self.memory
        steps = now[:, None] + torch.arange(-before, 1, device=now.device)
        z = runs.z[which[:, None], steps.clamp_min(0)]
        if not before:
            return Coded(z, runs.v[which, :0])
        earlier = affine(runs.z[which, 0], self.opening.flatten(1)).unflatten(1, (before, -1))
        earlier = earlier.take_along_dim((steps[:, :-1] + before).clamp_max(before - 1)[..., None], 1)
        unlogged = steps[:, :-1, None] < 0
        v = earlier[..., r:]
        if runs.v.shape[1]:
            v = v.where(unlogged, runs.v[which[:, None], steps[:, :-1].clamp_min(0)])
        return Coded(torch.cat([z[:, :-1] + unlogged * earlier[..., :r], z[:, -1:]], 1), v)

    def past_of(self, x: Tensor, inputs: int) -> Coded:
        z, v = x.tensor_split([(self.memory + 1) * len(self.scale)], 1)
        return Coded(z.unflatten(1, (self.memory + 1, -1)), v.view(len(x), self.memory, inputs))

    def felt(self, past: Coded, v: Tensor) -> tuple[Coded, Tensor]:
        """What `forward` takes of a recalled past and the inputs after it."""
        if not self.delay:
            return past, v
        before, v = delayed(torch.cat([past.v, v], 1), self.delay).tensor_split([self.lags - 1], 1)
        return Coded(past.z[:, -self.lags :], before), v

    def compiles(self, v: Tensor) -> bool:
        """Whether `kernels.py` may roll it out: on a CPU, once its weights are final."""
        return v.is_cpu and not (self.training or self.exit.requires_grad)

    def fitted(self, past: Coded, v: Tensor, z: Tensor) -> Tensor:
        """What training compares with the true readings z."""
        return self(past, v)

    def novelty(self, past: Coded, v: Tensor, z: Tensor) -> Tensor:
        """The mean square of a run's whitened features: large where the logs hold nothing like it."""
        return self.whitened(past, v, z).square().mean((1, 2))

    def whitened(self, past: Coded, v: Tensor, z: Tensor) -> Tensor:
        run = torch.cat([past.z, z[:, :-1]], 1), torch.cat([past.v, v], 1)
        return affine(torch.cat([windows(part, self.lags) for part in run], -1), self.whiten)


def gate(values: Tensor) -> Tensor:
    """Products near zero, as in the quadratic terms of physical laws, but only linear growth far from it."""
    switch, signal = values.chunk(2, -1)
    return switch.tanh() * signal


def windows(series: Tensor, length: int) -> Tensor:
    """(..., steps, n) as (..., steps − length + 1, length · n), with the oldest step first."""
    return series if length == 1 else series.unfold(-2, length, 1).mT.flatten(-2)


def least_squares(runs: Coded, lags: int) -> dict[str, Tensor]:
    """The `linear` model of a step, the `scale` of what it misses, and a `reach` that bounds a rollout."""
    features, following = transitions(runs, lags)
    linear = regress(features, following, ridge=1e-9)
    missed = (following - affine(features, linear)).square().mean(0)
    # With a tenth of the mean, the network can still move a value that is linear in the logs.
    scale = (missed + 0.1 * missed.mean() + 1e-16).sqrt()
    return {"linear": linear, "scale": scale, "reach": 3 * runs.z.abs().amax((0, 1)) + 0.1}


def aligned(runs: Coded, delay: tuple[int, ...]) -> Coded:
    """Runs with each input at the step where it begins to act."""
    return Coded(runs.z[:, max(delay) :], delayed(runs.v, delay))


def transitions(runs: Coded, lags: int, first: int | None = None) -> tuple[Tensor, Tensor]:
    """Features and next states for a sample of the logged steps from `first` on."""
    first = lags - 1 if first is None else first
    runs = runs[: max(1, SAMPLE_ROWS // (runs.v.shape[1] - first))]
    features = [windows(part[:, first - lags + 1 :], lags) for part in (runs.z[:, :-1], runs.v)]
    return torch.cat(features, -1).flatten(0, 1), runs.z[:, first + 1 :].flatten(0, 1)
