"""The Constrained Decision Transformer (Liu et al., 2023).

A causal transformer reads the last few steps and gives a Gaussian over the next control. A step's token
holds the state, the control before it, the target, and the J and the worst excess s − s₀ still to come.
To plan is to ask for a low J and a negative excess.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pdeguard.baselines.baseline import Baseline, Course, Lessons
from pdeguard.baselines.cloning import MOST_EPOCHS, Reading
from pdeguard.control.dynamics import SAMPLE_ROWS
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

CONTEXT, WIDTH, LAYERS, HEADS, BATCH = 5, 96, 2, 4, 96
NEAR_BEST = 0.1  # of a typical run's shortfall


class DecisionTransformer(Baseline):
    search: ClassVar[Mapping[str, Sequence[float]]] = {"cushion": (0, 0.1, 0.3, 0.6)}

    def __init__(self, lessons: Lessons) -> None:
        super().__init__(lessons)
        runs = lessons.runs[: SAMPLE_ROWS // lessons.runs.control.shape[1]]
        self.reading = Reading.fit(_features(runs.z[:, :-1], runs.control[:, :-1], runs.goal), runs.control)
        self.entry = nn.Linear(self.reading.size + 2, WIDTH)
        block = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 3 * WIDTH, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, LAYERS, enable_nested_tensor=False)
        self.exit = nn.Linear(WIDTH, runs.control.shape[-1] + 1)
        nn.init.zeros_(self.exit.weight)

    def forward(self, features: Tensor, returns: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The mean code and the log standard deviation at each of some consecutive steps."""
        x, trend = self.reading(features, steps)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        hidden = self.entry(torch.cat([x, 3 * returns.clamp(-2, 2)], -1))
        with low_precision(x.device):
            hidden = self.blocks(hidden, mask, is_causal=True)
        head = self.exit(hidden.float())
        return trend + self.reading.scale * head[..., 1:], head[..., :1].clamp(-3, 2)

    def learn(self, budget: Budget) -> None:
        runs = self.lessons.runs
        (count, steps), device = runs.control.shape[:2], runs.control.device
        features, length = _features(runs.z[:, :-1], runs.control[:, :-1], runs.goal), min(CONTEXT, steps)
        on_front = _on_front(runs.shortfall, runs.excess[:, 0]) & (not self.model.criteria.objective.follows)

        def loss(_: float) -> Tensor:
            which = torch.randint(count, (BATCH, 1), device=device)
            first = torch.randint(-1, steps - length + 2, (BATCH, 1), device=device).clamp(0, steps - length)
            window = first + torch.arange(length, device=device)
            # Relabelling. A run also answers any looser budget, and one on the front any bolder wish for J.
            loose, bold = torch.rand(2, BATCH, 1, device=device)
            excess = runs.excess[which, window].maximum(-loose)
            shortfall = runs.shortfall[which]
            shortfall = shortfall - on_front[which] * bold * (shortfall + NEAR_BEST).relu()
            returns = torch.stack([shortfall.expand_as(excess), excess], -1)
            mean, log_std = self(features[which, window], returns, window)
            error = (mean - runs.control[which, window]) / self.reading.scale / log_std.exp()
            return (error.square() / 2 + log_std).mean()

        budget = budget.at_most(MOST_EPOCHS * count * steps // (BATCH * length) + 1)
        fit(self, loss, budget, job="Training the decision transformer", rate=5e-3)

    def steer(self, course: Course, cushion: float) -> Iterator[Tensor]:
        z, cases = course.z[0], len(course.cases)
        codes = z.new_zeros(cases, 0, len(self.reading.scale))
        for step in range(course.goal.shape[1]):
            window = torch.arange(max(step + 1 - CONTEXT, 0), step + 1, device=z.device)
            features = _features(torch.stack(course.z, 1), codes, course.goal[:, : step + 1])[:, window]
            returns = z.new_tensor([0.0, -cushion]).expand(cases, len(window), -1)
            yield self.decode(self(features, returns, window)[0][:, -1])
            codes = torch.cat([codes, self.encode(course.controls[-1:])], 1)


def _features(z: Tensor, earlier: Tensor, goal: Tensor) -> Tensor:
    """`earlier` holds the controls of all steps but the last."""
    return torch.cat([z, pad(earlier, (0, 0, 1, 0)), goal], -1)


def _on_front(shortfall: Tensor, excess: Tensor) -> Tensor:
    """The runs whose J is near the best of all that are at least as safe."""
    order = excess.argsort()
    best = shortfall[order].cummin(0).values[order.argsort()]
    return shortfall <= best + NEAR_BEST
