"""A deep ensemble (Lakshminarayanan et al., 2017): networks trained apart, and mixed with equal weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdeguard.fields.anp import NeuralProcess
from pdeguard.fields.belief import Belief

__all__ = ["Ensemble"]

MEMBERS = 4


class Ensemble(nn.Module):
    """Neural processes pooled level by level, which keeps the mixture's moments and its sharp fronts."""

    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(NeuralProcess() for _ in range(MEMBERS))

    def forward(self, context: Tensor, points: Tensor) -> Belief:
        """The belief at `points` (cases, ..., n, 2), given `context` (cases, m, 3)."""
        beliefs = [vars(member(context, points)).values() for member in self.members]
        logits, means, variances, factors = map(torch.stack, zip(*beliefs, strict=True))
        chances = functional.logsigmoid(torch.stack([-logits, logits], 1))
        lower, upper = chances.logsumexp(0)
        share = chances.softmax(0)  # of each member, in each level
        mean = (share * means).sum(0)
        columns = share.sqrt()[..., None] * torch.cat([factors, (means - mean)[..., None]], -1)
        return Belief(upper - lower, mean, (share * variances).sum(0), columns.movedim(0, -1).flatten(-2))
