"""The public `conserve`."""

from pdeguard.conservation import conserve

__all__ = ["conserve"]
