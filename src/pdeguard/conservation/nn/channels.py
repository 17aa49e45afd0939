"""Any law of `conserve`, on some channels of a model's output."""

from collections.abc import Callable, Sequence
from typing import Any

from pdeguard.conservation import Bounds, Fixed, Law
from pdeguard.errors import InputError

from .forcing import Forcing, Reader
from .state import Channels, State, as_channels
from .terms import StepLaw, Term, as_term

__all__ = ["OnChannels"]


class OnChannels(StepLaw):
    """A law that holds on some channels only. It is an argument of `Conserving`.

    Args:
        channels: One index or field's name, which the law sees as (batch, *grid). Or a list or slice, which
            it sees as (batch, channel, *grid), in that order, wherever the model keeps its channels.
        law: Any law that `conserve` takes, in physical units. Or a function of `(before, after)` that gives
            a law or a list of laws. It gets states and forcing as the functions of `Total` do.
    """

    def __init__(self, channels: Channels, law: Law | Callable[..., Law | Sequence[Law]]) -> None:
        super().__init__()
        self.channels = as_channels(channels)
        self.make = Reader(law, "law", "before", "after") if _is_function(law) else None  # type: ignore[arg-type]
        self.laws = [] if self.make else _checked(law)
        self.reads_prediction = self.make is not None

    def bind(self, before: State, after: State, forcing: Forcing) -> Callable[[State], list[Term]]:
        def terms(after: State) -> list[Term]:
            made = (
                self.laws
                if self.make is None
                else _checked(self.make(forcing, before.shown(), after.shown()))
            )
            return [as_term(law, after, channels) for law in made for channels in self._choices(law, after)]

        return terms

    def _choices(self, law: Law, after: State) -> list[Channels]:
        if not after.named or self.channels is not None:
            return [self.channels]
        if len(after.z) > 1 and not isinstance(law, Bounds | Fixed):
            raise InputError(
                f"The output has the fields {list(after.z)}. Say which the {type(law).__name__} is for, as "
                f"in OnChannels({list(after.z)[:2]}, law)."
            )
        return after.keys()


def _is_function(law: Any) -> bool:
    return callable(law) and not isinstance(law, Law | StepLaw | type)


def _checked(given: Any) -> list[Law]:
    laws = list(given) if isinstance(given, list | tuple) else [given]
    for law in laws:
        if not isinstance(law, Law):
            advice = " It takes its own channels." if isinstance(law, StepLaw) else ""
            raise InputError(
                f"Expected a law, such as Bounds(lower=0), but got {type(law).__name__}.{advice}"
            )
    return laws
