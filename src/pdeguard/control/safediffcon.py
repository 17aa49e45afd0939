"""SafeDiffCon (Hu et al., 2025), step by step. For a safety score s with the limit s₀, and a cost J,

    W(u, w) = max(s(u) + Q − s₀, 0) + γ J(u, w).

1. Pre-train one diffusion model θ of whole runs (u, w), on safe and unsafe logs alike: `learn`.
2. Calibrate Q, the weighted conformal quantile of the errors of s on held-out runs: `safety/margin.py`.
3. Post-train θ on E[exp(−W) · denoising loss]: `post_training_weights`, and `learn` again.
4. For each case, repeat in `sample`, with the two halves in `proposals/guidance.py`:
   a. sample (u, w), with each denoising step guided down W;
   b. fine-tune θ by a few steps of descent on W of that sample.

The manual's page on control lists where this departs from the paper.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.models.codec import Codec
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import CostScale, PlanningProblem
from pdeguard.control.proposals.diffusion import Diffusion, Examples
from pdeguard.control.proposals.guidance import Sampler
from pdeguard.control.safety.margin import Margin
from pdeguard.control.settings import Settings
from pdeguard.training.budget import Budget

COST_WEIGHT = 0.2  # γ, for a J that is 1 on a typical run and a score in units of its spread
POST_TRAINING = 0.3  # of the budget: the lesser part, since it only tilts what has been learned


def post_training_weights(scores: Tensor, cost: Tensor | None, margin: Margin, scale: CostScale) -> Tensor:
    """exp(−W) of runs with true scores s − s₀ (runs, sides).

    `cost` is None where a run's target is its own outcome.
    """
    weights = margin.weights(scores + margin.typical)
    if cost is not None:
        weights = weights * (-COST_WEIGHT * scale(cost).relu() / margin.tilt).exp()
    return weights.nan_to_num().clamp_min(1e-12)


def learn(examples: Examples, target: Codec, weights: Tensor | None, budget: Budget) -> Diffusion:
    """Step 1, and with `weights` step 3."""
    diffusion = Diffusion.start(examples, target)
    first = budget if weights is None else budget.share(1 - POST_TRAINING)
    equal = examples.z.new_ones(len(examples))
    diffusion.train(examples, equal, first, job="Learning how runs look", rate=5e-3)
    if weights is None:
        return diffusion
    # Post-training takes smaller steps, so as to keep what the unsafe runs taught.
    diffusion = replace(diffusion, pretrained=copy.deepcopy(diffusion.denoiser))
    diffusion.train(
        examples, weights, budget.less(steps=first.steps or 0), job="Reweighting toward safe runs", rate=2e-3
    )
    return diffusion


def sample(
    problem: PlanningProblem, estimate: Estimate, randoms: list[np.random.Generator], settings: Settings
) -> Tensor:
    """Step 4: the control codes (cases, samples, steps, m) of every round.

    Each case has its own random numbers.
    """
    diffusion, repeated = problem.diffusion, estimate.repeat(settings.proposals)
    assert diffusion is not None
    context = diffusion.context_of(repeated, problem.criteria)
    shape = (settings.proposals, context.shape[1], diffusion.remainder.rank)
    noise = torch.from_numpy(
        np.concatenate([random.standard_normal(shape, np.float32) for random in randoms])
    )
    denoiser = diffusion.denoiser if settings.post_training else diffusion.pretrained
    sampler = Sampler(
        problem, repeated, diffusion, denoiser, context, settings.temperature * noise.to(context)
    )

    adapter, samples = None, [sampler.sample(settings.denoising, settings.guidance, None)]
    for _ in range(settings.tuning):
        adapter = sampler.fine_tune(samples[-1], adapter)
        samples.append(sampler.sample(settings.denoising, settings.guidance, adapter))
    return (
        torch.stack([sampler.control(x) for x in samples], 1).unflatten(0, (len(estimate), -1)).flatten(1, 2)
    )
