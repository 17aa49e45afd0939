"""The public simulators, which are an optional extra."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from pdeguard.errors import InputError

INSTALL = "pip install 'pdeguard[loops]' && pip install --no-deps pcgym==0.1.8 controlgym==1.0.0"


def require(*names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise InputError(f"This benchmark needs {', '.join(missing)}. Run: {INSTALL}")


def load(name: str) -> ModuleType:
    """Import a package, and undo what it does to the warning filters: controlgym makes each an error."""
    with warnings.catch_warnings(action="ignore"):
        return import_module(name)
