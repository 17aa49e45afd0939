"""Laws that read the output, met together as the fixed point of u ← P(μ; laws(u)).

P is the update of the model's prediction μ. A sweep takes each group of channels in turn, with its laws
evaluated at the latest u, as Gauss-Seidel does. The laws are then evaluated at the result, and sweeps go on
until they hold there. Where each law reads only channels that come before its own, one sweep does it.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pdeguard.conservation.arrays import settled
from pdeguard.errors import InputError

from .atmosphere import Atmosphere
from .failures import Check, tracing
from .forcing import Forcing
from .groups import Prior, group_channels, meet
from .state import Key, State
from .terms import StepLaw, Term, rounded_tolerance

MOST_SWEEPS = 200  # enough for float64 where a sweep removes a seventh of the error
AIM = 1e-4  # of the tolerance: what is left has one sign, so a rollout adds it up


def meet_together(
    laws: Sequence[StepLaw | Atmosphere],
    before: State,
    predicted: State,
    prior: Prior,
    forcing: Forcing,
    sweeps: int | None,
) -> tuple[State, list[Check]]:
    """The corrected state, and which samples meet their laws, unless all are known to."""
    stated = [law for law in laws if isinstance(law, StepLaw)]
    atmospheres = [law for law in laws if isinstance(law, Atmosphere)]
    latest = _Latest(stated, before, predicted, forcing)
    groups = group_channels([term for terms in latest.terms for term in terms])
    _require_apart(groups + [atmosphere.adjusted(predicted) for atmosphere in atmospheres])
    members = [
        [i for i, terms in enumerate(latest.terms) if any(key in term.keys for term in terms for key in keys)]
        for keys in groups
    ]
    moving = [g for g, numbers in enumerate(members) if any(stated[i].reads_prediction for i in numbers)]
    used: list[list[Term]] = [[] for _ in groups]
    checks: list[list[Check]] = [[] for _ in range(len(groups) + len(atmospheres))]

    # A graph holds all its sweeps. So many reach the precision where each leaves 2% of the error.
    most = sweeps or (torch.finfo(predicted.dtype).bits // 8 if tracing() else MOST_SWEEPS)
    allowed, best, error = rounded_tolerance(predicted.dtype), None, None
    for sweep in range(most):
        for g in moving if sweep else range(len(groups)):
            used[g] = latest.of(members[g])
            field, checks[g] = meet(groups[g], used[g], latest.state, prior)
            latest.update(latest.state.replaced(groups[g], field))
        for g, atmosphere in enumerate(atmospheres, len(groups)):
            closed, checks[g] = atmosphere.close(before, predicted, latest.state, forcing)
            latest.update(closed)
        if not moving:
            break
        if tracing() and sweep < most - 1:
            continue
        error = _worst(
            [pair for g in moving for pair in zip(latest.of(members[g]), used[g], strict=True)], latest.state
        )
        if error is None or tracing():
            break
        # A chain of laws gains nothing for up to one sweep for each link. Rounding never does.
        if best is None:
            best, stalls = error, torch.zeros_like(error)
        else:
            best, stalls = torch.fmin(best, error), stalls + ~(error < best)
        if settled(~(error > max(AIM * allowed, 1e-14)) | (stalls > len(checks))):
            break
    found = [check for some in checks for check in some]
    if error is not None and not settled(error <= allowed):
        found.append(Check(error <= allowed, partial(_why_not, error, sweep + 1)))
    return latest.state, found


class _Latest:
    """The state so far, and each law's terms, which are evaluated again only if they may have changed."""

    def __init__(self, laws: Sequence[StepLaw], before: State, after: State, forcing: Forcing) -> None:
        self.laws, self.state = laws, after
        self.bound = [law.bind(before, after, forcing) for law in laws]
        self.terms = [terms(after) for terms in self.bound]
        self.stale = [False] * len(laws)

    def update(self, state: State) -> None:
        self.state, self.stale = state, [law.reads_prediction for law in self.laws]

    def of(self, numbers: list[int]) -> list[Term]:
        for i in numbers:
            if self.stale[i]:
                terms = self.bound[i](self.state)
                if [type(term) for term in terms] != [type(term) for term in self.terms[i]]:
                    raise InputError("A function must give the same kinds of law, whatever the output is.")
                self.terms[i], self.stale[i] = terms, False
        return [term for i in numbers for term in self.terms[i]]


@torch.no_grad()
def _worst(pairs: list[tuple[Term, Term]], state: State) -> Tensor | None:
    """For each sample, how far the state is from the laws that are read from it. None, if known to be 0."""
    errors = [now.unmet(used, state) for now, used in pairs]  # type: ignore[arg-type]
    found = [error for error in errors if error is not None]
    return torch.stack(found).amax(0) if found else None


def _require_apart(groups: list[list[Key]]) -> None:
    keys = [key for group in groups for key in group]
    if shared := [key for i, key in enumerate(keys) if key in keys[:i]]:
        raise InputError(
            f"An Atmosphere adjusts the channels {shared}, so no other law may. Give the others their own "
            "`channels`, or use OnChannels."
        )


def _why_not(error: Tensor, sweeps: int, i: int) -> str:
    return (
        f"Their functions read the output, and after {sweeps} sweeps sample {i} still misses a law by "
        f"{float(error[i]):.2g} of its size. Make them depend less on the channels that they correct."
    )
