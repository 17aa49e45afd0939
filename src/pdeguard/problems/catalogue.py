"""The built-in control problems by name. Each loads when it is first asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from pdeguard.errors import unknown

if TYPE_CHECKING:
    from pdeguard.problems.plant import Plant

PLANTS = ("burgers", "tokamak", "smoke", "aquifer", "tanks", "exchanger", "beam")


def plant_named(name: str) -> "Plant":
    """The built-in plant with one of the names in `PLANTS`, in any case of letters."""
    if name.lower() not in PLANTS:
        raise unknown("control problem", name, PLANTS)
    return getattr(import_module(f"pdeguard.problems.{name.lower()}"), name.title())()
