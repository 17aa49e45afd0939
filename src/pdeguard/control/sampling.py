"""SafeDiffCon at inference: guided sampling, and fine-tuning on the samples.

Both lower W = max(ŝ + margin − s₀, 0) + γ J. It is scored on the states predicted again with the sampled
control fixed, since guidance would fool the states that are denoised beside it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.judge import Judge
from pdeguard.control.lbfgs import value_and_gradient
from pdeguard.control.settings import Settings
from pdeguard.control.surrogate import Situation

TUNING_STEPS, TUNING_RATE, TUNING_TIME = 10, 0.03, 0.5


def draw_noise(digests: list[str], seed: int, shape: tuple[int, int]) -> Tensor:
    """Noise that depends on each case's content and the seed, and on nothing else."""
    draws = [np.random.default_rng([int(d, 16), seed]).standard_normal(shape, np.float32) for d in digests]
    return torch.from_numpy(np.stack(draws))


def propose(judge: Judge, situation: Situation, noise: Tensor, settings: Settings) -> Tensor:
    """The control code of each case's best sample. `noise` is (cases, proposals, components)."""
    cases, proposals, _ = noise.shape
    situation = situation.repeat(proposals)
    sampler = _Sampler(judge, situation, judge.model.context(situation), noise.flatten(0, 1), settings)
    adapter = None
    samples = [sampler.sample(adapter)]
    for _ in range(settings.tuning):
        adapter = sampler.fine_tune(samples[-1], adapter)
        samples.append(sampler.sample(adapter))
    penalty = torch.stack([sampler.penalty(x) for x in samples], 1).nan_to_num(torch.inf).view(cases, -1)
    codes = torch.stack([sampler.control(x) for x in samples], 1).unflatten(0, (cases, -1)).flatten(1, 2)
    return codes[torch.arange(cases), penalty.argmin(1)].nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class _Sampler:
    judge: Judge
    situation: Situation
    context: Tensor
    noise: Tensor
    settings: Settings

    def control(self, x: Tensor) -> Tensor:
        model = self.judge.model
        shape = (model.surrogate.layout.steps, model.surrogate.coding.control.rank)
        return model.diffusion.control(x, self.context, shape)

    def penalty(self, x: Tensor) -> Tensor:
        return self.judge.penalty(self.situation, self.control(x))

    def denoise(self, noisy: Tensor, t: float, adapter: Tensor | None) -> Tensor:
        return self.judge.model.diffusion.denoiser(noisy, noisy.new_full((1, 1), t), self.context, adapter)

    def sample(self, adapter: Tensor | None) -> Tensor:
        """Deterministic (DDIM) steps from noise. Each moves its estimate of the clean run down W first."""
        x, steps = self.noise, self.settings.denoising
        shift = torch.zeros_like(x)
        for step in range(steps):
            t, following = step / steps, (step + 1) / steps
            clean = self.denoise(x, t, adapter)
            if self.settings.guidance:
                value, gradient = value_and_gradient(self.penalty, clean + shift)
                norm = gradient.norm(dim=1, keepdim=True).clamp_min(1e-12)
                longest = self.settings.guidance * x.shape[1] ** 0.5 * (1 - t)
                # Polyak's step, which would bring W to zero if it were linear, clipped case by case.
                length = (
                    (value[:, None].float() / norm).clamp(0, longest) if self.judge.bottoms_out else longest
                )
                shift = shift - length * gradient / norm
            clean = clean + shift
            x = following * clean + (1 - following) * (x - t * clean) / (1 - t)
            shift = shift * (1 - following) / (1 - t)
        return x

    def fine_tune(self, sample: Tensor, adapter: Tensor | None) -> Tensor:
        """Train each case's own hidden biases to denoise its sample into a better one. The model is not changed."""
        blocks, width, _ = self.judge.model.diffusion.denoiser.narrow.shape
        adapter = sample.new_zeros(len(sample), blocks, width) if adapter is None else adapter
        noisy = TUNING_TIME * sample + (1 - TUNING_TIME) * self.noise
        first = second = torch.zeros_like(adapter)
        for step in range(1, TUNING_STEPS + 1):  # Adam, which treats each value, and so each case, alone
            _, gradient = value_and_gradient(
                lambda biases: self.penalty(self.denoise(noisy, TUNING_TIME, biases)), adapter
            )
            first, second = first.lerp(gradient, 0.3), second.lerp(gradient.square(), 0.05)
            size = (second / (1 - 0.95**step)).sqrt() + 1e-12
            adapter = adapter - TUNING_RATE * first / (1 - 0.7**step) / size
        return adapter
