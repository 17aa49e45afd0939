"""The field methods by name, in the order of the paper's table."""

from pdeguard.baselines.fields import Anp, ProbConserv
from pdeguard.baselines.fields_hardc import HardC
from pdeguard.baselines.fields_softc import SoftC

METHODS: dict[str, Anp] = {method.name: method for method in (Anp(), SoftC(), HardC(), ProbConserv())}
