"""An Attentive Neural Process (Kim et al., 2019) whose head knows about fronts.

Context points are embedded one by one and reach a target by two paths. Attention pools them into a global
code, which scales and shifts the decoder's layers; and each target attends to the points near it. Both are
weighted means, so neither the order nor the number of points matters.

The head gives a `Belief`: two smooth levels and a gate between them, with logit = a exp(s). The front is
where the smooth function a crosses zero, and s says how sure that is, so a jump needs no steep layer. The
latent variables enter the head alone, and so are integrated out exactly, with no variational bound.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdeguard.fields.belief import Belief

__all__ = ["NeuralProcess"]

POOLS, HEADS, HEAD_WIDTH, RANK = 8, 2, 16, 3
FIRST_FLOOR, FLOOR = 0.05, 2e-3  # the least standard deviation, as training starts and from its end on
COPULA = 0.1  # weight of the correlations in the loss


class NeuralProcess(nn.Module):
    """Takes (t, x) scaled to [-1, 1] and u scaled to unit variance."""

    rate = 4e-3

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Sequential(_input_layer(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.describe = nn.Linear(width, width + POOLS)
        self.code = nn.Sequential(
            nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(),
            nn.Linear(width, 2 * depth * width),
        )  # fmt: skip
        self.attend = _NearbyAttention(width)
        self.layers = nn.ModuleList(
            [_input_layer(2, width), *(nn.Linear(width, width) for _ in range(depth - 1))]
        )
        self.head = nn.Linear(width, 6 + 2 * RANK)
        with torch.no_grad():
            self.head.weight.mul_(0.1)
            self.head.bias[:6] = torch.tensor([0.0, 0.0, -0.7, 0.7, 0.0, 0.0])  # a lower and an upper level

    def forward(self, context: Tensor, points: Tensor) -> Belief:
        """The belief at `points` (cases, ..., n, 2), given `context` (cases, m, 3)."""
        logit, mean, std, loading = self._decode(context, points, FLOOR)
        # The floor stands for the network's own error, which no loss resolves. Half of it is a common offset.
        learned, offset = std.square() - FLOOR**2 / 2, torch.full_like(std, FLOOR / 2**0.5)
        factor = (learned - FLOOR**2 / 2).clamp_min(0).sqrt()[..., None] * loading
        return Belief(
            logit, mean, learned - factor.square().sum(-1), torch.cat([factor, offset[..., None]], -1)
        )

    def loss(self, context: Tensor, targets: Tensor, done: float) -> Tensor:
        """The targets' negative log-density: that of each point, and that of the copula which joins them."""
        floor = FIRST_FLOOR * (FLOOR / FIRST_FLOOR) ** done  # or the flat regions take all the gradient
        logit, mean, std, loading = self._decode(context, targets[..., :2], floor)
        score = (targets[..., 2] - mean) / std
        levels = functional.logsigmoid(torch.stack([-logit, logit])) - score.square() / 2 - std.log()
        upper = levels[1] > levels[0]
        score = torch.where(upper, score[1], score[0]).detach().clamp(-4, 4)
        copula = _copula_loss(score, torch.where(upper[..., None], loading[1], loading[0]))
        return COPULA * copula - torch.logaddexp(levels[0], levels[1]).mean()

    def _decode(self, context: Tensor, points: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        embedded = self.embed(context)
        scores, values = self.describe(embedded).tensor_split([POOLS], -1)
        pooled = ((3 * scores.mT).softmax(-1) @ values).unflatten(-1, (POOLS, -1)).diagonal(0, 1, 2)
        modulation = self.code(pooled.flatten(1))[:, None].chunk(2 * len(self.layers), -1)

        hidden = where = points.flatten(1, -2)
        for index, layer in enumerate(self.layers):
            inner = layer(hidden)
            if index == 1:
                inner = inner + self.attend(where, hidden, context[..., :2], embedded)
            inner = functional.silu(
                torch.addcmul(modulation[2 * index], inner, 1 + modulation[2 * index + 1])
            )
            hidden = hidden + inner if index else inner

        out = self.head(hidden).unflatten(1, points.shape[1:-1]).movedim(-1, 0).contiguous()
        (a, s), mean, log_std, loading = out.tensor_split([2, 4, 6])
        loading = loading.unflatten(0, (2, RANK))
        loading = 0.97 * loading * (1 + loading.square().sum(1, keepdim=True)).rsqrt()  # inside the unit ball
        std = floor + (2 * log_std - 1).clamp(-20, 3).exp()
        return a * (2 * s + 1).clamp(-5, 10).exp(), mean, std, loading.movedim(1, -1)


class _NearbyAttention(nn.Module):
    """Cross-attention whose scores are a learned match, less a squared distance in a learned metric."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.metric = nn.Parameter(torch.eye(2) * torch.linspace(0.3, 1.0, HEADS)[:, None, None])
        self.query = nn.Linear(width, HEADS * (HEAD_WIDTH - 3))
        self.key_value = nn.Linear(width, HEADS * (2 * HEAD_WIDTH - 3))
        self.out = nn.Linear(HEADS * HEAD_WIDTH, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, points: Tensor, hidden: Tensor, sources: Tensor, embedded: Tensor) -> Tensor:
        p, q = (6 * where[:, None] @ self.metric for where in (points, sources))
        query, both = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query(hidden), self.key_value(embedded))
        )
        value, key = both.tensor_split([HEAD_WIDTH], -1)
        # -|p - q|²/2 is p·q - |q|²/2 up to a term that the softmax drops, so one dot product gives both.
        query = torch.cat([query, p, torch.ones_like(p[..., :1])], -1)
        key = torch.cat([key, q, -q.square().sum(-1, keepdim=True) / 2], -1)
        seen = functional.scaled_dot_product_attention(query, key, value.contiguous(), scale=1.0)
        return self.out(seen.transpose(1, 2).flatten(2))


def _input_layer(inputs: int, width: int) -> nn.Linear:
    """A first layer whose units bend at many places inside the domain."""
    layer = nn.Linear(inputs, width)
    nn.init.normal_(layer.weight, std=2.0)
    nn.init.uniform_(layer.bias, -2.0, 2.0)
    return layer


def _copula_loss(score: Tensor, loading: Tensor) -> Tensor:
    """-log N(score; 0, A Aᵀ + D) per point, up to a constant, where D makes the diagonal one (Woodbury)."""
    own = 1 - loading.square().sum(-1)
    weighted = (loading / own[..., None]).mT
    root = torch.linalg.cholesky_ex(torch.eye(RANK, device=score.device) + weighted @ loading).L
    explained = torch.linalg.solve_triangular(root, weighted @ score[..., None], upper=False)
    twice = (score.square() / own + own.log()).sum() - explained.square().sum()
    return (twice / 2 + root.diagonal(0, -2, -1).log().sum()) / score.numel()
