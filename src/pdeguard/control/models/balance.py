"""A conserved total that the task declares, and that the learned dynamics are made to obey."""

import torch
from torch import Tensor

from pdeguard.conservation import Gaussian, Integral, conserve
from pdeguard.control.data.runs import Fitted, Layout, Runs, flat
from pdeguard.control.models.codec import Codec
from pdeguard.control.task.criteria import spread
from pdeguard.control.task.sections import Conserved
from pdeguard.errors import InputError


class Balance(Fitted):
    """Σ weights · state[k+1] = Σ weights · state[k] + control · w[k] + disturbance · d[k] + constant."""

    weights: Tensor
    control: Tensor
    disturbance: Tensor
    constant: Tensor

    @classmethod
    def of(cls, budget: Conserved, layout: Layout) -> "Balance":
        shapes = {"weights": layout.state, "control": layout.control, "disturbance": layout.disturbance}
        parts = {key: spread(getattr(budget, key), shape, f"[budget] {key}") for key, shape in shapes.items()}
        constant = torch.tensor(budget.constant, dtype=torch.float64)
        return cls(**{key: part.flatten() for key, part in parts.items()}, constant=constant)

    def totals(self, first: Tensor, control: Tensor, disturbance: Tensor) -> Tensor:
        """The total after each step, from the first frame and the inputs."""
        gains = flat(control).double() @ self.control + flat(disturbance).double() @ self.disturbance
        return flat(first).double() @ self.weights + (gains + self.constant).cumsum(1)

    def enforce(self, code: Tensor, totals: Tensor, codec: Codec, error: Tensor) -> Tensor:
        """The ProbConserv update, in the compressed space: the total is linear in the code too."""
        weights = codec.synthesis.double() @ self.weights
        law = Integral(weights=weights, total=totals - self.weights @ codec.mean)
        return conserve(Gaussian(code, error.square().expand_as(code)), law).mean

    def check(self, runs: Runs) -> None:
        """Refuse a budget that the logs themselves do not obey."""
        logged = flat(runs.state).double() @ self.weights
        stated = self.totals(runs.state[:, :1], runs.control, runs.disturbance)
        miss, change = (
            (logged[:, 1:] - other).square().nanmean().sqrt() for other in (stated, logged[:, :1])
        )
        # Noise alone misses a total that hardly changes, so a miss must also be large beside its spread.
        if not self.weights.any() or (
            miss > 0.2 * change + 1e-6 * logged.abs().mean() and miss > 0.02 * logged.std()
        ):
            raise InputError(
                f"The logs do not obey [budget]: their total changes by {change:.3g} (root mean square), and "
                f"the budget misses it by {miss:.3g}. Check its signs, its units and the length of a step."
            )
