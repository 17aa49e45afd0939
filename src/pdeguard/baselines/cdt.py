"""The Constrained Decision Transformer (Liu et al., 2023).

A causal transformer reads the last few steps and gives a Gaussian over the next control. A step's token
holds what a cloned policy sees, and the J and the worst excess s − s₀ still to come.
To plan is to ask for a low J and a negative excess.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from pdeguard.baselines.baseline import Baseline, Course, Lessons
from pdeguard.baselines.cloning import DECAY, MOST_EPOCHS, Reading
from pdeguard.control.models.neural.network import SAMPLE_ROWS
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

CONTEXT, WIDTH, LAYERS, HEADS, BATCH = 5, 96, 2, 4, 96
NEAR_BEST = 0.1  # of a typical run's shortfall


class DecisionTransformer(Baseline):
    search: ClassVar[Mapping[str, Sequence[float]]] = {"cushion": (0, 0.1, 0.2, 0.3, 0.6)}

    def __init__(self, lessons: Lessons) -> None:
        super().__init__(lessons)
        runs = lessons.runs[: SAMPLE_ROWS // lessons.runs.control.shape[1]]
        self.reading = Reading.fit(runs.features, runs.control, self.model.criteria)
        self.entry = nn.Linear(self.reading.size + 2, WIDTH)
        block = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 3 * WIDTH, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, LAYERS, enable_nested_tensor=False)
        self.exit = nn.Linear(WIDTH, runs.control.shape[-1] + 1)
        nn.init.zeros_(self.exit.weight)

    def forward(self, features: Tensor, returns: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The mean code and its standard deviation at each of some consecutive steps."""
        x, trend, scale = self.reading(features, steps)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        hidden = self.entry(torch.cat([x, 3 * returns.clamp(-2, 2)], -1))
        with low_precision(x.device):
            hidden = self.blocks(hidden, mask, is_causal=True)
        head = self.exit(hidden.float())
        return trend + scale * head[..., 1:], scale * head[..., :1].clamp(-3, 2).exp()

    def learn(self, budget: Budget) -> None:
        runs = self.lessons.runs
        (count, steps), device = runs.control.shape[:2], runs.control.device
        length = min(CONTEXT, steps)
        on_front = _on_front(runs.shortfall, runs.excess[:, 0]) & (not self.model.criteria.objective.follows)

        def loss(_: float) -> Tensor:
            which = torch.randint(count, (BATCH, 1)).to(device)
            first = torch.randint(-1, steps - length + 2, (BATCH, 1)).clamp(0, steps - length).to(device)
            window = first + torch.arange(length, device=device)
            # Relabelling. A run also answers any looser budget, and one on the front any bolder wish for J.
            loose, bold = torch.rand(2, BATCH, 1).to(device)
            excess = runs.excess[which, window].maximum(-loose)
            shortfall = runs.shortfall[which]
            shortfall = shortfall - on_front[which] * bold * (shortfall + NEAR_BEST).relu()
            returns = torch.stack([shortfall.expand_as(excess), excess], -1)
            mean, std = self(runs.features[which, window], returns, window)
            return (((mean - runs.control[which, window]) / std).square() / 2 + std.log()).mean()

        budget = budget.at_most(MOST_EPOCHS * count * steps // (BATCH * length) + 1)
        fit(self, loss, budget, job="Training the decision transformer", rate=5e-3, weight_decay=DECAY)

    def steer(self, course: Course, cushion: float) -> Iterator[Tensor]:
        steps = torch.arange(len(self.reading.waves), device=self.exit.weight.device)
        for step in range(len(steps)):
            features = torch.stack(course.features[-CONTEXT:], 1)
            returns = features.new_tensor([0.0, -cushion]).expand(*features.shape[:2], -1)
            yield self.decode(self(features, returns, steps[: step + 1][-CONTEXT:])[0][:, -1])


def _on_front(shortfall: Tensor, excess: Tensor) -> Tensor:
    """The runs whose J is near the best of all that are at least as safe."""
    order = excess.argsort()
    best = shortfall[order].cummin(0).values[order.argsort()]
    return shortfall <= best + NEAR_BEST
