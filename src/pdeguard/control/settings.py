"""How a planner searches. The two methods are two choices of these settings."""

from dataclasses import dataclass

from pdeguard.errors import unknown


@dataclass(frozen=True)
class Settings:
    proposals: int = 2  # samples of the diffusion model for each case; with 0, that model is not used
    post_training: bool = False  # whether that is reweighted to safe runs, which no refined plan needs
    denoising: int = 6  # steps for each sample
    temperature: float = 0.5  # of the first noise; below 1, samples are calmer than the logs
    guidance: float = 0.0  # a guidance step beside the logs' spread. It adds nothing to a refined plan
    caution: float = 1.0  # W aims this many times as far inside, and weighs safety by its square
    tuning: int = 0  # rounds of inference-time fine-tuning
    joins: int = 600  # of logged controls, tried where the objective has no target
    refinement: int = 100  # iterations of descent through the dynamics
    margin_scale: float = 1.0  # multiplies the calibrated margin


@dataclass(frozen=True)
class Method:
    settings: Settings
    diffusion_share: float  # of the training budget


METHODS = {
    "default": Method(Settings(), diffusion_share=0.15),
    "safediffcon": Method(
        Settings(
            proposals=1,
            post_training=True,
            denoising=16,
            temperature=1.0,
            guidance=0.1,
            caution=2.0,
            tuning=3,
            joins=0,
            refinement=0,
        ),
        diffusion_share=0.5,
    ),
}


def method_named(name: str) -> Method:
    if name.lower() not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name.lower()]
