"""Stop the drift of a Fourier neural operator, and compare with the fixes that people write by hand.

    pip install neuraloperator
    python examples/fno_rollout.py

Plumes of gas are carried round a ring of porous rock by an uneven flow, and spread as they go:

    u_t + (v(x) u)_x = (0.005 u²)_xx,    v(x) = 0.3 (1 + sin(2πx) / 2).

The gas is never negative, and its total never changes. One FNO learns a step of 0.02, and is rolled out for
100 steps from fresh plumes with each fix in turn. A second, with the same first weights, batches and
steps, is trained through pdeguard's layer with an even correction, and gets the lower bound afterwards.
"""

import argparse
import copy
import math
from collections.abc import Callable

import torch
from neuralop.models import FNO
from torch import Tensor, nn

import pdeguard as pg

CELLS, HORIZON, BATCH = 64, 100, 32
X = (torch.arange(CELLS, dtype=torch.float64) + 0.5) / CELLS
Step = Callable[[Tensor], Tensor]


def simulate(runs: int) -> Tensor:
    """Finite-volume solutions from two random plumes, with shape (runs, HORIZON + 1, 1, CELLS)."""
    centre, width, height = torch.rand(3, runs, 2, 1, dtype=torch.float64)
    distance = ((X - centre + 0.5) % 1 - 0.5) / (0.06 + 0.09 * width)
    u = ((0.3 + 0.7 * height) * (1 - distance**2).relu() ** 2).sum(dim=1, keepdim=True)
    speed = 0.3 * (1 + torch.sin(2 * math.pi * (X + 0.5 / CELLS)) / 2)
    states = [u]
    for _ in range(HORIZON):
        for _ in range(10):
            flux = speed * u - 0.005 * CELLS * (u.roll(-1, -1) ** 2 - u**2)
            u = u - 0.002 * CELLS * (flux - flux.roll(1, -1))
        states.append(u)
    return torch.stack(states, dim=1).float()


def pairs(runs: Tensor) -> tuple[Tensor, Tensor]:
    return runs[:, :-1].flatten(0, 1), runs[:, 1:].flatten(0, 1)


def train(model: nn.Module, runs: Tensor, batches: Tensor) -> nn.Module:
    before, after = pairs(runs)
    optimiser = torch.optim.Adam(model.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=len(batches))
    for batch in batches:
        optimiser.zero_grad()
        (model(before[batch]) - after[batch]).square().mean().backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def uniform(before: Tensor, after: Tensor) -> Tensor:
    return after + (before - after).mean(dim=-1, keepdim=True)


def proportional(before: Tensor, after: Tensor) -> Tensor:
    return after * before.sum(dim=-1, keepdim=True) / after.sum(dim=-1, keepdim=True)


@torch.no_grad()
def score(step: Step, runs: Tensor) -> tuple[float, float, float]:
    """A rollout's largest relative drift of the total, its lowest value, and its RMS error."""
    states = [runs[:, 0]]
    for _ in range(HORIZON):
        states.append(step(states[-1]))
    rollout = torch.stack(states, dim=1).double()
    totals = rollout.sum(dim=-1)
    drift = (totals / totals[:, :1] - 1).abs().max()
    return float(drift), float(rollout.min()), float((rollout - runs)[:, 1:].square().mean().sqrt())


def compare(steps: int, seed: int, cases: int) -> dict[str, tuple[float, float, float]]:
    torch.manual_seed(seed)
    training, validation, test = simulate(256), simulate(cases), simulate(cases)
    batches = torch.randint(len(training) * HORIZON, (steps, BATCH))
    fno = FNO(n_modes=(32,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=3)
    twin = copy.deepcopy(fno)
    train(fno, training, batches)
    train(pg.Conserving(twin, pg.Total()), training, batches)

    mass = pg.Total(lower=0)
    before, after = pairs(validation)
    with torch.no_grad():
        errors = pg.ErrorModel.fit(fno(before), after, bias=False)  # it only places the correction
    methods: dict[str, Step] = {
        "raw": fno,
        "uniform fix": lambda u: uniform(u, fno(u)),
        "proportional fix": lambda u: proportional(u, fno(u)),
        "clip, then proportional fix": lambda u: proportional(u, fno(u).relu()),
        "pdeguard": pg.Conserving(fno, mass),
        "pdeguard with an error model": pg.Conserving(fno, mass, prior=errors),
        "second FNO, trained through pdeguard": pg.Conserving(twin, mass, prior=1.0),
    }
    return {name: score(step, test) for name, step in methods.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="training steps for each network")
    parser.add_argument("--cases", type=int, default=64, help="runs for validation, and for the test")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.cases) < 1:
        parser.error("--steps and --cases must be at least 1")
    scores = compare(options.steps, options.seed, options.cases)
    print(f"{'':38}{'drift':>9}{'lowest':>10}{'RMS error':>11}{'of raw':>8}")
    for name, (drift, lowest, error) in scores.items():
        print(f"{name:38}{drift:9.1e}{lowest:10.1e}{error:11.2e}{error / scores['raw'][2]:8.2f}")
