"""The tokamak problem: the KSTAR model, its networks and their weights, and its task."""

from pdeguard.problems.tokamak.plant import LIMIT, PAPER_TEST, Q95, Tokamak

__all__ = ["LIMIT", "PAPER_TEST", "Q95", "Tokamak"]
