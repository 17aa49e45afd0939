"""HardC: the nearest field that meets the total, whatever the model's uncertainty.

μ̃ = μ - w (wᵀμ - b) / wᵀw for trapezoid weights w. The spread about the mean stays as it was.
"""

from torch import Tensor

from pdeguard.baselines.fields.anp import Anp
from pdeguard.conservation.grids import trapezoid
from pdeguard.fields.belief import Belief

__all__ = ["HardC"]


class HardC(Anp):
    name = "HardC-ANP"

    def moments(self, belief: Belief, x: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = belief.moments()
        w = trapezoid(x)
        return mean - w * (mean @ w - total)[..., None] / (w @ w), variance

    def samples(self, belief: Belief, x: Tensor, total: Tensor, count: int) -> Tensor:
        return belief.sample(count) + self.moments(belief, x, total)[0] - belief.moments()[0]
