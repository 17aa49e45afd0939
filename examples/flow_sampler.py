"""Sample fields with a known mass from a flow model, by conserving at each step of the sampler.

    python examples/flow_sampler.py

Gas enters a porous medium, u_t = (u² u_x)_x, with u = √(2 max(t − x, 0)). A flow model learns these profiles
at unknown times, and is never told their mass. Given the mass of a profile, we ask it for that profile.

Correcting only the last step bends a profile that has its front in the wrong place. Correcting the denoiser's
estimate at every step moves the front while it can still move.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import pdeguard as pg

CELLS, WIDTH, BATCH, SAMPLER_STEPS = 48, 128, 128, 50
X = (torch.arange(CELLS) + 0.5) / CELLS


def profiles(count: int) -> Tensor:
    """Exact solutions: (count, 1, CELLS)."""
    t = 0.2 + 0.7 * torch.rand(count, 1, 1)
    return (2 * (t - X).relu()).sqrt()


class Denoiser(nn.Module):
    """Estimates the field u from s u + (1 − s) ε, where ε is white noise."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [part for _ in range(2) for part in (nn.Linear(WIDTH, WIDTH), nn.SiLU())]
        self.net = nn.Sequential(nn.Linear(CELLS + 1, WIDTH), nn.SiLU(), *hidden, nn.Linear(WIDTH, CELLS))

    def forward(self, noisy: Tensor, s: Tensor) -> Tensor:
        return self.net(torch.cat([noisy, s.expand(len(noisy), 1, 1)], dim=-1))


def train(denoiser: nn.Module, steps: int) -> nn.Module:
    optimiser = torch.optim.Adam(denoiser.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(steps):
        u, s = profiles(BATCH), torch.rand(BATCH, 1, 1)
        optimiser.zero_grad()
        (denoiser(s * u + (1 - s) * torch.randn_like(u), s) - u).square().mean().backward()
        optimiser.step()
        schedule.step()
    return denoiser.eval()


@torch.no_grad()
def sample(denoise: Callable[[Tensor, Tensor], Tensor], noise: Tensor) -> Tensor:
    """Euler steps along du/ds = (estimate − u) / (1 − s). The last one lands on the estimate."""
    u = noise
    for step in range(SAMPLER_STEPS):
        u = torch.lerp(u, denoise(u, torch.tensor(step / SAMPLER_STEPS)), 1 / (SAMPLER_STEPS - step))
    return u


def compare(steps: int, seed: int, cases: int) -> dict[str, tuple[float, float]]:
    """Each method's largest relative error of mass, and its RMS distance from the true profiles."""
    torch.manual_seed(seed)
    denoiser, truth = train(Denoiser(), steps), profiles(cases)
    noise, mass = torch.randn_like(truth), truth.sum(dim=-1)

    laws = pg.Integral(weights=torch.ones(CELLS), total=mass), pg.Bounds(lower=0)
    raw = sample(denoiser, noise)
    found = {  # with equal variances, the correction is the nearest profile, and may wet a dry cell
        "no step": raw,
        "last step": pg.conserve(pg.Gaussian(raw, 1.0), *laws).mean,
        "every step": sample(pg.Conserving(denoiser, *laws, prior=1.0), noise),
    }
    return {
        name: (float((u.sum(dim=-1) / mass - 1).abs().max()), float((u - truth).square().mean().sqrt()))
        for name, u in found.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="training steps")
    parser.add_argument("--cases", type=int, default=256, help="profiles to sample")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.cases) < 1:
        parser.error("--steps and --cases must be at least 1")
    scores = compare(options.steps, options.seed, options.cases)
    print(f"{'corrected at':14}{'mass error':>12}{'RMS error':>11}{'of last step':>14}")
    for name, (mass_error, error) in scores.items():
        print(f"{name:14}{mass_error:12.1e}{error:11.4f}{error / scores['last step'][1]:14.2f}")
