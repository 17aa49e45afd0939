"""Stop the drift of a Fourier neural operator, and compare with the fixes that people write by hand.

    pip install neuraloperator
    python examples/fno_rollout.py

Two solitary waves run round a ring of shallow water, and pass through each other:

    u_t + 6 u u_x + u_xxx = 0.

Their mass ∫u, momentum ∫u² and energy ∫(u_x² / 2 − u³) never change. One FNO learns a step of the equation,
and is rolled out for 100 steps from fresh waves with each fix in turn. A hand-written fix can restore the
mass. pdeguard restores all three together, which also keeps the waves' heights, and so their speeds, right.
"""

import argparse
import math
from collections.abc import Callable

import torch
from neuralop.models import FNO
from torch import Tensor, nn

import pdeguard as pg

CELLS, LENGTH, STEP, HORIZON, BATCH = 64, 32.0, 0.25, 100, 32
X = torch.arange(CELLS, dtype=torch.float64) * LENGTH / CELLS
D = 2j * math.pi * torch.fft.rfftfreq(CELLS, LENGTH / CELLS, dtype=torch.float64)  # ∂/∂x, on Fourier modes
Step = Callable[[Tensor], Tensor]


def simulate(runs: int, substeps: int = 10) -> Tensor:
    """Spectral solutions, by Runge-Kutta with an integrating factor: (runs, HORIZON + 1, 1, CELLS)."""
    centre, size = torch.rand(2, runs, 2, 1, dtype=torch.float64)
    kappa, distance = 0.35 + 0.3 * size, (X - LENGTH * centre + LENGTH / 2) % LENGTH - LENGTH / 2
    states = [(2 * kappa**2 / torch.cosh(kappa * distance) ** 2).sum(dim=1, keepdim=True)]
    dt, modes = STEP / substeps, torch.fft.rfft(states[0])
    half = torch.exp(-(D**3) * dt / 2)

    def change(modes: Tensor) -> Tensor:
        return -3 * dt * D * torch.fft.rfft(torch.fft.irfft(modes) ** 2)

    for _ in range(HORIZON):
        for _ in range(substeps):
            a = change(modes)
            b = change(half * (modes + a / 2))
            c = change(half * modes + b / 2)
            d = change(half**2 * modes + half * c)
            modes = half**2 * (modes + a / 6) + half * (b + c) / 3 + d / 6
        states.append(torch.fft.irfft(modes))
    return torch.stack(states, dim=1).float()


def momentum(u: Tensor) -> Tensor:
    return u.square().mean(dim=-1)


def energy(u: Tensor) -> Tensor:
    return (torch.fft.irfft(D * torch.fft.rfft(u)).square() / 2 - u**3).mean(dim=-1)


def train(model: nn.Module, runs: Tensor, steps: int) -> nn.Module:
    before, after = runs[:, :-1].flatten(0, 1), runs[:, 1:].flatten(0, 1)
    optimiser = torch.optim.Adam(model.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for batch in torch.randint(len(before), (steps, BATCH)):
        optimiser.zero_grad()
        (model(before[batch]) - after[batch]).square().mean().backward()
        optimiser.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def score(step: Step, runs: Tensor) -> tuple[float, float, float]:
    """A rollout's largest relative drifts of mass and of momentum, and its RMS error."""
    states = [runs[:, 0]]
    for _ in range(HORIZON):
        states.append(step(states[-1]))
    u = torch.stack(states, dim=1).double()
    mass, square = (float((total / total[:, :1] - 1).abs().max()) for total in (u.mean(dim=-1), momentum(u)))
    return mass, square, float((u - runs)[:, 1:].square().mean().sqrt())


def compare(steps: int, seed: int, cases: int) -> dict[str, tuple[float, float, float]]:
    torch.manual_seed(seed)
    training, test = simulate(256), simulate(cases)
    fno = train(
        FNO(n_modes=(32,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=3), training, steps
    )

    start = test[:, 0].double()
    mass = pg.Integral(weights=torch.ones(CELLS), total=start.sum(dim=-1))
    laws = [mass, pg.Invariant(momentum, momentum(start)), pg.Invariant(energy, energy(start))]
    methods: dict[str, Step] = {
        "raw": fno,
        "uniform fix": lambda u: (new := fno(u)) + (u - new).mean(dim=-1, keepdim=True),
        "proportional fix": lambda u: (
            (new := fno(u)) * u.sum(dim=-1, keepdim=True) / new.sum(dim=-1, keepdim=True)
        ),
        "pdeguard: mass": pg.Conserving(fno, pg.Total()),
        "pdeguard: mass and momentum": lambda u: pg.conserve(fno(u), *laws[:2]),
        "pdeguard: all three": lambda u: pg.conserve(fno(u), *laws),
    }
    return {name: score(step, test) for name, step in methods.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="training steps")
    parser.add_argument("--cases", type=int, default=64, help="test runs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.cases) < 1:
        parser.error("--steps and --cases must be at least 1")
    scores = compare(options.steps, options.seed, options.cases)
    print(f"{'':30}{'mass drift':>12}{'momentum drift':>16}{'RMS error':>11}{'of raw':>8}")
    for name, (mass_drift, momentum_drift, error) in scores.items():
        print(
            f"{name:30}{mass_drift:12.1e}{momentum_drift:16.1e}{error:11.2e}{error / scores['raw'][2]:8.2f}"
        )
