"""SafeDiffCon at inference: guided sampling, and fine-tuning on the samples.

Both lower W = max(ŝ + margin − s₀, 0) + γ J. It is scored on the states predicted again with the sampled
control fixed, since guidance would fool the states that are denoised beside it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.models.surrogate import Situation
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.optimize.lbfgs import value_and_gradient
from pdeguard.control.proposals.splicing import DRAWS, splice
from pdeguard.control.settings import Settings

TUNING_STEPS, TUNING_RATE, TUNING_TIME = 10, 0.03, 0.5


def propose(
    judge: Judge, situation: Situation, randoms: list[np.random.Generator], settings: Settings
) -> Tensor:
    """The control code of each case's best proposal. Each case has its own random numbers."""
    model, cases = judge.model, torch.arange(len(situation))
    if not settings.proposals:
        surrogate = model.surrogate
        return situation.z.new_zeros(len(cases), surrogate.layout.steps, surrogate.coding.control.rank)
    repeated = situation.repeat(settings.proposals)
    context = model.context(repeated)
    shape = (settings.proposals, context.shape[1], model.diffusion.remainder.rank)
    noise = torch.from_numpy(
        np.concatenate([random.standard_normal(shape, np.float32) for random in randoms])
    )
    sampler, adapter = (
        _Sampler(judge, repeated, context, settings.temperature * noise.to(context), settings),
        None,
    )
    samples = [sampler.sample(adapter)]
    for _ in range(settings.tuning):
        adapter = sampler.fine_tune(samples[-1], adapter)
        samples.append(sampler.sample(adapter))
    codes = torch.stack([sampler.control(x) for x in samples], 1).unflatten(0, (len(cases), -1)).flatten(1, 2)
    if settings.joins and len(model.habits.library):
        draws = torch.from_numpy(np.stack([random.random((settings.joins, DRAWS)) for random in randoms]))
        codes = torch.cat([codes, splice(judge, situation, draws.to(codes))[:, None]], 1)
    penalty = judge.penalty(situation.repeat(codes.shape[1]), codes.flatten(0, 1)).nan_to_num(torch.inf)
    return codes[cases, penalty.view(len(cases), -1).argmin(1)].nan_to_num(0.0, 0.0, 0.0)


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
        diffusion = self.judge.model.diffusion
        denoiser = diffusion.denoiser if self.settings.post_training else diffusion.pretrained
        return denoiser(noisy, noisy.new_full((1, 1, 1), t), self.context, adapter)

    def sample(self, adapter: Tensor | None) -> Tensor:
        """Deterministic (DDIM) steps from noise. Each moves its estimate of the clean run down W first."""
        x, steps = self.noise, self.settings.denoising
        shift = torch.zeros_like(x)
        for step in range(steps):
            t, following = step / steps, (step + 1) / steps
            clean = self.denoise(x, t, adapter)
            if self.settings.guidance:
                value, gradient = value_and_gradient(self.penalty, clean + shift)
                norm = gradient.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
                longest = self.settings.guidance * x[0].numel() ** 0.5 * (1 - t)
                # Polyak's step, which would bring W to zero if it were linear, clipped case by case.
                length = (
                    (value[:, None, None].float() / norm).clamp(0, longest)
                    if self.judge.bottoms_out
                    else longest
                )
                shift = shift - length * gradient / norm
            clean = clean + shift
            x = following * clean + (1 - following) * (x - t * clean) / (1 - t)
            shift = shift * (1 - following) / (1 - t)  # the rest of it is now part of x
        return x

    def fine_tune(self, sample: Tensor, adapter: Tensor | None) -> Tensor:
        """Train each case's own hidden biases to denoise its sample into a better one."""
        blocks, width, _ = self.judge.model.diffusion.denoiser.narrow.shape
        adapter = (
            sample.new_zeros(len(sample), blocks, sample.shape[1], width) if adapter is None else adapter
        )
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
