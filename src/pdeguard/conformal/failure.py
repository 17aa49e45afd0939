"""Bounds on a failure rate from independent trials.

With k failures in n trials, the bound p at a confidence c solves P(Binomial(n, p) ≤ k) = 1 − c.
"""

from scipy.special import betaincinv

from pdeguard.errors import InputError


def failure_bound(failures: int, trials: int, confidence: float = 0.95) -> float:
    """The one-sided Clopper-Pearson limit: the highest rate at which so few failures are still plausible."""
    check_confidence(confidence)
    return 1.0 if failures >= trials else float(betaincinv(failures + 1, trials - failures, confidence))


def confidence_of_look(look: int, confidence: float) -> float:
    """The confidence that look 1, 2, ... must have for all to hold together: Σ 1 / (j (j + 1)) = 1."""
    check_confidence(confidence)
    return 1 - (1 - confidence) / (look * (look + 1))


def check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise InputError(f"The confidence must lie between 0 and 1, such as 0.95, but it is {confidence}.")
