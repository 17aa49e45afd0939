"""Keep the flow of a Fourier neural operator divergence-free, and compare with a projection by hand.

    pip install neuraloperator
    python examples/fno_turbulence.py

The velocity u of decaying turbulence in a periodic square obeys

    u_t + (u·∇)u = −∇p + ν ∇²u,    ∇·u = 0.

An FNO learns a step of it, and is rolled out for 30 steps from fresh flows. Each fix is added to the trained
network, and is also trained through, from the same weights and on the same batches. The error is
‖prediction − truth‖ / ‖truth‖ at the last step, averaged over the flows. That of one step starts from the
truth, half-way through.

The flow holds wavenumbers up to 10. The FNO's filters stop at 8, or see them all with `--modes 22`.
"""

import argparse
import math
from collections.abc import Callable

import torch
from neuralop.models import FNO
from torch import Tensor, nn

import pdeguard as pg

CELLS, LENGTH, VISCOSITY, STEP, HORIZON, BATCH = 32, 2 * math.pi, 0.01, 0.1, 30, 8
X = torch.arange(CELLS, dtype=torch.float64) * LENGTH / CELLS
MODES = torch.fft.fftfreq(CELLS, 1 / CELLS), torch.fft.rfftfreq(CELLS, 1 / CELLS)
K = torch.stack(torch.meshgrid(*[k * (k.abs() < CELLS / 2) for k in MODES], indexing="ij"))  # ∇ is i K
K2 = K.square().sum(0).clamp(min=1)
Step = Callable[[Tensor], Tensor]


def simulate(runs: int, substeps: int = 3) -> Tensor:
    """Dealiased spectral solutions, by Runge-Kutta on the vorticity: (runs, HORIZON + 1, 2, y, x)."""
    kept = (MODES[0].abs()[:, None] < CELLS / 3) & (MODES[1] < CELLS / 3) & K.any(0)
    curl, dt = 1j * torch.stack([K[1], -K[0]]) / K2, STEP / substeps

    def velocity(vorticity: Tensor) -> Tensor:
        return torch.fft.irfft2(curl * vorticity)

    def change(vorticity: Tensor) -> Tensor:
        advection = (velocity(vorticity) * torch.fft.irfft2(1j * K * vorticity)).sum(1, keepdim=True)
        return -dt * (kept * torch.fft.rfft2(advection) + VISCOSITY * K2 * vorticity)

    modes = torch.fft.rfft2(torch.randn(runs, 1, CELLS, CELLS)) * kept * K2 * torch.exp(-K2 / 6)
    modes /= velocity(modes).square().sum(1, keepdim=True).mean((2, 3), keepdim=True).sqrt()
    states = [velocity(modes)]
    for _ in range(HORIZON):
        for _ in range(substeps):
            a = change(modes)
            b = change(modes + a / 2)
            c = change(modes + b / 2)
            modes = modes + (a + 2 * (b + c) + change(modes + c)) / 6
        states.append(velocity(modes))
    return torch.stack(states, dim=1)


class ByHand(nn.Module):
    """The Leray projection, as people write it."""

    def forward(self, u: Tensor) -> Tensor:
        modes = torch.fft.rfft2(u)
        return torch.fft.irfft2(modes - K * (K * modes).sum(1, keepdim=True) / K2)


class Stepper(nn.Module):
    """An FNO that predicts the change over one step."""

    def __init__(self, modes: int) -> None:
        super().__init__()
        self.fno = FNO((modes, modes), 2, 2, hidden_channels=16, n_layers=3, positional_embedding=None)

    def forward(self, u: Tensor) -> Tensor:
        return u + STEP * self.fno(u)


def train(model: nn.Module, runs: Tensor, steps: int) -> nn.Module:
    before, after = runs[:, :-1].flatten(0, 1), runs[:, 1:].flatten(0, 1)
    optimiser = torch.optim.Adam(model.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for batch in torch.randint(len(before), (steps, BATCH)):
        optimiser.zero_grad()
        (model(before[batch]) - after[batch]).square().mean().sqrt().backward()
        optimiser.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def score(step: Step, runs: Tensor) -> tuple[float, float, float]:
    """The errors of one step and of the last, and there the RMS divergence over the RMS gradient."""

    def error(u: Tensor, truth: Tensor) -> float:
        return float(((u - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean())

    u, one_step = runs[:, 0], error(step(runs[:, HORIZON // 2]), runs[:, HORIZON // 2 + 1])
    for _ in range(HORIZON):
        u = step(u)
    modes = torch.fft.rfft2(u.double())
    return one_step, error(u, runs[:, -1]), float((K * modes).sum(1).norm() / (K2.sqrt() * modes).norm())


def compare(steps: int, seed: int, cases: int, modes: int) -> dict[str, tuple[float, float, float]]:
    torch.manual_seed(seed)
    training, test = simulate(2 * cases), simulate(cases)
    start = torch.get_rng_state()

    def trained(fix: Callable[[nn.Module], nn.Module]) -> nn.Module:
        torch.set_rng_state(start)
        return train(fix(Stepper(modes)), training, steps)

    law = pg.DivergenceFree(X, X, period=(LENGTH, LENGTH), stencil="spectral")
    fixes: dict[str, Callable[[nn.Module], nn.Module]] = {
        "FFT by hand": lambda fno: nn.Sequential(fno, ByHand()),
        "pdeguard with momentum": lambda fno: pg.Conserving(fno, law, pg.Total()),
    }
    raw = trained(lambda fno: fno)
    methods = {"raw": raw, "pdeguard": pg.Conserving(raw, law)}
    methods |= {name: fix(raw) for name, fix in fixes.items()}
    methods |= {f"{name}, in training": trained(fix) for name, fix in fixes.items()}
    return {name: score(step, test) for name, step in methods.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1500, help="training steps")
    parser.add_argument("--cases", type=int, default=64, help="test flows; it trains on twice as many")
    parser.add_argument("--modes", type=int, default=16, help="Fourier modes of the FNO along each axis")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.cases, options.modes) < 1:
        parser.error("--steps, --cases and --modes must be at least 1")
    scores = compare(options.steps, options.seed, options.cases, options.modes)
    print(f"{'':36}{'divergence':>12}{'one step':>10}{'error':>9}{'of raw':>8}")
    for name, (one_step, error, divergence) in scores.items():
        print(f"{name:36}{divergence:12.1e}{one_step:10.5f}{error:9.4f}{error / scores['raw'][1]:8.3f}")
