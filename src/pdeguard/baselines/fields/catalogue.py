"""The field methods by name, in the order of the paper's table."""

from pdeguard.baselines.fields.anp import Anp, ProbConserv
from pdeguard.baselines.fields.hardc import HardC
from pdeguard.baselines.fields.softc import SoftC

METHODS: dict[str, Anp] = {method.name: method for method in (Anp(), SoftC(), HardC(), ProbConserv())}
