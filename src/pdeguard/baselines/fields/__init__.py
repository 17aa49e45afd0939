"""The field methods of ProbConserv's table."""

from pdeguard.baselines.fields.anp import Anp, ProbConserv

__all__ = ["Anp", "ProbConserv"]
