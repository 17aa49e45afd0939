"""Proposals from the diffusion model: guided sampling, and fine-tuning on the samples.

Both lower W = max(ŝ + margin − s₀, 0) + γ J. It is scored on the states predicted again with the sampled
control fixed, since guidance would fool the states that are denoised beside it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.lbfgs import value_and_gradient
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.proposals.diffusion import Denoiser, Diffusion

TUNING_STEPS, TUNING_RATE = 10, 0.03  # of Adam in one round: few and large, since only biases are tuned
TUNING_TIME = 0.5  # at the last denoising step instead, fine-tuning raises J


@dataclass(frozen=True)
class Sampler:
    """For a batch of cases, each with its own first `noise`."""

    problem: PlanningProblem
    estimate: Estimate
    diffusion: Diffusion
    denoiser: Denoiser
    context: Tensor
    noise: Tensor

    def control(self, x: Tensor) -> Tensor:
        plant = self.problem.plant
        return self.diffusion.control(x, self.context, (plant.layout.steps, plant.coding.control.rank))

    def penalty(self, x: Tensor) -> Tensor:
        return self.problem.guidance(self.estimate, self.control(x))

    def denoise(self, noisy: Tensor, t: float, adapter: Tensor | None) -> Tensor:
        return self.denoiser(noisy, noisy.new_full((1, 1, 1), t), self.context, adapter)

    def sample(self, steps: int, guidance: float, adapter: Tensor | None) -> Tensor:
        """Deterministic (DDIM) steps from noise. Each moves its estimate of the clean run down W first."""
        x, objective = self.noise, self.problem.criteria.objective
        reaches_zero = objective.kind in ("final", "track") and not (
            objective.effort or objective.move or objective.price
        )
        shift = torch.zeros_like(x)
        for step in range(steps):
            t, following = step / steps, (step + 1) / steps
            clean = self.denoise(x, t, adapter)
            if guidance:
                value, gradient = value_and_gradient(self.penalty, clean + shift)
                norm = gradient.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
                longest = guidance * x[0].numel() ** 0.5 * (1 - t)
                # Polyak's step, which would bring W to zero if it were linear, clipped case by case.
                length = (value[:, None, None].float() / norm).clamp(0, longest) if reaches_zero else longest
                shift = shift - length * gradient / norm
            clean = clean + shift
            x = following * clean + (1 - following) * (x - t * clean) / (1 - t)
            shift = shift * (1 - following) / (1 - t)  # the rest of it is now part of x
        return x

    def fine_tune(self, sample: Tensor, adapter: Tensor | None) -> Tensor:
        """Train each case's own hidden biases to denoise its sample into a better one."""
        blocks, width, _ = self.denoiser.narrow.shape
        adapter = (
            sample.new_zeros(len(sample), blocks, sample.shape[1], width) if adapter is None else adapter
        )
        noisy = TUNING_TIME * sample + (1 - TUNING_TIME) * self.noise
        adapter = adapter.clone()
        optimiser = torch.optim.Adam(
            [adapter], TUNING_RATE, betas=(0.7, 0.95), eps=1e-12
        )  # it treats each case alone
        for _ in range(TUNING_STEPS):
            _, adapter.grad = value_and_gradient(
                lambda biases: self.penalty(self.denoise(noisy, TUNING_TIME, biases)), adapter
            )
            optimiser.step()
        return adapter
